"""Rules for the operators that combine elements: reductions, norms, products, attention and windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from ...ir.types import DType
from ..arrays import indexing, views
from ..arrays.graph import Array, Constant, constant
from ..arrays.reductions import contract, first_extreme, normalise, position_of, reduce
from ..arrays.scalars import apply, cast, where
from ..arrays.windows import Window, convolve, pool, windows
from ..imported import CannotImport
from .rules import RULES, Wanted, axes_of, rule

Axes: TypeAlias = int | Sequence[int] | None

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "mean": "mean", "logsumexp": "logsumexp"}
_REDUCTIONS |= {"prims.sum": "add"}
_SOFTMAXES = {"_softmax": "softmax", "_log_softmax": "log_softmax", "_safe_softmax": "masked_softmax"}


def _reduce(op: str, wanted: Wanted, x: Array, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return reduce(op, wanted.typed(x), axes_of(x, dim))


def _truth(op: str, wanted: Wanted, x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return reduce(op, wanted.typed(x), [] if dim == [] else axes_of(x, dim))


def _position(op: str, wanted: Wanted, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    if dim is None or not x.rank:
        x, dim = views.reshape(x, [math.prod(x.shape)]), 0
    return position_of(op, x, dim % x.rank)


def _extreme(op: str, wanted: Wanted, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return reduce(op, x, range(x.rank))
    return first_extreme(op, x, dim % x.rank) if x.rank else (x, constant(0, DType.I32))


def _softmax(op: str, wanted: Wanted, x: Array, dim: int, widens: Any = None) -> Array:
    return normalise(op, wanted.typed(x), axes_of(x, dim))


RULES |= {name: functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()}
RULES |= {name: functools.partial(_truth, op) for name, op in (("any", "max"), ("all", "min"))}
RULES |= {op: functools.partial(_position, op) for op in ("argmax", "argmin")}
RULES |= {op: functools.partial(_extreme, op) for op in ("max", "min")}
RULES |= {name: functools.partial(_softmax, op) for name, op in _SOFTMAXES.items()}


@rule("var prims.var")
def _var(wanted: Wanted, x: Array, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Array:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dim))
    degrees = count - (1 if correction is None else correction)
    return apply("mul", reduce("variance", x, axes_of(x, dim)), count / degrees if degrees > 0 else math.inf)


@rule("var_mean")
def _var_mean(wanted: Wanted, x: Array, dim: Axes = None, **options: Any) -> list[Array]:
    return [_var(wanted, x, dim, **options), reduce("mean", x, axes_of(x, dim))]


@rule("linalg_vector_norm")
def _norm(
    wanted: Wanted, x: Array, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    """At 0 it has no slope."""
    axes, x = axes_of(x, dim), cast(x, DType.F32)
    if math.isinf(ord):
        return reduce("max" if ord > 0 else "min", apply("abs", x), axes)
    if not ord:
        return reduce("add", cast(apply("ne", x, 0), DType.F32), axes)
    total = reduce("add", apply("pow", x if ord == 2 else apply("abs", x), ord), axes)
    root = apply("sqrt", total) if ord == 2 else apply("pow", total, 1 / ord)
    return root if ord <= 1 else where(apply("eq", total, 0), 0, root)


def _scaled(x: Array, weight: Array | None, bias: Array | None = None, along: int | None = None) -> Array:
    """Both go along the last axes, unless one is named."""
    for op, given in (("mul", weight), ("add", bias)):
        if given:
            x = apply(op, x, cast(given if along is None else views.placed(given, x.shape, [along]), x.dtype))
    return x


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    wanted: Wanted,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: float,
    eps: float,
) -> list[Array]:
    centred = _scaled(cast(x, DType.F32), None, apply("neg", mean), along=1)
    scale = apply("rsqrt", apply("add", cast(variance, DType.F32), eps))
    return [_scaled(centred, _scaled(scale, weight), bias, along=1)]


@rule("native_group_norm")
def _group_norm(
    wanted: Wanted,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    n: int,
    c: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Array]:
    normed = normalise("layernorm", views.respaced(x, 1, groups, c // groups), range(2, x.rank + 1), float(eps))
    return [_scaled(views.reshape(normed, x.shape), weight, bias, along=1)]


@rule("native_layer_norm")
def _layer_norm(
    wanted: Wanted, x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    axes, wide = range(x.rank - len(shape), x.rank), cast(x, DType.F32)
    scale = apply("rsqrt", apply("add", reduce("variance", wide, axes), eps))
    return [_scaled(normalise("layernorm", x, axes, float(eps)), weight, bias), reduce("mean", wide, axes), scale]


@rule("_fused_rms_norm")
def _rms_norm(wanted: Wanted, x: Array, shape: Sequence[int], weight: Array | None, eps: float | None) -> list[Array]:
    axes, eps = range(x.rank - len(shape), x.rank), float(DType.F32.limits.eps if eps is None else eps)
    scale = apply("rsqrt", apply("add", reduce("mean", apply("pow", cast(x, DType.F32), 2), axes), eps))
    return [_scaled(normalise("rmsnorm", x, axes, eps), weight), scale]


@rule("mm bmm mv dot _int_mm")
def _product(wanted: Wanted, x: Array, y: Array) -> Array:
    x_labels, y_labels = "bik"[-x.rank :], "k" if y.rank == 1 else "bkj"[-y.rank :]
    return contract(x, x_labels, y, y_labels, [each for each in "bij" if each in x_labels + y_labels])


@rule("addmm baddbmm addmv")
def _product_and_sum(
    wanted: Wanted, bias: Array, x: Array, y: Array, *, beta: Constant = 1, alpha: Constant = 1
) -> Array:
    product = apply("mul", _product(wanted, x, y), alpha)
    return apply("add", product, apply("mul", wanted.typed(bias), beta)) if beta else product


@rule("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention")
def _attention(
    wanted: Wanted,
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> list[Array]:
    """The other results are for PyTorch's own backward pass."""
    if dropout_p or return_debug_mask or q.rank != 4:
        raise CannotImport("fused attention with dropout")
    k, v = (_for_each_head(each, q.shape[1]) for each in (k, v))
    product = contract(q, "bhqd", k, "bhkd", "bhqk")
    scores = apply("div", product, math.sqrt(q.shape[-1])) if scale is None else apply("mul", product, scale)
    if is_causal:
        scores = where(apply("le", views.iota(scores.shape, 3), views.iota(scores.shape, 2)), scores, -math.inf)
    if attn_mask:
        is_bool = attn_mask.dtype is DType.BOOL
        scores = where(attn_mask, scores, -math.inf) if is_bool else apply("add", scores, cast(attn_mask, q.dtype))
    return [contract(normalise("masked_softmax" if attn_mask else "softmax", scores, [3]), "bhqk", v, "bhkd", "bhqd")]


def _for_each_head(x: Array, heads: int) -> Array:
    """Several heads may share their keys and values."""
    grouped = views.placed(x, (*x.shape[:2], heads // x.shape[1], *x.shape[2:]), (0, 1, 3, 4))
    return views.respaced(grouped, 1, heads, count=2)


@rule("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _attention_with_bias(
    wanted: Wanted,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    saves: bool,
    *rest: Any,
    scale: float | None = None,
) -> list[Array]:
    return _attention(wanted, q, k, v, *rest, attn_mask=bias, scale=scale)


def _each(given: Sequence[int], count: int) -> Sequence[int]:
    return list(given) * count if len(given) == 1 else given


@rule("convolution")
def _convolution(
    wanted: Wanted,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    sizes = zip(
        weight.shape[2:], wanted.shape[2:], *(_each(e, x.rank - 2) for e in (stride, padding, dilation)), strict=True
    )
    slides = [Window(*each) for each in sizes]
    if transposed:
        slides = [
            Window(e.size, e.count, 1, (e.size - 1) * e.dilation - e.padding, e.dilation, e.stride) for e in slides
        ]
        grouped = views.respaced(indexing.flip(weight, range(2, x.rank)), 0, groups, weight.shape[0] // groups)
        weight = views.respaced(
            views.transpose(grouped, [0, 2, 1, *range(3, grouped.rank)]), 0, wanted.shape[1], count=2
        )
    product = convolve(x, weight, slides, groups)
    return apply("add", product, views.placed(wanted.typed(bias), wanted.shape, [1])) if bias else product


def _slides(x: Array, shape: Sequence[int], *given: Sequence[int]) -> dict[int, Window]:
    """Along the last two axes, from their sizes, strides, paddings and dilations."""
    size, stride, *rest = given
    rows = zip(_each(size, 2), shape[-2:], _each(stride or size, 2), *(_each(each, 2) for each in rest), strict=True)
    return {axis: Window(*row) for axis, row in enumerate(rows, x.rank - 2)}


@rule("max_pool2d_with_indices")
def _max_pool(
    wanted: Wanted,
    x: Array,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Array]:
    return [pool("max", x, _slides(x, wanted.shape, size, stride, padding, dilation))]


@rule("avg_pool2d")
def _average_pool(
    wanted: Wanted,
    x: Array,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    if ceil_mode:
        raise CannotImport("'avg_pool2d' with ceil_mode")
    slides, inner, zero = _slides(x, wanted.shape, size, stride, padding), [x.rank, x.rank + 1], wanted.typed(0)
    if count_include_pad:
        return reduce("mean", windows(x, slides, zero), inner)
    return apply("div", *(reduce("add", windows(e, slides, zero), inner) for e in (x, constant(1, x.dtype, x.shape))))
