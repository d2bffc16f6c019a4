"""Predicts the time of a kernel on a GPU, whose units each hold as many thread blocks as have room.

Three things can bound it: the memories that all units share; a unit's engines; and the length of one block's path,
with its waits, which only the other blocks on that unit can hide.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import NamedTuple

from ...ir.schedule import Controller, Kernel
from ...ir.target import Target
from ...ir.timings import Timings
from ...ir.types import Axis
from .block import Block
from .census import Census, Loops
from .kernel_time import MODEL_ERROR, Model, Tiles, all_trips, room_for_parts
from .occupancy import blocks_on_a_unit, most_registers, most_slots, registers, unrolled_registers
from .traffic import dram_bytes

_SHARPNESS = 10  # the order of the norm of limits, which slow each other down only when they are close


class _Times(NamedTuple):
    """That one block takes of each part of its unit."""

    matrix: float
    vector: float
    crossing: float
    issuing: float  # its threads' loads and stores
    moving: float  # their bytes
    copying: float


class BlockModel(Model):
    def __init__(self, kernel: Kernel, target: Target, may_deepen: bool = False) -> None:
        """If it `may_deepen`, `metapipeline` will still add slots where there is room."""
        super().__init__(kernel, target)
        assert target.timings and target.ordering
        self._timings, self._cache_bytes = target.timings, target.ordering.cache_bytes // 2  # each half has a copy
        self._may_deepen, self._census = may_deepen, Census(kernel, target, self._loops)
        self._known: dict[frozenset[tuple[Axis, int]], float] = {}
        sweeps = [child for child in kernel.top.body if isinstance(child, Controller)]
        self._sweep = sweeps[0] if len(sweeps) == 1 and sweeps[0].states and len(sweeps[0].ranges) == 1 else None
        self._room_for_parts = room_for_parts(kernel)

    def best_split(self, tiles: Tiles) -> tuple[float, int]:
        """The time with the kernel's one sweep dealt out to the best number of parts, their merging included."""
        cells, units = all_trips(self._grid, tiles), self._target.parallel_units
        if self._sweep is None or not cells:
            return math.inf, 1
        cut = {each.index for each in self._grid if each.index.axis.size > tiles[each.index.axis]}
        states = (math.prod(tiles[index.axis] for index in {*ref.indices, *cut}) for ref in self._sweep.produces)
        part_bytes = 4 * sum(states) * cells
        per_part = 2 * part_bytes / self._target.dram_bytes_per_second
        fixed = self._target.launch_seconds + self._timings.start_seconds
        most = min(all_trips(self._sweep.ranges, tiles), self._room_for_parts // part_bytes)
        counts = {min(units * depth // cells, most) for depth in (1, 2, 3, 4, 8, 16)}
        times = ((self._seconds(tiles, count) + count * per_part + fixed, count) for count in counts if count > 1)
        # The tensor cores share the card's power, so idle units lose less than it seems: a second wave must gain more.
        doubt = MODEL_ERROR if any(dot.is_matrix for dot, _ in self._census.products) else 1
        return min(
            times,
            key=lambda each: (each[0] * (doubt if each[1] * cells > units else 1), each[1]),
            default=(math.inf, 1),
        )

    def seconds(self, tiles: Tiles, link_bytes: int = 0) -> float:
        if (key := frozenset(tiles.items())) not in self._known:
            self._known[key] = self._seconds(tiles, parts=1)
        return self._known[key]

    def seconds_with(self, timings: Timings, tiles: Tiles) -> float:
        """The prediction under other constants, which is how those are fitted."""
        other = copy.copy(self)
        other._timings = timings
        return other._seconds(tiles, parts=1)

    def _seconds(self, tiles: Tiles, parts: int) -> float:
        timings, units = self._timings, self._target.parallel_units

        @functools.cache
        def trips(loops: Loops) -> float:
            """In the block that has the most. Only an outermost loop is dealt out."""
            count, outer = self._trips(loops, tiles), self._trips(loops[:1], tiles)
            dealt = math.prod(each.part.axis.size for each in loops if each.part) * parts
            return math.ceil(outer / dealt) * count / outer if loops and count and dealt > 1 else count

        block, cells = (
            Block(self._census, tiles, trips, timings, self._cache_bytes),
            all_trips(self._grid, tiles) * parts,
        )
        cluster, most = block.layout.cluster, most_registers(block)
        each_unit, (needed, taken) = math.ceil(cells * cluster / units), registers(self._census, block)
        together = max(min(blocks_on_a_unit(self._census, block, min(taken, most)), each_unit), 1)
        times = self._times(block, together, needed / most, taken / most)

        engines = each_unit * self._busy_seconds(times) * (together > 1)
        paths = math.ceil(each_unit / together) * self._path_seconds(block, times, together)
        unrolled = min(taken + unrolled_registers(self._census, block), most)  # fewer blocks then share the cache
        running = max(min(blocks_on_a_unit(self._census, block, unrolled), each_unit), 1) * units // cluster
        dram = dram_bytes(self._census.accesses, self._grid, tiles, trips, cells, running, self._cache_bytes)
        padding = cells * block.traffic.padding_bytes / timings.padding_bytes_per_second
        memories = max(dram / self._target.dram_bytes_per_second + padding, cells * block.traffic.merging_seconds)
        on_units = norm(1 + timings.queueing * together, engines, paths)
        return timings.start_seconds + norm(timings.saturation, on_units, memories)

    def _times(self, block: Block, together: int, needed: float, taken: float) -> _Times:
        """The registers that a thread has `needed` and `taken` are shares of those that it may have."""
        timings, units, cluster = self._timings, self._target.parallel_units, block.layout.cluster
        vector = block.instructions * units / timings.instructions_per_second / cluster
        vector *= timings.shared_slowdown if block.flops else 1
        vector *= (spilling := 1 + timings.spill_slowdown * max(needed - 1, 0))
        vector *= math.sqrt(norm(_SHARPNESS, block.code / timings.cached_instructions, 1))
        return _Times(
            matrix=block.flops * units / timings.matrix_flops_per_second * spilling,
            vector=vector,
            crossing=block.crossing * max(taken, 1) ** 2,  # its barriers pin whole tiles in the registers
            issuing=block.traffic.issuing_seconds / cluster,
            moving=block.traffic.moving_seconds(together) / cluster,
            copying=block.traffic.copying_seconds / cluster,
        )

    def _busy_seconds(self, times: _Times) -> float:
        """For which a block keeps its unit's engines from the other blocks."""
        timings = self._timings
        is_crowded = times.matrix and self._target.has_free_engines
        computing = norm(timings.overlap, times.matrix, times.vector) * (timings.crowded_slowdown if is_crowded else 1)
        busy = norm(timings.sharing, computing, times.moving + times.copying, times.issuing, times.crossing)
        return max(busy, timings.dispatch_seconds)

    def _path_seconds(self, block: Block, times: _Times, together: int) -> float:
        """From a block's start to its end, waits included."""
        timings, warpgroups = self._timings, block.layout.warpgroups
        # A thread's own elements hide each other's latency.
        own = max(map(block.elements, self._census.shapes), default=1) / block.layout.threads
        slowdown = (timings.lone_slowdown if warpgroups == 1 else 1) + timings.chain_slowdown / max(own, 1)
        is_overlapped = not block.prepares and (warpgroups > 1 or self._census.readers > 1)
        is_overlapped &= self._target.has_free_engines  # or else the warpgroups meet on every trip, and keep in step
        overlap = timings.pipelined_overlap if self._census.readers > 1 else timings.overlap
        overlap *= timings.third_overlap if warpgroups > 2 and self._census.mixed_loops else 1
        matrix = times.matrix * (1 if self._target.has_free_engines else slowdown)  # as instructions like any other
        computing = norm(overlap if is_overlapped else 1, matrix, times.vector * slowdown)
        path = norm(timings.loading_overlap, computing, max(times.issuing, times.moving))
        path += times.crossing + block.waits + timings.block_seconds
        if not block.fed_trips:
            return norm(_SHARPNESS if block.slots > 1 else timings.loading_overlap, path, times.copying)
        # A slot is asked for, filled and used in turn, and all the slots go round together.
        slots = most_slots(self._census, block.layout.tiles) if self._may_deepen and together == 1 else block.slots
        round_trips = (block.fed_trips * timings.bulk_seconds + times.copying + path) / (slots * self._census.readers)
        return norm(_SHARPNESS, path, times.copying, round_trips)


def norm(order: float, *seconds: float) -> float:
    """Of order 1 that is their sum, and of a high one the longest."""
    longest = max(seconds) or 1
    return float(longest * sum((each / longest) ** order for each in seconds) ** (1 / order))
