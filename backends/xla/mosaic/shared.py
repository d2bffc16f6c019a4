"""Lays tiles out in shared memory, and finds which of them the copy engine can move.

The tensor cores want a tile in swizzled blocks of 8 rows. The copy engine can cut an array into such blocks only if
they divide it. Otherwise the tile is kept as *slabs*, each one block wide: the blocks of a slab are just its rows in
order, which the copy engine moves at any length.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Index
from ....ir.types import DType
from ..refusals import Unsupported
from ..trips import Number
from .elements import array_dtype, is_interpreted
from .sides import MATRIX_ROWS, Sides
from .transfers import Transfer

BLOCK_ROWS = 8
WIDEST_SWIZZLE_BYTES = 128
_SWIZZLES_BYTES = (128, 64, 32)
_LONGEST_SIDE = 256  # of a tile for the copy engine
ALIGNMENT_BYTES = 16  # of the rows that it moves

Cuts = Mapping[Index, tuple[Number, int]]  # where a piece starts within its tile, and its length


@dataclass(frozen=True)
class SharedForm:
    dims: tuple[Index, ...]  # in memory order
    shape: tuple[int, ...]
    dtype: DType
    swizzle_bytes: int
    has_slabs: bool = False

    @property
    def block_columns(self) -> int:
        return self.swizzle_bytes // self.dtype.size_bytes

    @property
    def slab_columns(self) -> int:
        return self.block_columns if self.has_slabs else self.shape[1]

    @property
    def slabs(self) -> int:
        return self.shape[1] // self.slab_columns

    def allocation(self, count: int) -> Any:
        """Room for `count` tiles. Slabs are seen in two ways: in blocks, and by the copy engine as rows."""
        shape, dtype = (count, self.slabs, self.shape[0], self.slab_columns), array_dtype(self.dtype)
        swizzle = plgpu.SwizzleTransform(self.swizzle_bytes)
        blocks = plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((BLOCK_ROWS, self.block_columns)), swizzle))
        if not self.has_slabs or is_interpreted():
            return (blocks,)
        return plgpu.RefUnion(blocks, plgpu.SMEM(shape, dtype, transforms=(swizzle,)))


@dataclass(frozen=True)
class InShared:
    """Stands in a `Tile` for an array that is still in shared memory."""

    form: SharedForm
    memory: Any
    slot: Number = 0

    def longest_piece(self, index: Index) -> int:
        return self.form.slab_columns if index is self.form.dims[1] else self.form.shape[0]

    def piece(self, dims: tuple[Index, ...], cuts: Cuts) -> Any:
        """A reference to a part of one slab, with these dimensions."""
        (top, height), (left, width) = (cuts[index] for index in self.form.dims)
        rows = slice(None) if height == self.form.shape[0] else _slice(top, height)
        if self.form.slab_columns % width:
            sides = " by ".join(f"'{index}'" for index in self.form.dims)
            raise Unsupported(f"it cannot transpose this tile of {sides}, as it could with multiples of {MATRIX_ROWS}")
        slab, left = (0, left) if self.form.slabs == 1 else divmod(left, self.form.slab_columns)
        piece = self.memory.at[
            self.slot, slab, rows, slice(None) if width == self.form.slab_columns else _slice(left, width)
        ]
        return piece if dims == self.form.dims else piece.transpose((1, 0))


def _slice(start: Number, length: int) -> Any:
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, length), length)


def operand_form(
    dims: tuple[Index, ...], dtype: DType, sides: Sides, widest_bytes: int = WIDEST_SWIZZLE_BYTES
) -> SharedForm | None:
    """The tensor cores step through a product's depth by the swizzle's width, whichever side of the tile that is."""
    shape = tuple(sides.extents[index] for index in dims)
    fitting = (
        swizzle
        for swizzle in _SWIZZLES_BYTES
        if math.gcd(widest_bytes, math.gcd(*shape) * dtype.size_bytes) % swizzle == 0
    )
    return next((SharedForm(dims, shape, dtype, swizzle) for swizzle in fitting), None)


def bulk_form(transfer: Transfer, sides: Sides, widest_bytes: int = WIDEST_SWIZZLE_BYTES) -> SharedForm | None:
    """The form in which the copy engine can move a tile, if there is one."""
    dtype = transfer.tensor.dtype
    if not (transfer.is_staged and transfer.is_sliced and transfer.is_contiguous):
        return None
    if transfer.pitch * dtype.size_bytes % ALIGNMENT_BYTES or (transfer.is_store and dtype is DType.BOOL):
        return None
    if dtype.size_bytes == 1 and transfer.dims[1] is sides.rows:
        return None  # threads cannot transpose bytes on their way to or from shared memory
    if any(_overhangs_data(transfer, index, sides) for index in transfer.dims):
        return None
    if (form := operand_form(transfer.dims, dtype, sides, widest_bytes)) is None:
        return None
    rows, columns = map(transfer.length, transfer.dims)
    if rows % BLOCK_ROWS == 0 and columns % form.block_columns == 0:
        return form
    splits_rows = transfer.dims[1] is sides.rows and form.block_columns != MATRIX_ROWS
    if splits_rows or form.shape[0] > _LONGEST_SIDE:
        return None
    return SharedForm(form.dims, form.shape, dtype, form.swizzle_bytes, has_slabs=True)


def _overhangs_data(transfer: Transfer, index: Index, sides: Sides) -> bool:
    """Whether a tile's padding lies inside the array, where the copy engine would neither read zeros nor hold back."""
    if index in sides.cut and sides.is_padded(index):
        return True
    return index.axis.size < transfer.length(index) and index.axis.size % sides.extents[index] != 0
