"""Tiles in shared memory, in the forms that the plan gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.expr import Index
from ...common.trips import Number
from ..plan.shared import BLOCK_ROWS, SharedForm
from .elements import array_dtype, is_interpreted

Cuts = Mapping[Index, tuple[Number, int]]  # where a piece starts within its tile, and its length
Region = tuple[Any, ...]  # of an array: a position or a `pl.ds` for each of its axes

_RefUnion = pl.RefUnion if hasattr(pl, "RefUnion") else plgpu.RefUnion  # it moved in JAX 0.12


def allocation(form: SharedForm, count: int) -> Any:
    """Room for `count` tiles."""
    return overlaid(views_of(form, count))


def views_of(form: SharedForm, count: int) -> list[Any]:
    """Slabs are seen in two ways: in blocks, and by the copy engine as rows."""
    if form.is_vector:
        return [plgpu.SMEM((count, *form.shape), array_dtype(form.dtype))]
    shape, dtype = (count, form.slabs, form.shape[0], form.slab_columns), array_dtype(form.dtype)
    blocks = plgpu.SMEM(shape, dtype, transforms=transforms_of(form))
    if not form.has_slabs or is_interpreted():
        return [blocks]
    return [blocks, plgpu.SMEM(shape, dtype, transforms=transforms_of(form)[1:])]


def transforms_of(form: SharedForm) -> tuple[Any, ...]:
    if form.is_vector:
        return ()
    return plgpu.TilingTransform((BLOCK_ROWS, form.block_columns)), plgpu.SwizzleTransform(form.swizzle_bytes)


def overlaid(views: list[Any]) -> Any:
    """All in one room, except in Mosaic's interpreter."""
    return _RefUnion(*views) if views[1:] and not is_interpreted() else tuple(views)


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
        assert self.form.slab_columns % width == 0
        slab, left = (0, left) if self.form.slabs == 1 else divmod(left, self.form.slab_columns)
        rows, columns = _slice(top, height, self.form.shape[0]), _slice(left, width, self.form.slab_columns)
        piece = self.memory.at[self.slot, slab, rows, columns]
        return piece if dims == self.form.dims else piece.transpose((1, 0))


def _slice(start: Number, length: int, whole: int) -> Any:
    if length == whole:
        return slice(None)
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, length), length)
