"""Finds a thread block's tiles from its number, by the plan's `Shares`."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from .....ir.schedule import Range
from ....evaluator import Array
from ...common.trips import Carried, Number, repeat
from ..plan.grid import Shares, Way


class GridWalk:
    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._ways = shares.ways

    def run(
        self,
        block: Array,
        body: Callable[[dict[Range, Number], Array | bool, Carried], Carried],
        carried: Carried,
        ahead: Callable[[Array], None],
    ) -> Carried:
        """Calls `body` for each of a block's iterations, with its tiles and whether it overlaps an earlier one.

        Before each share, `ahead` is told the number of the next, which may be past the last.
        """

        blocks = self._shares.blocks

        def number_in(turn: Number) -> Array:
            place = jnp.where(turn & 1 == 1, blocks - 1 - block, block) if self._shares.is_snaked else block
            return place + turn * blocks

        def share(turn: Number, carried: Carried) -> Carried:
            ahead(number_in(turn + 1))
            firsts = self.first_tiles(number_in(turn))
            counts = {each: self._count(each, first) for each, first in firsts.items()}

            def iteration(step: Number, carried: Carried) -> Carried:
                # A count is 1 or 2, so a range with 2 takes one bit of the step, which picks its second tile.
                numbers, overlaps = {}, Way.SLID in self._ways.values() and step > 0
                for each, first in firsts.items():
                    numbers[each] = self._tile(each, first, step & (counts[each] - 1))
                    step = step >> (counts[each] - 1)
                return body(numbers, overlaps, carried)

            return repeat(0, math.prod(counts.values()), iteration, carried)

        if not self._shares.are_several_to_a_block:
            return share(0, carried)
        full, count = self._shares.count // blocks, self._shares.count
        return repeat(0, full + jnp.where(number_in(full) < count, 1, 0), share, carried)

    def first_tiles(self, share: Array) -> dict[Range, Number]:
        return self._places(self._shares.count - 1 - share if self._shares.grid.is_reversed else share)

    def _count(self, each: Range, first: Number) -> Number:
        if self._ways[each] is Way.SINGLE:
            return 1
        if self._ways[each] is Way.SLID:
            return jnp.where(first == each.trips - 2, 2, 1)
        return jnp.where(2 * first == each.trips - 1, 1, 2) if each.trips % 2 else 2

    def _tile(self, each: Range, first: Number, second: Number) -> Number:
        if self._ways[each] is Way.PAIRED:
            return jnp.where(second == 1, first, each.trips - 1 - first)
        return first + second if self._ways[each] is Way.SLID else first

    def _places(self, share: Array) -> dict[Range, Number]:
        """Row-major, or in bands: then the blocks that run together cover a square, whose operands stay in the L2."""
        along = self._shares.along
        places: dict[Range, Number] = {each: 0 for each in self._ways if along(each) == 1}
        if self._shares.grid.swizzle > 1:
            outer, inner = [each for each in self._ways if each.trips > 1][-2:]
            height, width = along(outer), along(inner)
            swizzle = min(self._shares.grid.swizzle, height)
            share, place = _divmod(share, height * width)
            band, place = _divmod(place, swizzle * width)
            places[inner], row = _divmod(place, jnp.minimum(swizzle, height - band * swizzle))
            places[outer] = band * swizzle + row
        for each in reversed([each for each in self._ways if each not in places]):
            share, places[each] = _divmod(share, along(each))
        return places


def _divmod(x: Array, y: Number) -> tuple[Array, Array]:
    return lax.div(x, jnp.int32(y)), lax.rem(x, jnp.int32(y))
