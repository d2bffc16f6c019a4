"""Arrays whose values are known. One that has a short formula becomes that formula, and the others parameters."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ...ir.types import DType
from .graph import Array, constant
from .indexing import stack
from .scalars import affine, all_of, apply, cast, where
from .views import broadcast_to, iota, reshape

Values: TypeAlias = np.ndarray[Any, Any]

MOST_EXAMINED = 2**26  # elements: a causal mask for 8,192 tokens
_MOST_LISTED = 4  # elements: more would not fit on a line


def formula_for(values: Values, dtype: DType) -> Array | None:
    if not values.size:
        return constant(0, dtype, values.shape)
    core = values.astype(dtype.computed.numpy) if dtype.is_narrow or dtype.is_quantised else values
    for axis in range(core.ndim):
        first = core.take([0], axis)
        core = first if ((core == first) & (np.signbit(core) == np.signbit(first))).all() else core
    table = core.squeeze()
    has_minus_zero = (np.signbit(table) & (table == 0)).any()  # which the formulas would take for 0
    found = (not has_minus_zero and (_ramp(table, dtype) or _band(table, dtype))) or _listed(table, dtype)
    return found and broadcast_to(reshape(found, core.shape), values.shape)


def _ramp(values: Values, dtype: DType) -> Array | None:
    """`np.arange`."""
    if values.ndim != 1 or dtype is DType.BOOL or not (np.abs(values) < 2**24).all():
        return None
    start, step = int(values[0]), int(values[1]) - int(values[0])
    is_ramp = (values == start + step * np.arange(len(values))).all()
    return cast(affine(iota(values.shape, 0), step, start), dtype) if is_ramp else None


def _band(values: Values, dtype: DType) -> Array | None:
    """`np.tril`, `np.eye`, or a sliding window: one value on some neighbouring diagonals, and another on the rest."""
    if values.ndim != 2:
        return None
    columns = values.shape[1]
    diagonals = np.concatenate([values[0, :0:-1], values[:, 0]])  # by row - column
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    is_band = len(changes) == 1 or (len(changes) == 2 and diagonals[0] == diagonals[-1])
    if not (is_band and (values[1:, 1:] == values[:-1, :-1]).all()):
        return None
    row, column = iota(values.shape, 0), iota(values.shape, 1)
    edges = zip(("ge", "lt"), changes.tolist(), strict=False)
    is_inside = all_of([apply(op, apply("sub", row, edge - columns + 1), column) for op, edge in edges])
    inside, outside = diagonals[changes[0]].item(), diagonals[0].item()
    return is_inside if inside is True else where(is_inside, inside, outside, dtype)


def _listed(values: Values, dtype: DType) -> Array | None:
    if values.size > _MOST_LISTED:
        return None
    return (
        stack([constant(each, dtype) for each in values.ravel().tolist()], 0)
        if values.ndim
        else constant(values.item(), dtype)
    )
