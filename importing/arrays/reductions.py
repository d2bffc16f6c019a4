"""Reductions and products."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence

from ...ir.types import DType
from .bounds import UNBOUNDED, hull, range_of
from .graph import Array, Constant, Over, Use, constant, fresh, operation, use
from .indexing import take
from .scalars import cast
from .views import squeeze

OF_BOOLS = {"add": "max", "mul": "min"}


def identity(op: str, dtype: DType) -> Constant:
    low, high = (-math.inf, math.inf) if dtype.is_float else (0, 1) if dtype is DType.BOOL else range_of(dtype)
    return {"add": 0, "mul": 1, "max": low, "min": high}[op]


def reduce(op: str, x: Array, axes: Collection[int]) -> Array:
    """By "add", "mul", "max" or "min"; or as the prelude's "mean", "variance" or "logsumexp"."""
    dims, op = fresh(x.shape), OF_BOOLS.get(op, op) if x.dtype is DType.BOOL else op
    over, kept = (tuple(dim for axis, dim in enumerate(dims) if (axis in axes) == side) for side in (True, False))
    count = math.prod(each.size for each in over)
    if count == 1 and op != "variance":
        return squeeze(x, axes)
    if not count and op in ("add", "mul", "max", "min"):
        return constant(identity(op, x.dtype), x.dtype, [each.size for each in kept])
    bounds = {"add": (x.bounds[0] * count, x.bounds[1] * count), "mul": UNBOUNDED}.get(op, x.bounds)
    args: list[Use | Over | str] = [use(x, dims, needs=over), Over(over)]
    name, args = ("Reduce", [op, *args]) if op in ("mul", "max", "min") else ("sum" if op == "add" else op, args)
    return cast(operation(name, args, x.dtype.widened, kept, bounds), x.dtype)


def position_of(op: str, x: Array, axis: int) -> Array:
    """`op` is "argmax" or "argmin"."""
    dims = fresh(x.shape, whole=[axis])
    over, kept = dims[axis : axis + 1], dims[:axis] + dims[axis + 1 :]
    return operation("Reduce", (op, use(x, dims, needs=over), Over(over)), DType.I32, kept, (0, x.shape[axis] - 1))


def first_extreme(op: str, x: Array, axis: int) -> tuple[Array, Array]:
    """The "max" or the "min", and its position. Of several ties, the first gets all the gradient."""
    found = position_of(f"arg{op}", x, axis)
    return take(x, [found if each == axis else each - (each > axis) for each in range(x.rank)], found.shape), found


def normalise(op: str, x: Array, axes: Collection[int], *options: Constant) -> Array:
    """A function of the prelude that keeps the axes which it reduces along, as "softmax" does."""
    dims = fresh(x.shape)
    over = tuple(dim for axis, dim in enumerate(dims) if axis in axes)
    mask = [True] * (op == "masked_softmax")
    return operation(op, (use(x, dims, needs=over), *mask, Over(over), *options), x.dtype, dims)


def contract(
    x: Array, x_labels: Sequence[Hashable], y: Array, y_labels: Sequence[Hashable], labels: Sequence[Hashable]
) -> Array:
    """An einsum of two operands of one type. A label that the result lacks is in both."""
    sizes = dict(zip((*x_labels, *y_labels), (*x.shape, *y.shape), strict=True))
    dims = dict(zip(sizes, fresh(list(sizes.values())), strict=True))
    over = tuple(dim for label, dim in dims.items() if label not in labels)
    uses = [use(each, [dims[label] for label in own], over) for each, own in ((x, x_labels), (y, y_labels))]
    count, largest = math.prod(each.size for each in over), max(map(abs, hull(x.bounds, y.bounds))) ** 2
    dtype = DType.I32 if x.dtype is DType.BOOL else x.dtype.widened
    kept, bounds = tuple(dims[label] for label in labels), (-count * largest, count * largest)
    return operation("mul" if count == 1 else "MM", [*uses, *[Over(over)] * (count != 1)], dtype, kept, bounds)
