"""What a controller holds while it runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from ....ir.expr import Ref
from ....ir.schedule import Controller
from ...evaluator import Tile
from ...reference.tiles import Point, poisoned, window_at


class Frame:
    """One run of a controller: its iterations, its states, and the slots of its buffers."""

    def __init__(self, controller: Controller, outside: Point, computed: set[Ref], cells: Sequence[int] | None) -> None:
        self._controller = controller
        self._outside = outside
        self._cells = cells
        self._numbers = [outside.tile_numbers(each) for each in controller.ranges]
        self.trips = math.prod(len(visited) for visited, _ in self._numbers) if cells is None else len(cells)
        self.states = outside.initial(each for each in controller.states if each.ref in computed)
        self.visible = self.states
        inner_states = (state for child in controller.body if isinstance(child, Controller) for state in child.states)
        self._buffers = [each for each in (*controller.buffers, *inner_states) if each.ref in computed]
        self._slots: dict[tuple[Ref, int], Tile] = {}

    def iterations(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Each trip, and its tile along each range."""
        if self._cells is None:
            return enumerate(itertools.product(*(visited for visited, _ in self._numbers)))
        return enumerate(map(self._tiles_of_cell, self._cells))

    def point(self, trip: int, tiles: tuple[int, ...]) -> Point:
        outside = self._outside
        windows = {each.index: window_at(each, tile) for each, tile in zip(self._controller.ranges, tiles, strict=True)}
        refs = {**outside.refs, **self.visible}
        here = Point(outside.tensors, {**outside.windows, **windows}, refs)
        for buffer in self._buffers:
            slot = buffer.ref, trip % buffer.slots
            if slot not in self._slots:
                dims = here.dims(buffer.ref.indices)
                self._slots[slot] = Tile(dims, poisoned(here.shape(dims), buffer.ref.stored))
            refs[buffer.ref] = self._slots[slot]
        return here

    def hand_over(self) -> None:
        """Leaves its final states where the stages after it will read them."""
        for ref, final in self.states.items():
            if ref in self._outside.refs:
                self._outside.refs[ref].array[...] = final.array

    def _tiles_of_cell(self, cell: int) -> tuple[int, ...]:
        tiles = []
        for each in reversed(self._controller.ranges):
            cell, tile = divmod(cell, each.trips)
            tiles.append(tile)
        return tuple(reversed(tiles))
