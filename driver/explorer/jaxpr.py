"""Links a printed jaxpr to the schedule, by the scope that stands beside each equation.

A scope starts afresh inside a loop's body, and bodies are printed apart, as `let jaxpr2 = ...`. Two kernels may have
stages of one name. So the text is read from the main jaxpr down, and each body within the kernel that refers to it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...ir.program import Program, nests_of
from .equations import Equation, attribute
from .ir_text import IrText, Part
from .lineage import grouped
from .listings import Item, Row, indent_of, rows_of

_ONLY_RESULTS = re.compile(r"( +[a-z_]+:\S+)+")  # the start of an equation whose results take several rows
_REFERENCE = re.compile(r"(?:jaxpr=|^ +(?=\w+$))(\w+)")


@dataclass
class _Open:
    """An equation whose rows are being read."""

    indent: int
    launch: str | None
    stage: str | None = None
    rows: list[Row] = field(default_factory=list)


def jaxpr_rows(text: str, schedule: IrText, program: Program) -> list[Row]:
    rows = rows_of(text)
    _Reader(rows, schedule, program).read()
    return rows


class _Reader:
    def __init__(self, rows: list[Row], schedule: IrText, program: Program) -> None:
        starts = [place for place, row in enumerate(rows) if row.text.startswith(("let ", "{"))]
        blocks = [rows[start:stop] for start, stop in itertools.pairwise([*starts, len(rows)])]
        self._bodies = {block[0].text.split(" ")[1]: block for block in blocks[:-1]}
        self._unread: list[tuple[list[Row], str | None]] = [(block, None) for block in blocks[-1:]]
        self._heads = {each.name: each for each in schedule.parts if each.kind in ("kernel", "spatial_kernel")}
        self._stages: dict[str, dict[str, list[Part]]] = {}
        for launch in (*program.kernels, *program.launches):  # a back end may launch a spatial kernel's nests apart
            parts = (each for nest in nests_of(launch) for each in schedule.by_kernel[nest.name] if each.is_value)
            self._stages[launch.name] = grouped(parts, lambda each: filter(None, [each.stage]))

    def read(self) -> None:
        while self._unread:
            found = list(self._equations(*self._unread.pop()))
            for (launch, stage, _), run in itertools.groupby(
                found, lambda each: (each.launch, each.stage, each.indent)
            ):
                if launch is not None and stage is not None:
                    attribute([_equation(each.rows) for each in run], self._stages[launch][stage])

    def _equations(self, rows: list[Row], launch: str | None) -> Iterator[_Open]:
        """Those that have a scope. One of a stage gets all its rows, with any jaxpr that is nested in it."""
        around = [_Open(-1, launch)]
        for place, row in enumerate(rows):
            code, _, scope = row.text.partition("  # ")
            while around[-1].indent >= indent_of(code) + code.lstrip().startswith("]"):
                around.pop()
            if around[-1].stage is not None:
                around[-1].rows.append(row)
                continue
            if scope:
                start = place
                while start and _ONLY_RESULTS.fullmatch(rows[start - 1].text):
                    start -= 1
                place_in_schedule = self._resolved(scope, around[-1].launch)
                around.append(_Open(indent_of(rows[start].text), *place_in_schedule, rows[start : place + 1]))
                yield around[-1]
                if around[-1].stage is not None:
                    continue
                if around[-1].launch in self._heads:
                    row.item = Item([self._heads[around[-1].launch]])
            for name in (each for each in _REFERENCE.findall(code) if each in self._bodies):
                self._unread.append((self._bodies.pop(name), around[-1].launch))

    def _resolved(self, scope: str, launch: str | None) -> tuple[str | None, str | None]:
        """The launch and the stage. A name may hold a slash, so each is tried as its end."""
        if launch is None:
            launch = next((each for each in _beginnings(scope) if each in self._stages), None)
            scope = scope[len(launch or "") + 1 :]
        stages = self._stages[launch] if launch is not None else {}
        return launch, next((each for each in _beginnings(scope) if each in stages), None)


def _beginnings(scope: str) -> list[str]:
    return [scope, *(scope[: slash.start()] for slash in re.finditer("/", scope))]


def _equation(rows: list[Row]) -> Equation:
    equation = Equation.of(" ".join(row.text.partition("  # ")[0].strip() for row in rows))
    for row in rows:
        row.item = equation.item
    return equation
