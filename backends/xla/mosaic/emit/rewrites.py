"""Cheaper forms of exponentials, for hardware whose only one is an approximate exp2."""

from __future__ import annotations

import math
from collections.abc import Collection

from .....ir.expr import Apply, Const, Expr, apply
from .....ir.walk import postorder

_LOG2_E = math.log2(math.e)
_COARSE = 2.0**22  # from here on, neighbouring floats are half a unit apart


def as_exponential(node: Apply) -> Expr:
    """b ** x = exp2(x * log2(b)), for a constant base. It can miss a result that is representable."""
    match node.args:
        case (Const(float(base)), x) if 0 < base < math.inf and base != 1:
            return apply("exp2", apply("mul", x, Const(math.log2(base))))
    return node


def in_base_two(node: Expr) -> Expr:
    """exp(x * c) = exp2(x * (c * log2(e))), which saves a multiplication."""
    match node:
        case Apply("exp", (Apply("mul", (x, Const(scale))),)) if abs(scale) < 2.0**100:
            return apply("exp2", apply("mul", x, Const(scale * _LOG2_E)))
    return node


def as_multiply_add(node: Expr, inexact: Collection[Expr]) -> Apply | None:
    """exp2((x - p) * c) = exp2(x * c - p * c): one instruction for each element, if `p` is the same along a row.

    Rounding `p * c` errs as much as rounding `x` did, so this is only for an `x` that comes from something `inexact`.
    Where that error would reach a whole unit, a power of two stands in for `c`, and makes both products exact.
    """
    match node:
        case Apply("exp2", (Apply("mul", (Apply("sub", (x, pivot)), Const(slope))),)) if 0 < slope <= _LOG2_E:
            pass
        case Apply("exp", (Apply("sub", (x, pivot)),)):
            slope = _LOG2_E
        case _:
            return None
    if not (set(pivot.free) < set(x.free) and any(each in inexact for each in postorder([x]))):
        return None
    is_fine = apply("lt", apply("abs", pivot), Const(_COARSE / slope))
    scale = apply("where", is_fine, Const(float(slope)), Const(min(2.0 ** round(math.log2(slope)), 1.0)))
    return Apply("exp2", (apply("sub", apply("mul", x, scale), apply("mul", pivot, scale)),))
