"""A product on the tensor cores by `mma`. Each warp multiplies its own rows, 16 by 8 results at a time.

A warp's results lie in its registers as they do after Hopper's `wgmma`, and so does a left operand that it holds.
Other operands come from shared memory by `ldmatrix`, in fours of 8 rows by 16 bytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jaxlib.mlir.dialects import llvm

from ......ir.expr import Index
from ......ir.types import DType
from .....evaluator import Array
from ....common.trips import Number
from ...plan.padding import MATRIX_ROWS
from ...plan.shared import BLOCK_ROWS
from ..elements import is_interpreted
from ..ptx import lanes
from ..shared import InShared
from .addresses import CHUNK_BYTES, DECLARATIONS, SCALAR, located, moved, passed, scalar, start_of

_SIDE = 16  # the rows of a warp, and the columns that one `ldmatrix` serves
_DEPTH_BYTES = 32  # of one instruction
_KINDS = {DType.BF16: "k16.row.col.f32.bf16.bf16.f32", DType.F16: "k16.row.col.f32.f16.f16.f32"}
_KINDS[DType.I8] = "k32.row.col.s32.s8.s8.s32"


@dataclass(frozen=True)
class Operand:
    """In shared memory. The product takes all of its depth, and its other side from `start` on."""

    shared: InShared
    depth: Index
    start: Number

    @property
    def is_turned(self) -> bool:
        return self.shared.form.dims[0] is self.depth

    @property
    def length(self) -> int:
        return self.shared.form.shape[not self.is_turned]

    def located(self, name: str, base: str, start: str, is_left: bool) -> Iterator[str]:
        """A lane gives the address of one row of the four. A left operand's go down first, and a right one's along."""
        row_bit, chunk_bit = (3, 4) if is_left != self.is_turned else (4, 3)
        outer, scale = ("column", self.shared.form.dtype.bytes_for(1)) if self.is_turned else ("row", 1)
        yield f"""and.b32 row, thread, {BLOCK_ROWS - 1};
            bfe.u32 bits, thread, {row_bit}, 1; mad.lo.u32 row, bits, {BLOCK_ROWS}, row;
            bfe.u32 bits, thread, {chunk_bit}, 1; mul.lo.u32 column, bits, {CHUNK_BYTES};
            bfe.u32 bits, thread, 5, 2; mad.lo.u32 bits, bits, {_SIDE * is_left}, {start};
            mad.lo.u32 {outer}, bits, {scale}, {outer};"""
        yield from located(name, self.shared.form, base)

    def fetched(self, name: str, registers: list[str], outer: int, deep: int) -> str:
        row, column = (deep, outer) if self.is_turned else (outer, deep)
        line, place = moved(name, self.shared.form, row, self.shared.form.dtype.bytes_for(column))
        return (
            f"{line} ldmatrix.sync.aligned.m8n8.x4{'.trans' * self.is_turned}.shared.b16 {_listed(registers)}, {place};"
        )

    def plainly(self, length: int) -> Array:
        """With its depth last."""
        whole = jnp.concatenate(list(self.shared.memory[self.shared.slot]), axis=1)
        return (whole.T if self.is_turned else whole)[self.start + jnp.arange(length)]


def added_product(total: Array, left: Array | Operand, right: Operand) -> Array:
    (height, width), layout = total.shape, plgpu.Layout.WGMMA
    if is_interpreted():
        held = left.plainly(height) if isinstance(left, Operand) else left
        return total + jnp.dot(held, right.plainly(width).T, preferred_element_type=total.dtype)
    types, values = [layout], [plgpu.layout_cast(total, layout)]
    for each in (right, left) if isinstance(left, Operand) else (right,):
        kinds, parts = passed(each.shared)
        types, values = [*types, *kinds, SCALAR], [*values, *parts, jnp.int32(each.start)]
    if not isinstance(left, Operand):
        types, values = [*types, layout], [*values, plgpu.layout_cast(left, layout)]
    text = "\n".join(["{", *_lines(height, width, left, right), "}"])

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=types, return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=layout)
    )
    def multiply(_: Any, sums: Any, *rest: Any) -> Any:
        words = [
            word for at in range(0, len(rest) - 2, 3) for word in (start_of(*rest[at : at + 2]), scalar(rest[at + 2]))
        ]
        if not isinstance(left, Operand):
            words += (mosaic.utils.bitcast(each, ir.IntegerType.get_signless(32)) for each in rest[-1].registers.flat)
        given, kind = [each for pair in sums.registers.flat for each in lanes(pair)], sums.mlir_dtype
        # Without `&`, an operand that is known to equal a sum, as 0 may, would share the register that the sum changes.
        written = ["=&r" if sums.is_signed else "=&f"] * len(given)
        constraints = [*written, *map(str, range(len(given))), *["r"] * len(words)]
        found = llvm.inline_asm(
            llvm.StructType.get_literal([kind] * len(given)),
            [*given, *words],
            text,
            ",".join([*constraints, "~{memory}"]),
            has_side_effects=True,
        )
        results = (llvm.extractvalue(kind, found, [place]) for place in range(len(given)))
        pairs = (vector.from_elements(each.type, [*itertools.islice(results, 2)]) for each in sums.registers.flat)
        registers = np.fromiter(pairs, object).reshape(sums.registers.shape)
        return mosaic.FragmentedArray(_registers=registers, _layout=sums.layout, _is_signed=sums.is_signed)

    return multiply(*values)


def _lines(height: int, width: int, left: Array | Operand, right: Operand) -> Iterator[str]:
    """The operands are the sums twice; the right tile and its start; and the same of the left, or its registers."""
    groups, dtype = height // MATRIX_ROWS, right.shared.form.dtype
    step, names = dtype.elements_in(_DEPTH_BYTES), (f"${number}" for number in itertools.count())
    sums, _ = (_taken(names, groups, width // 8, 4) for _ in range(2))
    yield f"{DECLARATIONS} .reg .b32 a<{4 * groups}>, b<4>; mov.u32 thread, %tid.x;"
    yield from right.located("right", next(names), next(names), is_left=False)
    if isinstance(left, Operand):
        yield from left.located("left", next(names), next(names), is_left=True)
        held = np.repeat(_taken((f"a{number}" for number in itertools.count()), groups, 1, 4), right.length // step, 1)
    else:
        held = _taken(names, groups, right.length // step, 4)
    others = [f"b{number}" for number in range(4)]
    for turn, deep in enumerate(range(0, right.length, step)):
        if isinstance(left, Operand):
            yield from (left.fetched("left", held[each, turn], each * MATRIX_ROWS, deep) for each in range(groups))
        for column in range(0, width, _SIDE):
            yield right.fetched("right", others, column, deep)
            for group, half in itertools.product(range(groups), range(2)):
                total, b = _listed(sums[group, column // 8 + half]), _listed(others[2 * half : 2 * half + 2])
                yield f"mma.sync.aligned.m16n8{_KINDS[dtype]} {total}, {_listed(held[group, turn])}, {b}, {total};"


def _taken(names: Iterator[str], *shape: int) -> Any:
    return np.array([*itertools.islice(names, int(np.prod(shape)))]).reshape(shape)


def _listed(registers: Any) -> str:
    return "{" + ", ".join(registers) + "}"
