"""Chooses a tile for each axis, by descending a cost from the smallest tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from ...ir.target import TileRule
from ...ir.types import Axis
from .model import Tiles


def candidates(axis: Axis, rules: Iterable[TileRule], is_reduced: bool) -> list[int]:
    """The tiles worth trying, smallest first: powers of two and the limit, evened out to fill the last tile."""
    rules = list(rules)
    multiple = max((rule.multiple for rule in rules), default=1)
    most = min((rule.most for rule in rules), default=axis.size)
    sizes = set()
    for limit in (*(multiple << doublings for doublings in range(axis.size.bit_length())), most // multiple * multiple):
        if 0 < limit < axis.size and limit <= most:
            trips = -(-axis.size // limit)
            sizes.add(-(-axis.size // (trips * multiple)) * multiple)
    is_regular = axis.size <= most and all(axis.size % rule.whole_multiple == 0 for rule in rules)
    if not sizes or is_regular or (is_reduced and all(axis.size <= rule.reduced_whole for rule in rules)):
        sizes.add(max(axis.size, 1))
    return sorted(sizes)


def descend(choices: Mapping[Axis, list[int]], cost: Callable[[Tiles], tuple[int, float]]) -> dict[Axis, int]:
    """Takes the best of the nearby choices until none is better. A cost is the bytes that do not fit, then the time."""
    axes = list(choices)
    costs: dict[tuple[int, ...], tuple[int, float]] = {}

    def tiles_at(point: tuple[int, ...]) -> dict[Axis, int]:
        return {axis: choices[axis][place] for axis, place in zip(axes, point, strict=True)}

    def cost_at(point: tuple[int, ...]) -> tuple[int, float]:
        if point not in costs:
            costs[point] = cost(tiles_at(point))
        return costs[point]

    point = (0,) * len(axes)
    counts = [len(choices[axis]) for axis in axes]
    while cost_at(best := min([point, *_nearby(point, counts)], key=cost_at)) < cost_at(point):
        point = best
    return tiles_at(point)


def _nearby(point: tuple[int, ...], counts: list[int]) -> Iterator[tuple[int, ...]]:
    """Any other size for one axis; a step for two together; or more of one, by a step or whole, for less of another."""

    def moved(changes: dict[int, int]) -> tuple[int, ...]:
        return tuple(changes.get(axis, place) for axis, place in enumerate(point))

    for axis, count in enumerate(counts):
        yield from (moved({axis: place}) for place in range(count))
    for pair in itertools.combinations(range(len(point)), 2):
        for step in (-1, 1):
            if all(0 <= point[axis] + step < counts[axis] for axis in pair):
                yield moved({axis: point[axis] + step for axis in pair})
    for grown, shrunk in itertools.permutations(range(len(point)), 2):
        if point[grown] + 1 < counts[grown] and point[shrunk] > 0:
            yield moved({grown: point[grown] + 1, shrunk: point[shrunk] - 1})
            steps = counts[grown] - 1 - point[grown]
            yield moved({grown: counts[grown] - 1, shrunk: max(point[shrunk] - steps, 0)})
