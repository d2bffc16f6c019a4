"""From arrays to a program: settles the axes, writes the text, and has the front end read it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import dsl
from ...ir.errors import Error, Source, Span
from ...ir.graph import Nest
from ...ir.program import Loop, Program
from ..arrays.graph import Array
from .file import Input, file_for
from .printer import Line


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
