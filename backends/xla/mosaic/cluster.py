"""Reductions over a tile that is too long for one thread block, and so is spread over a cluster of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...evaluator import Array

AXIS = "rank"


@dataclass(frozen=True)
class Cluster:
    """Each block posts its part in its own shared memory, where the others read it."""

    blocks: int
    boards: dict[str, Any]  # one for each type
    posted: Any
    read: Any

    @staticmethod
    def allocations() -> tuple[Any, ...]:
        boards = {jnp.dtype(dtype).name: plgpu.SMEM((4,), dtype) for dtype in (jnp.float32, jnp.int32)}
        return boards, *(plgpu.ClusterBarrier(collective_axes=(AXIS,)) for _ in range(2))

    @property
    def rank(self) -> Array:
        return lax.axis_index(AXIS)

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Goes around a block's work. Its shared memory goes with it, so it stays until the others have read that."""
        plgpu.barrier_arrive(self.read)
        yield
        plgpu.barrier_wait(self.read)

    def exchanged(self, part: Array) -> list[Array]:
        """The scalar that each block gives."""
        board = self.boards[part.dtype.name]
        plgpu.barrier_wait(self.read)
        board[0] = part
        self._signal(self.posted)
        plgpu.barrier_wait(self.posted)
        parts = [plgpu.cluster_ref(board, {AXIS: jnp.int32(rank)})[0] for rank in range(self.blocks)]
        self._signal(self.read)
        return parts

    def _signal(self, barrier: Any) -> None:
        plgpu.commit_smem()  # one thread signals for the warpgroup, so all must have got here
        plgpu.barrier_arrive(barrier)
