"""Finds the blocks that the copy engine gathers: an expert's matrix, or the pages of a cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from .....ir.analysis.transfers import Transfer
from .....ir.expr import Const, Index, Read, apply
from ....evaluator import Array, Tile, Window
from ...common.trips import LookUp
from ..plan import Plan
from ..plan.shared import BLOCK_ROWS, SharedForm
from .registers import Registers
from .shared import Region


class _Scalars(Registers):
    """One element of each tile. It loads what it reads."""

    def __init__(self, plan: Plan, starts: Mapping[Index, Array], look_up: LookUp) -> None:
        super().__init__(plan, {index: Window(start, 1) for index, start in starts.items()}, {})
        self._look_up = look_up

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        return Tile((), self._look_up(node.tensor, list(map(_clamped, positions, node.tensor.shape))))


def gathered_blocks(
    transfer: Transfer, here: Registers, form: SharedForm, look_up: LookUp
) -> Iterator[tuple[int, int, Region]]:
    """For each copy: its slab, its first row in that, and its part of the array.

    A block that is out of range is asked for below the array's last row, where the copy engine reads zeros.
    """
    address, (down, across), height = transfer.address, transfer.dims, form.shape[0] // form.pieces
    assert address
    starts = {index: here.window(index).start for index in address.free}
    row_place = max(place for place, each in enumerate(address.args) if down in each.free)
    if transfer.page:
        row_place = address.args.index(apply("mod", down, Const(transfer.page)))
    is_inside = apply("and", address.guard, apply("lt", down, Const(down.axis.size)))
    for top in range(0, form.shape[0], height):
        piece = _Scalars(here.plan, {**starts, down: starts[down] + top}, look_up)
        inside, *positions = piece.evaluate([is_inside, *address.args])
        places: list[Any] = list(map(_clamped, positions, address.tensor.shape))
        row = jnp.where(inside.array, positions[row_place].array, address.tensor.shape[row_place])
        places[row_place] = pl.ds(pl.multiple_of(row, 1 if form.has_slabs else BLOCK_ROWS), height)
        for slab in range(form.slabs):
            left = lax.add(jnp.int32(starts[across]), jnp.int32(slab * form.slab_columns))
            places[address.args.index(across)] = pl.ds(pl.multiple_of(left, form.block_columns), form.slab_columns)
            kept = tuple(each for each, size in zip(places, address.tensor.shape, strict=True) if size > 1)
            yield slab, top, kept


def _clamped(position: Tile, size: int) -> Array:
    return lax.clamp(jnp.int32(0), position.array, jnp.int32(size - 1))
