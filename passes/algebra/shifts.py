"""Proves that an expression stays near 0 when its operand and their extreme are shifted together.

    (x - peak) / heat - log(total)     does:  it is a distance from the peak, and a logarithm, which is never large
    x - max(peak, floor)               does too, or else lies even further from the peak
    x - peak * s                       does not, unless s is 1, which cannot be known

Only then are the distances from the peak no larger than the terms themselves, so that working with them loses nothing.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from ...ir.expr import Apply, Const, Expr
from ...ir.walk import postorder

_Slope = float | None  # how fast a value follows the shift; None where it may be large, or follows in another way
_LARGEST_OFFSET = 16  # of a constant that is added


def is_shift_invariant(expr: Expr, shifted: Collection[Expr], extreme: str) -> bool:
    """Whether it is a sum in which the `shifted` values cancel, and whose other terms are logarithms or small."""
    slopes: dict[Expr, _Slope] = dict.fromkeys(shifted, 1.0)
    of_logarithm: dict[Expr, _Slope] = {}
    for node in postorder([expr], skip=lambda node: node in shifted):
        slopes[node] = _slope(node, slopes, of_logarithm, extreme)
        of_logarithm[node] = _slope_of_logarithm(node, slopes, of_logarithm)
    return slopes[expr] == 0


def _slope(node: Expr, slopes: dict[Expr, _Slope], of_logarithm: dict[Expr, _Slope], extreme: str) -> _Slope:
    match node:
        case Const(value) if abs(value) <= _LARGEST_OFFSET:
            return 0.0
        case Apply("round_f32" | "finite" | "strict", (x,)):
            return slopes[x]
        case Apply("where", (condition, Const(), x) | (condition, x, Const())) if _tests_for_infinity(condition, x):
            return slopes[x]
        case Apply(op, args) if op == extreme:
            return next((slopes[x] for x in args if slopes[x]), None)
        case Apply("neg", (x,)):
            return _times(slopes[x], -1)
        case Apply("add" | "sub", (x, y)):
            return _sum(slopes[x], _times(slopes[y], 1 if node.op == "add" else -1))
        case Apply("mul" | "div", (x, _)) if slopes[x] == 0 and not isinstance(x, Const):
            return 0.0
        case Apply("mul", (_, x)) if slopes[x] == 0 and not isinstance(x, Const):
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
        case Apply(_, (Apply("abs", (tested,)) | tested, Const(limit)) | (Const(limit), tested)):
            return tested is value and math.isinf(limit)
    return False


def _times(slope: _Slope, scale: float) -> _Slope:
    return None if slope is None else slope * scale


def _sum(one: _Slope, other: _Slope) -> _Slope:
    return None if one is None or other is None else one + other
