"""Unrolling: writes a reduction of a few terms out, so that its axis takes neither a loop nor a side of the tiles.

before:  out[i, j] = sqrt(sum(d[i, j, c] * d[i, j, c] over c))
after:   out[i, j] = sqrt(d[i, j, 0] * d[i, j, 0] + d[i, j, 1] * d[i, j, 1] + d[i, j, 2] * d[i, j, 2])

An axis is unrolled everywhere or nowhere. So no element is computed in two ways, whose last bits might differ.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...ir.expr import (
    Apply,
    Const,
    Dot,
    Expr,
    Index,
    Read,
    Reduce,
    Reduction,
    apply,
    apply_all,
    is_one_of,
    positions_in,
)
from ...ir.types import Axis, DType
from ...ir.walk import postorder, rebuild_reduction, with_args
from ..simplify.identities import simplified

_MOST_COPIES, _MOST_LOADS = 16, 48  # limits on a kernel's code, and so on the time to compile it


def short_axes(nodes: Sequence[Expr], kept: Collection[Axis]) -> list[Axis]:
    """Those that can be unrolled, given all the nodes of a nest and the axes that must stay."""
    reductions = [node for node in nodes if isinstance(node, Reduce | Dot)]
    reduced = dict.fromkeys(index.axis for node in reductions for index in node.over)
    axes = [axis for axis in reduced if 0 < axis.size <= _MOST_COPIES and axis not in kept]
    while stuck := next((node for node in reductions if _is_stuck(node, axes)), None):
        axes.remove(max((index.axis for index in stuck.over if index.axis in axes), key=lambda axis: axis.size))
    if any(isinstance(node, Dot) and node.is_matrix and _copies(node.over, axes) == 1 for node in reductions):
        return []  # the matrix engine's tiles leave no registers for the terms
    loads = sum(_copies(node.free, axes) for node in nodes if isinstance(node, Read))
    return axes if loads <= _MOST_LOADS and any(axis.size > 1 for axis in axes) else []


def _copies(indices: Iterable[Index], axes: Collection[Axis]) -> int:
    return positions_in(index for index in indices if index.axis in axes)


def _is_stuck(node: Reduction, axes: Collection[Axis]) -> bool:
    """Whether it has some of these axes, and cannot be written out."""
    ours = [index for index in node.over if index.axis in axes]
    is_plain = len(ours) == len(node.over) if isinstance(node, Dot) else node.combiner.is_builtin
    return bool(ours) and (not is_plain or _copies((*node.free, *ours), axes) > _MOST_COPIES)


def unrolled(node: Expr, args: Sequence[Expr], axes: Collection[Axis]) -> Expr:
    """What a node becomes, given its new operands."""
    if is_one_of(node, "add", "sub") and _is_shift(node, axes):
        return with_args(node, map(_rounded, args))
    if not isinstance(node, Reduce | Dot) or not (ours := [index for index in node.over if index.axis in axes]):
        return with_args(node, args)
    points = [dict(zip(ours, each, strict=True)) for each in itertools.product(*(range(i.axis.size) for i in ours))]
    if isinstance(node, Dot):
        return _multiply_adds([[_at(_as_operand(arg, node.precision), each) for arg in args] for each in points])
    total = apply_all(node.combiner.name, (_at(args[0], each) for each in points))
    others = tuple(index for index in node.over if index not in ours)
    return rebuild_reduction(node, others, [total]) if others else total


def _multiply_adds(pairs: Sequence[Sequence[Expr]]) -> Expr:
    """As in any product of matrices, the terms are not rounded before they are added."""
    total = simplified(apply("mul", *pairs[0]))
    for pair in pairs[1:]:
        total = apply("fma", *pair, total) if total.dtype is DType.F32 else apply("add", total, apply("mul", *pair))
    return total


def _is_shift(node: Apply, axes: Collection[Axis]) -> bool:
    """Whether it sets terms against a reduction, as `s - max(s)` does."""
    narrow, wide = sorted(node.args, key=lambda arg: _copies(arg.free, axes))
    is_spread = node.dtype is DType.F32 and _copies(narrow.free, axes) < _copies(wide.free, axes)
    return is_spread and any(isinstance(each, Reduce) for each in postorder([narrow]))


def _rounded(value: Expr) -> Expr:
    """Once the axis is gone, no back end can tell that this product must not join the addition."""
    match value:
        case Apply("neg" | "round_f32" as op, (inner,)):
            return apply(op, _rounded(inner))
    return apply("strict", value) if is_one_of(value, "mul") else value


def _as_operand(value: Expr, precision: DType) -> Expr:
    is_exact = not precision.is_narrow or (isinstance(value, Read) and value.tensor.dtype is precision)
    return value if is_exact else apply(f"round_{precision}", value)


def _at(term: Expr, point: Mapping[Index, int]) -> Expr:
    """Constants are folded in f32, as another kernel would compute them from the index."""
    new: dict[Expr, Expr] = {index: Const(position) for index, position in point.items()}
    for node in postorder([term], skip=lambda each: each in new or point.keys().isdisjoint(each.free)):
        args = [new.get(arg, arg) for arg in node.args]
        if isinstance(node, Apply) and all(isinstance(each, Const) for each in args):
            args = [apply("round_f32", each) if each.dtype is DType.F32 else each for each in args]
        new[node] = simplified(with_args(node, args))
    return new.get(term, term)
