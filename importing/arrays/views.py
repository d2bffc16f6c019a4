"""Parameters, positions, and the operations that move no data: transposes, broadcasts and reshapes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from ...ir.types import DType
from .dims import matched
from .graph import Array, Dims, Over, Shape, Use, constant, fresh, operation, use


def parameter(dtype: DType, shape: Shape) -> Array:
    """Its readers go through `loosened`."""
    return operation("variable", (), dtype, fresh(shape, whole=range(len(shape))))


def loosened(x: Array) -> Array:
    """The same array, along axes that its readers may split."""
    return alias(use(x, dims := fresh(x.shape)), dims)


def iota(shape: Shape, axis: int) -> Array:
    dims = fresh([shape[axis]])
    ramp = operation("index", [Over(dims)], DType.I32, dims, (0, max(shape[axis] - 1, 0)))
    ramp.ramp = dims[0] if ramp.value is None else None
    return placed(ramp, shape, [axis % len(shape)])


def alias(source: Use, dims: Dims) -> Array:
    x = source.array
    if x.value is not None:
        return constant(x.value, x.dtype, [dim.size for dim in dims])
    array = operation("alias", [source], x.dtype, dims, x.bounds)
    for have, want in ((have[0], want[0]) for have, want in source.pairs if len(have) == len(want) == 1):
        want.is_stacked = have.is_stacked
        array.ramp = want if have is x.ramp else array.ramp
    return array


def placed(x: Array, shape: Shape, axes: Sequence[int]) -> Array:
    """An array of that shape, in which the axes of `x` are those at `axes`. It repeats along the others."""
    if x.shape == tuple(shape) and list(axes) == list(range(x.rank)):
        return x
    dims = fresh(shape)
    return alias(use(x, [dims[axis] for axis in axes]), dims)


def broadcast_to(x: Array, shape: Shape) -> Array:
    return placed(x, shape, range(len(shape) - x.rank, len(shape)))


def transpose(x: Array, order: Iterable[int]) -> Array:
    order = [axis % x.rank for axis in order]
    return placed(x, [x.shape[axis] for axis in order], [order.index(axis) for axis in range(x.rank)])


def reshape(x: Array, shape: Shape) -> Array:
    if x.shape == tuple(shape):
        return x
    if not math.prod(shape):
        return constant(0, x.dtype, shape)
    dims = fresh(shape)
    runs = matched(*([dim for dim in side if dim.size > 1] for side in (x.dims, dims)))
    return alias(Use(x, tuple(runs)), dims)


def respaced(x: Array, axis: int, *sizes: int, count: int = 1) -> Array:
    """With `sizes` in the place of `count` axes from `axis` on."""
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + count :]))


def squeeze(x: Array, axes: Collection[int]) -> Array:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def tile(x: Array, counts: Sequence[int]) -> Array:
    """As `np.tile`, with a count for each axis."""
    pairs = list(zip(counts, x.shape, strict=True))
    repeated = placed(x, [size for pair in pairs for size in pair], range(1, 2 * x.rank, 2))
    return reshape(repeated, [count * size for count, size in pairs])
