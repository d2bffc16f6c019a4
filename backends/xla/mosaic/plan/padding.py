"""How long each side of a tile is on the chip. One that the hardware does not take as it is gets padded.

A tile in registers takes one of two forms. If none has more than one side, a single warpgroup spreads each over its
128 threads, and a cluster of blocks shares a very long one. Otherwise they take the tensor cores' layout.
"""

from __future__ import annotations

import math

from .....ir.analysis.tile_shapes import TileShapes, padded_side
from .....ir.expr import Index
from .....ir.schedule import Kernel, Range
from .....ir.target import Target

THREADS = 128  # in a warpgroup
MATRIX_ROWS = 64  # of one tensor-core instruction
_LONGEST_RUN = 8  # of neighbours that a thread moves in one access


class PaddedShapes(TileShapes):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        # The copy engine reads zeros past the end of an array. Threads cannot, so without it a ragged tile slides back.
        self._overhangs = bool(self.products) or any(each.is_staged for each in self.transfers)
        self.blocks = max((target.local.units_for(self.tiles[index]) for index in self.spread), default=1)
        self.extents = {index: self._padded(index, tile) for index, tile in self.tiles.items()}

    def pad(self, index: Index, multiple: int) -> None:
        self.extents[index] = _round_up(self.extents[index], multiple)

    def is_padded(self, index: Index) -> bool:
        return self.extents[index] > self.tiles[index]

    def slides(self, each: Range) -> bool:
        return each.is_ragged and not self._overhangs and not self.is_padded(each.index)

    def stores_twice(self, each: Range) -> bool:
        """Whether it slides, and stores over its neighbour. After a sweep a mask costs less than waiting for that."""
        is_masked = each in self.kernel.top.ranges and any(loop.states for loop in self.kernel.controllers[1:])
        is_masked |= any(loop.states and each in loop.ranges for loop in self.kernel.controllers)  # as under a scan
        return self.slides(each) and not is_masked

    def may_overhang(self, index: Index) -> bool:
        """Whether some tile reaches past the positions that count."""
        return self.is_padded(index) or (self._overhangs and index.axis.size % self.tiles[index] != 0)

    def _padded(self, index: Index, tile: int) -> int:
        if tile == 1:
            return 1
        if index in self.spread:
            return _round_up(tile, self.blocks * THREADS * math.gcd(tile, _LONGEST_RUN))
        if self.rows is None or index is self.rows:
            return _round_up(tile, MATRIX_ROWS if self.rows else THREADS)
        return padded_side(tile) if self._overhangs else _round_up(tile, 8)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
