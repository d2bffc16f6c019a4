"""Folding constants: floats in float64, and integers exactly, up to 64 bits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ..ir.errors import Span
from ..ir.expr import Const, apply, constant
from ..ir.types import DType
from .limits import MAX_CONSTANT_BITS, too_many_bits
from .values import Constant


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        return 0
    # A base of 2 or more is already too large at this exponent, so 10 ** 10 ** 10 need not be worked out.
    return int(base ** (exponent if abs(base) < 2 else min(exponent, MAX_CONSTANT_BITS + 1)))


def _shifted_left(value: int, count: int) -> int:
    return value << min(count, MAX_CONSTANT_BITS + 1) if count >= 0 else 0


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "xor", "lt", "le", "gt", "ge", "eq", "ne")},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": _power,
    "shl": _shifted_left,
    "shr": lambda a, b: a >> (b if b >= 0 else MAX_CONSTANT_BITS),
    "abs": abs,
    "max": max,
    "min": min,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


def fold(op: str, operands: Sequence[Constant], dtype: DType, span: Span) -> Constant:
    """`op` on constants that are first converted to `dtype`."""
    if dtype is DType.I32:
        return checked(_ON_INTEGERS[op](*map(int, operands)), span)
    folded = apply(op, *(constant(operand, dtype) for operand in operands))
    assert isinstance(folded, Const)
    return folded.value


def checked(value: int, span: Span) -> int:
    if value.bit_length() > MAX_CONSTANT_BITS:
        raise too_many_bits(span)
    return value
