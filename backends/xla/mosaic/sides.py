"""The sides of a kernel's tiles: which index is the rows, and how long each side is on the chip.

A tile in registers takes one of two forms. If none has more than one dimension, a single warpgroup spreads each over
its 128 threads, and a cluster of blocks shares a very long one. Otherwise the two-dimensional tiles share one index,
the *rows*, and take the tensor cores' layout. A side that the hardware does not take as it is gets padded on the chip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp

from ....ir.expr import Dot, Expr, Index, Reduce, Ref, free_in
from ....ir.schedule import Controller, Kernel, Range, Store, extents_under
from ....ir.walk import postorder
from ...evaluator import Window
from ..refusals import Unsupported
from ..targets import HOPPER
from ..trips import Number, window
from .transfers import Transfer, transfers_of

THREADS = 128  # in a warpgroup
MATRIX_ROWS = 64  # of one tensor-core instruction
_LONGEST_RUN = 8  # of neighbours that a thread moves in one access


class Sides:
    def __init__(self, kernel: Kernel) -> None:
        self.tiles = _tiles(kernel)
        self.cut = {each.index for loop in kernel.controllers for each in loop.ranges if each.trips > 1}
        self.transfers = list(transfers_of(kernel, self.tiles))
        values = [*postorder(value for stage in kernel.stages for value in stage.values), *kernel.buffers]
        self.products = [node for node in values if isinstance(node, Dot) and self.uses_tensor_cores(node)]
        self.rows = self._rows(values)

        # The copy engine reads zeros past the end of an array. Threads cannot, so without it a ragged tile slides back.
        self._overhangs = bool(self.products) or any(each.is_staged for each in self.transfers)
        lanes = () if self.rows else self.tiles.items()
        self.spread = {index for index, tile in lanes if HOPPER.local.units_for(tile) > 1}
        self.blocks = max((HOPPER.local.units_for(self.tiles[index]) for index in self.spread), default=1)
        self.extents = {index: self._padded(index, tile) for index, tile in self.tiles.items()}

    def wide(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(index for index in indices if self.tiles[index] > 1)

    def span(self, node: Expr) -> tuple[Index, ...]:
        """The dimensions of the largest tile that threads hold while they compute a node."""
        is_summed = isinstance(node, Reduce) or (isinstance(node, Dot) and not self.uses_tensor_cores(node))
        return self.wide(free_in([*node.args, *getattr(node, "over", ())]) if is_summed else node.free)

    def uses_tensor_cores(self, dot: Dot) -> bool:
        """A product whose operands span no more than two dimensions between them is a multiplication and a sum."""
        return len(self.wide(free_in([*dot.args, *dot.over]))) > 2

    def operands(self, dot: Dot) -> tuple[Ref, Ref]:
        """The one with the rows, then the one that the tensor cores must find in shared memory."""
        left, right = sorted(dot.args, key=lambda arg: self.rows not in arg.free)
        if not (isinstance(left, Ref) and isinstance(right, Ref)):
            raise Unsupported("the operands of a product are not buffers")
        return left, right

    def pad(self, index: Index, multiple: int) -> None:
        self.extents[index] = _round_up(self.extents[index], multiple)

    def is_padded(self, index: Index) -> bool:
        return self.extents[index] > self.tiles[index]

    def slides(self, each: Range) -> bool:
        return each.is_ragged and not self._overhangs and not self.is_padded(each.index)

    def whole(self, index: Index) -> Window:
        """The window of an index that no loop has set."""
        is_short = index not in self.cut and self.is_padded(index)
        return Window(0, self.extents[index], valid_stop=index.axis.size if is_short else None)

    def window(self, each: Range, number: Number, may_be_ragged: bool) -> Window:
        index, size = each.index, each.index.axis.size
        if index not in self.cut:
            return self.whole(index)
        if self.slides(each):
            return window(each, number, is_masked=may_be_ragged)
        start = number * each.tile
        if self.is_padded(index):
            return Window(start, self.extents[index], valid_stop=jnp.minimum(start + each.tile, size))
        return Window(start, each.tile, valid_stop=size if each.is_ragged and may_be_ragged else None)

    def _padded(self, index: Index, tile: int) -> int:
        if tile == 1:
            return 1
        if index in self.spread:
            return _round_up(tile, self.blocks * THREADS * math.gcd(tile, _LONGEST_RUN))
        if self.rows is None or index is self.rows:
            return _round_up(tile, MATRIX_ROWS if self.rows else THREADS)
        if not self._overhangs:
            return _round_up(tile, 8)
        # A product sums 16 positions at a time. Going on to 32 halves the number of slabs in shared memory.
        return _round_up(tile, 16 if tile < 16 or tile % 16 == 0 else 32)

    def _rows(self, values: Sequence[Expr]) -> Index | None:
        matrices = [dims for dims in map(self.span, self.products or values) if len(dims) > 1]
        if not matrices:
            return None
        common = [index for index in matrices[0] if all(index in dims for dims in matrices)]
        for dims in sorted(matrices, key=len, reverse=True):
            require_rows(dims, next(iter(common), None))
        reduced = {index for node in values if isinstance(node, Reduce | Dot) for index in node.over}
        return max(common, key=lambda index: (index not in reduced, *self._merit(index, self.transfers)))

    def _merit(self, index: Index, transfers: Sequence[Transfer]) -> tuple[bool, ...]:
        """As the rows: they fill the warpgroups, computed operands have them, and they are not contiguous."""
        loaded = {each.ref for each in transfers if not each.is_store}
        matrices = [each for each in transfers if len(each.dims) == 2]
        # Threads can transpose only 16-bit elements on their way out of shared memory.
        rigid = [each for each in matrices if each.is_staged and each.tensor.dtype.size_bytes != 2]
        return (
            self.tiles[index] <= 3 * MATRIX_ROWS,
            all(index is not each.dims[-1] for each in rigid if not each.is_store),
            all(index in arg.free or arg in loaded for dot in self.products for arg in dot.args),
            all(index is not each.dims[-1] for each in matrices if each.is_store) or self.tiles[index] > MATRIX_ROWS,
            self.tiles[index] % MATRIX_ROWS == 0,
            all(index is not each.dims[-1] for each in matrices if each.is_store),
            all(index is not each.dims[-1] for each in matrices),
        )


def require_rows(dims: tuple[Index, ...], rows: Index | None) -> None:
    """Refuses a tile that threads cannot hold."""
    if len(dims) > 2:
        raise Unsupported("it has a tile of more than two dimensions")
    if len(dims) == 2 and rows not in dims:
        raise Unsupported("its two-dimensional tiles have no index in common")


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _tiles(kernel: Kernel) -> Mapping[Index, int]:
    """The tile along each index, which must be the same wherever the index appears."""
    tiles: dict[Index, int] = {}
    for node, around in kernel.walk():
        if isinstance(node, Controller):
            bound, indices = extents_under((*around, node)), [each.index for each in node.ranges]
            indices += [index for buffer in (*node.states, *node.buffers) for index in buffer.ref.indices]
        else:
            bound, values = extents_under(around), list(postorder(node.values))
            indices = [index for value in values for index in (*value.free, *getattr(value, "over", ()))]
            indices += [index for each in node.statements if isinstance(each, Store) for index in each.indices]
        for index in indices:
            if tiles.setdefault(index, tile := bound.get(index, index.axis.size)) != tile:
                raise Unsupported(f"it cuts '{index}' into tiles of two different sizes")
    return tiles
