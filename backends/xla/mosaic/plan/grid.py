"""Deals the iterations of a kernel's outermost controller to thread blocks, as its `Grid` says.

They go in *shares*, most of them of one iteration each.
"""

from __future__ import annotations

import enum
import math

from .....ir.errors import Unsupported
from .....ir.schedule import Control, Range
from .....ir.types import LARGEST_SIZE
from .padding import PaddedShapes


class Way(enum.Enum):
    SINGLE = "a share is one tile"
    SLID = "the ragged tile stores over its neighbour, so the same block runs it afterwards"
    PAIRED = "a share has a tile from each end"


class Shares:
    def __init__(self, shapes: PaddedShapes) -> None:
        self.grid, top = shapes.kernel.grid, shapes.kernel.top

        def unslid(each: Range) -> Way:
            return Way.PAIRED if each.index is self.grid.paired else Way.SINGLE

        self.ways = {
            each: Way.SLID if shapes.stores_twice(each) else unslid(each)
            for each in (top.ranges if top.control is Control.PARALLEL else ())
        }
        self.count = math.prod(map(self.along, self.ways))
        self.blocks = -(-self.count // self.grid.coarsening)
        if self.grid.is_persistent:
            self.blocks = min(self.blocks, shapes.target.parallel_units)
        if self.count > LARGEST_SIZE:
            raise Unsupported(f"its grid has {self.count:,} tiles")

    @property
    def are_several_to_a_block(self) -> bool:
        return self.blocks < self.count

    @property
    def is_snaked(self) -> bool:
        """Shares that shrink are dealt out back and forth, so that no block always has the largest."""
        return self.grid.is_persistent and self.grid.is_reversed

    def along(self, each: Range) -> int:
        return {Way.SINGLE: each.trips, Way.SLID: each.trips - 1, Way.PAIRED: -(-each.trips // 2)}[self.ways[each]]
