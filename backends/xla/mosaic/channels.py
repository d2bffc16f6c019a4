"""Buffers in shared memory, and the barriers that pass their slots between warpgroups.

Each slot of a loaded buffer has two barriers. The producer waits on `empty`, which is its credit, and signals `full`,
which is the consumers' token. Every worker counts the tiles that it has passed through a buffer, and so knows the slot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...evaluator import Array, Tile
from .memory import fill_through_registers, window_of
from .registers import InShared, Registers
from .shared import SharedForm
from .transfers import Transfer


@dataclass(frozen=True, eq=False)
class Inbound:
    form: SharedForm
    array: Any
    memory: Any
    full: Any
    empty: Any  # None for a buffer that is filled only once

    @staticmethod
    def allocations(form: SharedForm, consumers: int) -> tuple[Any, Any, Any]:
        slots = form.transfer.slots
        empty = plgpu.Barrier(num_arrivals=consumers, num_barriers=slots) if form.transfer.is_repeated else None
        return form.allocation, plgpu.Barrier(num_arrivals=form.parts, num_barriers=slots), empty

    @property
    def transfer(self) -> Transfer:
        return self.form.transfer

    def fill(self, count: Array, view_of_part: Callable[[int], Registers]) -> None:
        slot = self._slot(count)
        if self.empty is not None:
            pl.when(count >= self.transfer.slots)(functools.partial(plgpu.barrier_wait, self.empty.at[slot]))
        for part in range(self.form.parts):
            here, memory = view_of_part(part), self.memory.at[slot * self.form.parts + part]
            if self.form.is_bulk and all(here.window(index).valid_start is None for index in self.transfer.dims):
                source = window_of(self.array, self.transfer, here, self.form.block)
                plgpu.copy_gmem_to_smem(source, memory, self.full.at[slot])
            else:
                fill_through_registers(self.array, self.transfer, here, memory)
                plgpu.commit_smem()
                plgpu.barrier_arrive(self.full.at[slot])

    def take(self, count: Array, worker: Array | int) -> Tile:
        slot = self._slot(count)
        plgpu.barrier_wait(self.full.at[slot])
        place = slot * self.form.parts + worker if self.form.parts > 1 else slot
        return Tile(self.transfer.dims, InShared(self.memory.at[place]))

    def release(self, count: Array, was_read_by_threads: bool) -> None:
        if self.empty is not None:
            if was_read_by_threads:
                plgpu.commit_smem()  # orders those reads before the copy engine's next write
            plgpu.barrier_arrive(self.empty.at[self._slot(count)])

    def drain(self, count: Array) -> None:
        """Takes the last credits back: Mosaic wants every signal to have been waited for."""
        for slot in range(self.transfer.slots if self.empty is not None else 0):
            pl.when(count > slot)(functools.partial(plgpu.barrier_wait, self.empty.at[slot]))

    def _slot(self, count: Array) -> Array:
        return lax.rem(count, jnp.int32(self.transfer.slots))


@dataclass(frozen=True, eq=False)
class Outbound:
    """Each compute warpgroup stages its own rows, so it needs no barrier but the copy engine's own."""

    form: SharedForm
    array: Any
    memory: Any

    def send(self, tile: Tile, here: Registers, worker: Array | int) -> None:
        transfer, memory, value = self.form.transfer, self.memory.at[worker], here.laid_out(tile.array, tile.dims)
        if transfer.is_repeated:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if tile.dims == transfer.dims:
            memory[...] = value
        else:
            memory.transpose((1, 0))[...] = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(memory, window_of(self.array, transfer, here, self.form.block))
