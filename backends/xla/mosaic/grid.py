"""Deals the iterations of a kernel's outermost controller to thread blocks.

A ragged tile slides back over its neighbour, and both store the positions that they share. Two blocks doing that
would race, so the block that has the last full tile of an axis takes the ragged one too, afterwards.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from ....ir.schedule import Control, Controller, Range
from ...evaluator import Array
from ..trips import Number


def block_count(top: Controller) -> int:
    return math.prod(map(_blocks_along, top.ranges)) if top.control is Control.PARALLEL else 1


class Share:
    """The iterations of one block."""

    def __init__(self, top: Controller, block: Array) -> None:
        self._ranges = top.ranges[::-1]
        self._firsts: list[Number] = []
        self._counts: list[Number] = []
        for each in self._ranges:
            blocks = _blocks_along(each)
            self._firsts.append(lax.rem(block, jnp.int32(blocks)) if blocks > 1 else 0)
            self._counts.append(jnp.where(self._firsts[-1] == blocks - 1, 2, 1) if each.is_ragged else 1)
            block = lax.div(block, jnp.int32(blocks)) if blocks > 1 else block
        self.count: Number = math.prod(self._counts)

    def tile_numbers(self, iteration: Number) -> dict[Range, Number]:
        numbers = {}
        for each, first, count in zip(self._ranges, self._firsts, self._counts, strict=True):
            numbers[each] = first + (iteration & (count - 1)) if each.is_ragged else first
            iteration = iteration >> (count - 1) if each.is_ragged else iteration
        return numbers


def _blocks_along(each: Range) -> int:
    return each.trips - each.is_ragged
