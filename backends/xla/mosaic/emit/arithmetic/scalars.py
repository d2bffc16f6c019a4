"""The scalar operations that Mosaic GPU lacks, written in those that it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from .....evaluator import Array
from ....common.scalars import OPERATIONS, Operations, binade, integer_power

# Where the series ends, its terms, and a minimax fit of log2(1 - erf(x)) / x. The fits leave 2e-8 and 6e-7 in erf(x).
_ERF = (
    0.25,
    4,
    (
        -1.62790859,
        -0.918416396,
        -0.148481598,
        0.0282536365,
        -7.74568743e-4,
        -1.4894856e-3,
        4.45523505e-4,
        -4.53608377e-5,
    ),
)
_ROUGH_ERF = 0.005, 1, (-1.62788901, -0.918509365, -0.148665627, 0.0295900401, -0.00294415716)


def _not(x: Array) -> Array:
    """Mosaic's own goes through an integer, which it then cannot narrow to a bool."""
    return x ^ (True if x.dtype == jnp.bool_ else -1)


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1.0, nearest)


def float_divmod(x: Array, y: Array, truncated: Array) -> tuple[Array, Array]:
    """As Python has them, from the remainder of a division that rounds towards zero."""
    is_late = (truncated != 0) & ((truncated < 0) ^ (y < 0))
    quotient = lax.round((x - truncated) / y, lax.RoundingMethod.TO_NEAREST_EVEN)
    quotient = jnp.where(y == 0, x / y, jnp.where(is_late, quotient - 1.0, quotient))
    return quotient, jnp.where(is_late, truncated + y, truncated)


def natural_divmod(x: Array, divisor: int) -> tuple[Array, Array]:
    """Of an integer that is not negative, which spares the corrections."""
    if divisor & (divisor - 1):
        return lax.div(x, jnp.full_like(x, divisor)), lax.rem(x, jnp.full_like(x, divisor))
    return x >> (divisor.bit_length() - 1), x & (divisor - 1)


def _log(x: Array) -> Array:
    """The hardware's logarithm errs by a fixed amount, which is too much near 1. There, the series of 2 atanh(z)."""
    z = (x - 1.0) / (x + 1.0)
    return jnp.where(jnp.abs(z) < 0.125, z * _polynomial(z * z, (2, 2 / 3, 2 / 5, 2 / 7)), jnp.log(x))


def _log1p(x: Array) -> Array:
    """The ratio undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    return jnp.where((rounded == 1.0) | (x == math.inf), x, _log(rounded) * (x / (rounded - 1.0)))


def _erf(x: Array, is_rough: bool = False) -> Array:
    """One less an exponential. Near 0, where that cancels, Taylor's series."""
    size, (least, terms, exponent) = jnp.abs(x), _ROUGH_ERF if is_rough else _ERF
    far = 1.0 - jnp.exp2(size * _polynomial(size, exponent))
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
    return jnp.where(size < least, x * _polynomial(x * x, series), jnp.where(x < 0, -far, far))


def _tanh(x: Array) -> Array:
    """Likewise. The hardware's own has only eleven good bits."""
    size = jnp.abs(x)
    far = 1.0 - 2.0 / (1.0 + jnp.exp2(size * (2 * math.log2(math.e))))
    near = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return jnp.where(size < 0.3, near, jnp.where(x < 0, -far, far))


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _log2(x: Array) -> Array:
    """The hardware's is not even exact for a power of two."""
    rough = jnp.where(jnp.abs(x - 1.0) < 0.25, _log(x) * math.log2(math.e), jnp.log2(x))
    return jnp.where(x == binade(x), lax.round(rough, lax.RoundingMethod.TO_NEAREST_EVEN), rough)


def _signed(operation: Callable[..., Array]) -> Callable[..., Array]:
    """Mosaic takes a choice of integers for unsigned if the first is a constant. Only a change of type resets that."""

    def with_sign(*operands: Array) -> Array:
        result = operation(*operands)
        if result.dtype != jnp.int32 or not result.ndim:
            return result
        return lax.bitcast_convert_type(lax.bitcast_convert_type(result, jnp.float32), jnp.int32)

    return with_sign


MOSAIC_OPERATIONS: Operations = {
    **OPERATIONS,
    "not": _not,
    "erf": _erf,
    "tanh": _tanh,
    "floor": _floor,
    "where": _signed(OPERATIONS["where"]),
    "to_i32": _signed(OPERATIONS["to_i32"]),
    "ordinal": _signed(OPERATIONS["ordinal"]),
    "pow": _signed(integer_power),
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "round_bf16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    "round_f16": lambda x: x.astype(jnp.float16).astype(jnp.float32),
}

# For a kernel in which a narrow type hides their last bits.
ROUGH_OPERATIONS: Operations = {**MOSAIC_OPERATIONS, "erf": functools.partial(_erf, is_rough=True), "tanh": jnp.tanh}
