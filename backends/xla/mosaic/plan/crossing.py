"""Divides a product over the rows among the warpgroups, which each hold only some of those rows.

Both operands go through shared memory, so that each warpgroup can sum all the rows for a part of the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .....ir.analysis.transfers import Transfer
from .....ir.expr import Dot, Index, Ref
from .padding import MATRIX_ROWS, PaddedShapes


@dataclass(frozen=True)
class Crossing:
    dims: tuple[Index, ...]  # of its result, in the array's order
    operands: tuple[Ref, ...]  # with each of those
    divided: Index
    parts: int  # if there are more warpgroups, the others store nothing


def crossing(dot: Dot, store: Transfer, shapes: PaddedShapes, workers: int) -> Crossing:
    """The tensor cores take either side in multiples of 64."""
    parts = {index: math.gcd(workers, shapes.extents[index] // MATRIX_ROWS) for index in store.dims}
    parts = {index: 1 if shapes.extents[index] % MATRIX_ROWS else count for index, count in parts.items()}
    divided = max(parts, key=parts.__getitem__)
    operands = (arg for index in store.dims for arg in dot.args if index in arg.free and isinstance(arg, Ref))
    return Crossing(store.dims, tuple(operands), divided, parts[divided])
