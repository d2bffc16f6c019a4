"""On a spatial chip, tries the neighbours of a choice of tiles with the units that their stages would really get.

The first search sees the chip as one engine at its peak rates. It cannot see that a tile leaves units idle, that small
tiles let several copies of the pipeline run, or how long a pipeline of slow stages takes to fill.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from ....ir.schedule import Kernel
from ....ir.target import Target
from ....ir.types import Axis
from ...cost.fabric_time import FABRIC_ERROR, fabric_seconds
from ...cost.kernel_time import MODEL_ERROR, Tiles
from ...cost.roofline import floor_of
from . import Choice, descend

Point = tuple[int, ...]  # the place of each axis's tile among those that are allowed


def refined(choice: Choice, swept: Iterable[Axis], kernel_for: Callable[[Tiles], Kernel], target: Target) -> Choice:
    sizes = {axis: each.sizes for axis, each in choice.allowed.items()}

    def tiles_at(point: Point) -> dict[Axis, int]:
        return {axis: sizes[axis][place] for axis, place in zip(sizes, point, strict=True)}

    @functools.cache
    def seconds(point: Point) -> float:
        return fabric_seconds(kernel_for(tiles_at(point)), target) + target.launch_seconds

    def fits(point: Point) -> bool:
        return not choice.model_for(tiles := tiles_at(point)).overflow_bytes(tiles)

    def point_of(tiles: Tiles) -> Point:
        return tuple(sizes[axis].index(tiles[axis]) for axis in sizes)

    def with_whole(axis: Axis) -> Point:
        """It may need room that the others must give up, which the first model knows well enough."""
        return point_of(descend({**sizes, axis: sizes[axis][-1:]}, choice.cost))

    best = point_of(choice.tiles)
    if seconds(best) <= MODEL_ERROR * (floor_of(kernel_for(choice.tiles), target).seconds + target.launch_seconds):
        return choice
    whole = [with_whole(axis) for axis in swept if choice.tiles[axis] != sizes[axis][-1]]
    while True:
        nearby = [each for each in (*_neighbours(best, sizes), *whole) if fits(each)]
        if not (better := [each for each in nearby if FABRIC_ERROR * seconds(each) < seconds(best)]):
            return dataclasses.replace(choice, tiles=tiles_at(best), finer_seconds=lambda each: seconds(point_of(each)))
        # Of those that the model cannot tell apart, the largest tiles fire least often.
        alike = (each for each in better if seconds(each) <= FABRIC_ERROR * min(map(seconds, better)))
        best = max(alike, key=lambda each: math.prod(tiles_at(each).values()))


def _neighbours(point: Point, sizes: Mapping[Axis, list[int]]) -> Iterator[Point]:
    for axis, count in enumerate(map(len, sizes.values())):
        places = (place for place in (point[axis] - 2, point[axis] - 1, point[axis] + 1) if 0 <= place < count)
        yield from ((*point[:axis], place, *point[axis + 1 :]) for place in places)
