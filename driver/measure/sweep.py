"""A sweep: a comparison at each of several points, where one that fails does not cost the others."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...ir.errors import Error, located
from ..output.display import comparison_rows, format_comparison, place_of
from ..output.layout import ABSENT, paragraph, table
from .comparison import Row
from .report import Report

Point = Mapping[str, bool | int | float | str]  # the value of each name that is swept


@dataclass(frozen=True)
class Sweep:
    """A plain comparison is a sweep of one point, with no names."""

    reports: Sequence[tuple[Point, Sequence[Report]]]  # of each point that ran
    failures: Sequence[tuple[Point, Error]]
    points: Sequence[Point]  # all of them, in order
    first: Sequence[Row]  # the rows of the first point that ran, with all that pictures need

    @property
    def names(self) -> list[str]:
        return list(self.points[0])

    @property
    def is_complete(self) -> bool:
        return not self.failures and all(each.seconds is not None for _, rows in self.reports for each in rows)

    @property
    def remarks(self) -> list[str]:
        """Each once. One that is not true of every point says of which it is."""
        homes: dict[str, list[str]] = {}
        for point, reports in self.reports:
            for remark in dict.fromkeys(remark for report in reports for remark in report.remarks):
                homes.setdefault(remark, []).append(spelt(point))
        failed = [f"{spelt(point)} did not run: {_reason(cause)}" for point, cause in self.failures]
        return failed + [
            remark if len(points) == len(self.reports) else f"{remark} (at {'; '.join(points)})"
            for remark, points in homes.items()
        ]

    def by_backend(self) -> Iterator[tuple[str, list[tuple[Point, list[Report]]]]]:
        """The name of each back end and its device, and its reports at each point."""
        for backend in dict.fromkeys(report.backend for _, reports in self.reports for report in reports):
            own = [(point, [each for each in reports if each.backend == backend]) for point, reports in self.reports]
            yield place_of([report for _, reports in own for report in reports]), own

    def tables(self) -> dict[str, list[dict[str, str]]]:
        """One for each back end. Speed-ups stay within a point, whose values head its first row."""
        tables = {}
        for place, own in self.by_backend():
            rows = [
                {_heading(name): "" if number else str(value) for name, value in point.items()} | row
                for point, reports in own
                for number, row in enumerate(comparison_rows(reports))
            ]
            headings = dict.fromkeys(itertools.chain(*rows))
            tables[place] = [{heading: row.get(heading, ABSENT) for heading in headings} for row in rows]
        return tables

    def records(self) -> list[dict[str, Any]]:
        """Each report's fields, and in a real sweep its `point`. One that failed has one record, with the reason."""
        records = [(point, each.to_dict()) for point, reports in self.reports for each in reports]
        for point, cause in self.failures:
            empty = Report("", device=None, fuse=None, pipeline=None, remarks=[_reason(cause)])
            records.append((point, empty.to_dict() | {"backend": None}))
        records.sort(key=lambda pair: self.points.index(pair[0]))
        return [{"point": dict(point), **record} if point else record for point, record in records]

    def __str__(self) -> str:
        if not self.names:
            return format_comparison(self.reports[0][1])
        sections = [f"{place}\n{table(rows, ['variant'])}" for place, rows in self.tables().items()]
        return "\n\n".join(filter(None, [*sections, "\n".join(map(paragraph, self.remarks))]))


def run_sweep(points: Sequence[Point], run: Callable[[Point, bool], Sequence[Row]]) -> Sweep:
    """`run` is told whether its rows will be the first. If no point runs, the first one's reason is raised."""
    reports: list[tuple[Point, Sequence[Report]]] = []
    failures: list[tuple[Point, Error]] = []
    first: Sequence[Row] = ()
    for point in points:
        try:
            rows = run(point, not first)
        except Error as cause:
            failures.append((point, cause.with_traceback(None)))  # its frames would keep the arrays alive
        except MemoryError:
            failures.append((point, Error("out of memory")))
        else:
            reports.append((point, [dataclasses.replace(row.report, outputs=None) for row in rows]))
            first = first or rows
    if not reports:
        raise failures[0][1]
    return Sweep(reports, failures, points, first)


def spelt(point: Point) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def _heading(name: str) -> str:
    """A dotted name takes two lines. The space keeps an axis that is called `time` from taking that column."""
    return name.replace(".", ".\n") + " "


def _reason(cause: Error) -> str:
    return located(cause.message + (f" ({cause.repair})" if cause.repair else ""), cause.span)
