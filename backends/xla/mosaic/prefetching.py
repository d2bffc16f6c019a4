"""Asks the L2 for a block's next rows. One that takes turns would otherwise have nothing in flight while it computes.

That pays in a short kernel, which is bound by latency. A long one already fills the bus, and measures a tenth slower.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jax.experimental import pallas as pl

from ....ir.expr import Ref
from ....ir.walk import refs_in
from ...evaluator import Array, Tile
from . import memory
from .registers import Registers

if TYPE_CHECKING:
    from .workers import Block

_L2_BYTES = 50 * 10**6


def prefetch(block: Block, known: Mapping[Ref, Tile], share: Array) -> None:
    """`known` holds the scalars that addresses may use."""
    plan, grid = block.plan, block.grid
    if not (plan.common and grid.has_turns):
        return
    own = {buffer.ref for buffer in plan.top.buffers}.difference(*(stage.produces for stage in plan.common))
    loads = [each for ref, each in plan.loads.items() if ref in own and set(refs_in(each.positions)) <= known.keys()]
    share_bytes = sum(
        each.ref.stored.size_bytes * math.prod(map(plan.sides.tiles.__getitem__, each.dims)) for each in loads
    )

    def ask() -> None:
        windows = {each.index: plan.sides.window(each, tile, True) for each, tile in grid.first_tiles(share).items()}
        for load in loads:
            memory.prefetch(block.arrays[load.tensor], load, Registers(plan, windows, dict(known)))

    if share_bytes * grid.shares <= _L2_BYTES:
        pl.when(share < grid.shares)(ask)
