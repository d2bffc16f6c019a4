"""Combining values into an array at given positions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.ops import OPS
from ..evaluator import Array


def scatter_into(array: Array, op: str, positions: Sequence[Array], values: Array, residues: Array = None) -> None:
    """The positions have the shape of the values. Out of range is dropped, and under `replace` the last one wins.

    A long sum has `residues`: for each element of the array, what rounding has left out of it so far.
    """
    is_inside = np.ones(values.shape, bool)
    for position, size in zip(positions, array.shape, strict=True):
        is_inside &= (position >= 0) & (position < size)
    if not is_inside.any():
        return
    flat = np.ravel_multi_index([position[is_inside] for position in positions], array.shape)
    kept, elements = values[is_inside].astype(array.dtype), array.reshape(-1)
    if op == "replace":
        places, last = np.unique(flat[::-1], return_index=True)
        elements[places] = kept[::-1][last]
    elif residues is not None:
        places, owners = np.unique(flat, return_inverse=True)
        totals = np.bincount(owners, kept) + residues[places] + elements[places]
        elements[places] = totals
        residues[places] = np.where(np.isfinite(elements[places]), totals - elements[places], 0)
    else:
        ufunc: np.ufunc = OPS[op].meaning  # type: ignore[assignment]
        ufunc.at(elements, flat, kept)
