"""Scans and sorts: the operations to which the order of an axis matters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.types import DType
from .bounds import UNBOUNDED, Bounds, hull
from .graph import Array, Over, Use, fresh, operation, use
from .indexing import along
from .reductions import OF_BOOLS, identity
from .scalars import apply, cast
from .views import iota, loosened


def cumulative(op: str, x: Array, axis: int, reverse: bool = False) -> Array:
    """By "add", "mul", "max", "min" or "logaddexp"."""
    op, count = OF_BOOLS.get(op, op) if x.dtype is DType.BOOL else op, x.shape[axis]
    sums = hull(x.bounds, (x.bounds[0] * count, x.bounds[1] * count))
    bounds = {"add": sums, "mul": UNBOUNDED}.get(op, x.bounds)
    return _scan(op, [x], axis, reverse, -math.inf if op == "logaddexp" else None, bounds)


def running_extreme(op: str, x: Array, axis: int) -> list[Array]:
    """The "max" or the "min" so far, and its position. Of several ties or NaNs, the last gets all the gradient."""

    def turned(each: Array) -> Array:
        return each if op == "max" else apply("neg" if each.dtype.is_float else "not", each)

    key = turned(x if x.dtype.is_float else cast(x, DType.I32))
    lowest = identity("max", key.dtype)
    return [
        cast(turned(_scan("later_max", [key], axis, False, lowest, key.bounds)), x.dtype),
        _scan("later_argmax", [key, iota(x.shape, axis)], axis, False, (lowest, -1), (0, x.shape[axis] - 1)),
    ]


def recurrence(gate: Array, addend: Array, axis: int, reverse: bool) -> Array:
    """Each `h = gate * h + addend`, from 0."""
    if gate.value == 1:
        return cumulative("add", addend, axis, reverse)
    return _scan("affine_step", [gate, addend], axis, reverse, (1, 0), UNBOUNDED)


def _scan(op: str, parts: Sequence[Array], axis: int, reverse: bool, init: object, bounds: Bounds) -> Array:
    """The prefixes of the last part."""
    x = parts[-1]
    if x.shape[axis] <= 1:
        return x
    dims = fresh(x.shape, whole=[axis])
    over = dims[axis : axis + 1]
    args: list[Use | Over | str] = [*(use(each, dims) for each in parts[:-1]), use(x, dims, needs=over), Over(over)]
    options = [f"init={init}"] * (init is not None) + ["reverse=True"] * reverse
    name, args = ("cumsum", args) if op == "add" and not reverse else ("Scan", [op, *args, *options])
    return cast(loosened(operation(name, args, x.dtype.widened, dims, bounds)), x.dtype)


def ranking(x: Array, axis: int, count: int, descending: bool) -> Array:
    """The positions of the first elements of a stable sort, in which a NaN is the greatest and -0 equals 0."""
    if not descending:  # `~` reverses all of i32, as `-` would not
        x = apply("smallest_first", cast(x, DType.F32)) if x.dtype.is_float else apply("not", x)
    *own, into = fresh([*x.shape, count], whole=[axis, x.rank])
    over, dims = (own[axis],), (*own[:axis], into, *own[axis + 1 :])
    args = use(x, own, needs=over), Over(over), Over((into,))
    return loosened(operation("TopK", args, DType.I32, dims, (0, x.shape[axis] - 1)))


def with_signed_zeros(x: Array) -> Array:
    """A key that ranks -0 below 0."""
    return apply("zeros_apart", cast(x, DType.F32)) if x.dtype.is_float else x


def picked(x: Array, axis: int, positions: Array) -> Array:
    return along(x, {axis: positions}, positions.shape)
