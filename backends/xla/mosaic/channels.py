"""Buffers in shared memory, and the barriers that pass their slots between warpgroups.

Each slot of a loaded buffer has two barriers. The producer waits on `empty`, which is its credit, and signals `full`,
which is the consumers' token. Every worker counts the tiles that it has passed through a buffer, and so knows the slot.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...evaluator import Array, Tile
from .memory import SharedForm, fill_through_registers, parts, window_of
from .plan import Plan, Transfer
from .registers import InShared, Registers


@dataclass(frozen=True, eq=False)
class Inbound:
    plan: Plan
    transfer: Transfer
    form: SharedForm
    array: Any
    memory: Any
    full: Any
    empty: Any

    @staticmethod
    def allocations(plan: Plan, transfer: Transfer, form: SharedForm) -> tuple[Any, Any, Any]:
        full = plgpu.Barrier(num_arrivals=parts(plan, transfer), num_barriers=transfer.slots)
        empty = plgpu.Barrier(num_arrivals=plan.workers, num_barriers=transfer.slots) if transfer.is_repeated else None
        return form.allocation(plan, transfer), full, empty

    def fill(self, count: Array, part_view: Callable[[int], Registers]) -> None:
        slot = self._slot(count)
        if self.transfer.is_repeated:
            pl.when(count >= self.transfer.slots)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        for part in range(parts(self.plan, self.transfer)):
            here, memory = part_view(part), self._memory(slot, part)
            is_masked = any(here.window(index).valid_start is not None for index in self.transfer.dims)
            if self.form.is_bulk and not is_masked:
                plgpu.copy_gmem_to_smem(window_of(self.array, self.transfer, here, self.form.block), memory, self.full.at[slot])
            else:
                fill_through_registers(self.array, self.transfer, here, memory)
                plgpu.commit_smem()
        if not self.form.is_bulk or is_masked:
            for _ in range(parts(self.plan, self.transfer)):
                plgpu.barrier_arrive(self.full.at[slot])

    def take(self, count: Array, worker: Array | int) -> Tile:
        slot = self._slot(count)
        plgpu.barrier_wait(self.full.at[slot])
        part = worker if parts(self.plan, self.transfer) > 1 else 0
        return Tile(self.transfer.dims, InShared(self._memory(slot, part)))

    def release(self, count: Array) -> None:
        if self.transfer.is_repeated:
            if self.transfer.ref in self.plan.in_registers:
                plgpu.commit_smem()  # orders the threads' own reads before the copy engine's next write
            plgpu.barrier_arrive(self.empty.at[self._slot(count)])

    def drain(self, count: Array) -> None:
        """Takes the last credits back: Mosaic wants every signal to have been waited for."""
        for slot in range(self.transfer.slots if self.transfer.is_repeated else 0):
            pl.when(count > slot)(lambda slot=slot: plgpu.barrier_wait(self.empty.at[slot]))

    def _slot(self, count: Array) -> Array:
        return lax.rem(count, jnp.int32(self.transfer.slots))

    def _memory(self, slot: Array | int, part: Array | int) -> Any:
        return self.memory.at[slot * parts(self.plan, self.transfer) + part]


@dataclass(frozen=True, eq=False)
class Outbound:
    """Each compute warpgroup stages its own rows, so it needs no barrier but the copy engine's own."""

    transfer: Transfer
    form: SharedForm
    array: Any
    memory: Any

    def send(self, tile: Tile, here: Registers, worker: Array | int) -> None:
        memory = self.memory.at[worker]
        if self.transfer.is_repeated:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if tile.dims == self.transfer.dims:
            memory[...] = here.laid_out(tile.array, tile.dims)
        else:
            memory.transpose((1, 0))[...] = plgpu.layout_cast(here.laid_out(tile.array, tile.dims), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(memory, window_of(self.array, self.transfer, here, self.form.block))
