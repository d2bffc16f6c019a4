"""Right operands that the copy engine cannot deliver: computed, converted, gathered or misaligned ones.

The tensor cores read a right operand only from shared memory. So the compute warpgroups *prepare* it: they run the
statements that lead to it, with one of its own sides as the rows, and write the result there. The vectors of
`vectors.py` are prepared likewise, and then every warpgroup reads the whole of each back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ....ir.expr import Dot, Expr, Index, Reduce, Ref
from ....ir.schedule import Assign, Kernel
from ....ir.walk import postorder, refs_in
from ..refusals import Unsupported
from .sides import MATRIX_ROWS, Sides


@dataclass(frozen=True)
class Preparation:
    dims: tuple[Index, ...]  # its rows first
    depth: Index | None  # of the product that it is for
    statements: tuple[Assign, ...]  # the last one fills the buffer

    @property
    def consumes(self) -> list[Ref]:
        return refs_in(each.value for each in self.statements)


def preparations(
    kernel: Kernel, sides: Sides, vectors: Iterable[Ref], delivered: Collection[Ref]
) -> dict[Ref, Preparation]:
    depths: dict[Ref, Index | None] = dict.fromkeys(vectors)
    depths |= {sides.operands(dot)[1]: sides.wide(dot.over)[0] for dot in sides.products}
    return {
        ref: _preparation(kernel, sides, ref, depth, delivered) for ref, depth in depths.items() if ref not in delivered
    }


def _preparation(
    kernel: Kernel, sides: Sides, ref: Ref, depth: Index | None, delivered: Collection[Ref]
) -> Preparation:
    # A sweep leaves a vector that lacks the rows along the columns, where it also suits a tile with other rows.
    states = (state for loop in kernel.controllers for state in loop.produces)
    swept = {state: dims[0] for state in states if len(dims := sides.wide(state.indices)) == 1}
    statements = statements_behind(ref, kernel, sides, at_hand={*delivered, *swept})
    nodes = list(postorder(each.value for each in statements))
    taken = {index for state, index in swept.items() if state in nodes}
    if not statements or sides.rows in taken or any(node in sides.products for node in nodes):
        raise Unsupported(f"'{ref.name}' lacks the rows, and comes from a sweep or a product")
    dims = sides.wide(ref.indices)
    usable = [index for index in dims if index not in taken and _can_be_rows(index, nodes, sides)]
    if not usable:
        raise Unsupported(f"the tiles that '{ref.name}' is computed from have no index in common")
    contiguous = {each.dims[-1] for each in sides.transfers if each.ref in nodes and len(each.dims) == 2}
    rows = max(usable, key=lambda index: (index not in contiguous, sides.extents[index] % MATRIX_ROWS == 0))
    return Preparation(tuple(sorted(dims, key=lambda index: index is not rows)), depth, statements)


def statements_behind(ref: Ref, kernel: Kernel, sides: Sides, at_hand: Collection[Ref] = ()) -> tuple[Assign, ...]:
    """Those that make a buffer from scalars and tiles `at_hand`, in order; or none, if it needs a tile of a state."""
    wanted, statements = {ref}, list[Assign]()
    for each in reversed([each for stage in kernel.stages for each in stage.statements]):
        if isinstance(each, Assign) and each.target in wanted:
            wanted.remove(each.target)
            wanted.update(ref for ref in refs_in([each.value]) if sides.wide(ref.indices) and ref not in at_hand)
            statements.insert(0, each)
    return () if wanted else tuple(statements)


def _can_be_rows(index: Index, nodes: Iterable[Expr], sides: Sides) -> bool:
    """Whether each row can be computed alone."""
    for node in nodes:
        span = sides.span(node)
        if len(span) > 1 + (index in span) or (isinstance(node, Reduce | Dot) and index in node.over):
            return False
    return True
