"""The least and the greatest value of an integer. They spare most positions their clamps and their tests."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...ir.types import DType

Bounds: TypeAlias = tuple[int, int]

ANY_I32: Bounds = -(2**31), 2**31 - 1
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "not": operator.invert,
}
_SHIFTS: dict[str, Callable[..., Any]] = {"shl": operator.lshift, "shr": operator.rshift}
_ORDERINGS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
UNBOUNDED: Bounds = -(2**63), 2**63


def range_of(dtype: DType) -> Bounds:
    """Of an integer type."""
    return (int(dtype.limits.min), int(dtype.limits.max)) if dtype.is_quantised else ANY_I32


def hull(*bounds: Bounds) -> Bounds:
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def bounds_of(op: str, operands: Sequence[Bounds]) -> Bounds:
    """Of the exact result, which may be beyond i32."""
    shift = _SHIFTS.get(op) if operands[-1][0] >= 0 and operands[-1][1] < DType.I32.bits else None
    if function := _MONOTONIC.get(op) or _ORDERINGS.get(op) or shift:
        corners = [int(function(*each)) for each in itertools.product(*operands)]
        return min(corners), max(corners)
    match op, operands:
        case "where", (_, *branches):
            return hull(*branches)
        case "eq" | "ne", ((low, high), (other_low, other_high)):
            return (int(op == "ne"),) * 2 if high < other_low or other_high < low else (0, 1)
        case "floordiv", ((low, high), (least, most)) if least > 0:
            return min(low // least, low // most), max(high // least, high // most)
        case "mod", (_, (least, most)) if least > 0:
            return 0, most - 1
        case "abs" | "floordiv" | "mod" | "quotient" | "remainder" | "sign" | "from_end", _:
            largest = max(map(abs, hull(*operands))) + 1
            return -largest, largest
        case "shr", (shifted, _):
            return hull(shifted, (min(shifted[0], 0), 0))
        case "and", _ if masks := [high for low, high in operands if low >= 0]:
            return 0, min(masks)
        case "and" | "or" | "xor", _:
            low, high = hull(*operands)
            reach = 1 << max(~low, high).bit_length()
            return -reach * (low < 0), reach - 1
    return UNBOUNDED
