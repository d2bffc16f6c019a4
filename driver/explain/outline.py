"""An explanation as a tree of sentences that quote the source, and its layout in 80 columns."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...ir.decisions import Decision
from ...ir.errors import Span
from ..output.layout import COLUMNS
from ..output.terminal import printable

_LONGEST_QUOTE = 200  # characters of one source line


@dataclass(frozen=True)
class Point:
    """A sentence or a heading, the source line that it is about, and what is indented under it."""

    text: str
    span: Span | None = None
    details: Sequence[Point] = ()


def point_for(decision: Decision) -> Point:
    return Point(decision.text, decision.span, [Point(f"not {option}: {why}") for option, why in decision.rejected])


def format_point(point: Point) -> str:
    return "\n".join(_lines(point, indent=""))


def quoted(names: Sequence[str], most: int = 3) -> str:
    """Some names in a sentence: 'a', 'b', 'c' and 2 more."""
    parts = [f"'{name}'" for name in names[:most]] + [f"{len(names) - most} more"] * (len(names) > most)
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _lines(point: Point, indent: str) -> Iterator[str]:
    yield from _wrapped(point.text, indent, indent + "    ")
    if point.span and (line := _source_line(point.span)):
        number = str(point.span.line)
        yield from _wrapped(line, f"{indent}  {number} | ", f"{indent}  {' ' * len(number)} |     ")
    for detail in point.details:
        yield from _lines(detail, indent + "  ")


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(printable(text), COLUMNS, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _source_line(span: Span) -> str:
    """A very long line is cut down to the stretch around the span."""
    line = "".join(span.source.text.split("\n", span.line)[span.line - 1 : span.line]).replace("\t", " ")
    start = max(span.column - _LONGEST_QUOTE // 2, 0) if len(line) > _LONGEST_QUOTE else 0
    stop = start + _LONGEST_QUOTE
    return "..." * (start > 0) + line[start:stop].strip() + "..." * (stop < len(line))
