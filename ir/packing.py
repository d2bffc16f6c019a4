"""Row-major positions: `head * 64 + dim`, built from indices and taken apart into them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .expr import Apply, Const, Expr, Index, apply
from .types import Axis

_MOST_PARTS = 32


def strides_of(axes: Sequence[Axis]) -> list[int]:
    return [math.prod(axis.size for axis in axes[place + 1 :]) for place in range(len(axes))]


def pack(parts: Sequence[Index]) -> Expr:
    packed: Expr = parts[0] if parts else Const(0)
    for part in parts[1:]:
        packed = apply("add", apply("mul", packed, Const(part.axis.size)), part)
    return packed


def packed_indices(position: Expr) -> list[Index]:
    """The indices that a position is the row-major packing of, or none."""
    terms: list[tuple[int, Index]] = []
    pending = [(position, 1)]
    while pending and len(terms) < _MOST_PARTS:
        match pending.pop():
            case Index() as index, scale:
                terms.append((scale, index))
            case Apply("add", (left, right)), scale:
                pending += [(right, scale), (left, scale)]
            case Apply("mul", (operand, Const(int(factor))) | (Const(int(factor)), operand)), scale:
                pending.append((operand, scale * factor))
            case Const(0), _:
                pass
            case _:
                return []
    terms.sort(key=lambda term: (-term[0], -term[1].axis.size))
    parts = [index for _, index in terms]
    is_packing = not pending and [scale for scale, _ in terms] == strides_of([each.axis for each in parts])
    return parts if is_packing and len(set(parts)) == len(parts) else []
