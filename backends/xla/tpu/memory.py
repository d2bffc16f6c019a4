"""What a kernel keeps in VMEM and SMEM: the slots of its transfers, its scalar arrays, and its states."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ....ir.expr import Ref
from ....ir.types import DType
from ...evaluator import Array, Tile
from ..common.trips import Number
from .tiles import Tiles
from .transfers import Transfer, word_dtype


@dataclass(frozen=True)
class Channel:
    """Moves tiles between an array in HBM and a ring of slots in VMEM. Each slot has a semaphore for its DMA."""

    transfer: Transfer
    array: Any
    ring: Any
    semaphores: Any

    @staticmethod
    def allocations(transfer: Transfer) -> tuple[Any, Any]:
        shape = (transfer.slots, *transfer.slot_shape)
        return pltpu.VMEM(shape, transfer.dtype), pltpu.SemaphoreType.DMA((transfer.slots,))

    def request(self, there: Tiles, trip: Number) -> None:
        self._inbound(there, trip).start()

    def receive(self, here: Tiles, trip: Number) -> Tile:
        if self.transfer.slots == 1:
            self.request(here, trip)
        self._inbound(here, trip).wait()
        array = self._picked_row(here, trip) if self.transfer.picks_a_row else self.ring[self._filled(trip)]
        tile = Tile(self.transfer.sides, _recalled(array, self.transfer.tensor.dtype))
        is_ready = len(tile.dims) == 2 and tile.dims == here.dims(self.transfer.ref.indices)
        return tile if is_ready else here.turned(here.widen(tile))

    def send(self, here: Tiles, tile: Tile) -> None:
        array = here.spread(tile, self.transfer.sides)
        as_rows = array if array.shape == self.transfer.tile_shape else _stored(array).T
        self.ring[self._filled(0)] = _stored(as_rows).astype(self.transfer.dtype)
        copy = pltpu.make_async_copy(self.ring.at[0], self._place(here), self.semaphores.at[0])
        copy.start()
        copy.wait()

    def _slot(self, trip: Number) -> Number:
        slots = self.transfer.slots
        return lax.rem(jnp.int32(trip), jnp.int32(slots)) if slots > 1 else 0

    def _filled(self, trip: Number) -> tuple[Any, ...]:
        """The part of a slot that holds the tile. The rest only makes up whole blocks."""
        return self._slot(trip), *map(slice, self.transfer.tile_shape)

    def _picked_row(self, here: Tiles, trip: Number) -> Array:
        """By summing its bits with zeros, since a slice of packed rows cannot start just anywhere."""
        transfer = self.transfer
        rows = self.ring[self._slot(trip), :, : transfer.tile_shape[1]].astype(word_dtype(transfer.tensor.dtype))
        is_wanted = lax.broadcasted_iota(jnp.int32, rows.shape, 0) == self._row(here) & (transfer.block_rows - 1)
        bits = jnp.where(is_wanted, lax.bitcast_convert_type(rows, jnp.int32), 0)
        return lax.bitcast_convert_type(jnp.sum(bits, axis=0, keepdims=True), rows.dtype)

    def _row(self, here: Tiles) -> Array:
        return _positions(self.transfer, [-2], here)[0]

    def _inbound(self, there: Tiles, trip: Number) -> Any:
        slot = self._slot(trip)
        return pltpu.make_async_copy(self._place(there), self.ring.at[slot], self.semaphores.at[slot])

    def _place(self, there: Tiles) -> Any:
        transfer = self.transfer
        # Mosaic must be able to prove that a DMA starts where a block does.
        starts = [
            pl.multiple_of(there.integer(there.window(side).start), transfer.block[side])
            if side in transfer.cuts
            else 0
            for side in transfer.sides
        ]
        top = (
            pl.multiple_of(self._row(there) & -transfer.block_rows, transfer.block_rows) if transfer.picks_a_row else 0
        )
        leading = _positions(transfer, transfer.leading, there)
        return self.array.at[*leading, *map(pl.ds, [top, *starts][-2:], self.ring.shape[1:])]


@dataclass(frozen=True)
class Scalars:
    """An array in SMEM, flattened, which the scalar unit reads and writes in place."""

    transfer: Transfer
    array: Any

    def receive(self, here: Tiles, trip: Number) -> Tile:
        return Tile((), _recalled(self.array[self._offset(here)], self.transfer.tensor.dtype))

    def send(self, here: Tiles, tile: Tile) -> None:
        self.array[self._offset(here)] = _stored(tile.array)

    def _offset(self, here: Tiles) -> Number:
        offset: Number = 0
        positions = _positions(self.transfer, self.transfer.leading, here)
        for position, size in zip(positions, self.transfer.tensor.shape, strict=True):
            offset = offset * size + position
        return offset


@dataclass(frozen=True)
class State:
    ref: Ref
    room: Any

    @staticmethod
    def allocation(ref: Ref, shape: tuple[int, ...]) -> Any:
        return pltpu.VMEM(shape, word_dtype(ref.stored)) if shape else pltpu.SMEM((1,), word_dtype(ref.stored))

    def get(self, here: Tiles) -> Tile:
        dims = here.dims(self.ref.indices)
        return Tile(dims, _recalled(self.room[... if dims else 0], self.ref.stored))

    def set(self, here: Tiles, value: Tile) -> None:
        tile = here.held(self.ref, value)
        self.room[... if tile.dims else 0] = _stored(tile.array)


def _positions(transfer: Transfer, axes: list[int], here: Tiles) -> list[Array]:
    """A read out of range may give anything, but a DMA out of range would halt the core."""
    tiles = here.evaluate([transfer.place.args[number] for number in axes])
    lasts = [transfer.tensor.shape[number] - 1 for number in axes]
    return [jnp.clip(tile.array, 0, last) if last else 0 for tile, last in zip(tiles, lasts, strict=True)]


def _stored(array: Array) -> Array:
    return jnp.where(array, jnp.int32(1), jnp.int32(0)) if array.dtype == jnp.bool_ else array


def _recalled(array: Array, dtype: DType) -> Array:
    return array != 0 if dtype is DType.BOOL else array
