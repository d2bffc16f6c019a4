"""Proves that an expression stays as it is when its operand and their extreme are shifted together.

    (x - peak) / heat - log(total)     does:  it is a distance from the peak, and a logarithm, which is never large
    x - peak * s                       does not, unless s is 1, which cannot be known

Only then are the distances from the peak no larger than the terms themselves, so that adding them up loses nothing.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from ...ir.expr import Apply, Const, Expr
from ...ir.walk import postorder

_Slope = float | None  # how fast a value follows the shift; None where it may be large, or follows in another way


def is_shift_invariant(expr: Expr, shifted: Collection[Expr]) -> bool:
    """Whether it is a sum in which the `shifted` values cancel, and whose other terms are logarithms."""
    slopes: dict[Expr, _Slope] = dict.fromkeys(shifted, 1.0)
    of_logarithm: dict[Expr, _Slope] = {}
    for node in postorder([expr], skip=lambda node: node in shifted):
        slopes[node] = _slope(node, slopes, of_logarithm)
        of_logarithm[node] = _slope_of_logarithm(node, slopes, of_logarithm)
    return slopes[expr] == 0


def _slope(node: Expr, slopes: dict[Expr, _Slope], of_logarithm: dict[Expr, _Slope]) -> _Slope:
    match node:
        case Const(0):
            return 0.0
        case Apply("round_f32" | "finite" | "strict", (x,)):
            return slopes[x]
        case Apply("where", (condition, Const(), x)) if _tests_for_infinity(condition, x):
            return slopes[x]
        case Apply("neg", (x,)):
            return _times(slopes[x], -1)
        case Apply("add" | "sub", (x, y)):
            return _sum(slopes[x], _times(slopes[y], 1 if node.op == "add" else -1))
        case Apply("mul" | "div", (x, _)) if slopes[x] == 0:
            return 0.0
        case Apply("mul", (_, x)) if slopes[x] == 0:
            return 0.0
        case Apply("mul" | "div", (x, Const(scale))) | Apply("mul", (Const(scale), x)) if scale != 0:
            return _times(slopes[x], scale if node.op == "mul" else 1 / scale)
        case Apply("log" | "log2", (x,)):
            return 0.0 if of_logarithm.get(x) == 0 else None
    return None


def _slope_of_logarithm(node: Expr, slopes: dict[Expr, _Slope], of_logarithm: dict[Expr, _Slope]) -> _Slope:
    match node:
        case Apply("exp" | "exp2", (x,)):
            return _times(slopes[x], 1 if node.op == "exp" else math.log(2))
        case Apply("mul" | "div", (x, y)):
            return _sum(of_logarithm.get(x), _times(of_logarithm.get(y), 1 if node.op == "mul" else -1))
    return 0.0


def _tests_for_infinity(condition: Expr, value: Expr) -> bool:
    match condition:
        case Apply("eq", (Apply("abs", (tested,)) | tested, Const(limit))):
            return tested is value and math.isinf(limit)
    return False


def _times(slope: _Slope, scale: float) -> _Slope:
    return None if slope is None else slope * scale


def _sum(one: _Slope, other: _Slope) -> _Slope:
    return None if one is None or other is None else one + other
