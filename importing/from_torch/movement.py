"""Rules for the operators that only move elements: views, concatenations and indexing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.types import DType
from ..arrays import indexing, views
from ..arrays.graph import Array, Constant
from ..arrays.indexing import Position
from ..arrays.scalars import Operand, affine, apply, stop_gradient, where, within
from ..imported import CannotImport
from .rules import Wanted, axes_of, rule


@rule("view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias view_copy squeeze_copy unsqueeze_copy")
def _reshaped(wanted: Wanted, x: Array, *given: Any) -> Array:
    if given and not isinstance(given[0], int | Sequence):
        raise CannotImport("a view as another type")
    return x


@rule("expand")
def _expand(wanted: Wanted, x: Array, size: Any, *, implicit: bool = False) -> Array:
    return views.broadcast_to(x, wanted.shape)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(wanted: Wanted, x: Array, shape: Any, axes: Sequence[int]) -> Array:
    return views.placed(x, wanted.shape, axes)


@rule("permute")
def _permute(wanted: Wanted, x: Array, dims: Sequence[int]) -> Array:
    return views.transpose(x, dims)


@rule("transpose t")
def _transpose(wanted: Wanted, x: Array, dim0: int = 0, dim1: int = -1) -> Array:
    pair = axes_of(x, [dim0, dim1])
    swapped = dict(zip(pair, reversed(pair), strict=True))
    return views.transpose(x, (swapped.get(axis, axis) for axis in range(x.rank)))


@rule("repeat")
def _repeat(wanted: Wanted, x: Array, repeats: Sequence[int]) -> Array:
    return views.tile(views.respaced(x, 0, *[1] * (len(repeats) - x.rank), count=0), repeats)


@rule("flip")
def _flip(wanted: Wanted, x: Array, dims: Sequence[int]) -> Array:
    return indexing.flip(x, axes_of(x, dims)) if dims else x


@rule("select")
def _select(wanted: Wanted, x: Array, dim: int, index: int) -> Array:
    return indexing.select(x, dim % x.rank, index % x.shape[dim])


@rule("slice")
def _slice(
    wanted: Wanted, x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    kept = range(x.shape[dim])[start:end:step]
    return indexing.sliced(x, dim % x.rank, kept.start, len(kept), step)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(wanted: Wanted, x: Array, sizes: int | Sequence[int], dim: int = 0) -> list[Array]:
    length = x.shape[dim]
    ends = (
        [*range(0, length or 1, sizes or 1), length]
        if isinstance(sizes, int)
        else itertools.accumulate(sizes, initial=0)
    )
    return [_slice(wanted, x, dim, start, end) for start, end in itertools.pairwise(ends)]


@rule("unbind")
def _unbind(wanted: Wanted, x: Array, dim: int = 0) -> list[Array]:
    return [_select(wanted, x, dim, at) for at in range(x.shape[dim])]


@rule("cat")
def _cat(wanted: Wanted, tensors: Sequence[Array], dim: int = 0) -> Array:
    parts = [wanted.typed(each) for each in tensors if each.rank == len(wanted.shape)]  # an empty vector goes with all
    return indexing.concatenate(parts, dim % len(wanted.shape))


@rule("stack")
def _stack(wanted: Wanted, tensors: Sequence[Array], dim: int = 0) -> Array:
    return indexing.stack(list(map(wanted.typed, tensors)), dim % len(wanted.shape))


@rule("constant_pad_nd")
def _pad(wanted: Wanted, x: Array, pad: Sequence[int], value: Constant = 0) -> Array:
    widths = [*zip(pad[::2], pad[1::2], itertools.repeat(0)), *[(0, 0, 0)] * (x.rank - len(pad) // 2)]
    return indexing.pad(x, wanted.typed(value), widths[::-1])


@rule("unfold")
def _unfold(wanted: Wanted, x: Array, dimension: int, size: int, step: int) -> Array:
    shape, axis = wanted.shape, dimension % max(x.rank, 1)
    return indexing.along(x, {axis: affine(views.iota(shape, axis), step, views.iota(shape, -1))}, shape)


@rule("diagonal")
def _diagonal(wanted: Wanted, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return indexing.take(x, _on_diagonal(x, wanted.shape, offset, dim1, dim2), wanted.shape)


@rule("diagonal_scatter")
def _diagonal_scatter(wanted: Wanted, x: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return indexing.put("replace", x, _on_diagonal(x, src.shape, offset, dim1, dim2), wanted.typed(src))


def _on_diagonal(x: Array, shape: Sequence[int], offset: int, dim1: int, dim2: int) -> list[Position]:
    starts, others = {dim1 % x.rank: max(-offset, 0), dim2 % x.rank: max(offset, 0)}, itertools.count()
    return [
        apply("add", views.iota(shape, -1), starts[axis]) if axis in starts else next(others) for axis in range(x.rank)
    ]


@rule("slice_scatter")
def _slice_scatter(
    wanted: Wanted, x: Array, src: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    """As a choice between two reads, which fuses where a `Scatter` would not."""
    kept, axis = range(x.shape[dim])[start:end:step], dim % x.rank
    offset = apply("sub", views.iota(x.shape, axis), kept.start)
    is_new = apply("and", within(offset, 0, (len(kept) - 1) * step), apply("eq", apply("mod", offset, step), 0))
    new = (
        src if len(kept) in (1, x.shape[dim]) else indexing.along(src, {axis: apply("floordiv", offset, step)}, x.shape)
    )
    return where(is_new, wanted.typed(new), x)


@rule("select_scatter")
def _select_scatter(wanted: Wanted, x: Array, src: Array, dim: int, index: int) -> Array:
    start = index % x.shape[dim]
    return _slice_scatter(wanted, x, views.respaced(src, dim % x.rank, 1, count=0), dim, start, start + 1)


def _checked(wanted: Wanted, positions: Array, length: int, counts_from_end: bool = False) -> Array:
    if positions.dtype is not DType.I32:
        raise CannotImport("indexing by a mask", "use torch.where")
    wanted.checks.append(within(positions, -length * counts_from_end, length - 1))
    return apply("from_end", positions, length) if counts_from_end else positions


def _indexed(wanted: Wanted, x: Array, indices: Sequence[Array | None]) -> tuple[list[Position], list[int]]:
    """As in NumPy: the axes of the indices replace those that they index, or come first if those lie apart."""
    given = {axis: _checked(wanted, each, x.shape[axis], True) for axis, each in enumerate(indices) if each is not None}
    brought = np.broadcast_shapes(*(each.shape for each in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    kept = [axis for axis in range(x.rank) if axis not in given]
    shape = [*(x.shape[axis] for axis in kept[:first]), *brought, *(x.shape[axis] for axis in kept[first:])]
    positions: dict[int, Position] = {axis: at + len(brought) * (at >= first) for at, axis in enumerate(kept)}
    for axis, each in given.items():
        positions[axis] = views.placed(each, shape, range(first + len(brought) - each.rank, first + len(brought)))
    return [positions[axis] for axis in range(x.rank)], shape


@rule("index _unsafe_index")
def _index(wanted: Wanted, x: Array, indices: Sequence[Array | None]) -> Array:
    return indexing.take(x, *_indexed(wanted, x, indices))


@rule("index_put _unsafe_index_put")
def _index_put(
    wanted: Wanted, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype is DType.BOOL and not values.rank:
        new = apply("add", x, wanted.typed(values)) if accumulate else wanted.typed(values)
        return where(views.placed(mask, x.shape, range(mask.rank)), new, x)
    positions, shape = _indexed(wanted, x, indices)
    values = views.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    return indexing.put(
        "add" if accumulate else "replace", x, positions, views.broadcast_to(wanted.typed(values), shape)
    )


@rule("index_select")
def _index_select(wanted: Wanted, x: Array, dim: int, index: Array) -> Array:
    if not x.rank:
        return x
    positions = _checked(wanted, views.reshape(index, [wanted.shape[dim]]), x.shape[dim])
    return indexing.along(x, {dim % x.rank: views.placed(positions, wanted.shape, [dim % x.rank])}, wanted.shape)


@rule("embedding")
def _embedding(
    wanted: Wanted,
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    if scale_grad_by_freq or sparse:
        raise CannotImport("an embedding with sparse or scaled gradients")
    ids = views.placed(_checked(wanted, indices, weight.shape[0]), wanted.shape, range(indices.rank))
    rows = indexing.take(weight, [ids, indices.rank], wanted.shape)
    return where(apply("eq", ids, padding_idx), stop_gradient(rows), rows) if padding_idx >= 0 else rows


def _along(wanted: Wanted, x: Array, dim: int, index: Array) -> list[Position]:
    """Along the other axes `index` may be shorter than `x`."""
    if x.rank != index.rank or not x.rank:
        raise CannotImport("positions along an axis of a scalar")
    positions: list[Position] = [
        views.iota(index.shape, axis) if index.shape[axis] < x.shape[axis] else axis for axis in range(x.rank)
    ]
    positions[dim] = _checked(wanted, index, x.shape[dim])
    return positions


@rule("gather")
def _gather(wanted: Wanted, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if sparse_grad:
        raise CannotImport("'gather' with sparse gradients")
    return indexing.take(x, _along(wanted, x, dim, index), index.shape)


@rule("scatter")
def _scatter(wanted: Wanted, x: Array, dim: int, index: Array, src: Operand, *, reduce: str = "replace") -> Array:
    positions, updates = _along(wanted, x, dim, index), wanted.typed(src)
    for axis, size in enumerate(index.shape[: updates.rank]):
        updates = indexing.sliced(updates, axis, 0, size)
    return indexing.put(reduce.replace("multiply", "mul"), x, positions, views.broadcast_to(updates, index.shape))


@rule("scatter_add")
def _scatter_add(wanted: Wanted, x: Array, dim: int, index: Array, src: Array) -> Array:
    return _scatter(wanted, x, dim, index, src, reduce="add")
