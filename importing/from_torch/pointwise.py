"""Rules for the operators that work element by element, and for those that make a tensor from nothing."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...ir.ops import COMPARISONS
from ...ir.types import DType
from ..arrays.graph import Array, Constant
from ..arrays.scalars import Operand, affine, apply, cast, rounded, stop_gradient, truncating, where
from ..arrays.views import broadcast_to, iota
from ..imported import CannotImport
from .rules import RULES, Wanted, rule, typed

_SAME = "mul neg abs exp exp2 log log2 log1p sqrt rsqrt tanh erf sin cos sigmoid silu relu sign copysign"
_BORROWED = "expm1 tan sinh cosh asinh acosh atanh atan atan2 asin acos erfc"
_SCALARS = {name: name for name in f"{_SAME} {_BORROWED}".split()}
_SCALARS |= {"maximum": "max", "minimum": "min", "remainder": "mod", "floor_divide": "floordiv", "sgn": "sign"}
_SCALARS |= {f"bitwise_{op}": op for op in ("and", "or", "xor", "not")}
_SCALARS |= {f"logical_{op}": op for op in ("and", "or", "xor", "not")}
_SCALARS |= {"__lshift__": "shl", "bitwise_left_shift": "shl", "__rshift__": "shr", "bitwise_right_shift": "shr"}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")


def _scalar(op: str, wanted: Wanted, *operands: Operand) -> Array:
    return apply(op, *map(wanted.typed, operands))


def _rounding(op: str, wanted: Wanted, x: Array) -> Array:
    return apply(op, x) if x.dtype.is_float else x


def _comparison(op: str, wanted: Wanted, *operands: Operand) -> Array:
    dtype = wanted.promoted
    return apply(op, *(typed(each if isinstance(each, Array) else rounded(each, dtype), dtype) for each in operands))


RULES |= {name: functools.partial(_scalar, op) for name, op in _SCALARS.items()}
RULES |= {op: functools.partial(_rounding, op) for op in _ROUNDINGS}
RULES |= {op: functools.partial(_comparison, op) for op in COMPARISONS}


@rule("add")
def _add(wanted: Wanted, x: Operand, y: Operand, alpha: Constant = 1) -> Array:
    return apply("add", wanted.typed(x), apply("mul", alpha, wanted.typed(y)))


@rule("sub")
def _sub(wanted: Wanted, x: Operand, y: Operand, alpha: Constant = 1) -> Array:
    return apply("sub", wanted.typed(x), apply("mul", alpha, wanted.typed(y)))


@rule("rsub")
def _rsub(wanted: Wanted, x: Operand, y: Operand, alpha: Constant = 1) -> Array:
    return _sub(wanted, y, x, alpha)


@rule("div")
def _div(wanted: Wanted, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Array:
    x, y = wanted.typed(x), wanted.typed(y)
    if rounding_mode == "trunc":
        return apply("trunc", apply("div", x, y)) if wanted.dtype.is_float else truncating("quotient", x, y)
    return apply("floordiv" if rounding_mode else "div", x, y)


@rule("fmod")
def _fmod(wanted: Wanted, x: Operand, y: Operand) -> Array:
    return truncating("remainder", wanted.typed(x), wanted.typed(y))


@rule("pow")
def _pow(wanted: Wanted, x: Operand, y: Operand) -> Array:
    root = {0.5: "sqrt", -0.5: "rsqrt"}.get(y) if isinstance(y, float) else None
    return apply(root, wanted.typed(x)) if root else apply("pow", wanted.typed(x), wanted.typed(y))


@rule("reciprocal")
def _reciprocal(wanted: Wanted, x: Array) -> Array:
    return apply("div", 1, wanted.typed(x))


@rule("log10")
def _log10(wanted: Wanted, x: Array) -> Array:
    return apply("div", apply("log", wanted.typed(x)), math.log(10))


@rule("gelu")
def _gelu(wanted: Wanted, x: Array, *, approximate: str = "none") -> Array:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@rule("clamp clamp_min")
def _clamp(wanted: Wanted, x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    """At a bound, all the gradient goes to x."""
    x = wanted.typed(x)
    for bound, extreme, beyond in ((min, "max", "lt"), (max, "min", "gt")):
        if bound is not None:
            bound = wanted.typed(bound)
            is_plain = not (x.dtype.is_float and x.has_data)
            replaces = apply("or", apply(beyond, x, bound), apply("ne", bound, bound))
            x = apply(extreme, x, bound) if is_plain else where(replaces, bound, x)
    return x


@rule("clamp_max")
def _clamp_max(wanted: Wanted, x: Array, max: Operand) -> Array:
    return _clamp(wanted, x, None, max)


@rule("hardtanh")
def _hardtanh(wanted: Wanted, x: Array, min_val: Constant = -1, max_val: Constant = 1) -> Array:
    """At a bound, none of it does."""
    return where(apply("le", x, min_val), min_val, where(apply("ge", x, max_val), max_val, x))


@rule("isnan")
def _isnan(wanted: Wanted, x: Array) -> Array:
    return apply("ne", x, x)


@rule("isinf")
def _isinf(wanted: Wanted, x: Array) -> Array:
    return apply("eq", apply("abs", cast(x, DType.F32)), math.inf)


@rule("where")
def _where(wanted: Wanted, condition: Array, x: Operand, y: Operand) -> Array:
    return where(cast(condition, DType.BOOL), wanted.typed(x), wanted.typed(y))


@rule("masked_fill")
def _masked_fill(wanted: Wanted, x: Array, mask: Array, value: Operand) -> Array:
    return where(mask, wanted.typed(value), x)


@rule("tril")
def _tril(wanted: Wanted, x: Array, diagonal: int = 0, keeps: str = "le") -> Array:
    shape = x.shape[-2:]
    return where(apply(keeps, iota(shape, 1), apply("add", iota(shape, 0), diagonal)), x, 0)


RULES["triu"] = functools.partial(_tril, keeps="ge")


@rule("detach")
def _detach(wanted: Wanted, x: Array) -> Array:
    return stop_gradient(x)


@rule("_to_copy clone lift_fresh lift_fresh_copy prims.convert_element_type")
def _converted(wanted: Wanted, x: Array, *_: Any, **placement: Any) -> Array:
    return x


@rule("copy fill")
def _overwritten(wanted: Wanted, x: Array, source: Operand, non_blocking: bool = False) -> Array:
    return broadcast_to(wanted.typed(source), wanted.shape)


@rule("full full_like")
def _full(wanted: Wanted, like: Any, fill_value: Constant, **placement: Any) -> Array:
    return broadcast_to(wanted.typed(rounded(fill_value, wanted.dtype)), wanted.shape)


@rule("new_full")
def _new_full(wanted: Wanted, like: Any, size: Any, fill_value: Constant, **placement: Any) -> Array:
    return _full(wanted, like, fill_value)


@rule("scalar_tensor")
def _scalar_tensor(wanted: Wanted, value: Constant, **placement: Any) -> Array:
    return _full(wanted, None, value)


@rule("zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(wanted: Wanted, *_: Any, **placement: Any) -> Array:
    return _full(wanted, None, 0)


@rule("ones ones_like new_ones")
def _ones(wanted: Wanted, *_: Any, **placement: Any) -> Array:
    return _full(wanted, None, 1)


@rule("arange")
def _arange(
    wanted: Wanted, start: Constant, end: Constant | None = None, step: Constant = 1, **placement: Any
) -> Array:
    start = 0 if end is None else start
    are_integers = all(isinstance(each, int) and abs(each) < 2**31 for each in (start, step))
    if not (are_integers or wanted.dtype.is_float):
        raise CannotImport("'arange' of these integers")
    return affine(cast(iota(wanted.shape, 0), DType.I32 if are_integers else DType.F32), step, start)
