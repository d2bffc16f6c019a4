"""Makes a grid persistent, so that a unit's loader fetches the next iteration's tiles while the last one finishes.

before:  parallel head, seq by 128                              a block for each iteration, which starts with no tiles
after:   grid persistent, pair seq;  parallel head, seq by 128  a block for each unit, which takes iterations in turn
The work is then dealt out in advance, so it must be even. Under a mask it grows along an index. Either a tile from each
end of that index make a pair, or the tiles of several heads go out longest first, back and forth over the units.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...ir.analysis.counts import trips_by_tile
from ...ir.analysis.tile_shapes import TileShapes, shapes_of
from ...ir.decisions import Decision, on_order
from ...ir.expr import Const, Expr
from ...ir.schedule import Control, Grid, Kernel, Range, coupled_by
from ...ir.target import Target
from ..cost import MODEL_ERROR

_MOST_DEALT = 2**14  # tiles in a trial; so many come out even


class _Deal(NamedTuple):
    grid: Grid
    words: str
    occupancy: float  # of the units, until the last is done


def persistent(kernel: Kernel, target: Target) -> tuple[Kernel, list[Decision]]:
    top, grid, units = kernel.top, kernel.grid, target.parallel_units
    is_open = top.control is Control.PARALLEL and not (grid.paired or grid.coarsening > 1 or grid.is_library)
    shapes = shapes_of(kernel, target) if is_open and top.trips > units else None
    # With one worker for all the rows, several blocks fit a unit, and the hardware overlaps those.
    if not (
        shapes and any(each.is_ahead for each in shapes.bulk_loads.values()) and shapes.row_workers(shapes.values) > 1
    ):
        return kernel, []

    def refused(why: str) -> tuple[Kernel, list[Decision]]:
        choice, reason = "each tile has a block of its own", "the hardware then evens the work out"
        return kernel, [on_order(kernel.name, choice, reason, ("a persistent grid", why))]

    if kernel.accumulates:
        return refused("its blocks would keep in step, and all add to one tile at a time")
    if kernel.skips_by_data and (kernel.lists or not all(map(_is_all_or_nothing, kernel.skipping_bounds))):
        return refused("how much work a tile has is known only at run time")
    grid = dataclasses.replace(grid, is_persistent=True, is_reversed=False)
    decisions = [on_order(kernel.name, "the grid is persistent", "a unit's loader then runs on into its next tile")]
    if coupled := [each for each in top.ranges if each.index in coupled_by(kernel.skipping_bounds) and each.trips > 1]:
        deals = list(_deals(shapes, grid, coupled[-1]))
        best = max(deals, key=lambda each: round(each.occupancy, 2))
        if best.occupancy * MODEL_ERROR < 1:
            return refused(f"it would keep only {best.occupancy:.0%} of the units busy")
        rejected = [(each.words, f"{each.occupancy:.0%} would be") for each in deals[:2] if each is not best][:1]
        decisions.append(on_order(kernel.name, best.words, f"{best.occupancy:.0%} of the units stay busy", *rejected))
        grid = best.grid
    return dataclasses.replace(kernel, grid=grid), decisions


def _is_all_or_nothing(bound: Expr) -> bool:
    """As where a block of tokens may be empty. Dealt out in turn, such tiles still come out even."""
    return isinstance(bound, Const) or (bound.args[2:] == (Const(0),) and isinstance(bound.args[1], Const))


def _deals(shapes: TileShapes, grid: Grid, along: Range) -> Iterator[_Deal]:
    kernel, units = shapes.kernel, shapes.target.parallel_units
    masked = [each for loop in kernel.controllers[1:] for each in loop.ranges if each.visited]
    is_known = all(coupled_by(each.skipping_bounds) <= {along.index} for each in masked)
    work = np.ones(along.trips) + sum(trips_by_tile(each, along) for each in masked if is_known)
    copies = min(kernel.top.trips, _MOST_DEALT) // along.trips or 1

    pairs = (work + work[::-1])[: -(-along.trips // 2)]
    pairs[-1] /= 1 + along.trips % 2  # the middle tile is alone
    words = f"a tile from each end of '{along.index}' go together"
    yield _Deal(dataclasses.replace(grid, paired=along.index), words, _occupancy(np.tile(pairs, copies), units))

    *others, last = (each for each in kernel.top.ranges if each.trips > 1)
    if is_known and others and last is along and grid.swizzle == 1:
        outer = others[-1]
        for height in range(_tallest_band(shapes, outer), 1, -1):
            bands = [np.repeat(work, min(height, outer.trips - top)) for top in range(0, outer.trips, height)]
            shares = np.tile(np.concatenate(bands), copies // outer.trips or 1)[::-1]
            words = f"the longest tiles of {height} positions of '{outer.index}' go first, back and forth"
            snaked = dataclasses.replace(grid, is_reversed=True, swizzle=height)
            yield _Deal(snaked, words, _occupancy(shares, units, is_snaked=True))


def _tallest_band(shapes: TileShapes, outer: Range) -> int:
    """What its sweeps read must stay in the half of the cache that a unit is near."""
    assert shapes.target.ordering
    gridded = {each.index for each in shapes.kernel.top.ranges}
    swept = (each for each in shapes.bulk_loads.values() if gridded.isdisjoint(each.dims))
    size = sum(each.tensor.dtype.bytes_for(math.prod(index.axis.size for index in each.dims)) for each in swept)
    return min(shapes.target.ordering.cache_bytes // 2 // max(size, 1), outer.trips, shapes.target.parallel_units)


def _occupancy(shares: Any, units: int, is_snaked: bool = False) -> float:
    turns = np.pad(shares, (0, -len(shares) % units)).reshape(-1, units)
    if is_snaked:
        turns[1::2] = turns[1::2, ::-1].copy()
    return float(turns.sum() / units / turns.sum(axis=0).max())
