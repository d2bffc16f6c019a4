"""Moves a positive constant out of a maximum.

before:  peak = max(j) where(mask, s / 8, -inf)
after:   peak = (max(j) where(mask, s, -inf)) / 8
Exact even in floats, since rounding keeps order. A fold can then put the constant in its exponent's slope, where it
costs nothing, instead of scaling every element first.
"""

from __future__ import annotations

import math

from ...ir.expr import Apply, Const, Expr, Reduce, apply, reduce
from .terms import is_moderate_constant


def scaled(node: Expr) -> tuple[str, Expr, Const] | None:
    """The operation, operand and constant of `x * c` or `x / c`, for a positive constant of moderate size."""
    match node:
        case Apply("mul" | "div", (x, Const(float(value)) as scale)) | Apply("mul", (Const(float(value)) as scale, x)):
            return (node.op, x, scale) if value > 0 and is_moderate_constant(scale) else None
    return None


def pull_scale_out(node: Expr) -> Expr:
    match node:
        case Apply("where", (condition, chosen, otherwise)):
            if _is_infinite(otherwise) and (found := scaled(chosen)):
                return apply(found[0], apply("where", condition, found[1], otherwise), found[2])
            if _is_infinite(chosen) and (found := scaled(otherwise)):
                return apply(found[0], apply("where", condition, chosen, found[1]), found[2])
        case Reduce(combiner, over, (operand,)) if combiner.name in ("max", "min") and (found := scaled(operand)):
            return apply(found[0], reduce(combiner.name, over, found[1]), found[2])
    return node


def _is_infinite(node: Expr) -> bool:
    return isinstance(node, Const) and math.isinf(node.value)
