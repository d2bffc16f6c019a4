"""From arrays to a program: settles the axes, writes the text, and has the front end read it."""

from __future__ import annotations

import dataclasses
import functools
import keyword
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from ... import dsl
from ...dsl.toplevel import prelude_scope
from ...ir.errors import Error, Source, Span
from ...ir.graph import Nest
from ...ir.program import Loop, Program, Step, View
from ...ir.text.source import normal_name
from ...ir.types import DType, Names
from ..arrays.dims import Dim, factors_of
from ..arrays.graph import Array, Dims, Over, ancestors, fresh, operation, use
from .file import Input, file_for
from .printer import Line, Printer, number
from .resolution import Resolution
from .terms import Term, operands_first
from .unification import unify_axes


@dataclass(frozen=True)
class Written:
    program: Program  # its spans are in the user's Python
    text: Callable[[], str]


def write(name: str, inputs: Sequence[Input], results: Sequence[Array], span: Span) -> Written:
    if not results:
        raise Error(f"'{name}' returns no array", span)
    file = file_for(name, inputs, results, span)
    lines = file.lines(with_values=False)
    spans = {at: each.span or span for at, each in enumerate(lines, 1)}
    try:
        program = dsl.parse(Source(span.source.name, _joined(lines))).elaborate()
    except Error as error:  # it is past a limit of the language
        raise Error(error.message, spans[error.span.line] if error.span else span, error.repair) from None

    def moved(each: Any) -> Any:
        changes = {"body": tuple(map(moved, each.body))} if isinstance(each, Loop) else {}
        if isinstance(each, Nest):
            return dataclasses.replace(each, definitions=tuple(map(moved, each.definitions)))
        return dataclasses.replace(each, span=each.span and spans[each.span.line], **changes)

    body, decisions = tuple(map(moved, program.body)), tuple(map(moved, program.decisions))
    program = dataclasses.replace(program, body=body, decisions=decisions, span=span)
    return Written(program, lambda: _joined(file.lines(with_values=True)).lstrip())


def _joined(lines: Iterable[Line]) -> str:
    return "".join(f"{each.text}\n" for each in lines)
