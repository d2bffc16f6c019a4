"""Sines and cosines, in PTX. The hardware's are good only for small angles, and libdevice's branch for each element.

An angle is k quarter turns and a rest. Two polynomials give the rest's sine and cosine, and k picks among them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from .....evaluator import Array
from ..elements import is_interpreted
from ..ptx import Names, assembled, double, single

_HUGE = 2.0**20  # below it, an f32 finds k well enough to leave a rest of at most 0.83
_SINE = (1, -0.1666665, 8.33187e-3, -1.9477273e-4)  # minimax fits up to there, in the square of the rest
_COSINE = (1, -0.5, 0.0416666, -1.3886126e-3, 2.4334135e-5)
_QUARTER_TURN = (1.57079625, 7.5497894e-8, 5.3903025e-15)  # pi / 2 as a sum. With no negative term, -0 stays -0.
_ROUNDER = 1.5 * 2**23  # what is added to it becomes an integer, in its last bits

# The first 192 bits of 2 / pi. A double holds the product of an f32 with one piece of them exactly.
_TWO_OVER_PI, _PIECE_BITS, _PIECES = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041, 27, 6


def sine_and_cosine(layout: Any, angle: Array) -> tuple[Array, Array]:
    """Within 2.5 units in the last place, or 3e-7 for a huge angle."""
    if is_interpreted():
        return jnp.sin(angle), jnp.cos(angle)
    sine, cosine = assembled(_for_a_group, layout, [angle], results=2)
    return sine, cosine


def _for_a_group(group: list[Names]) -> Iterator[str]:
    angles = [f"angle{number}" for number in range(len(group))]
    yield f".reg .f32 {', '.join(angles)}, size, largest, k, rest, square, sine, cosine;"
    yield from (".reg .f64 wide, turns, whole;", ".reg .b32 quarters, bits, sign;", ".reg .pred is_so;")
    yield "mov.f32 largest, 0.0;"
    for angle, (*_, given) in zip(angles, group, strict=True):
        yield from (f"mov.f32 {angle}, {given};", f"abs.f32 size, {angle};", "max.f32 largest, largest, size;")
    yield from (f"setp.lt.f32 is_so, largest, {single(_HUGE)};", "@is_so bra small;")
    for angle in angles:
        yield from _without_whole_turns(angle)
    yield "small:"
    for angle, (sine, cosine, _) in zip(angles, group, strict=True):
        yield from _by_polynomials(angle, sine, cosine)


def _without_whole_turns(angle: str) -> Iterator[str]:
    """Payne and Hanek's reduction. An angle that is not huge stays as it is, whatever its neighbours are."""
    yield from (f"cvt.f64.f32 wide, {angle};", "mov.f64 turns, 0.0;")
    for end in range(_PIECE_BITS, _PIECE_BITS * _PIECES + 1, _PIECE_BITS):
        piece = math.ldexp((_TWO_OVER_PI >> (192 + 2 - end)) % 2**_PIECE_BITS, -end)  # of 1 / (2 pi)
        yield f"fma.rn.f64 turns, wide, {double(piece)}, turns;"
        yield from ("cvt.rni.f64.f64 whole, turns;", "sub.rn.f64 turns, turns, whole;")
    yield f"mul.rn.f64 turns, turns, {double(math.tau)};"
    yield from (f"abs.f32 size, {angle};", f"setp.ge.f32 is_so, size, {single(_HUGE)};")
    yield f"@is_so cvt.rn.f32.f64 {angle}, turns;"


def _by_polynomials(angle: str, sine: str, cosine: str) -> Iterator[str]:
    """After Cody and Waite's reduction."""
    yield f"fma.rn.f32 k, {angle}, {single(2 / math.pi)}, {single(_ROUNDER)};"
    yield from ("mov.b32 quarters, k;", f"sub.rn.f32 k, k, {single(_ROUNDER)};", f"mov.f32 rest, {angle};")
    yield from (f"fma.rn.f32 rest, k, {single(-each)}, rest;" for each in _QUARTER_TURN)
    yield "mul.rn.f32 square, rest, rest;"
    for name, (*others, last) in (("sine", _SINE), ("cosine", _COSINE)):
        yield f"mov.f32 {name}, {single(last)};"
        yield from (f"fma.rn.f32 {name}, {name}, square, {single(each)};" for each in reversed(others))
    yield from ("mul.rn.f32 sine, sine, rest;", "and.b32 bits, quarters, 1;", "setp.eq.b32 is_so, bits, 0;")
    for result, choices, ahead in ((sine, "sine, cosine", 0), (cosine, "cosine, sine", 1)):
        yield f"mad.lo.u32 sign, quarters, {2**30}, {ahead * 2**30};"
        yield from ("and.b32 sign, sign, 0x80000000;", f"selp.b32 bits, {choices}, is_so;")
        yield f"xor.b32 {result}, bits, sign;"
