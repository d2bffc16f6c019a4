"""Elementwise operations. The operands have one type, and a Python number takes that of the arrays beside it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ...ir import expr
from ...ir.ops import COMPARISONS, OPS
from ...ir.types import DType
from .bounds import ANY_I32, bounds_of, range_of
from .graph import Array, Constant, Over, constant, fresh, operation, use
from .views import broadcast_to

Operand: TypeAlias = Array | Constant

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1, "pow": 1, "max": -math.inf, "min": math.inf}
_IDENTITIES |= {"shl": 0, "shr": 0}


def apply(op: str, *given: Operand, dtype: DType | None = None) -> Array:
    """`op` is one of the IR's, of the prelude's or of `writing/library.hr`. `dtype` is for when all are numbers."""
    alike = given[1:] if op == "where" else given
    working = next((each.dtype for each in alike if isinstance(each, Array)), dtype)
    assert working, "the numbers need a type"
    operands = [each if isinstance(each, Array) else constant(each, working) for each in given]
    op = _ON_BOOLS.get(op, op) if working is DType.BOOL else op
    result = DType.BOOL if op in COMPARISONS else working
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    if (same := _unchanged(op, operands)) is not None:
        return broadcast_to(same, shape)
    if (folded := _folded(op, operands)) is not None:
        return constant(folded if result.is_float else rounded(folded, result), result, shape)
    if op == "pow" and operands[1].value == 2:
        return broadcast_to(apply("mul", operands[0], operands[0]), shape)
    dims, bounds = fresh(shape), ANY_I32 if working.is_float else bounds_of(op, [each.bounds for each in operands])
    array = operation(op, (use(each, dims) for each in operands), result.widened, dims, bounds)
    return cast(array, result)


def _unchanged(op: str, operands: Sequence[Array]) -> Array | None:
    """The operand that is also the result, if one is."""
    if op == "where":
        return None if operands[0].value is None else operands[1 if operands[0].value else 2]
    if len(operands) != 2:
        return None
    is_integer = operands[0].dtype.computed is DType.I32
    for x, other in (operands, operands[::-1])[: 2 if op in ("add", "mul", "max", "min", "and", "or") else 1]:
        is_neutral = other.value == _IDENTITIES.get(op, math.nan) and (is_integer or op not in ("add", "floordiv"))
        decides = x.dtype is DType.BOOL and op in ("and", "or")
        if is_neutral or (decides and (other.value == (op == "and") or x.value == (op == "or"))):
            return x
        if is_integer and op in ("max", "min"):
            above, below = (x, other) if op == "max" else (other, x)
            if above.bounds[0] >= below.bounds[1]:
                return x
    return operands[0] if op == "from_end" and operands[0].bounds[0] >= 0 else None


def _folded(op: str, operands: Sequence[Array]) -> Constant | None:
    known = [expr.constant(each.value, each.dtype) for each in operands if each.value is not None]
    if len(known) < len(operands) or op not in OPS or operands[0].dtype.computed not in OPS[op].accepts:
        return None
    return folded.value if isinstance(folded := expr.apply(op, *known), expr.Const) else None


def cast(x: Array, dtype: DType) -> Array:
    """As in JAX, an integer that does not fit wraps, where the language would clamp it. A float is clamped."""
    if x.dtype is dtype:
        return x
    if x.value is not None and (dtype.computed is not DType.I32 or abs(x.value) < ANY_I32[1]):
        return constant(rounded(x.value, dtype), dtype, x.shape)
    if is_narrow_integer(dtype) and not x.dtype.is_float:
        x = lowest_bits(x, dtype.bits, is_signed=dtype.limits.min < 0)
    return _converted(x, dtype)


def _converted(x: Array, dtype: DType) -> Array:
    dims = fresh(x.shape)
    return operation("cast", (use(x, dims), dtype), dtype, dims, x.bounds)


def is_narrow_integer(dtype: DType) -> bool:
    return dtype.is_quantised and not dtype.is_float


def lowest_bits(x: Array, count: int, is_signed: bool) -> Array:
    """The integer that they spell. It is an i32, unless it is `x` itself."""
    least = -(2 ** (count - 1)) * is_signed
    if least <= x.bounds[0] and x.bounds[1] < least + 2**count:
        return x
    x, spare = cast(x, DType.I32), DType.I32.bits - count
    return apply("shr", apply("shl", x, spare), spare) if is_signed else apply("and", x, 2**count - 1)


def unpacked(x: Array, dtype: DType) -> Array:
    """The bits of each integer as elements of a narrower type, along a new last axis."""
    dims = fresh((*x.shape, x.dtype.bits // dtype.bits), whole=[x.rank])
    packed = _converted(x, x.dtype) if x.dtype.is_quantised else x  # the language may have widened it on the way
    return operation("unpack", (use(packed, dims[:-1]), dtype, Over(dims[-1:])), dtype, dims)


def rounded(value: Constant, dtype: DType) -> Constant:
    if is_narrow_integer(dtype):
        least, most = range_of(dtype)
        return min(max(value, least), most) if isinstance(value, float) else (value - least) % 2**dtype.bits + least
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype.numpy)) if dtype.is_float else value


def stop_gradient(x: Array) -> Array:
    return apply("stop_gradient", x) if x.dtype.is_float and x.has_data and x.op != "stop_gradient" else x


def where(condition: Array, x: Operand, y: Operand, dtype: DType | None = None) -> Array:
    return apply("where", condition, x, y, dtype=dtype)


def clamp(x: Array, low: Operand, high: Operand) -> Array:
    return apply("min", apply("max", x, low), high)


def affine(x: Array, scale: Operand, offset: Operand) -> Array:
    return apply("add", apply("mul", x, scale), offset)


def within(x: Array, low: Operand, high: Operand) -> Array:
    """Both ends are included."""
    return apply("and", apply("ge", x, low), apply("le", x, high))


def all_of(conditions: Sequence[Array]) -> Array:
    return functools.reduce(functools.partial(apply, "and"), conditions, constant(True, DType.BOOL))


def truncating(op: str, x: Array, y: Array) -> Array:
    """The "quotient" or the "remainder" of a division that rounds towards 0."""
    if x.dtype.computed is DType.I32 and min(x.bounds[0], y.bounds[0]) >= 0:
        return apply("floordiv" if op == "quotient" else "mod", x, y)
    return apply(op, x, y)
