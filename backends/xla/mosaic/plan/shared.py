"""Lays tiles out in shared memory, and finds which of them the copy engine can move.

The tensor cores want a tile in swizzled blocks of 8 rows. The copy engine can cut an array into such blocks only if
they divide it. Otherwise the tile is kept as *slabs*, each one block wide: the blocks of a slab are just its rows in
order, which the copy engine moves at any length.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .....ir.analysis.transfers import WARP, Transfer
from .....ir.expr import Index
from .....ir.types import DType
from ...targets import CODED
from .padding import MATRIX_ROWS, PaddedShapes

BLOCK_ROWS = 8
WIDEST_SWIZZLE_BYTES = 128
_SWIZZLES_BYTES = (128, 64, 32)
_LONGEST_SIDE = 256  # of a tile for the copy engine


@dataclass(frozen=True)
class SharedForm:
    dims: tuple[Index, ...]  # in memory order
    shape: tuple[int, ...]
    dtype: DType
    swizzle_bytes: int
    has_slabs: bool = False
    pieces: int = 1  # of its rows, each of which the copy engine brings from a page of its own

    @property
    def is_vector(self) -> bool:
        """Then it lies as it does in its array."""
        return len(self.dims) == 1

    @property
    def size_bytes(self) -> int:
        return self.dtype.bytes_for(math.prod(self.shape))

    @property
    def block_columns(self) -> int:
        return self.dtype.elements_in(self.swizzle_bytes)

    @property
    def block_strides(self) -> tuple[int, int]:
        """The bytes from a block to the one below it, and to the one beside it."""
        block_bytes = BLOCK_ROWS * self.swizzle_bytes
        if self.has_slabs:
            return block_bytes, self.shape[0] * self.swizzle_bytes
        return block_bytes * self.shape[1] // self.block_columns, block_bytes

    @property
    def slab_columns(self) -> int:
        return self.block_columns if self.has_slabs else self.shape[-1]

    @property
    def slabs(self) -> int:
        return self.shape[-1] // self.slab_columns


@dataclass(frozen=True)
class Relay:
    """Room in which a warpgroup turns a piece of a tile, so that each warp can then store a run of neighbours."""

    height: int
    width: int  # of a piece
    pitch: int  # a little more, so that the threads of a warp meet different banks
    is_transposed: bool  # whether the array's rows run down the tile


def relay_for(store: Transfer, shapes: PaddedShapes, workers: int) -> Relay | None:
    """In the tensor cores' layout a warp has bits of 8 rows, and would make a request of the cache for each."""
    if not (store.is_staged and store.is_sliced and store.is_contiguous and shapes.rows) or store.tensor.dtype in CODED:
        return None
    (columns,) = (index for index in store.dims if index is not shapes.rows)
    width, is_transposed = math.gcd(shapes.extents[columns], 2 * WARP), store.dims[1] is shapes.rows
    # Mosaic writes whole blocks of a tile at once, and does not check that their rows are aligned.
    pitch = width + max(BLOCK_ROWS, store.tensor.dtype.elements_in(store.alignment_bytes))
    relay = Relay(shapes.extents[shapes.rows] // workers, width, pitch, is_transposed)
    return relay if is_transposed or width >= WARP else None


def operand_form(
    dims: tuple[Index, ...], dtype: DType, shapes: PaddedShapes, widest_bytes: int = WIDEST_SWIZZLE_BYTES
) -> SharedForm | None:
    """The tensor cores step through a product's depth by the swizzle's width, whichever side of the tile that is.

    In 8 bits it is always the last.
    """
    shape = tuple(shapes.extents[index] for index in dims)
    step = shape[-1] if dtype.is_quantised else math.gcd(*shape)
    fitting = (swizzle for swizzle in _SWIZZLES_BYTES if math.gcd(widest_bytes, dtype.bytes_for(step)) % swizzle == 0)
    return next((SharedForm(dims, shape, dtype, swizzle) for swizzle in fitting), None)


def bulk_form(transfer: Transfer, shapes: PaddedShapes, widest_bytes: int = WIDEST_SWIZZLE_BYTES) -> SharedForm | str:
    """The form in which the copy engine can move a tile, or else why it cannot."""
    dtype = transfer.tensor.dtype
    if dtype in CODED:
        return f"does not move {dtype}"
    if not transfer.is_bulk or (transfer.is_store and dtype is DType.BOOL):
        return f"moves only slices whose rows are multiples of {transfer.alignment_bytes} bytes"
    if len(transfer.dims) == 1:
        return _vector_form(transfer, shapes)
    if transfer.dims[1] is shapes.rows and dtype.size_bytes not in ((2, 4) if transfer.is_store else (2,)):
        return f"would leave it transposed, which threads cannot undo for {dtype}"
    is_overhanging = any(_overhangs_data(transfer, index, shapes) for index in transfer.dims)
    if is_overhanging or (form := operand_form(transfer.dims, dtype, shapes, widest_bytes)) is None:
        return "cannot pad a tile of this size"
    # A padded tile starts at multiples of its unpadded size. Only slabs can start at any row.
    down, across = (shapes.tiles[index] if index in shapes.cut else 0 for index in transfer.dims)
    if across % form.block_columns:
        return f"starts a tile only at a multiple of {form.block_columns} columns"
    rows, columns = map(transfer.length, transfer.dims)
    if transfer.page:
        height = math.gcd(transfer.page, down, form.shape[0])
        if height % BLOCK_ROWS or columns % form.block_columns:
            return "cannot cut these pages into such tiles"
        return SharedForm(form.dims, form.shape, dtype, form.swizzle_bytes, pieces=form.shape[0] // height)
    if transfer.is_sliced and math.gcd(rows, down) % BLOCK_ROWS == 0 and columns % form.block_columns == 0:
        return form
    splits_rows = transfer.dims[1] is shapes.rows and form.block_columns != MATRIX_ROWS
    if splits_rows or form.shape[0] > _LONGEST_SIDE:
        return "cannot cut an array of this size into such tiles"
    return SharedForm(form.dims, form.shape, dtype, form.swizzle_bytes, has_slabs=True)


def _vector_form(transfer: Transfer, shapes: PaddedShapes) -> SharedForm | str:
    (index,), dtype = transfer.dims, transfer.tensor.dtype
    length = shapes.extents[index]
    is_even = length == shapes.tiles[index] <= _LONGEST_SIDE and length * dtype.size_bytes % WIDEST_SWIZZLE_BYTES == 0
    if not is_even or dtype is not DType.F32 or shapes.rows in (None, index):
        return "moves a vector only if it is whole lines of f32, along the columns"
    return SharedForm(transfer.dims, (length,), dtype, swizzle_bytes=0)


def _overhangs_data(transfer: Transfer, index: Index, shapes: PaddedShapes) -> bool:
    """Whether padding that must be 0, or stay unstored, lies inside the array, where the copy engine would move it."""
    products = (*shapes.products, *shapes.crossing.values())
    is_summed = any(transfer.ref in dot.args and index in dot.over for dot in products)
    if not (transfer.is_store or is_summed):
        return False  # threads mask what they reduce or store
    if index in shapes.cut and shapes.is_padded(index):
        return True
    return index.axis.size < transfer.length(index) and index.axis.size % shapes.extents[index] != 0
