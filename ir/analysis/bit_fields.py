"""Finds the integers that are a few bits of a word, as in `(word & 15) - 8`.

A GPU makes a float of one without converting: it puts the bits in the fraction of 2**23, in which the lowest of them
counts 1, and takes that power away again.
"""

from __future__ import annotations

from typing import NamedTuple

from ..expr import Apply, Const, Expr
from ..types import DType

POWER = 2**23


class BitField(NamedTuple):
    word: Expr
    mask: int
    zero: int


def bit_field(value: Expr, zero: int = 0) -> BitField | None:
    match value:
        case Apply("sub", (Apply("and") as field, Const(int(zero)))) if 0 <= zero < POWER:
            return bit_field(field, zero)
        case Apply("and", (word, Const(int(mask)))) if value.dtype is DType.I32 and 0 <= mask < POWER:
            return BitField(word, mask, zero)
    return None
