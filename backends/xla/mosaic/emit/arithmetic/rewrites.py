"""Cheaper forms of exponentials, for hardware whose only one is an approximate exp2."""

from __future__ import annotations

import math
from collections.abc import Collection

from ......ir.expr import Apply, Const, Expr, Ref, apply
from ......ir.walk import postorder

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
        case Apply("exp", (Apply("mul", (Apply("sub") as x, scale)),)) if set(scale.free) < set(x.free):
            return apply("exp2", apply("mul", x, apply("mul", scale, Const(_LOG2_E))))
    return node


def with_scale_contracted(node: Expr, inexact: Collection[Expr]) -> Expr:
    """x / c + bias = fma(x, 1 / c, bias), for an `x` that is `inexact` anyway, and a bias that is loaded."""
    match node:
        case Apply("add", (Apply("mul" | "div" as scaling, (x, Const(float(scale)))), Ref() as bias)):
            if x in inexact and bias not in inexact and 2.0**-100 < abs(scale) < 2.0**100:
                factor = Const(scale if scaling == "mul" else 1 / scale)
                return Apply("fma", (x, factor, bias))
    return node


def as_multiply_add(node: Expr, inexact: Collection[Expr]) -> Apply | None:
    """exp2((x - p) * c) = exp2(x * c - p * c): one instruction for each element, if `p` is the same along a row.

    Rounding `p * c` errs as much as rounding `x` did, so this is only for an `x` that comes from something `inexact`.
    Where that error would reach a whole unit, a power of two stands in for `c`, and makes both products exact.
    """
    match node:
        case Apply("exp2", (Apply("mul", (Apply("sub", (x, pivot)), slope)),)) if set(slope.free) <= set(pivot.free):
            pass
        case Apply("exp", (Apply("sub", (x, pivot)),)):
            slope = Const(_LOG2_E)
        case _:
            return None
    if not (set(pivot.free) < set(x.free) and any(each in inexact for each in postorder([x]))):
        return None
    scale = _scale(slope, apply("abs", pivot))
    return Apply("exp2", (apply("sub", apply("mul", x, scale), apply("mul", pivot, scale)),))


def _scale(slope: Expr, size: Expr) -> Expr:
    """The slope, or for a pivot of this size the power of two that stands in for it, short of an overflow."""
    if isinstance(slope, Const) and 0 < slope.value <= _LOG2_E:
        power: Expr = Const(min(2.0 ** round(math.log2(slope.value)), 1.0))
        return apply("where", apply("lt", size, Const(_COARSE / slope.value)), slope, power)
    sign, steepness = apply("where", apply("lt", slope, Const(0.0)), Const(-1.0), Const(1.0)), apply("abs", slope)
    steep, gentle = (
        apply("mul", sign, apply("min", apply("binade", steepness), Const(most))) for most in (2.0**60, 0.5)
    )
    power = apply("where", apply("lt", size, Const(2.0**60)), steep, gentle)
    return apply("where", apply("ge", apply("mul", size, steepness), Const(_COARSE)), power, slope)
