"""The scalar operations in `jax.numpy`, with the meanings of `ir/ops.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from ....ir.ops import LARGEST_FLOAT, SMALLEST_NORMAL
from ....ir.types import NARROW_FLOATS
from ...evaluator import Array
from .quantised import decoded, rounded_to

Operations = Mapping[str, Callable[..., Array]]

_EXPONENT_BITS = 0x7F800000
_LAST_BIT = 31


def rounded(value: Array) -> Array:
    """The same float, which no operation on it can be fused or regrouped with. Compilers see through cheaper guises."""
    return jnp.where(value == value, value, jnp.nan)


def _is_integer(x: Array) -> bool:
    return bool(x.dtype == jnp.int32)


def integer_divmod(x: Array, y: Array) -> tuple[Array, Array]:
    """Rounds down, where the hardware rounds towards zero, and gives zeros for a divisor of 0."""
    is_plain = (y != 0) & (y != -1)  # -2**31 / -1 overflows
    safe = jnp.where(is_plain, y, 1)  # in this order, Mosaic GPU keeps its sign
    x, safe = jnp.broadcast_arrays(x, safe)
    quotient, remainder = lax.div(x, safe), lax.rem(x, safe)
    is_late = (remainder != 0) & ((remainder ^ safe) < 0)
    quotient = jnp.where(is_plain, jnp.where(is_late, quotient - 1, quotient), x * y)
    return quotient, jnp.where(is_late, remainder + safe, remainder)


def _floordiv(x: Array, y: Array) -> Array:
    if _is_integer(x):
        return integer_divmod(x, y)[0]
    return jnp.where(y == 0, x / y, jnp.floor_divide(x, y))


def _mod(x: Array, y: Array) -> Array:
    return integer_divmod(x, y)[1] if _is_integer(x) else jnp.mod(x, y)


def integer_power(base: Array, exponent: Array) -> Array:
    result = jnp.where(exponent < 0, 0, jnp.ones_like(base))
    for bit in range(31):
        result = jnp.where((exponent >> bit) & 1 == 1, result * base, result)
        base = base * base
    return result


def _power(base: Array, exponent: Array) -> Array:
    return integer_power(base, exponent) if _is_integer(base) else jnp.power(base, exponent)


def _to_i32(x: Array) -> Array:
    if x.dtype == jnp.bool_:
        return jnp.where(x, jnp.int32(1), jnp.int32(0))
    return jnp.where(x == x, x, 0.0).astype(jnp.int32)  # the conversion itself saturates


def _to_f32(x: Array) -> Array:
    return jnp.where(x, jnp.float32(1), jnp.float32(0)) if x.dtype == jnp.bool_ else x.astype(jnp.float32)


def _round_to_f16(x: Array) -> Array:
    """XLA may drop a pair of conversions, but never `reduce_precision`. That has no subnormals, so we round those."""
    return jnp.where(jnp.abs(x) < 2.0**-14, jnp.round(x * 2.0**24) * 2.0**-24, lax.reduce_precision(x, 5, 10))


def _shifted_left(x: Array, count: Array) -> Array:
    """Mosaic leaves a count that is out of range undefined."""
    return (x << (count & _LAST_BIT)) & jnp.where(count & ~_LAST_BIT == 0, count | -1, 0)


def _shift_right(x: Array, bits: int) -> Array:
    return lax.shift_right_logical(x, jnp.full_like(x, bits))


def _mix(x: Array) -> Array:
    x = (x ^ _shift_right(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift_right(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift_right(x, 16)


def _ordinal(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.int32)
    size = bits & (2**31 - 1)
    return jnp.where(size > _EXPONENT_BITS, 2**31 - 1, jnp.where(bits < 0, -size, size))


def binade(x: Array) -> Array:
    bits = lax.bitcast_convert_type(jnp.minimum(jnp.maximum(x, SMALLEST_NORMAL), 1 / SMALLEST_NORMAL), jnp.int32)
    return lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32)


def _unchanged(x: Any) -> Any:
    return x


OPERATIONS: Operations = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "fma": lambda a, b, c: a * b + c,  # the compilers below us contract it
    "div": jnp.divide,
    "floordiv": _floordiv,
    "mod": _mod,
    "pow": _power,
    "neg": jnp.negative,
    "abs": jnp.abs,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "shl": _shifted_left,
    "shr": lambda x, count: x >> jnp.where(count & ~_LAST_BIT == 0, count, _LAST_BIT),
    "not": jnp.invert,
    "where": jnp.where,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "log": jnp.log,
    "log2": jnp.log2,
    "log1p": jnp.log1p,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "tanh": jnp.tanh,
    "rough_tanh": jnp.tanh,
    "erf": lax.erf,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "floor": jnp.floor,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "to_f32": _to_f32,
    "to_i32": _to_i32,
    "round_f32": _unchanged,
    "round_bf16": lambda x: lax.reduce_precision(x, 8, 7),
    "round_f16": _round_to_f16,
    **{f"round_{each}": functools.partial(rounded_to, dtype=each) for each in NARROW_FLOATS if each.is_quantised},
    **{f"as_{each}": functools.partial(decoded, dtype=each) for each in NARROW_FLOATS},
    "finite": lambda x: jnp.minimum(jnp.maximum(x, -LARGEST_FLOAT), LARGEST_FLOAT),
    "binade": binade,
    "strict": rounded,
    "among": lambda position, terms: position + 0 * terms,
    "or_zero": _unchanged,
    "ordinal": _ordinal,
    "mix": _mix,
    "unit": lambda x: _shift_right(x, 8).astype(jnp.float32) * 2.0**-24,
    "edge": _unchanged,
    "stop_gradient": _unchanged,
}

REDUCERS: Operations = {"add": jnp.sum, "mul": jnp.prod, "max": jnp.max, "min": jnp.min}
