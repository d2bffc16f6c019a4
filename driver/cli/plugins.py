"""Loads the files that `--plugin` names, and finds the passes in them."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...backends.registry import is_registered
from ...ir.errors import Error, Source, Span, did_you_mean
from ...passes import PASS_NAMES
from ...passes.custom import Pass, line_of, replaced_by


def chosen_passes(files: Sequence[str], listed: str | None) -> list[str | Pass]:
    """The pipeline that is `listed`, with commas; or else all the files' passes."""
    own: dict[str, Pass] = {}
    for name, function in (item for file in files for item in _passes_in(file).items()):
        if name in own or (name in PASS_NAMES and replaced_by(function) != name):
            raise Error(f"there already is a pass '{name}'", repair="rename the function")
        own[name] = function
    if listed is None:
        return list(own.values())
    names, known = [name.strip() for name in listed.split(",")], [*PASS_NAMES, *own]
    for name in names:
        if name not in known:
            raise Error(
                f"there is no pass '{name}'", repair=did_you_mean(name, known) or f"choose from {', '.join(known)}"
            )
    return [own.get(name, name) for name in names]


def run_plugin(file: str) -> dict[str, Any]:
    """What the file defines."""
    if not Path(file).is_file():
        raise Error(f"cannot read the plug-in '{file}': there is no such file")
    try:
        return runpy.run_path(file)
    except SyntaxError as failure:
        span = Span(Source(file, ""), failure.lineno or 1, failure.offset or 1)
        raise Error(f"the plug-in is not valid Python: {failure.msg}", span) from failure
    except Exception as failure:
        raise Error(
            f"the plug-in '{file}' failed: {type(failure).__name__}: {failure}", line_of(failure, file)
        ) from failure


def _passes_in(file: str) -> dict[str, Pass]:
    """The public functions of the file itself that take three parameters, of which the first is `program`."""
    names = run_plugin(file)
    functions = {name: each for name, each in names.items() if inspect.isfunction(each) and name[0] != "_"}
    passes: dict[str, Pass] = {
        name: each
        for name, each in functions.items()
        if each.__code__.co_filename == file
        and each.__code__.co_argcount == 3
        and each.__code__.co_varnames[0] == "program"
    }
    if not passes and not any(map(is_registered, names.values())):
        raise Error(f"the plug-in '{file}' has no pass", repair="write def my_pass(program, target, options): ...")
    return passes
