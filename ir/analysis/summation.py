"""How many terms an f32 sum may take in one after another. Each addition rounds, and equal terms all round one way."""

from __future__ import annotations

import math

from ..expr import Apply, Const, Expr, Index
from ..schedule import Combine, Kernel, Store
from ..types import DType
from .positions import Runs

# A sum that rounds up or down at random, with no bias, errs by about sqrt(n) / 2**25 of its size.
MOST_DITHERED_TERMS = 2**20


def most_plain_terms(is_narrow: bool) -> int:
    """So many roundings of 2**-24 stay under a sixth of the error that results may have: 2e-4, or 3e-2 if narrow."""
    return 2**16 if is_narrow else 2**9


def terms_of(store: Store, kernel: Kernel | None = None) -> int:
    """How many floats a scatter may add to one element. Its kernel has the formulas of its positions."""
    if not (isinstance(store, Combine) and store.op == "add" and store.tensor.dtype is DType.F32):
        return 0
    positions = list(map(Runs(kernel).written_out, store.positions)) if kernel else store.positions
    return math.prod(min(_meeting(index, each) for each in positions) for index in store.indices)


def _meeting(index: Index, position: Expr) -> int:
    """How many of the index's values can share one value of the position."""
    match position:
        case Apply("mod", (dividend, Const(int(period)))) if dividend is index and period > 0:
            return -(-index.axis.size // period)
    return 1 if position is index else index.axis.size


def is_long_sum(store: Store, kernel: Kernel | None = None, is_narrow: bool = False) -> bool:
    return terms_of(store, kernel) > most_plain_terms(is_narrow)
