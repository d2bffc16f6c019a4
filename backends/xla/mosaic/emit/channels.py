"""Buffers in shared memory that the copy engine fills or empties, and the barriers that pass their slots around.

Each slot of a loaded buffer has two barriers. The producer waits on `empty`, which is its credit, and signals `full`,
which is the consumers' token. Every worker counts the tiles that it has passed through a buffer, and so knows the slot.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.analysis.transfers import Transfer
from ....evaluator import Array, Tile
from ...common.trips import LookUp
from ..plan.shared import SharedForm
from .elements import is_interpreted
from .gathers import gathered_blocks
from .memory import add_plainly, slab_of
from .registers import Registers
from .shared import InShared, Region, allocation


@dataclass(frozen=True, eq=False)
class Inbound:
    transfer: Transfer
    form: SharedForm
    array: Any
    views: Any  # of its memory: the threads' first, and the copy engine's last
    full: Any
    empty: Any

    @staticmethod
    def allocations(form: SharedForm, slots: int, consumers: int) -> tuple[Any, Any, Any]:
        full, empty = (
            plgpu.Barrier(num_arrivals=count, num_barriers=slots) for count in (form.slabs * form.pieces, consumers)
        )
        return allocation(form, slots), full, empty

    def fill(self, count: Array, here: Registers, look_up: LookUp) -> None:
        """The positions of a gather are loaded while the slot may still be in use."""
        slot, form, copies = self._slot(count), self.form, self._copies(here, look_up)
        pl.when(count >= self.transfer.slots)(functools.partial(plgpu.barrier_wait, self.empty.at[slot]))
        for slab, top, region in copies:
            rows = (pl.ds(top, form.shape[0] // form.pieces),) if form.pieces > 1 else ()
            room = self.views[-1].at[slot] if form.is_vector else self.views[-1].at[slot, slab, *rows]
            plgpu.copy_gmem_to_smem(self.array.at[region], room, self.full.at[slot])

    def tile(self, count: Array) -> Tile:
        return Tile(self.form.dims, InShared(self.form, self.views[0], self._slot(count)))

    def wait(self, count: Array) -> None:
        plgpu.barrier_wait(self.full.at[self._slot(count)])

    def release(self, count: Array) -> None:
        plgpu.barrier_arrive(self.empty.at[self._slot(count)])

    def drain(self, count: Array) -> None:
        """Takes the last credits back: Mosaic wants every signal to have been waited for."""
        for slot in range(self.transfer.slots):
            pl.when(count > slot)(functools.partial(plgpu.barrier_wait, self.empty.at[slot]))

    def _copies(self, here: Registers, look_up: LookUp) -> list[tuple[int, int, Region]]:
        """Of each: its slab, its first row in that, and its part of the array."""
        if self.transfer.address:
            return list(gathered_blocks(self.transfer, here, self.form, look_up))
        return [(slab, 0, slab_of(self.transfer, here, self.form, slab)) for slab in range(self.form.slabs)]

    def _slot(self, count: Array) -> Array:
        return lax.rem(count, jnp.int32(self.transfer.slots))


@dataclass(frozen=True, eq=False)
class Outbound:
    """Each compute warpgroup stages its own rows, so it needs no barrier but the copy engine's own."""

    transfer: Transfer
    form: SharedForm
    array: Any
    views: Any
    stride: int = 1  # between the warpgroups' tiles, in a room that is made for larger ones

    def send(self, tile: Tile, here: Registers, number: Array | int) -> None:
        worker = number * self.stride if self.stride > 1 else number
        if self.transfer.atomic and is_interpreted():
            add_plainly(self.array, self.transfer, here, tile)
            return
        self._pass_on(tile, here, InShared(self.form, self.views[0], worker))

    def _pass_on(self, tile: Tile, here: Registers, room: InShared) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        here.write(room, tile, offset=0)
        plgpu.commit_smem()
        for slab in range(self.form.slabs):
            target = self.array.at[slab_of(self.transfer, here, self.form, slab)]
            plgpu.copy_smem_to_gmem(self.views[-1].at[room.slot, slab], target, reduction_op=self.transfer.atomic)
