"""Combining values into an array at given positions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.ops import OPS
from ..evaluator import Array


def scatter_into(array: Array, op: str, positions: Sequence[Array], values: Array) -> None:
    """The positions have the shape of the values. Out of range is dropped, and under `replace` the last one wins."""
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
    else:
        ufunc: np.ufunc = OPS[op].meaning  # type: ignore[assignment]
        ufunc.at(elements, flat, kept)
