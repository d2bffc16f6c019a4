"""Chooses a tile for each axis, by descending a cost from the smallest tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.decisions import Decision, Topic
from ....ir.graph import Nest
from ....ir.target import Role, TileRule
from ....ir.types import Axis
from ...cost.kernel_time import Model, Tiles


class Allowed(NamedTuple):
    sizes: list[int]  # smallest first
    limit: str  # why there is no larger one


@dataclass(frozen=True)
class Choice:
    """The outcome of a search, with what it takes to say why."""

    tiles: Tiles
    allowed: Mapping[Axis, Allowed]
    model_for: Callable[[Tiles], Model]
    link_bytes: int
    finer_seconds: Callable[[Tiles], float] | None = None  # the model that had the last word, if another did

    @property
    def fits(self) -> bool:
        return self.model_for(self.tiles).overflow_bytes(self.tiles) == 0

    @property
    def seconds(self) -> float:
        return self.model_for(self.tiles).seconds(self.tiles)

    def cost(self, tiles: Tiles) -> tuple[int, float]:
        return (model := self.model_for(tiles)).overflow_bytes(tiles), model.seconds(tiles, self.link_bytes)

    def decisions(self, nest: Nest) -> Iterator[Decision]:
        """For each axis that is cut, what speaks against the next smaller tile and the next larger."""
        for axis, (sizes, limit) in self.allowed.items():
            if (tile := self.tiles[axis]) < axis.size:
                place = sizes.index(tile)
                reason = (
                    limit if tile == sizes[-1] else f"at {sizes[place + 1]}, {self._against(axis, sizes[place + 1])}"
                )
                rejected = tuple((str(size), self._against(axis, size)) for size in sizes[:place][-1:])
                choice = f"{axis.name} = {tile} of {axis.size}"
                yield Decision(choice, reason, None, Topic.TILE, axis.name, nest.name, rejected, is_remark=False)

    def _against(self, axis: Axis, size: int) -> str:
        other = {**self.tiles, axis: size}
        if shortage := next(self.model_for(other).shortages(other), None):
            return str(shortage)
        seconds = self.finer_seconds or (lambda tiles: self.model_for(tiles).seconds(tiles, self.link_bytes))
        theirs, ours = seconds(other), seconds(self.tiles)
        if theirs == math.inf:
            return "the chip would have too few units"
        return (
            f"the model predicts {theirs / ours - 1:.1%} more time"
            if ours > 0 and round(theirs / ours, 3) > 1
            else f"the model predicts no {'clear ' * bool(self.finer_seconds)}gain"
        )


def candidates(axis: Axis, by_role: Mapping[Role, TileRule], is_reduced: bool) -> Allowed:
    """The tiles worth trying: powers of two and the limit, evened out to fill the last tile."""
    rules = list(by_role.values())
    multiple = max((rule.multiple for rule in rules), default=1)
    most = min((rule.most for rule in rules), default=axis.size)
    sizes = set[int]()
    for limit in (*(multiple << doublings for doublings in range(axis.size.bit_length())), most // multiple * multiple):
        if 0 < limit < axis.size and limit <= most:
            trips = -(-axis.size // limit)
            steps = {
                multiple,
                *(math.gcd(limit, rule.best_multiple) for rule in rules if rule.best_multiple > multiple),
            }
            sizes.update(-(-axis.size // (trips * step)) * step for step in steps)
    is_regular = axis.size <= most and all(axis.size % rule.whole_multiple == 0 for rule in rules)
    if not sizes or is_regular or (is_reduced and all(axis.size <= rule.reduced_whole for rule in rules)):
        sizes.add(max(axis.size, 1))
    why = f"allows at most {most}" if most < axis.size else f"takes a whole axis only in multiples of {multiple}"
    return Allowed(sorted(sizes), f"the tile rule for {' and '.join(role.value for role in by_role)} {why}")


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
