"""Conversions to and from the 8-bit floats, by way of an f16's bits, for where the usual ones will not do.

A GPU's own saturate, even an infinity. Mosaic has none for a scalar. And on a CPU, XLA's are many times slower.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from ....ir.types import DType
from ...evaluator import Array
from .scalars import OPERATIONS

_TYPES = {dtype.numpy: dtype for dtype in DType if dtype.is_eight_bit}
_SIGN = 0x80
_MAGNITUDE = 0x7F  # with all these bits set, either type is NaN


def is_eight_bit(array: Array) -> bool:
    return array.dtype in _TYPES


def to_eight_bits(x: Array, dtype: DType) -> Array:
    shift, scale = _place_in_f16(dtype)
    x = OPERATIONS[f"round_{dtype}"](x)
    half = lax.bitcast_convert_type((x * (1 / scale)).astype(jnp.float16), jnp.int16).astype(jnp.int32)
    byte = jnp.where(x == x, ((half >> 8) & _SIGN) | ((half >> shift) & _MAGNITUDE), _MAGNITUDE)
    return lax.bitcast_convert_type(byte.astype(jnp.int8), dtype.numpy)


def from_eight_bits(x: Array) -> Array:
    shift, scale = _place_in_f16(_TYPES[x.dtype])
    byte = lax.bitcast_convert_type(x, jnp.int8).astype(jnp.int32)
    bits = ((byte & _SIGN) << 8) | ((byte & _MAGNITUDE) << shift)
    half = lax.bitcast_convert_type(bits.astype(jnp.int16), jnp.float16)
    return jnp.where(byte & _MAGNITUDE == _MAGNITUDE, math.nan, half.astype(jnp.float32) * scale)


def _place_in_f16(dtype: DType) -> tuple[int, float]:
    """Shifted left this far, the magnitude of an 8-bit float is that of an f16 which is smaller by this factor."""
    ours, half = dtype.limits, DType.F16.limits
    return half.nmant - ours.nmant, 2.0 ** (ours.minexp - half.minexp)
