"""Multiplies f32 matrices on a matrix engine that takes only bf16, at about the accuracy of f32.

before:  dot f32(a, b)
after:   dot bf16(a2, b0) + dot bf16(a1, b1) + dot bf16(a0, b2) + dot bf16(a1, b0) + dot bf16(a0, b1) + dot bf16(a0, b0)

Three terms of 8 bits each add up to an f32. The three products that are left out are below its last bit, and the others
are added from the smallest. An operand that is a bf16 already has one term.
"""

from __future__ import annotations

import math

from ...ir.expr import Apply, Const, Dot, Expr, Read, apply, is_one_of
from ...ir.types import DType

TERM_MARK = "#"  # in the names of the terms that `packing/` stores, and in no name of a user's
_LARGEST = (2 - 2.0**-7) * 2.0**127  # bf16
_SHRINKING = Const(1 - 2.0**-7)


def terms_of(x: Expr, partner: Expr) -> list[Expr]:
    """Values that add up to an operand, and that bf16 can hold."""
    match x:
        case Apply("add", (Apply("add", (first, second)), third)) if all(map(_is_packed_term, (first, second, third))):
            return [first, second, third]
    return [x] if is_bf16(x) else _signed_terms(x) if is_bf16(partner) else _nearest_terms(x)


def operand_pairs(dot: Dot) -> list[tuple[Expr, Expr]]:
    lefts, rights = terms_of(*dot.args), terms_of(*dot.args[::-1])
    places = ((i, total - i) for total in (2, 1, 0) for i in range(total, -1, -1))
    return [(lefts[i], rights[j]) for i, j in places if i < len(lefts) and j < len(rights)]


def _nearest_terms(x: Expr) -> list[Expr]:
    """An infinity goes in the last, which meets only the other operand's first: a later one may be 0, or negative."""
    is_finite = apply("lt", apply("abs", x), Const(math.inf))
    most = apply("where", is_finite, Const(_LARGEST), Const(1.0))
    first = _rounded(apply("min", apply("max", x, apply("neg", most)), most))
    second = _rounded(apply("where", is_finite, rest := apply("sub", x, first), Const(0.0)))
    return [first, second, apply("sub", rest, second)]


def _signed_terms(x: Expr) -> list[Expr]:
    """All meet any infinity of the other operand, so each has the sign of x, and none is 0 unless x is."""
    is_finite, terms = apply("lt", apply("abs", x), Const(math.inf)), list[Expr]()
    for _ in range(2):
        terms.append(_rounded(apply("mul", x, _SHRINKING)))
        x = apply("where", is_finite, apply("sub", x, terms[-1]), x)
    return [*terms, x]


def _is_packed_term(x: Expr) -> bool:
    return isinstance(x, Read) and TERM_MARK in x.tensor.name


def _rounded(x: Expr) -> Expr:
    return apply("round_bf16", x)


def is_bf16(x: Expr) -> bool:
    match x:
        case Read(tensor):
            return tensor.dtype.widened is DType.BF16
        case Apply("to_f32", (whole,)):
            return whole.dtype is DType.BOOL or (isinstance(whole, Read) and whole.tensor.dtype.is_quantised)
        case Apply("round_f32", (inner,)):
            return is_bf16(inner)
    return is_one_of(x, "round_bf16")
