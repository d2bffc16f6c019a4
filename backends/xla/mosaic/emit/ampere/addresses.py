"""PTX that finds a place in a tile in shared memory. `plan/shared.py` says how its blocks lie.

Within a block, the swizzle takes the exclusive or of bits 4 to 6 of an address with bits 7 to 9. That is linear, so a
thread works out one address, and reaches the others by an exclusive or and an offset that are constants.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from .....evaluator import Array
from ...plan.shared import BLOCK_ROWS, SharedForm
from ..shared import InShared, transforms_of

CHUNK_BYTES = 16  # stay together under the swizzle
SCALAR = plgpu.Layout.WG_SPLAT(())
DECLARATIONS = ".reg .b32 thread, row, column, inner, bits, at;"


def located(name: str, form: SharedForm, base: str) -> Iterator[str]:
    """Declares the address of the registers `row` and `column`, which counts bytes."""
    (down, across), width = form.block_strides, form.swizzle_bytes
    yield f""".reg .b32 {name};
        and.b32 inner, row, {BLOCK_ROWS - 1};
        and.b32 bits, column, {width - 1};
        mad.lo.u32 inner, inner, {width}, bits;
        shr.u32 bits, inner, 3;
        and.b32 bits, bits, {width - CHUNK_BYTES};
        xor.b32 inner, inner, bits;
        div.u32 bits, row, {BLOCK_ROWS};
        mad.lo.u32 inner, bits, {down}, inner;
        div.u32 bits, column, {width};
        mad.lo.u32 inner, bits, {across}, inner;
        add.u32 {name}, inner, {base};"""


def moved(name: str, form: SharedForm, row: int, column: int) -> tuple[str, str]:
    """A line, and then an operand for the place so much further on. Within a block, the two must share no bits."""
    (down, across), width = form.block_strides, form.swizzle_bytes
    inner = row % BLOCK_ROWS * width + column % width
    swizzled, offset = inner ^ (inner >> 3 & width - CHUNK_BYTES), row // BLOCK_ROWS * down + column // width * across
    return f"xor.b32 at, {name}, {swizzled};", f"[at+{offset}]"


def passed(shared: InShared) -> tuple[tuple[Any, Any], tuple[Any, Array]]:
    """The types and the values that hand a tile to `inline_mgpu`."""
    types = plgpu.RefType(transforms_of(shared.form)), SCALAR
    return types, (shared.memory, jnp.int32(shared.slot) * shared.form.size_bytes)


def start_of(memory: Any, offset: Any) -> Any:
    """From what has been `passed`."""
    word = ir.IntegerType.get_signless(32)
    return llvm.add(
        llvm.ptrtoint(word, mosaic.utils.memref_ptr(memory)), scalar(offset), llvm.IntegerOverflowFlags.none
    )


def scalar(array: Any) -> Any:
    return array.registers.item()
