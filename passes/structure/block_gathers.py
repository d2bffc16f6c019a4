"""Marks the operands of a product that are whole blocks at a position from data, so that the copy engine brings them.

before:  dot(x[b, r, m], where((ids[b] >= 0) & (ids[b] < 64), w[ids[b], m, h], 0) over m)
after:   dot(x[b, r, m], w[or_zero(ids[b]), m, h] over m)

A `Gather` reads 0 out of range. As a `where`, that would take the operand through the threads. The copy engine gives
zeros beyond an array of its own accord.
"""

from __future__ import annotations

from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, apply, is_in_range
from ...ir.walk import postorder, reads_in, with_args


def with_block_gathers(node: Expr) -> Expr:
    is_product = isinstance(node, Dot) and node.is_matrix and node.precision.is_narrow
    return with_args(node, (_marked(each) or each for each in node.args)) if is_product else node


def _marked(operand: Expr) -> Read | None:
    match operand:
        case Apply("where", (guard, Read() as read, Const(0.0))):
            pass
        case Read() as read if not read.is_guarded:
            guard = Const(True)
        case _:
            return None
    places = [place for place, each in enumerate(read.args) if each.free and reads_in([each])]
    if len(places) != 1 or sum(isinstance(each, Index) for each in read.args[places[0] + 1 :]) < 2:
        return None
    position, size = read.args[places[0]], read.tensor.shape[places[0]]
    # The worker that loads must be able to find the position with no help from the others.
    is_plain = all(
        isinstance(each, Apply | Const | Index | Read) and not each.dtype.is_float for each in postorder([position])
    )
    if not is_plain or guard not in (Const(True), is_in_range(position, size)):
        return None
    return Read(
        read.tensor, tuple(apply("or_zero", each) if place in places else each for place, each in enumerate(read.args))
    )
