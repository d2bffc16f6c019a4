"""`model.py:function`: a function in a Python file, traced for the example inputs that the file supplies."""

from __future__ import annotations

import contextlib
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..ir.errors import Error, Source, Span, did_you_mean
from ..ir.text.source import on_disk, start_of
from ..passes.custom import line_of
from .tracing import TracedProgram, trace

_EXAMPLES = "example_inputs"


def trace_file(file: str, name: str | None) -> TracedProgram:
    if not Path(file := on_disk(file)).is_file():
        raise Error(f"no such file: '{file}'")
    with _as_a_script(file):
        names = runpy.run_path(file, run_name=Path(file).stem + "_traced")
        own = [
            key
            for key, each in names.items()
            if callable(each) and not key.startswith("_") and not key.endswith("_inputs")
        ]
        if name not in names or not callable(function := names[name]):
            problem = f"has no function '{name}'" if name else "may hold several functions"
            repair = did_you_mean(name or "", own) or f"write {file}:function"
            raise Error(f"'{file}' {problem}", repair=repair)
        if inspect.isclass(function):
            raise Error(
                f"'{name}' is a class", start_of(file), f"make one in the file, as in model = {name}(), and name that"
            )
        examples = names.get(f"{name}_inputs", names.get(_EXAMPLES))
        examples = (
            _defaults(function, file) if examples is None else examples() if inspect.isfunction(examples) else examples
        )
        if isinstance(examples, Mapping):
            return trace(function, **examples)
        return trace(function, *(examples if isinstance(examples, tuple | list) else [examples]))


def _defaults(function: Callable[..., Any], file: str) -> dict[str, Any]:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    arrays = {each.name: each.default for each in parameters if hasattr(each.default, "shape")}
    if not arrays or any(each.default is each.empty for each in parameters):
        raise Error(f"'{file}' gives no example inputs", repair=f"add a line such as {_EXAMPLES} = (x, y)")
    return arrays


@contextlib.contextmanager
def _as_a_script(file: str) -> Iterator[None]:
    """It can import its neighbours. What it prints stays out of a command's results, and what it raises is located."""
    sys.path.insert(0, folder := str(Path(file).resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except SyntaxError as failure:
        span = Span(Source(failure.filename or file, ""), failure.lineno or 1, failure.offset or 1)
        raise Error(f"this is not valid Python: {failure.msg}", span) from failure
    except (Exception, SystemExit) as failure:
        raise Error(f"'{file}' failed: {type(failure).__name__}: {failure}", line_of(failure, file)) from failure
    finally:
        sys.path.remove(folder)
