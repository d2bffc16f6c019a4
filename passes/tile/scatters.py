"""Tiles a scatter: one loop stores the base, unless that is in place, and then another combines the updates into it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from ...ir.graph import Nest
from ...ir.schedule import Control, Controller, Kernel

# Tiles the updates of a scatter or an ordinary nest, given tiles that it must use, and names that it must not.
TileNest = Callable[[Nest, Mapping[str, int], tuple[str, ...]], Kernel]


def tile_scatter(nest: Nest, tile_nest: TileNest) -> Kernel:
    scatter = nest.scatter
    assert scatter
    # Row-major order survives tiling only if the looped axes outside the last go one position at a time.
    looped = [index for index in scatter.indices if index not in scatter.positions]
    fixed = {index.axis.name: 1 for index in looped[:-1]} if scatter.op == "replace" else {}
    if scatter.overwrites:
        return dataclasses.replace(tile_nest(nest, fixed, ()), overwrites=scatter.overwrites)
    start = tile_nest(Nest(nest.name, nest.definitions[-1:]), {}, ())
    updates = tile_nest(nest, fixed, (*(ref.name for ref in start.buffers), *(stage.name for stage in start.stages)))
    return dataclasses.replace(updates, top=Controller(Control.SEQUENTIAL, (), (), (), (start.top, updates.top)))
