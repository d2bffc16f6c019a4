"""Predicts how long a kernel takes and how much it overflows the chip, as functions of its tile sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ...ir.analysis.capacity import held_together
from ...ir.analysis.counts import Work, kernel_work, repeats
from ...ir.expr import Index
from ...ir.schedule import Controller, Engine, Kernel, Range, coupled_by
from ...ir.target import Space, Target
from ...ir.types import Axis

Tiles = Mapping[Axis, int]

# The factor by which a prediction is typically off. To depart from the plainest schedule, a choice must gain more.
MODEL_ERROR = 1.1

# Engines overlap, but never perfectly. This also lets a gain on an idle engine break a tie.
UNHIDDEN_SHARE = 0.25
_MOST_COUNTED = 2048  # combinations of the outer tiles that bounds depend on


class Shortage(NamedTuple):
    space: Space
    needed: int
    room: int
    is_of_one_tile: bool  # then it is in elements, and otherwise in bytes

    def __str__(self) -> str:
        what = "a tile would have {:,} elements" if self.is_of_one_tile else "these buffers would take {:,} bytes"
        return f"{what.format(self.needed)}, and we plan for {self.room:,} in '{self.space.name}'"


class Model:
    """Reads the kernel's structure once; the tiles that its ranges have at the time do not matter."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._target = target
        grid = kernel.top
        self._grid = grid.ranges
        inner = len(grid.ranges)
        self._work = [
            (work.engine, amount, axes_of(work.indices), work.ranges[inner:])
            for work, amount in kernel_work(kernel).items()
        ]
        self._loops = [
            tuple(each for controller in (*around, node)[1:] for each in controller.ranges)
            for node, around in kernel.walk()
            if isinstance(node, Controller)
        ]
        self._coupled = coupled_by(kernel.bounds)
        # The share that runs hardly changes once tiles are small, and counting millions of them would be slow.
        finest = round(_MOST_COUNTED ** (1 / max(len(self._coupled), 1)))
        self._least = {index: index.axis.size // finest for index in self._coupled}
        self._shares: dict[tuple[Range | int, ...], float] = {}  # by some ranges and their tiles
        self._groups: list[tuple[Space, dict[tuple[Axis, ...], float]]] = []
        for space in target.spaces.values():
            for group in held_together(kernel, space):
                element_bytes = defaultdict[tuple[Axis, ...], float](int)
                for buffer in group:
                    element_bytes[axes_of(buffer.ref.indices)] += buffer.slots * buffer.ref.stored.size_bytes
                if (space, element_bytes) not in self._groups[-4:]:
                    self._groups.append((space, element_bytes))

    def overflow_bytes(self, tiles: Tiles) -> int:
        return max((each.needed - each.room for each in self.shortages(tiles)), default=0)

    def shortages(self, tiles: Tiles) -> Iterator[Shortage]:
        for space, element_bytes in self._groups:
            elements = {axes: space.elements([tiles[axis] for axis in axes]) for axes in element_bytes}
            held = math.ceil(sum(size * elements[axes] for axes, size in element_bytes.items()))
            if held > (room := int(space.capacity_bytes * space.planned_share)):
                yield Shortage(space, held, room, is_of_one_tile=False)
            if space.largest_planned_tile and (largest := max(elements.values())) > space.largest_planned_tile:
                yield Shortage(space, largest, space.largest_planned_tile, is_of_one_tile=True)

    def seconds(self, tiles: Tiles, link_bytes: int = 0) -> float:
        """The cells of the grid run in waves, one on each unit, and a unit has its share of every rate."""
        target = self._target
        rates = {
            Engine.COPY: target.dram_bytes_per_second,
            Engine.MATRIX: target.matrix_flops_per_second,
            Engine.VECTOR: target.vector_flops_per_second,
        }
        busy = dict.fromkeys(rates, 0.0)
        trips_of = functools.cache(lambda loops: self._trips(loops, tiles))
        filling = draining = 0.0  # one tile's way through a pipeline, which nothing overlaps: in each cell, and once
        for engine, amount, axes, loops in self._work:
            extents = [tiles[axis] for axis in axes]
            if engine is Engine.COPY and axes and extents[-1] < axes[-1].size:
                amount = math.ceil(amount * extents.pop() / target.burst_bytes) * target.burst_bytes + target.run_bytes
            rate = self._copying_rate(axes, tiles) if engine is Engine.COPY else rates[engine]
            once = amount * math.prod(extents) * target.parallel_units / rate
            busy[engine] += once * trips_of(loops)
            if target.has_stage_workers:
                filling += once * trips_of(loops[:-1]) if loops else 0
                draining += 0 if loops else once
        trips = sum(map(trips_of, self._loops))
        cell = max(busy.values()) + UNHIDDEN_SHARE * sum(busy.values()) + trips * target.trip_seconds + filling
        waves = math.ceil(all_trips(self._grid, tiles) / target.parallel_units)
        # Each wave's results cross the links during the next, so the faster of the two shows only once.
        sending = link_bytes / target.link_bytes_per_second / max(waves, 1) if target.link_bytes_per_second else 0
        return waves * max(cell, sending) + min(cell, sending) + draining

    def _copying_rate(self, axes: tuple[Axis, ...], tiles: Tiles) -> float:
        """Of the cells that load the same tile, only the first gets it from the DRAM, if there is a cache."""
        dram, cache = self._target.dram_bytes_per_second, self._target.cache_bytes_per_second
        sharers = all_trips((each for each in self._grid if each.index.axis not in axes), tiles)
        return min(dram * max(sharers, 1), cache) if cache else dram

    def _trips(self, loops: tuple[Range, ...], tiles: Tiles) -> float:
        """The iterations of some nested loops in an average cell of the grid, without the tiles that are skipped."""
        if not any(each.visited for each in loops):
            return all_trips(loops, tiles)
        ranges = [each for each in (*self._grid, *loops) if each.visited or each.index in self._coupled]
        sizes = tuple(max(tiles[each.index.axis], self._least.get(each.index, 1)) for each in ranges)
        if (key := (*ranges, *sizes)) not in self._shares:
            sized = tuple(dataclasses.replace(each, tile=size) for each, size in zip(ranges, sizes, strict=True))
            self._shares[key] = repeats(Work(Engine.COPY, (), sized)) / max(math.prod(each.trips for each in sized), 1)
        return all_trips(loops, tiles) * self._shares[key]


def room_for_parts(kernel: Kernel) -> int:
    """The bytes that the states of a split sweep may take: a quarter of what it reads, and a little in any case."""
    return max(sum(each.size_bytes for each in kernel.reads) // 4, 2**16)


def axes_of(indices: Iterable[Index]) -> tuple[Axis, ...]:
    return tuple(index.axis for index in indices)


def all_trips(ranges: Iterable[Range], tiles: Tiles) -> int:
    return math.prod(-(-each.index.axis.size // tiles[each.index.axis]) for each in ranges)
