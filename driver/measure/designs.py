"""The chips that a sweep has tried, and those among them that no other beats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..output.layout import JOULES, count, scaled
from .report import Report

Point = Mapping[str, bool | int | float | str]  # the value of each name that is swept

COSTS = {"area": "mm²", "energy": "J"}
FRONTS = "on the front\nagainst"  # the heading of a column


@dataclass(frozen=True, eq=False)
class Design:
    point: Point
    cycles: int
    costs: dict[str, float]  # without the area, if the chip's file gives none


def designs_in(results: Sequence[tuple[Point, Sequence[Report]]]) -> list[Design]:
    """Each point's last simulated row, which has every pass switched on. A point where that did not run has none."""
    found = []
    for point, reports in results:
        for report in [each for each in reports if each.cycles is not None or each.device is None][-1:]:
            costs = {"area": report.area_mm2, "energy": report.energy_joules}
            if report.cycles is not None:
                found.append(Design(point, report.cycles, {k: cost for k, cost in costs.items() if cost is not None}))
    return found


def front(designs: Sequence[Design], cost: str) -> list[Design]:
    """The Pareto front of cycles and one cost, cheapest first. No other is as good in both, and better in one."""
    best: list[Design] = []
    for each in sorted((each for each in designs if cost in each.costs), key=lambda e: (e.costs[cost], e.cycles)):
        is_tie = best and (each.cycles, each.costs[cost]) == (best[-1].cycles, best[-1].costs[cost])
        best += [each] if not best or is_tie or each.cycles < best[-1].cycles else []
    return best


def fronts_of(designs: Sequence[Design]) -> dict[Design, list[str]]:
    """The costs on whose fronts each lies."""
    fronts = {cost: set(front(designs, cost)) for cost in COSTS}
    return {each: [cost for cost in COSTS if each in fronts[cost]] for each in designs}


def design_rows(designs: Sequence[Design]) -> list[dict[str, str]]:
    return [
        {
            **{heading(name): str(value) for name, value in each.point.items()},
            "cycles": count(each.cycles),
            **({"area,\nmm²": f"{each.costs['area']:,.1f}"} if "area" in each.costs else {}),
            "energy": scaled(each.costs["energy"], JOULES),
            FRONTS: ", ".join(costs),
        }
        for each, costs in fronts_of(designs).items()
    ]


def heading(name: str) -> str:
    """A dotted name takes two lines. The space keeps an axis that is called `time` from taking that column."""
    return name.replace(".", ".\n") + " "
