"""XLA's `gather` and `scatter`. Each moves blocks, which start at the positions along the last axis of `starts`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.lax import GatherScatterMode

from ...ir.types import DType
from ..arrays.graph import Array, Shape, constant
from ..arrays.indexing import Position, put, select, take
from ..arrays.scalars import all_of, apply, cast, clamp, stop_gradient, where, within
from ..arrays.views import iota, placed


def gather(
    dtype: DType, shape: Shape, x: Array, starts: Array, *, dimension_numbers: Any, mode: Any, fill_value: Any, **_: Any
) -> Array:
    fills = mode is GatherScatterMode.FILL_OR_DROP
    positions, fits = _positions(x, starts, shape, not fills, *dimension_numbers)
    found = take(x, positions, shape)
    if (
        mode is GatherScatterMode.PROMISE_IN_BOUNDS
    ):  # as in `x[i]`: past the end it reads the last, but with no gradient
        return where(fits, found, stop_gradient(found))
    return where(fits, found, constant(fill_value, dtype)) if fills else found


def scatter(
    op: str,
    dtype: DType,
    shape: Shape,
    x: Array,
    starts: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    clamps = mode is GatherScatterMode.CLIP
    positions, fits = _positions(x, starts, updates.shape, clamps, *dimension_numbers)
    # `put` drops each element that is out of range, and XLA the whole of such a block.
    if not clamps and any(
        axis not in dimension_numbers.inserted_window_dims for axis in dimension_numbers.scatter_dims_to_operand_dims
    ):
        first = dimension_numbers.scatter_dims_to_operand_dims[0]
        positions[first] = where(fits, positions[first], -1)
    return put("add", x, positions, apply("neg", updates)) if op == "sub" else put(op, x, positions, updates)


def _positions(
    x: Array,
    starts: Array,
    shape: Shape,
    clamps: bool,
    within_block: Sequence[int],
    collapsed: Sequence[int],
    started: Sequence[int],
    x_batch: Sequence[int],
    starts_batch: Sequence[int],
) -> tuple[list[Any], Array]:
    """Where in `x` each element of the blocks lies, and whether its block fits. The blocks together have `shape`."""
    blocks = [axis for axis in range(len(shape)) if axis not in within_block]
    inner = dict(zip((axis for axis in range(x.rank) if axis not in (*collapsed, *x_batch)), within_block, strict=True))
    batch = {ours: blocks[theirs] for ours, theirs in zip(x_batch, starts_batch, strict=True)}
    positions: list[Position] = []
    tests, starts = [], cast(starts, DType.I32)
    for axis, length in enumerate(x.shape):
        size = shape[inner[axis]] if axis in inner else 1
        if axis in batch or (size == length and axis in inner and axis not in started):
            positions.append((batch | inner)[axis])
            continue
        start = constant(0, DType.I32)
        if axis in started:
            start = placed(select(starts, starts.rank - 1, started.index(axis)), shape, blocks)
            tests.append(within(start, 0, length - size))
            start = clamp(start, 0, length - size) if clamps else start
        positions.append(apply("add", start, iota(shape, inner[axis])) if axis in inner else start)
    return positions, all_of(tests)
