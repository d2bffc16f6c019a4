"""Other ways to write the forms that `separate.py` has rules for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from ...ir.expr import Apply, Const, Expr, apply, is_one_of
from .logarithms import Logarithm
from .terms import ZERO


def usual_spelling(node: Expr, varies: Callable[[Expr], bool], moves: Callable[[Expr], bool]) -> Expr | None:
    match node:
        # b ** x = exp2(x * log2(b))
        case Apply("pow", (Const(float(base)), x)) if 0 < base < math.inf and base != 1:
            return apply("exp2", apply("mul", x, Const(math.log2(base))))

        # x * c - m * c = (x - m) * c
        case Apply("sub", (Apply("mul" | "div" as op, ours), Apply(their_op, theirs))) if op == their_op:
            for (x, scale), (m, same) in itertools.product(
                *([each, each[::-1]][: 1 + (op == "mul")] for each in (ours, theirs))
            ):
                if scale is same and not isinstance(scale, Const) and not (varies(scale) or moves(scale) or varies(m)):
                    return apply(op, apply("sub", x, m), scale)

        # exp(where(c, x, -inf)) = where(c, exp(x), 0)
        case Apply("exp" | "exp2" as op, (Apply("where", (condition, x, Const(value))),)) if value == -math.inf:
            return apply("where", condition, apply(op, x), ZERO)

        # log(where(c, x, 1)) = where(c, log(x), 0)
        case Apply("log" | "log2" as op, (Apply("where", (condition, x, y)),)) if Const(1.0) in (x, y):
            return apply("where", condition, apply(op, x), apply(op, y))

        # log(c / p) = -log(p / c); and if both vary, log(p / q) = log(p) - log(q) for exponentials
        case Apply("log" | "log2" as op, (Apply("div", (x, y)),)) if varies(y):
            if not varies(x):
                return apply("neg", apply(op, apply("div", y, x)))
            logarithms = [Apply(op, (each,)) for each in (x, y)]
            if all(Logarithm.of(each, varies).is_of_exponential for each in logarithms):
                return apply("sub", *logarithms)

        # p * where(p > 0, g, 0) = where(p > 0, p * g, 0) + p * -0.0, where the last term passes a NaN on
        case Apply("mul", operands):
            for factor, other in (operands, operands[::-1]):
                guarded = other
                if is_one_of(other, "log", "log2"):
                    guarded = usual_spelling(other, varies, moves) or other
                match guarded:
                    case Apply("where", (condition, x, y)) if varies(condition) and moves(condition) and ZERO in (x, y):
                        sides = (each if each is ZERO else apply("mul", factor, each) for each in (x, y))
                        return apply("add", apply("where", condition, *sides), apply("mul", factor, Const(-0.0)))
    return None
