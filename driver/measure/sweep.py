"""A sweep: a comparison at each of several points, where one that fails does not cost the others."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...ir.errors import Error, located
from ..output.display import comparison_rows, format_comparison, place_of
from ..output.layout import ABSENT, counted, paragraph, table
from .comparison import Row
from .designs import FRONTS, Design, Point, design_rows, designs_in, fronts_of, heading
from .report import Report

Outcome = Sequence[Report] | Error  # of one point


@dataclass(frozen=True)
class Sweep:
    """A plain comparison is a sweep of one point, with no names."""

    reports: Sequence[tuple[Point, Sequence[Report]]]  # of each point that ran
    failures: Sequence[tuple[Point, Error]]
    points: Sequence[Point]  # all of them, in order
    first: Sequence[Row]  # the rows of the first point that ran, with all that pictures need
    of_chips: bool = False  # whether it varies the chip
    of_workload: Sequence[str] = ()  # the swept sizes and constants
    too_large: Sequence[Point] = ()  # those that were left out for their area

    @functools.cached_property
    def designs(self) -> list[Design]:
        return designs_in(self.reports, self.of_workload) if self.of_chips else []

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
        failed += [f"left out for their area: {counted(len(self.too_large), 'point')}"] * bool(self.too_large)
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
                {heading(name): "" if number else str(value) for name, value in point.items()} | row
                for point, reports in own
                for number, row in enumerate(comparison_rows(reports))
            ]
            columns = dict.fromkeys(itertools.chain(*rows))
            tables[place] = [{column: row.get(column, ABSENT) for column in columns} for row in rows]
        if self.designs:
            tables["designs, with every pass on"] = design_rows(self.designs)
        return tables

    def records(self) -> list[dict[str, Any]]:
        """Each report's fields, and in a real sweep its `point`. One that failed has one record, with the reason."""
        records = [(point, each.to_dict()) for point, reports in self.reports for each in reports]
        for point, cause in self.failures:
            empty = Report("", device=None, fuse=None, pipeline=None, remarks=[_reason(cause)])
            records.append((point, empty.to_dict() | {"backend": None}))
        records.sort(key=lambda pair: self.points.index(pair[0]))
        fronts = {spelt(each.point): costs for each, costs in fronts_of(self.designs).items()}
        for point, record in records if self.of_chips else ():
            record["pareto_fronts"] = fronts.get(spelt(point), [])
        return [{"point": dict(point), **record} if point else record for point, record in records]

    def __str__(self) -> str:
        if not self.names:
            return format_comparison(self.reports[0][1])
        sections = [f"{place}\n{table(rows, ['variant', FRONTS])}" for place, rows in self.tables().items()]
        sections.insert(len(sections) - bool(self.designs), "\n".join(map(paragraph, self.remarks)))
        return "\n\n".join(filter(None, sections))


def run_sweep(
    points: Sequence[Point],
    run: Callable[[Point], Sequence[Row]],
    run_rest: Callable[[Sequence[Point], Sequence[Row]], Iterable[Outcome]],
) -> Sweep:
    """`run` is used until a point has run, whose rows are kept whole. If none does, the first reason is raised."""
    outcomes: list[Outcome] = []
    first: Sequence[Row] = ()

    def run_first(point: Point) -> Sequence[Row]:
        nonlocal first
        return (first := run(point))

    while not first and len(outcomes) < len(points):
        outcomes.append(outcome_of(functools.partial(run_first, points[len(outcomes)])))
    outcomes += run_rest(points[len(outcomes) :], first)
    pairs = list(zip(points, outcomes, strict=True))
    failures = [(point, each) for point, each in pairs if isinstance(each, Error)]
    if not first:
        raise failures[0][1]
    return Sweep([(point, each) for point, each in pairs if not isinstance(each, Error)], failures, points, first)


def outcome_of(run: Callable[[], Sequence[Row]]) -> Outcome:
    try:
        return [dataclasses.replace(row.report, outputs=None) for row in run()]
    except Error as cause:
        return cause.with_traceback(None)  # its frames would keep the arrays alive
    except MemoryError:
        return Error("out of memory")


def spelt(point: Point) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def _reason(cause: Error) -> str:
    return located(cause.message + (f" ({cause.repair})" if cause.repair else ""), cause.span)
