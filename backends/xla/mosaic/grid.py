"""Deals the iterations of a kernel's outermost controller to thread blocks.

The iterations are grouped into *shares*, most of them of one iteration each. There is a block for each share; or, in a
*persistent* grid, one for each multiprocessor, whose loader then fetches a share's tiles while the last is finished.
Blocks also take a few shares each where that lets them do the work which all shares have in common just once.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ....ir.schedule import Control, Range, coupled_by
from ....ir.walk import refs_in
from ...evaluator import Array
from ..targets import HOPPER
from ..trips import Carried, Number, repeat
from .plan import Plan

_BAND = 8  # tiles, along the outer of two indices that both have an operand to share
_MOST_TURNS = 8  # of a block that has common work to spread over them
_LEAST_BLOCKS_A_UNIT = 2
_LEAST_OCCUPANCY = 0.9  # of the multiprocessors, for uneven work to be dealt out in advance


class _Way(enum.Enum):
    SINGLE = "a share is one tile"
    SLID = "the ragged tile stores over its neighbour, so the same block runs it afterwards"
    FOLDED = "under a mask the work grows along the index, so a share has a tile from each end"


class Grid:
    def __init__(self, plan: Plan) -> None:
        ranges = plan.top.ranges if plan.top.control is Control.PARALLEL else ()
        self._ways = {each: _Way.SLID if plan.sides.slides(each) else _Way.SINGLE for each in ranges}
        deciding = [end for loop in plan.kernel.controllers for each in loop.ranges for end in each.skipping_bounds]
        self._is_uneven = bool(deciding)
        self.blocks, units = self.shares, _multiprocessors()

        # With several compute warpgroups, one block fills a multiprocessor.
        if plan.has_loader and plan.workers > 1 and not refs_in(deciding) and self.blocks > units:
            coupled = [each for each in ranges if each.index in coupled_by(deciding) and each.trips > 1]
            self._ways |= dict.fromkeys(coupled[-1:], _Way.FOLDED)
            if not coupled or self.shares >= _LEAST_OCCUPANCY * units * math.ceil(self.shares / units):
                self.blocks, self._is_uneven = min(self.shares, units), False
            else:
                self._ways |= dict.fromkeys(coupled[-1:], _Way.SINGLE)

        if plan.common:
            self.blocks = -(-self.blocks // max(min(self.blocks // (_LEAST_BLOCKS_A_UNIT * units), _MOST_TURNS), 1))
        self.has_turns = self.blocks < self.shares
        varying = [each for each in ranges if each.trips > 1][-2:]
        is_shared = (any(each.index not in ref.indices for ref in plan.inbound) for each in varying)
        self._banded = varying if len(varying) == 2 and all(is_shared) else []

    def run(
        self,
        block: Array,
        body: Callable[[dict[Range, Number], Array | bool, Carried], Carried],
        carried: Carried,
        ahead: Callable[[Array], None] = lambda _: None,
    ) -> Carried:
        """Calls `body` for each of a block's iterations, with its tiles and whether it overlaps an earlier one.

        Before each share, `ahead` is told the number of the next, which may be past the last.
        """

        def share(turn: Number, carried: Carried) -> Carried:
            number = block + turn * self.blocks
            ahead(number + self.blocks)
            firsts = self.first_tiles(number)
            counts = {each: self._count(each, first) for each, first in firsts.items()}

            def iteration(step: Number, carried: Carried) -> Carried:
                # A count is 1 or 2, so a range with 2 takes one bit of the step, which picks its second tile.
                numbers, overlaps = {}, _Way.SLID in self._ways.values() and step > 0
                for each, first in firsts.items():
                    numbers[each] = self._tile(each, first, step & (counts[each] - 1))
                    step = step >> (counts[each] - 1)
                return body(numbers, overlaps, carried)

            return repeat(0, math.prod(counts.values()), iteration, carried)

        turns = lax.div(self.shares - 1 - block, jnp.int32(self.blocks)) + 1 if self.has_turns else 1
        return repeat(0, turns, share, carried)

    def first_tiles(self, share: Array) -> dict[Range, Number]:
        """Under a mask the last shares tend to be the longest, so they start first."""
        return self._places(self.shares - 1 - share if self._is_uneven else share)

    @property
    def shares(self) -> int:
        return math.prod(map(self._along, self._ways))

    def _along(self, each: Range) -> int:
        return {_Way.SINGLE: each.trips, _Way.SLID: each.trips - 1, _Way.FOLDED: -(-each.trips // 2)}[self._ways[each]]

    def _count(self, each: Range, first: Number) -> Number:
        if self._ways[each] is _Way.SINGLE:
            return 1
        if self._ways[each] is _Way.SLID:
            return jnp.where(first == each.trips - 2, 2, 1)
        return jnp.where(2 * first == each.trips - 1, 1, 2) if each.trips % 2 else 2

    def _tile(self, each: Range, first: Number, second: Number) -> Number:
        if self._ways[each] is _Way.FOLDED:
            return jnp.where(second == 1, first, each.trips - 1 - first)
        return first + second if self._ways[each] is _Way.SLID else first

    def _places(self, share: Array) -> dict[Range, Number]:
        """Row-major, or in bands: then the blocks that run together cover a square, whose operands stay in the L2."""
        places: dict[Range, Number] = {each: 0 for each in self._ways if self._along(each) == 1}
        if self._banded:
            outer, inner = self._banded
            height, width = self._along(outer), self._along(inner)
            share, place = _divmod(share, height * width)
            band, place = _divmod(place, _BAND * width)
            places[inner], row = _divmod(place, jnp.minimum(_BAND, height - band * _BAND))
            places[outer] = band * _BAND + row
        for each in reversed([each for each in self._ways if each not in places]):
            share, places[each] = _divmod(share, self._along(each))
        return places


def _divmod(x: Array, y: Number) -> tuple[Array, Array]:
    return lax.div(x, jnp.int32(y)), lax.rem(x, jnp.int32(y))


def _multiprocessors() -> int:
    """Cards differ in how many they have."""
    return int(getattr(jax.devices()[0], "core_count", HOPPER.parallel_units))
