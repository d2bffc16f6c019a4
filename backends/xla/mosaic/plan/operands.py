"""Right operands that the copy engine cannot deliver: computed, converted, gathered or misaligned ones.

The tensor cores read a right operand only from shared memory. So the compute warpgroups *prepare* it: they run the
statements that lead to it, with one of its own sides as the rows, and write the result there. The vectors of
`ir/analysis/vectors.py` are prepared likewise, and then every warpgroup reads the whole of each back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from .....ir.expr import Index, Ref
from .....ir.schedule import Assign, Kernel
from .....ir.walk import postorder, refs_in
from .padding import MATRIX_ROWS, PaddedShapes


@dataclass(frozen=True)
class Preparation:
    dims: tuple[Index, ...]  # its rows first
    depths: tuple[Index, ...]  # of the products that it is for
    statements: tuple[Assign, ...]  # the last one fills the buffer

    @property
    def consumes(self) -> list[Ref]:
        return refs_in(each.value for each in self.statements)


def preparations(
    kernel: Kernel, shapes: PaddedShapes, vectors: Iterable[Ref], delivered: Collection[Ref]
) -> dict[Ref, Preparation]:
    depths: dict[Ref, tuple[Index, ...]] = dict.fromkeys(vectors, ())
    for dot in shapes.products:
        right = shapes.operands(dot)[1]
        depths[right] = tuple(dict.fromkeys((*depths.get(right, ()), *shapes.wide(dot.over))))
    return {
        ref: _preparation(kernel, shapes, ref, own, delivered) for ref, own in depths.items() if ref not in delivered
    }


def _preparation(
    kernel: Kernel, shapes: PaddedShapes, ref: Ref, depths: tuple[Index, ...], delivered: Collection[Ref]
) -> Preparation:
    apart, dims = shapes.apart(ref, kernel, at_hand=delivered), shapes.wide(ref.indices)
    nodes = list(postorder(each.value for each in apart.statements))
    contiguous = {each.dims[-1] for each in shapes.transfers if each.ref in nodes and len(each.dims) == 2}
    rows = max(apart.usable, key=lambda index: (index not in contiguous, shapes.extents[index] % MATRIX_ROWS == 0))
    return Preparation(tuple(sorted(dims, key=lambda index: index is not rows)), depths, apart.statements)
