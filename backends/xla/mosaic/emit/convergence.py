"""Tells LLVM which lines of PTX all the threads of a warp must run together.

It cannot see into them. Where two masked stores have the same mask, it would copy a barrier between them into both
sides of one branch. A warp's threads then wait at different barriers, for ever. JAX 0.11 does not mark its own.
"""

from __future__ import annotations

import re
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from .elements import is_interpreted

_COLLECTIVE = re.compile(r"\.(sync|aligned)\b")


def mark_collectives() -> None:
    """Of all that the kernel has had so far."""
    if not is_interpreted():
        plgpu.inline_mgpu()(lambda launch: launch.module.operation.walk(_mark, op_class=llvm.InlineAsmOp))()


def _mark(operation: Any) -> Any:
    if _COLLECTIVE.search(operation.opview.asm_string.value):
        operation.opview.convergent = True
    return ir.WalkResult.ADVANCE
