"""Reductions over a tile that is too long for one thread block, and so is spread over a cluster of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm

from ....evaluator import Array

AXIS = "rank"


@dataclass(frozen=True)
class Cluster:
    """Each block posts its part in its own shared memory, where the others read it."""

    blocks: int
    boards: dict[str, Any]  # one for each type

    @staticmethod
    def allocations() -> dict[str, Any]:
        return {jnp.dtype(dtype).name: plgpu.SMEM((4,), dtype) for dtype in (jnp.float32, jnp.int32)}

    @property
    def rank(self) -> Array:
        # Once it knows the range, the compiler drops the bounds checks of all but the last few elements.
        return lax.clamp(jnp.int32(0), lax.axis_index(AXIS), jnp.int32(self.blocks - 1))

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Goes around a block's work. Its shared memory goes with it, so it stays until the others have read that."""
        _arrive()
        yield
        _wait()

    def exchanged(self, part: Array) -> list[Array]:
        """The scalar that each block gives."""
        board = self.boards[part.dtype.name]
        _wait()  # until all have read the last one
        board[0] = part
        _arrive()
        _wait()
        parts = [plgpu.cluster_ref(board, {AXIS: jnp.int32(rank)})[0] for rank in range(self.blocks)]
        _arrive()
        return parts


# The hardware's own barrier. Pallas' `ClusterBarrier` lets a block leave while a read of its memory is under way.
def _arrive() -> None:
    _emit(nvvm.cluster_arrive)


def _wait() -> None:
    _emit(nvvm.cluster_wait)


def _emit(instruction: Any) -> None:
    def emit(_: Any) -> None:
        instruction(aligned=True)

    plgpu.inline_mgpu()(emit)()
