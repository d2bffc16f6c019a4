"""The chips that a sweep has tried, and those among them that no other beats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..output.layout import JOULES, SECONDS, count, scaled
from .report import Report

Point = Mapping[str, bool | int | float | str]  # the value of each name that is swept

COSTS = {"area": "mm²", "energy": "J"}
FRONTS = "on the front\nagainst"  # the heading of a column


@dataclass(frozen=True, eq=False)
class Design:
    point: Point
    workload: tuple[object, ...]  # the values of the swept sizes and constants; only like is compared with like
    cycles: int
    seconds: float
    costs: dict[str, float]  # without the area, if the chip's file gives none


def designs_in(results: Sequence[tuple[Point, Sequence[Report]]], of_workload: Sequence[str]) -> list[Design]:
    """Each point's last simulated row, which has every pass switched on. A point where that did not run has none."""
    found = []
    for point, reports in results:
        for report in [each for each in reports if each.cycles is not None or each.device is None][-1:]:
            costs = {"area": report.area_mm2, "energy": report.energy_joules}
            if report.cycles is not None and report.seconds is not None:
                known = {name: cost for name, cost in costs.items() if cost is not None}
                workload = tuple(point[name] for name in of_workload)
                found.append(Design(point, workload, report.cycles, report.seconds, known))
    return found


def fronts(designs: Sequence[Design], cost: str) -> list[list[Design]]:
    """For each workload, the Pareto front of time and one cost, cheapest first."""
    found: dict[tuple[object, ...], list[Design]] = {}
    for each in sorted((each for each in designs if cost in each.costs), key=lambda e: (e.costs[cost], e.seconds)):
        best = found.setdefault(each.workload, [])
        is_tie = best and (each.seconds, each.costs[cost]) == (best[-1].seconds, best[-1].costs[cost])
        best += [each] if not best or is_tie or each.seconds < best[-1].seconds else []
    return list(found.values())


def differ_in_clock(designs: Sequence[Design]) -> bool:
    """Their cycles then do not say which is faster."""
    return any("clock_ghz" in each.point for each in designs)


def fronts_of(designs: Sequence[Design]) -> dict[Design, list[str]]:
    """The costs on whose fronts each lies."""
    best = {cost: {each for front in fronts(designs, cost) for each in front} for cost in COSTS}
    return {each: [cost for cost in COSTS if each in best[cost]] for each in designs}


def design_rows(designs: Sequence[Design]) -> list[dict[str, str]]:
    has_time = differ_in_clock(designs)
    return [
        {
            **{heading(name): str(value) for name, value in each.point.items()},
            "cycles": count(each.cycles),
            **({"time": scaled(each.seconds, SECONDS)} if has_time else {}),
            **({"area,\nmm²": f"{each.costs['area']:,.1f}"} if "area" in each.costs else {}),
            "energy": scaled(each.costs["energy"], JOULES),
            FRONTS: ", ".join(costs),
        }
        for each, costs in fronts_of(designs).items()
    ]


def heading(name: str) -> str:
    """A dotted name takes two lines. The space keeps an axis that is called `time` from taking that column."""
    return name.replace(".", ".\n") + " "
