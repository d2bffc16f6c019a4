"""Reading and writing at positions: slices, pads and concatenations are all a `take` or a `put`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ...ir.types import DType
from .bounds import UNBOUNDED, hull
from .graph import Array, Over, Shape, Use, constant, fresh, operation, use
from .scalars import Operand, affine, all_of, apply, cast, unpacked, where, within
from .views import alias, broadcast_to, iota, loosened, placed, reshape, respaced, squeeze

Position: TypeAlias = Array | int  # an array of positions; or the number of an axis, for the position along that


def take(x: Array, positions: Sequence[Position], shape: Shape) -> Array:
    """An array of that shape, read from `x` at one position along each of its axes. One out of range reads 0."""
    positions = _with_ramps_as_axes(x, positions, shape)
    picked = {axis: each for axis, each in enumerate(positions) if isinstance(each, Array)}
    all_dims = fresh([*shape, *x.shape], whole=[len(shape) + axis for axis in picked])
    dims, own = all_dims[: len(shape)], all_dims[len(shape) :]
    over = tuple(own[axis] for axis in picked)
    source = use(x, [own[axis] if isinstance(each, Array) else dims[each] for axis, each in enumerate(positions)], over)
    is_inside = all(each.bounds[0] >= 0 and each.bounds[1] < x.shape[axis] for axis, each in picked.items())
    if not picked or (is_inside and x.value is not None):
        return alias(source, dims)
    if x.ramp and is_inside and (axis := x.dims.index(x.ramp)) in picked:
        return broadcast_to(picked[axis], shape)
    for axis in picked:
        x.dims[axis].is_picked = True
    args: tuple[Use | Over, ...] = (source, *(use(each, dims) for each in picked.values()), Over(over))
    return operation("Gather", args, x.dtype, dims, x.bounds if is_inside else hull(x.bounds, (0, 0)))


def put(op: str, x: Array, positions: Sequence[Position], updates: Array) -> Array:
    """`x` with `updates` combined into it, each at one position along each axis. One out of range is dropped."""
    positions = _with_ramps_as_axes(x, positions, updates.shape)
    if not math.prod(updates.shape):
        return x
    picked = {axis: each for axis, each in enumerate(positions) if isinstance(each, Array)}
    if not picked:  # `Scatter` needs an axis to go over
        first = constant(0, DType.I32)
        return reshape(put(op, respaced(x, 0, 1, count=0), [first, *positions], updates), x.shape)
    all_dims = fresh([*updates.shape, *x.shape], whole=[updates.rank + axis for axis in picked])
    theirs, own = all_dims[: updates.rank], all_dims[updates.rank :]
    dims = tuple(own[axis] if isinstance(each, Array) else theirs[each] for axis, each in enumerate(positions))
    looped = [each for each in theirs if each not in dims]
    args: tuple[str | Use, ...] = (
        op,
        use(x, dims, dims),
        *(use(each, theirs) for each in picked.values()),
        use(updates, theirs, looped),
    )
    sums = op in ("add", "mul")
    dtype = x.dtype if op == "replace" else DType.I32 if sums and x.dtype is DType.BOOL else x.dtype.widened
    over, bounds = Over(tuple(own[axis] for axis in picked)), UNBOUNDED if sums else hull(x.bounds, updates.bounds)
    return cast(loosened(operation("Scatter", (*args, over), dtype, dims, bounds)), x.dtype)


def _with_ramps_as_axes(x: Array, positions: Sequence[Position], shape: Shape) -> list[Position]:
    """In `x[arange(n), labels]` the first position is no more than an axis that both have."""
    found = list(positions)
    for axis, each in enumerate(positions):
        if isinstance(each, Array) and each.ramp and each.ramp.size == x.shape[axis]:
            place = len(shape) - each.rank + each.dims.index(each.ramp)
            found[axis] = each if place in found else place
    return found


def along(x: Array, positions: Mapping[int, Array], shape: Shape) -> Array:
    """A `take` that keeps the other axes as they are."""
    return take(x, [positions.get(axis, axis) for axis in range(x.rank)], shape)


def resized(x: Array, axis: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def select(x: Array, axis: int, position: Operand) -> Array:
    """`x[..., position, ...]`, which lacks that axis."""
    at = position if isinstance(position, Array) else constant(position, DType.I32)
    if x.shape[axis] == 1 and at.value == 0:
        return squeeze(x, [axis])
    if x.slices and x.slices[0] == axis and at.value in range(x.shape[axis]):
        return x.slices[1][int(at.value or 0)]
    positions = [at if each == axis else each - (each > axis) for each in range(x.rank)]
    return take(x, positions, (*x.shape[:axis], *x.shape[axis + 1 :]))


def reinterpreted(x: Array, dtype: DType) -> Array:
    """The bits of integers as a type that is no wider. A narrower one adds a last axis."""
    if dtype.bits < x.dtype.bits:
        return unpacked(x, dtype)
    return select(unpacked(cast(x, DType.I32), dtype), x.rank, 0) if dtype.is_float else cast(x, dtype)


def sliced(x: Array, axis: int, start: Operand, size: int, step: int = 1) -> Array:
    """One of several equal parts, or every nth element, is one position of an axis that is split off."""
    length, first = x.shape[axis], start.value if isinstance(start, Array) else start
    if size == 1:
        return respaced(select(x, axis, start), axis, 1, count=0)
    if size and first is not None and 0 <= first < length:
        if step == 1 and length % size == first % size == 0:
            return select(respaced(x, axis, length // size, size), axis, first // size) if size < length else x
        if size * step == length and first < step:
            return select(respaced(x, axis, size, step), axis + 1, first)
    shape = resized(x, axis, size)
    return along(x, {axis: affine(iota(shape, axis), step, start)}, shape)


def flip(x: Array, axes: Sequence[int]) -> Array:
    return along(x, {each: apply("sub", x.shape[each] - 1, iota(x.shape, each)) for each in axes}, x.shape)


def stack(parts: Sequence[Array], axis: int) -> Array:
    shape = (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])
    others = [each for each in range(len(shape)) if each != axis]
    stacked = loosened(_chosen(iota(shape, axis), range(len(parts)), [placed(each, shape, others) for each in parts]))
    stacked.dims[axis].is_stacked, stacked.slices = True, (axis, parts)
    return stacked


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    parts = [each for each in parts if each.shape[axis]] or parts[:1]
    sizes = [each.shape[axis] for each in parts]
    if len(parts) == 1:
        return parts[0]
    if set(sizes) == {1}:
        return stack([squeeze(each, [axis]) for each in parts], axis)
    if len(set(sizes)) == 1:
        return respaced(stack(parts, axis), axis, sum(sizes), count=2)
    shape, starts = resized(parts[0], axis, sum(sizes)), [0, *itertools.accumulate(sizes[:-1])]
    position = iota(shape, axis)
    moved = [
        broadcast_to(part, shape)
        if part.shape[axis] == 1
        else along(part, {axis: apply("sub", iota(shape, axis), start)}, shape)
        for part, start in zip(parts, starts, strict=True)
    ]
    return _chosen(position, starts, moved)


def _chosen(position: Array, starts: Sequence[int], parts: Sequence[Array]) -> Array:
    """The last of the parts that starts at or before the position, by halving."""
    if not (half := len(parts) // 2):
        return parts[0]
    early, late = _chosen(position, starts[:half], parts[:half]), _chosen(position, starts[half:], parts[half:])
    return where(apply("lt", position, starts[half]), early, late)


def spread(x: Array, positions: Mapping[int, tuple[Array, int]], fill: Array, shape: Shape) -> Array:
    """Reads `x` as if, along some axes, its elements lay so many steps apart, with `fill` between and around them."""
    found = {axis: apply("floordiv", at, step) for axis, (at, step) in positions.items()}
    tests = [apply("eq", apply("mod", at, step), 0) for at, step in positions.values() if step > 1]
    tests += [within(at, 0, x.shape[axis] - 1) for axis, at in found.items() if fill.value != 0]
    return where(all_of(tests), along(x, found, shape), fill)


def pad(x: Array, fill: Array, widths: Sequence[tuple[int, int, int]]) -> Array:
    """Each axis gains elements before, after and between its own. A negative width cuts."""
    shape = [size + low + high + max(size - 1, 0) * gap for size, (low, high, gap) in zip(x.shape, widths, strict=True)]
    changed = {axis: each for axis, each in enumerate(widths) if any(each)}
    positions = {axis: (apply("sub", iota(shape, axis), low), gap + 1) for axis, (low, _, gap) in changed.items()}
    return spread(x, positions, fill, shape)


def updated(x: Array, updates: Array, starts: Sequence[Operand]) -> Array:
    """`x` with a block replaced, which starts in range."""
    is_cut = [theirs != ours for theirs, ours in zip(updates.shape, x.shape, strict=True)]
    positions = [
        apply("add", iota(updates.shape, axis), at) if is_cut[axis] else axis for axis, at in enumerate(starts)
    ]
    return put("replace", x, positions, updates) if any(is_cut) else updates
