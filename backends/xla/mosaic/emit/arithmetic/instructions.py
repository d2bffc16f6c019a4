"""Arithmetic that Pallas lacks, or does inexactly, as PTX or calls of CUDA's libdevice.

Mosaic's interpreter cannot follow either, and gets plain forms. The operands all have the shape of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax

from ......ir.analysis.bit_fields import POWER, BitField
from .....evaluator import Array
from ....common.scalars import rounded
from ..elements import is_interpreted
from ..ptx import Names, assembled, called, for_each, single
from .scalars import float_divmod
from .trigonometry import sine_and_cosine

# Markstein's correction of x * (1 / y) by its remainder. It would spoil an infinity, or the sign of a zero.
_CORRECTED_PRODUCT = """{{
.reg .f32 result, left, size;
.reg .pred is_off;
mul.rn.f32 result, {1}, {3};
neg.f32 left, result;
fma.rn.f32 left, left, {2}, {1};
abs.f32 size, left;
setp.lt.f32 is_off, size, 0f7F800000;
setp.ne.and.f32 is_off, left, 0f00000000, is_off;
@is_off fma.rn.f32 result, left, {3}, result;
mov.f32 {0}, result;
}}"""

# The same after a step of Newton's on the hardware's reciprocal. That is exact, unless a value nears the range's ends.
_USUAL_QUOTIENT = """neg.f32 minus, {y};
rcp.approx.ftz.f32 inverse, {y};
fma.rn.f32 left, minus, inverse, 1.0;
fma.rn.f32 inverse, inverse, left, inverse;
mul.rn.f32 {result}, {x}, inverse;
fma.rn.f32 left, minus, {result}, {x};
setp.neu.f32 is_off, {x}, 0.0;
@is_off fma.rn.f32 {result}, left, inverse, {result};
abs.f32 left, {x};
abs.f32 size, {result};
min.f32 size, size, left;
@is_off setp.lt.or.f32 is_rare, size, {tiny}, is_rare;
setp.nan.or.f32 is_rare, {result}, {result}, is_rare;"""
_TINY = 2.0**-100  # the remainder of anything less may underflow
_AND_THEN_OR = 0xEA  # as a table of truth


def quotient(layout: Any, x: Array, y: Array, reciprocal: Array | None = None) -> Array:
    """Correctly rounded, where Mosaic's own is within two units. With the `reciprocal` of y, it takes half the work."""
    if is_interpreted():
        return x / jnp.where(x == x, y, x)  # XLA would multiply by the reciprocal of a plain constant
    if reciprocal is None:
        return assembled(_quotients, layout, [x, y])[0]
    return for_each(_CORRECTED_PRODUCT, layout, x, y, reciprocal)


def _quotients(group: list[Names]) -> Iterator[str]:
    """PTX's own exact division branches for each element, and is slow wherever the dividend is 0."""
    results = [f"result{number}" for number in range(len(group))]
    yield f".reg .f32 {', '.join(results)}, minus, inverse, left, size;"
    yield from (".reg .pred is_off, is_rare;", "mov.pred is_rare, 0;")
    for result, (_, x, y) in zip(results, group, strict=True):
        yield _USUAL_QUOTIENT.format(result=result, x=x, y=y, tiny=single(_TINY))
    yield "@!is_rare bra done;"
    yield from (f"div.rn.f32 {result}, {x}, {y};" for result, (_, x, y) in zip(results, group, strict=True))
    yield "done:"
    yield from (f"mov.f32 {names[0]}, {result};" for result, names in zip(results, group, strict=True))


def product(layout: Any, x: Array, y: Array) -> Array:
    """Rounded, where Mosaic's own may be fused with an addition."""
    return rounded(x * y) if is_interpreted() else for_each("mul.rn.f32 {0}, {1}, {2};", layout, x, y)


def field_as_float(layout: Any, word: Array, field: BitField) -> Array:
    """The compiler would mask the bits and set the exponent in two instructions."""
    if is_interpreted():
        return ((word & field.mask) - field.zero).astype(jnp.float32)
    line = f"lop3.b32 {{0}}, {{1}}, {field.mask}, 0x{single(POWER)[2:]}, {_AND_THEN_OR};"
    return for_each(line, layout, lax.bitcast_convert_type(word, jnp.float32)) - float(POWER + field.zero)


def remainder(layout: Any, x: Array, y: Array) -> Array:
    return lax.rem(x, y) if is_interpreted() else called("__nv_fmodf", layout, x, y)


def power(layout: Any, x: Array, y: Array) -> Array:
    return lax.pow(x, y) if is_interpreted() else called("__nv_powf", layout, x, y)


# Of floats. Each takes a layout and the operands.
WRITTEN_OUT: dict[str, Callable[..., Array]] = {
    "div": quotient,
    "pow": power,
    "floordiv": lambda layout, x, y: float_divmod(x, y, remainder(layout, x, y))[0],
    "mod": lambda layout, x, y: float_divmod(x, y, remainder(layout, x, y))[1],
    "sin": lambda layout, x: sine_and_cosine(layout, x)[0],
    "cos": lambda layout, x: sine_and_cosine(layout, x)[1],
}
