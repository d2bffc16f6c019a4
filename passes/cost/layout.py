"""How a block's threads would share tiles of some sizes. A back end's plan settles this by the same rules."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...ir.analysis.tile_shapes import padded_side
from ...ir.target import Role, Target
from ...ir.types import Axis
from .accesses import PATCH, Access
from .kernel_time import Tiles

THREADS = 128  # of a warpgroup


@dataclass(frozen=True)
class Layout:
    tiles: Tiles
    rows: Axis | None  # of its two-sided tiles, if it has any
    warpgroups: int
    cluster: int  # the blocks that share a very long tile
    extents: Mapping[Axis, int]  # of the sides, with their padding
    held: int  # the neighbours that lie in one of a thread's registers
    overhangs: bool  # whether the last tile hangs over an array's edge, and so needs a mask

    @property
    def threads(self) -> int:
        return THREADS * self.warpgroups * self.cluster

    def is_masked(self, axis: Axis) -> bool:
        return self.extents[axis] > self.tiles[axis] or (self.overhangs and axis.size % self.tiles[axis] > 0)


def of_two_sides(tiles: Tiles, rows: Axis, warpgroups: int, overhangs: bool, target: Target) -> Layout:
    """In the tensor cores' layout."""
    height = target.rule(Role.ROWS).multiple
    groups = -(-tiles[rows] // height)
    extents = {axis: padded_side(tile) if overhangs else -(-tile // PATCH) * PATCH for axis, tile in tiles.items()}
    return Layout(tiles, rows, warpgroups, 1, extents | {rows: groups * height}, 2, overhangs)


def of_lanes(tiles: Tiles, longest: int, accesses: Collection[Access], target: Target) -> Layout:
    cluster, extents = target.local.units_for(longest), {a: -(-tile // THREADS) * THREADS for a, tile in tiles.items()}
    return Layout(tiles, None, 1, cluster, extents, _held(tiles, THREADS * cluster, accesses, target), overhangs=False)


def _held(tiles: Tiles, threads: int, accesses: Collection[Access], target: Target) -> int:
    """As many as one instruction can move of every slice; but one, if most data lies at a stride or an offset."""
    runs = {each: each.run(tiles) for each in accesses if each.sides(tiles)}
    slices = [each for each in runs if each.is_slice(tiles)]
    strided = [each for each, run in runs.items() if run == 1 and each not in slices]
    if sum(each.place.tensor.size_bytes for each in strided) > sum(each.place.tensor.size_bytes for each in slices):
        return 1
    widest = max((each.place.tensor.dtype.bytes_for(1) for each, run in runs.items() if run > 1), default=4)
    shares = (-(-tiles[each.sides(tiles)[0].axis] // threads) for each in runs)
    return math.gcd(target.staging.row_alignment_bytes // widest, *shares, *map(runs.__getitem__, slices))
