"""The iterations of a controller, as `lax` loops. All the emitters share this.

Where a load cannot be masked, a ragged last tile slides back until it fits inside its axis. A store then writes some
values twice, in turn; a reduction masks the positions that the tile before has covered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
from jax import lax

from ....ir.errors import Error
from ....ir.expr import Const, Expr, Index
from ....ir.schedule import Controller, Interval, Range
from ....ir.types import LARGEST_SIZE, Tensor
from ...evaluator import Array, Evaluator, Window
from .varying import varied

Carried = TypeVar("Carried")
Number = int | Array  # a Python integer wherever it is known while tracing
LookUp = Callable[[Tensor, Sequence[Number]], Array]  # reads one number of a list


@dataclass(frozen=True)
class Stretch:
    """Consecutive iterations that run the same code."""

    start: Number
    stop: Number
    is_interior: bool = False
    is_masked: bool = False


class Trips:
    """Numbers the iterations of all the controller's ranges together, the last range fastest.

    The tiles in a gap have no numbers, so the trips that run are always consecutive.
    """

    def __init__(self, controller: Controller, outside: Evaluator, look_up: LookUp | None = None) -> None:
        self._look_up = look_up
        self._ranges = controller.ranges
        self._reduces = bool(controller.states) or controller.scatters
        self._outside = outside
        count = controller.trips
        if count > LARGEST_SIZE:
            raise Error(f"a loop would have {count:,} iterations", controller.span, "use larger tiles")
        self.start: Number = 0
        self.stop: Number = count
        self._pause: Number = 0  # the first tile of the gap
        self._skipped: Number = 0
        if len(self._ranges) == 1:
            self._narrow(self._ranges[0])

    def _narrow(self, only: Range) -> None:
        if only.is_sparse:
            self.stop = _clip(self._listed(only, 0, is_count=True), 0, only.trips)
        if only.visited:
            first, last = self._positions(only.visited)
            self.start = _quotient(first, only.tile)
            self.stop = _select(first < last, _ceiling(last, only.tile), self.start)
        if only.gap:
            first, last = self._positions(only.gap)
            self._pause = _clip(_ceiling(first, only.tile), self.start, self.stop)
            self._skipped = _clip(_quotient(last, only.tile), self._pause, self.stop) - self._pause
            self.stop -= self._skipped
        if only.part:
            length = _ceiling(self.stop - self.start, only.part.axis.size)
            self.start = _least(self.start + self._outside.window(only.part).start * length, self.stop)
            self.stop = _least(self.start + length, self.stop)

    def stretches(self, split_ragged: bool) -> list[Stretch]:
        """The interior and the edges. With `split_ragged`, a ragged tile is an edge even where there is no mask."""
        is_ragged = self._reduces and any(each.is_ragged for each in self._ranges)
        if len(self._ranges) == 1 and self._ranges[0].is_sparse:
            inner = _clip(self._listed(self._ranges[0], 1, is_count=True), 0, self.stop)
            return [Stretch(0, inner, is_interior=True), Stretch(inner, self.stop, is_masked=is_ragged)]
        split_ragged &= not any(each.is_backward or each.listed for each in self._ranges)
        if len(self._ranges) != 1 or not (self._ranges[0].interior or (is_ragged and split_ragged)):
            return [Stretch(self.start, self.stop, is_masked=is_ragged)]
        (only,) = self._ranges
        first, last = self._positions(only.interior) if only.interior else (0, only.index.axis.size)
        start = _clip(self._trip_at(_ceiling(first, only.tile)), self.start, self.stop)
        stop = _clip(self._trip_at(_quotient(last, only.extent)), start, self.stop)
        stretches = [
            Stretch(self.start, start, is_masked=is_ragged),
            Stretch(start, stop, is_interior=only.interior is not None),
            Stretch(stop, self.stop, is_masked=is_ragged),
        ]
        return [each for each in stretches if not _are_known_equal(each.start, each.stop)]

    def tile_numbers(self, trip: Number) -> dict[Range, Number]:
        numbers = {}
        if not _are_known_equal(self._skipped, 0):
            trip = trip + _select(trip >= self._pause, self._skipped, 0)
        for place, each in reversed(list(enumerate(self._ranges))):
            numbers[each] = _remainder(trip, each.trips) if place else trip
            trip = _quotient(trip, each.trips) if place else 0
        return self.in_order(numbers)

    def in_order(self, turns: dict[Range, Number]) -> dict[Range, Number]:
        """The number of the tile whose turn it is, in each range."""

        def number(each: Range, turn: Number) -> Number:
            if each.listed:  # a load may be started for a trip past the last
                return _clip(self._listed(each, _least(turn, each.trips - 1)), 0, each.trips - 1)
            return each.trips - 1 - turn if each.is_backward else turn

        return {each: number(each, turn) for each, turn in turns.items()}

    def _listed(self, each: Range, place: Number, is_count: bool = False) -> Array:
        """A ragged outer tile may have slid back."""
        assert each.listed and self._look_up
        row = [_ceiling(self._outside.window(one).start, self._outside.tile_length(one)) for one in each.listed.per]
        return self._look_up(each.listed.tensors[is_count], [*row, place])

    def windows(self, trip: Number, is_masked: bool = False) -> dict[Index, Window]:
        return {each.index: window(each, number, is_masked) for each, number in self.tile_numbers(trip).items()}

    def _trip_at(self, tile: Number) -> Number:
        """The first trip that runs this tile or a later one."""
        if _are_known_equal(self._skipped, 0):
            return tile
        return _greatest(tile - self._skipped, _least(tile, self._pause))

    def _positions(self, interval: Interval) -> tuple[Number, Number]:
        def position(end: Expr) -> Number:
            value = int(end.value) if isinstance(end, Const) else self._outside.evaluate([end])[0].array
            return _clip(value, 0, self._ranges[0].index.axis.size)

        return position(interval.start), position(interval.stop)


def window(each: Range, number: Number, is_masked: bool = False) -> Window:
    if each.trips == 1:
        return Window(0, each.extent)
    start = number * each.tile
    if not each.is_ragged:
        return Window(start, each.extent)
    return Window(_least(start, each.index.axis.size - each.extent), each.extent, start if is_masked else None)


def repeat(start: Number, stop: Number, body: Callable[[Number, Carried], Carried], carried: Carried) -> Carried:
    """`lax.fori_loop`, but with no loop for a count that is known to be 0 or 1."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= 1:
        return body(start, carried) if stop > start else carried
    result: Carried = lax.fori_loop(
        jnp.int32(start), jnp.int32(stop), lambda *each: varied(body(*each)), varied(carried)
    )
    return result


def _either(known: Callable[[int, int], int], traced: Callable[[Array, Array], Array], x: Number, y: Number) -> Number:
    return known(x, y) if isinstance(x, int) and isinstance(y, int) else traced(jnp.int32(x), jnp.int32(y))


_least = functools.partial(_either, min, lax.min)
_greatest = functools.partial(_either, max, lax.max)
_quotient = functools.partial(_either, int.__floordiv__, lax.div)  # only of numbers that are not negative
_remainder = functools.partial(_either, int.__mod__, lax.rem)


def _ceiling(x: Number, tile: int) -> Number:
    return _select(x > 0, _quotient(x - 1, tile) + 1, 0)


def _clip(x: Number, low: Number, high: Number) -> Number:
    """For `low <= high`, neither of them negative."""
    return low if _are_known_equal(x, 0) else _least(_greatest(x, low), high)


def _select(condition: bool | Array, chosen: Number, otherwise: Number) -> Number:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return jnp.where(condition, jnp.int32(chosen), jnp.int32(otherwise))


def _are_known_equal(x: Number, y: Number) -> bool:
    return x is y or (isinstance(x, int) and isinstance(y, int) and x == y)
