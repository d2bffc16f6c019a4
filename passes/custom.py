"""A user's own passes: where they go in the pipeline, and the checks that ours do not need."""

from __future__ import annotations

import dataclasses
import linecache
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.errors import Error, Source, Span, did_you_mean
from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target
from ..ir.types import Names
from ..ir.verify import Invalid, verify

Pass = Callable[..., Any]
REPLACEABLE = ("grad", "simplify", "fuse", "tile", "metapipeline")
REPLACES = "_headrace_replaces"  # the attribute in which a pass names the one of ours whose place it takes


def replaced_by(each: str | Pass) -> str | None:
    return getattr(each, REPLACES, None)


def name_of(function: Pass) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def listed(wanted: Sequence[str | Pass]) -> list[str]:
    """Ours that a list of the whole pipeline leaves on, or gives a stand-in. None, if it names none of ours."""
    places = (each if isinstance(each, str) else replaced_by(each) for each in wanted)
    return [each for each in places if each] if any(isinstance(each, str) for each in wanted) else []


def placed(wanted: Sequence[str | Pass], ours: Sequence[str]) -> dict[str, dict[str, Pass]]:
    """The user's passes, by the one of ours that they follow. A list with none of ours follows the first."""
    named = [each for each in wanted if isinstance(each, str)]
    for name in named:
        if name not in ours:
            raise Error(f"there is no pass '{name}'", repair=did_you_mean(name, ours) or f"ours are {', '.join(ours)}")
    if named != [name for name in ours if name in named]:
        raise Error("our own passes run once each, and in their order", repair=f"that is {', '.join(ours)}")
    places: dict[str, dict[str, Pass]] = {}
    names, previous = Names(("parse", "all", *ours)), "parse" if named else ours[0]
    for each in wanted:
        if isinstance(each, str):
            previous = each
        elif place := replaced_by(each):
            previous = place if place in ours else previous
        else:
            places.setdefault(previous, {})[names.fresh(name_of(each))] = each
    return places


def run_custom(name: str, function: Pass, program: Program, target: Target, options: Options) -> Program:
    """Whatever goes wrong is the user's to mend, so it is an `Error` that names the pass."""
    place = replaced_by(function)
    try:
        changed = function(program, target, options)
    except Error:
        raise
    except Exception as failure:
        message = f"the pass '{name}' failed: {type(failure).__name__}: {failure}"
        span = line_of(failure, getattr(getattr(function, "__code__", None), "co_filename", ""))
        raise Error(message, span, None if span else "a pass takes (program, target, options)") from failure
    if not isinstance(changed, Program):
        raise Error(f"the pass '{name}' returned {type(changed).__name__}", repair="return the new program")
    try:
        verify(changed, is_being_tiled=place == "tile")
        if changed.inputs != program.inputs or (changed.outputs != program.outputs and place != "grad"):
            raise Invalid("the inputs and the outputs must stay as they are", program.span)
        if place != "tile" and (changed.nests if program.kernels else changed.kernels):
            raise Invalid("a program holds nests before 'tile', and kernels after it", program.span)
    except (Invalid, AttributeError, TypeError, AssertionError) as broken:  # a field may hold anything at all
        raise Error(f"the pass '{name}' broke the IR: {broken}", getattr(broken, "span", None)) from broken
    return dataclasses.replace(changed, after=program.after)


def line_of(failure: BaseException, filename: str) -> Span | None:
    """The last line of that file on the way to a failure."""
    frames = [frame for frame in traceback.extract_tb(failure.__traceback__) if frame.filename == filename]
    if not frames or not frames[-1].lineno:
        return None
    last, text = frames[-1], "".join(linecache.getlines(filename))
    return Span(Source(filename, text), last.lineno or 1, (last.colno or 0) + 1)
