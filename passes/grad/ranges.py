"""Proves that an exponential is at most 1."""

from __future__ import annotations

import math

from ...ir.expr import Apply, Const, Expr, Reduce, apply
from .factors import Homes, written_out
from .primitives import operation_of


def is_at_most_one(value: Expr, homes: Homes) -> bool:
    """So is exp(x - max(x)), whether that peak cancels or not."""
    match written_out(value, homes):
        case Apply("exp", (exponent,)):
            match written_out(exponent, homes):
                case Apply("sub", (x, shift)):
                    return _is_peak(shift, x, homes) or _is_log_total(shift, x, homes)
    return False


def _is_peak(shift: Expr, x: Expr, homes: Homes) -> bool:
    """Or more than that. It may be replaced where it is infinite."""
    pending, seen = [shift], set[Expr]()
    while pending:
        match node := pending.pop():
            case _ if node in seen:
                pass
            case Reduce(args=args) if operation_of(node) == "max" and args == (x,):
                return True
            case Apply("stop_gradient" | "max", args):
                pending += args
            case Apply("where", (test, _, inner)) if inner.dtype.is_float and _tests_for_infinity(test, inner):
                pending.append(inner)
            case _:
                pending.append(written_out(node, homes))
        seen.add(node)
    return False


def _tests_for_infinity(test: Expr, value: Expr) -> bool:
    return test is apply("eq", value, Const(-math.inf))


def _is_log_total(shift: Expr, x: Expr, homes: Homes) -> bool:
    """Whether it is log(sum(exp(x - m))) + m, which is no less than the peak of x, whatever m is."""
    match written_out(shift, homes):
        case Apply("add", (Apply("log", (total,)), m)):
            terms = written_out(total, homes)
            if isinstance(terms, Reduce) and operation_of(terms) == "add":
                return written_out(terms.args[terms.part], homes) is apply("exp", apply("sub", x, m))
    return False
