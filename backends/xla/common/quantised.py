"""Converts narrow numbers to and from their *codes*, which are their bits in an i32, and gives ml_dtypes' results.

The usual conversions will not do. XLA may drop a pair of them, and on a CPU they are many times slower. A GPU's own
saturate, even an infinity, and most GPUs lack them for most types.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ....ir.types import DType
from ...evaluator import Array

_TYPES = {dtype.numpy: dtype for dtype in DType if dtype.is_quantised and dtype.is_float}
_FRACTION_BITS = 23  # of an f32
_HALF = 2 ** (_FRACTION_BITS - 1)  # the fraction of 1.5, and all the bits of 2 ** -127
_ALL_ONES = 0xFF


def quantised_float(array: Array) -> DType | None:
    """Its type, if that is one."""
    return _TYPES.get(array.dtype)


def rounded_to(x: Array, dtype: DType) -> Array:
    """To the nearest, ties to even. Beyond its range a type has an infinity, or else a NaN, or else its greatest."""
    if dtype is DType.F8E8M0:
        return decoded(encoded(x, dtype), dtype)
    limits, bits = dtype.limits, _bits(x)
    dropped, step, most = _FRACTION_BITS - limits.nmant, float(limits.smallest_subnormal), float(limits.max)
    is_odd = (bits >> dropped) & 1
    normal = _float((bits + (2 ** (dropped - 1) - 1) + is_odd) & -(2**dropped))
    subnormal = lax.round(x * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step  # and NaN stays NaN
    nearest = jnp.where(jnp.abs(x) >= float(limits.smallest_normal), normal, subnormal)
    if dtype is DType.F4E2M1:  # a NaN becomes the zero of the other sign
        return jnp.where(x == x, jnp.minimum(jnp.maximum(nearest, -most), most), _float((bits ^ -1) & -(2**31)))
    return jnp.where(jnp.abs(nearest) > most, nearest * (math.inf if dtype is DType.F8E5M2 else math.nan), nearest)


def encoded(x: Array, dtype: DType) -> Array:
    if not dtype.is_float:
        return x & (2**dtype.bits - 1)
    if dtype is DType.F8E8M0:  # an exponent alone, rounded up from 1.5 on
        bits = _bits(x)
        code = ((bits + _HALF) >> _FRACTION_BITS) & _ALL_ONES
        is_held = (bits > 0) & (bits < (_ALL_ONES << _FRACTION_BITS))
        return jnp.where(is_held, jnp.where(bits >= _HALF + _HALF // 2, code, 0), _ALL_ONES)
    (shift, scale), sign, x = _place_in_f16(dtype), 2 ** (dtype.bits - 1), rounded_to(x, dtype)
    half = lax.bitcast_convert_type((x * (1 / scale)).astype(jnp.float16), jnp.int16).astype(jnp.int32)
    return jnp.where(x == x, ((half >> (16 - dtype.bits)) & sign) | ((half >> shift) & (sign - 1)), sign - 1)


def decoded(code: Array, dtype: DType) -> Array:
    """Only the lowest bits count."""
    if not dtype.is_float:
        return code & (2**dtype.bits - 1) if dtype.limits.min == 0 else (code << 32 - dtype.bits) >> 32 - dtype.bits
    if dtype is DType.BF16:
        return _float(code << 16)
    if dtype is DType.F8E8M0:
        code &= _ALL_ONES
        return _float((code << _FRACTION_BITS) | jnp.where((code + 1) & _ALL_ONES > 1, code & 0, _HALF))
    (shift, scale), sign = _place_in_f16(dtype), 2 ** (dtype.bits - 1)
    bits = (code << 32 - dtype.bits) >> (32 - dtype.bits - shift) & (2**15 | (sign - 1) << shift)  # the sign spreads
    value = lax.bitcast_convert_type(bits.astype(jnp.int16), jnp.float16).astype(jnp.float32) * scale
    return jnp.where(code & (sign - 1) == sign - 1, math.nan, value) if dtype is DType.F8E4M3 else value


def to_format(x: Array, dtype: DType) -> Array:
    return with_codes(encoded(x, dtype), dtype.numpy)


def from_format(x: Array) -> Array:
    return decoded(codes_in(x).astype(jnp.int32), _TYPES[x.dtype])


def with_codes(codes: Array, dtype: Any) -> Array:
    """An array of a type of NumPy's."""
    return lax.bitcast_convert_type(codes.astype(_integer_like(dtype)), dtype)


def codes_in(x: Array) -> Array:
    """A byte for each element."""
    return lax.bitcast_convert_type(x, _integer_like(x.dtype)).astype(jnp.int8)


def _integer_like(dtype: Any) -> Any:
    return jnp.dtype(f"int{jax.dtypes.itemsize_bits(dtype)}")


def _place_in_f16(dtype: DType) -> tuple[int, float]:
    """Shifted left this far, a magnitude is that of an f16 which is smaller by this factor."""
    ours, half = dtype.limits, DType.F16.limits
    return half.nmant - ours.nmant, 2.0 ** (ours.minexp - half.minexp)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
