"""Which part of each tile a warpgroup holds, and how that lies in its registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.expr import Index, Read, Ref
from .....ir.schedule import Range
from .....ir.types import Axis, DType
from ....evaluator import Array, Tile, Window
from ...common.quantised import from_format, quantised_float, to_format
from ...common.stages import JaxEvaluator
from ...common.trips import Number, window
from ...targets import CODED
from ..plan import Plan
from ..plan.padding import MATRIX_ROWS, PaddedShapes
from .cluster import Cluster
from .shared import Cuts, InShared


class Layouts(JaxEvaluator):
    """It covers the whole of the block's tiles, until `narrow` or `join` gives it a share of them."""

    def __init__(self, plan: Plan, windows: Mapping[Index, Window], refs: Mapping[Ref, Tile], interior: bool) -> None:
        super().__init__(windows, refs, interior)
        self.plan = plan
        self.rows = plan.shapes.rows
        self.offset: Number = 0  # of its first row in the block's tiles
        self.cluster: Cluster | None = None

    def narrow(self, rows: Index, share: Number, height: int) -> None:
        self.rows, self.offset = rows, share * height
        self.take(rows, share, height)

    def replicate(self) -> None:
        """With rows that no tile has, every vector lies along the columns, and each warp holds all of it."""
        self.rows = Index(Axis("nothing", 1), 0)

    def join(self, cluster: Cluster) -> None:
        """Keeps just this block's share of each side that is spread over the cluster."""
        shapes, self.cluster = self.plan.shapes, cluster
        for index in shapes.spread:
            self.take(index, cluster.rank, shapes.extents[index] // shapes.blocks)

    def take(self, index: Index, share: Number, length: int) -> None:
        whole = self.window(index)
        own = Window(whole.start + share * length, length, whole.valid_start, whole.valid_stop)
        self.windows = {**self.windows, index: own}

    def window(self, index: Index) -> Window:
        return self.windows.get(index) or _whole(self.plan.shapes, index)

    def tile_length(self, index: Index) -> int:
        return self.plan.shapes.tiles[index]

    def dims(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(sorted(super().dims(indices), key=lambda index: index is not self.rows))

    def layout(self, dims: tuple[Index, ...]) -> Any:
        if self.rows is None:
            return plgpu.Layout.WG_STRIDED(self.shape(dims), vec_size=self.plan.vector_width(dims[0]))
        if len(dims) == 2:
            return plgpu.Layout.WGMMA
        return plgpu.Layout.WGMMA.reduce(1 if dims[0] is self.rows else 0)

    def laid_out(self, array: Array, dims: tuple[Index, ...]) -> Array:
        return plgpu.layout_cast(array, self.layout(dims)) if dims else array

    def positions(self, index: Index) -> Array:
        start, dims = self.integer(self.window(index).start), self.dims([index])
        if not dims:
            return start
        return plgpu.broadcasted_iota(jnp.int32, self.shape(dims), 0, layout=self.layout(dims)) + start

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        raise AssertionError("loads belong to `memory.py`")

    def widen(self, tile: Tile) -> Tile:
        if isinstance(shared := tile.array, InShared) and shared.form.is_vector:
            ours = pl.ds(self.offset if tile.dims[0] is self.rows else 0, *self.shape(tile.dims))
            source = shared.memory.at[shared.slot, ours]
            tile = Tile(tile.dims, plgpu.load(source, layout=self.layout(tile.dims), optimized=False))
        elif isinstance(shared, InShared):
            dims = self.dims(tile.dims)
            pieces = (shared.piece(dims, cuts) for cuts in self.pieces(dims, [shared], self.offset, cut_rows=True))
            loaded = [plgpu.load(piece, layout=self.layout(dims), optimized=False) for piece in pieces]
            across_slabs = dims.index(shared.form.dims[1])
            tile = Tile(dims, jnp.concatenate(loaded, axis=across_slabs) if len(loaded) > 1 else loaded[0])
        if quantised_float(tile.array) and not (tile.dims and self.plan.has_free_engines):
            return Tile(tile.dims, from_format(tile.array))
        return super().widen(tile)

    def value_of(self, tile: Tile, dtype: DType) -> Tile:
        """A bool may have come as a byte."""
        tile = self.widen(tile)
        return Tile(tile.dims, tile.array != 0) if dtype is DType.BOOL and tile.array.dtype != jnp.bool_ else tile

    def narrowed(self, array: Array, dtype: DType) -> Array:
        if dtype in CODED:  # in registers these stay decoded
            return array
        return to_format(array, dtype) if dtype.is_fp8 else super().narrowed(array, dtype)

    def write(self, shared: InShared, tile: Tile, offset: Number) -> None:
        """Puts our rows into a shared tile, from its row `offset` on."""
        rows, columns = tile.dims
        value = self.laid_out(tile.array, tile.dims)
        for cuts in self.pieces(tile.dims, [shared], offset):
            part = columns_of(value, *cuts[columns])
            if shared.form.dims[0] is not rows:
                part = plgpu.layout_cast(part, plgpu.Layout.WGMMA_TRANSPOSED)
            shared.piece(tile.dims, cuts)[...] = part

    def pieces(
        self, dims: tuple[Index, ...], tiles: Sequence[InShared], offset: Number, cut_rows: bool = False
    ) -> list[Cuts]:
        """Cuts our share into pieces that lie within one slab of each of the tiles. Our rows start at `offset`."""
        choices: list[list[tuple[Number, int]]] = []
        for index, extent in zip(dims, self.shape(dims), strict=True):
            step = min([extent, *(each.longest_piece(index) for each in tiles if index in each.form.dims)])
            start, step = (offset, max(step, MATRIX_ROWS) if cut_rows else extent) if index is self.rows else (0, step)
            choices.append([(start + at if at else start, step) for at in range(0, extent, step)])
        return [dict(zip(dims, cuts, strict=True)) for cuts in itertools.product(*choices)]

    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return self.spread(tile, dims) if tile.dims else tile.array

    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        if tile.dims == dims:
            return tile.array
        places = [dims.index(index) for index in tile.dims]
        return self.laid_out(lax.broadcast_in_dim(tile.array, self.shape(dims), places), dims)


def tile_windows(shapes: PaddedShapes, tiles: Mapping[Range, Number], may_be_ragged: bool) -> dict[Index, Window]:
    """Where these tiles lie, each given by its number."""

    def tile_window(each: Range, number: Number) -> Window:
        index, size = each.index, each.index.axis.size
        if index not in shapes.cut:
            return _whole(shapes, index)
        if shapes.slides(each):
            return window(each, number, is_masked=may_be_ragged)
        start = number * each.tile
        if shapes.is_padded(index):
            return Window(start, shapes.extents[index], valid_stop=jnp.minimum(start + each.tile, size))
        return Window(start, each.tile, valid_stop=size if each.is_ragged and may_be_ragged else None)

    return {each.index: tile_window(each, number) for each, number in tiles.items()}


def _whole(shapes: PaddedShapes, index: Index) -> Window:
    is_short = index not in shapes.cut and shapes.is_padded(index)
    return Window(0, shapes.extents[index], valid_stop=index.axis.size if is_short else None)


def columns_of(array: Array, start: Number, width: int) -> Array:
    return array if width == array.shape[1] else array[:, start : start + width]
