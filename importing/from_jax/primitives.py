"""JAX's primitives, as arrays. A rule takes the type and shape of the result, the operands, and the parameters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...ir.types import DType
from ..arrays import indexing, ordered, reductions, views
from ..arrays.graph import Array, Shape, constant
from ..arrays.scalars import affine, apply, cast, clamp, lowest_bits, stop_gradient, truncating, where
from ..arrays.windows import Window, convolve, pool, windows
from ..imported import CannotImport
from .gathers import gather, scatter

Rule = Callable[..., Array | Sequence[Array]]

_SAME = "add sub mul neg abs max min pow lt le gt ge eq ne and or xor not"
_FUNCTIONS = "exp exp2 log log2 log1p sqrt rsqrt tanh erf sin cos floor"
_BORROWED = "sign ceil expm1 cbrt tan sinh cosh asinh acosh atanh atan atan2 asin acos erfc"
_SCALARS = {name: name for name in f"{_SAME} {_FUNCTIONS} {_BORROWED}".split()} | {
    "add_any": "add",
    "logistic": "sigmoid",
}
_SCALARS |= {"shift_left": "shl", "lt_to": "lt", "le_to": "le", "eq_to": "eq"}
_UNCHANGED = ("copy", "name", "device_put", "sharding_constraint", "reshard", "optimization_barrier", "pvary")
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "min", "or": "max"}


def _scalar(op: str, dtype: DType, shape: Shape, *operands: Array, **_: Any) -> Array:
    """`pow` may have an integer exponent, and `mul` a wider result."""
    return apply(op, *(cast(each, dtype) if dtype.is_float or op == "mul" else each for each in operands))


def _reduce(name: str, dtype: DType, shape: Shape, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    if name in ("and", "or") and dtype is not DType.BOOL:
        raise CannotImport(f"'reduce_{name}' of integers")
    return reductions.reduce(_REDUCTIONS[name], x, axes)


def _cumulative(op: str, dtype: DType, shape: Shape, x: Array, *, axis: int, reverse: bool) -> Array:
    return ordered.cumulative(op, x, axis, reverse)


def _position(op: str, dtype: DType, shape: Shape, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return reductions.position_of(op, x, axes[0])


def _slides(*columns: Sequence[Any]) -> list[Window]:
    """From each axis's size, count, stride, paddings, dilation and spacing."""
    return [
        Window(size, count, stride, ends[0], *rest) for size, count, stride, ends, *rest in zip(*columns, strict=True)
    ]


def _pool(op: str, dtype: DType, shape: Shape, x: Array, **params: Any) -> Array:
    keys = "window_strides", "padding", "window_dilation", "base_dilation"
    slides = _slides(params["window_dimensions"], shape, *(params[key] for key in keys))
    moving = {axis: each for axis, each in enumerate(slides) if each != Window(1, x.shape[axis])}
    return pool(op, x, moving)


RULES: dict[str, Rule] = {
    **{name: functools.partial(_scalar, op) for name, op in _SCALARS.items()},
    **dict.fromkeys(_UNCHANGED, lambda dtype, shape, *operands, **_: operands),
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in _REDUCTIONS},
    **{f"cum{name}": functools.partial(_cumulative, _REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")},
    **{f"reduce_window_{name}": functools.partial(_pool, _REDUCTIONS[name]) for name in ("sum", "max", "min")},
    **{op: functools.partial(_position, op) for op in ("argmax", "argmin")},
    "cumlogsumexp": functools.partial(_cumulative, "logaddexp"),
    "gather": gather,
    "scatter": functools.partial(scatter, "replace"),
    **{
        f"scatter{mark}{op}": functools.partial(scatter, op)
        for mark in "-_"
        for op in ("add", "sub", "mul", "min", "max")
    },
    "convert_element_type": lambda dtype, shape, x, **_: cast(x, dtype),
    "stop_gradient": lambda dtype, shape, x: stop_gradient(x),
    "square": lambda dtype, shape, x: apply("mul", x, x),
    "one_minus_square": lambda dtype, shape, x: apply("mul", apply("add", 1, x), apply("sub", 1, x)),
    "is_finite": lambda dtype, shape, x: apply("lt", apply("abs", x), math.inf),
    "polynomial": lambda dtype, shape, x, *terms, **_: functools.reduce(
        lambda sum, each: affine(sum, x, each), terms[::-1]
    ),
    "fmuladd": lambda dtype, shape, x, y, z: affine(x, y, z),
    "div": lambda dtype, shape, x, y: apply("div", x, y) if dtype.is_float else truncating("quotient", x, y),
    "rem": lambda dtype, shape, x, y: truncating("remainder", x, y),
    "iota": lambda dtype, _, /, *, dimension, shape, **__: cast(views.iota(shape, dimension), dtype),
    "empty": lambda dtype, shape, /, **_: constant(0, dtype, shape),
    "empty2": lambda dtype, shape, /, **_: constant(0, dtype, shape),
    "squeeze": lambda dtype, shape, x, **_: views.reshape(x, shape),
    "transpose": lambda dtype, shape, x, *, permutation: views.transpose(x, permutation),
    "rev": lambda dtype, shape, x, *, dimensions: indexing.flip(x, dimensions),
    "concatenate": lambda dtype, shape, *parts, dimension: indexing.concatenate(parts, dimension),
    "stack": lambda dtype, shape, *parts, axis: indexing.stack(parts, axis),
    "unstack": lambda dtype, shape, x, *, axis: [indexing.select(x, axis, at) for at in range(x.shape[axis])],
    "pad": lambda dtype, shape, x, fill, *, padding_config: indexing.pad(x, fill, padding_config),
}


def _rule(function: Rule) -> Rule:
    RULES[function.__name__.lstrip("_")] = function
    return function


@_rule
def _broadcast_in_dim(
    dtype: DType, shape: Shape, x: Array, /, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Array:
    return views.placed(x, shape, broadcast_dimensions)


@_rule
def _reshape(dtype: DType, shape: Shape, x: Array, *, dimensions: Sequence[int] | None, **_: Any) -> Array:
    return views.reshape(x if dimensions is None else views.transpose(x, dimensions), shape)


@_rule
def _platform_index(dtype: DType, shape: Shape, *, platforms: Sequence[Any]) -> Array:
    if None not in platforms:
        raise CannotImport("'platform_dependent' without a default")
    return constant(platforms.index(None), dtype)


@_rule
def _clamp(dtype: DType, shape: Shape, low: Array, x: Array, high: Array) -> Array:
    """At a bound it has no slope."""
    clamped = clamp(x, low, high)
    return where(apply("or", apply("eq", x, low), apply("eq", x, high)), stop_gradient(clamped), clamped)


@_rule
def _tile(dtype: DType, shape: Shape, x: Array, *, reps: Sequence[int]) -> Array:
    return views.tile(x, reps)


@_rule
def _integer_pow(dtype: DType, shape: Shape, x: Array, *, y: int) -> Array:
    return apply("pow", x, y) if y >= 0 else apply("div", 1, apply("pow", x, -y))


@_rule
def _shift_right_arithmetic(dtype: DType, shape: Shape, x: Array, count: Array) -> Array:
    """It spreads the top bit even of an unsigned type."""
    return cast(apply("shr", lowest_bits(x, dtype.bits, is_signed=True), count), dtype)


@_rule
def _shift_right_logical(dtype: DType, shape: Shape, x: Array, count: Array) -> Array:
    if dtype.is_quantised or x.bounds[0] >= 0:
        return cast(apply("shr", lowest_bits(x, dtype.bits, is_signed=False), count), dtype)
    if count.value in range(1, dtype.bits):
        return lowest_bits(apply("shr", x, count), dtype.bits - count.bounds[0], is_signed=False)
    return apply("shift_right_logical", x, count)


@_rule
def _bitcast_convert_type(dtype: DType, shape: Shape, x: Array, **_: Any) -> Array:
    if x.dtype.is_float or dtype is DType.F32 or dtype.bits > x.dtype.bits:
        raise CannotImport(f"'bitcast_convert_type' from {x.dtype} to {dtype}")
    return indexing.reinterpreted(x, dtype)


@_rule
def _round(dtype: DType, shape: Shape, x: Array, *, rounding_method: Any) -> Array:
    return apply("round" if rounding_method.name == "TO_NEAREST_EVEN" else "round_half_away", x)


@_rule
def _reduce_precision(dtype: DType, shape: Shape, x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    if not (narrow := {(8, 23): DType.F32, (8, 7): DType.BF16}.get((exponent_bits, mantissa_bits))):
        raise CannotImport(f"'reduce_precision' to {exponent_bits} and {mantissa_bits} bits")
    return cast(cast(x, narrow), dtype)


@_rule
def _select_n(dtype: DType, shape: Shape, which: Array, /, *cases: Array) -> Array:
    if which.dtype is DType.BOOL:
        return where(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(apply("ge", which, number), case, chosen)
    return chosen


@_rule
def _slice(dtype: DType, shape: Shape, x: Array, *, start_indices: Sequence[int], strides: Any, **_: Any) -> Array:
    for axis, start in enumerate(start_indices):
        x = indexing.sliced(x, axis, start, shape[axis], strides[axis] if strides else 1)
    return x


@_rule
def _split(dtype: DType, shape: Shape, x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    return [indexing.sliced(x, axis, start, int(size)) for start, size in zip(starts, sizes, strict=False)]


@_rule
def _dynamic_slice(dtype: DType, shape: Shape, x: Array, *starts: Array, **_: Any) -> Array:
    for axis, start in enumerate(starts):
        x = indexing.sliced(x, axis, clamp(cast(start, DType.I32), 0, x.shape[axis] - shape[axis]), shape[axis])
    return x


@_rule
def _dynamic_update_slice(dtype: DType, shape: Shape, x: Array, updates: Array, *starts: Array) -> Array:
    sizes = zip((cast(each, DType.I32) for each in starts), x.shape, updates.shape, strict=True)
    return indexing.updated(x, updates, [clamp(start, 0, whole - part) for start, whole, part in sizes])


@_rule
def _top_k(dtype: DType, shape: Shape, x: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array]:
    positions = ordered.ranking(ordered.with_signed_zeros(x), axis % x.rank, k, descending=True)
    return [ordered.picked(x, axis % x.rank, positions), positions]


@_rule
def _sort(dtype: DType, shape: Shape, *operands: Array, dimension: int, num_keys: int, **_: Any) -> Sequence[Array]:
    """One stable sort for each key, from the last to the first."""
    for key in reversed(range(num_keys)):
        positions = ordered.ranking(operands[key], dimension, shape[dimension], descending=False)
        operands = tuple(ordered.picked(each, dimension, positions) for each in operands)
    return operands


@_rule
def _dot_general(dtype: DType, shape: Shape, x: Array, y: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    y_labels = [shared.get(axis, x.rank + axis) for axis in range(y.rank)]
    free = [each for each in (*range(x.rank), *y_labels) if each not in shared.values()]
    working = x.dtype if x.dtype is y.dtype and x.dtype.is_float == dtype.is_float else dtype
    if working is DType.F16 and dtype is DType.F32:  # the sums may be beyond the range of f16
        working = dtype
    return cast(
        reductions.contract(cast(x, working), range(x.rank), cast(y, working), y_labels, [*x_batch, *free]), dtype
    )


@_rule
def _conv_general_dilated(dtype: DType, shape: Shape, x: Array, kernel: Array, **params: Any) -> Array:
    x_order, kernel_order, order = params["dimension_numbers"]
    x, kernel = views.transpose(x, x_order), views.transpose(kernel, kernel_order)
    if (groups := params["batch_group_count"]) > 1:  # as in the gradient of a grouped convolution's kernel
        x = views.transpose(views.respaced(x, 0, groups, x.shape[0] // groups), [1, 0, *range(2, x.rank + 1)])
        x = views.respaced(x, 1, groups * x.shape[2], count=2)
    keys = "window_strides", "padding", "rhs_dilation", "lhs_dilation"
    slides = _slides(kernel.shape[2:], [shape[axis] for axis in order[2:]], *(params[key] for key in keys))
    return views.placed(cast(convolve(x, kernel, slides, groups * params["feature_group_count"]), dtype), shape, order)


@_rule
def _select_and_scatter_add(dtype: DType, shape: Shape, source: Array, x: Array, **params: Any) -> Array:
    """The gradient of pooling by an extreme: each window's goes to the first place that has it."""
    op, sizes, ones = "max" if params["select_prim"].name == "ge" else "min", params["window_dimensions"], [1] * x.rank
    slides = _slides(sizes, source.shape, params["window_strides"], params["padding"], ones, ones)
    patches = windows(x, dict(enumerate(slides)), constant(reductions.identity(op, dtype), dtype))
    chosen = reductions.position_of(f"arg{op}", views.reshape(patches, (*source.shape, math.prod(sizes))), x.rank)
    positions = []
    for axis, each in enumerate(slides):
        inner = apply("mod", apply("floordiv", chosen, math.prod(sizes[axis + 1 :])), each.size)
        positions.append(affine(views.iota(source.shape, axis), each.stride, apply("sub", inner, each.padding)))
    return indexing.put("add", constant(0, dtype, shape), positions, source)
