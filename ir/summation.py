"""How many terms an f32 sum may take in one after another. Each addition rounds, and equal terms all round one way."""

from __future__ import annotations

from .expr import positions_in
from .schedule import Combine, Store
from .types import DType

# A sum that rounds up or down at random, with no bias, errs by about sqrt(n) / 2**25 of its size.
MOST_DITHERED_TERMS = 2**20


def most_plain_terms(is_narrow: bool) -> int:
    """So many roundings of 2**-24 stay under a sixth of the error that results may have: 2e-4, or 3e-2 if narrow."""
    return 2**16 if is_narrow else 2**9


def terms_of(store: Store) -> int:
    """How many floats a scatter may add to one element."""
    if not (isinstance(store, Combine) and store.op == "add" and store.tensor.dtype is DType.F32):
        return 0
    return positions_in(index for index in store.indices if index not in store.positions)


def is_long_sum(store: Store, is_narrow: bool = False) -> bool:
    return terms_of(store) > most_plain_terms(is_narrow)
