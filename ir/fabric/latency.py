"""Estimates a kernel's cycles from its allocation, before anything is placed or simulated.

It is the textbook's formula, loop by loop. A pipeline takes one tile's longest way through it, and then for each
further tile the time of its slowest stage, or of a buffer that has too few slots to hide the way that it spans.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ..analysis.counts import Work, repeats
from ..chip import Chip
from ..expr import Index, Read
from ..schedule import Controller, Engine, Kernel, Stage
from ..types import Tensor
from .allocation import Allocation
from .engines import EngineModel, places_of
from .links import Child, links_of, runs_in_turn, streaming_loops
from .netlist import Kind


class Estimator:
    def __init__(
        self, kernel: Kernel, chip: Chip, models: Mapping[Stage, EngineModel], resident: Collection[Tensor]
    ) -> None:
        self._top, self._chip, self._streaming = kernel.top, chip, streaming_loops(kernel)
        self.firings: dict[Child, int] = {}  # of a controller, its iterations; an upper bound if data skips tiles
        means: dict[Index, int] = {}
        for node, around in kernel.walk():
            if isinstance(node, Stage):
                self.firings[node] = self.firings[around[-1]]
            else:
                ranges = tuple(each for loop in (*around, node) for each in loop.ranges)
                self.firings[node] = repeats(Work(Engine.COPY, (), ranges))
                means |= {each.index: -(-each.index.axis.size // each.trips) for each in ranges if each.is_ragged}
        self._means = means
        self._links = {each: links_of(each) for each in kernel.controllers if not runs_in_turn(each)}
        self._cycles_a_clock = chip.cycles_a_dram_clock
        self._moving, self._straggling = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0)
        for stage, model in models.items():
            for place in (each for each in places_of(stage) if each.tensor not in resident):
                cycles, further = self._moving_cycles(place, model)
                self._moving[stage] += cycles
                self._straggling[stage] += further
        self.dram_cycles = sum(cycles * self.firings[stage] for stage, cycles in self._moving.items())

    def cycles(self, allocation: Allocation, copies: int, share: float) -> float:
        """If the busiest of the copies does that `share` of the work."""
        trips = self.firings[self._top] * share
        first, further = self._pipeline(self._top, allocation, copies)
        on_units = first * min(trips, 1) + max(trips - 1, 0) * further
        return max(on_units, self.dram_cycles + self._unhidden(self._top, allocation, copies))

    def _unhidden(self, loop: Controller, allocation: Allocation, copies: int) -> float:
        """If the DRAM sets the pace: the last tile's work, for as long as no load or store is left to run beside it."""
        children = [each for each in loop.body if isinstance(each, Stage) and not self._moving[each]]
        work = sum(self._firing(each, loop, allocation, copies)[0] for each in children)
        if stores := [self._moving[each] for each in loop.body if isinstance(each, Stage) and not each.produces]:
            work -= min(work, sum(stores) * min(self.firings[loop] - 1, 1) * copies)
        return work + sum(
            self._unhidden(each, allocation, copies) for each in loop.body if isinstance(each, Controller)
        )

    def _pipeline(self, loop: Controller, allocation: Allocation, copies: int) -> tuple[float, float]:
        """The cycles of its first iteration, and of each further one."""
        firings = {child: self._firing(child, loop, allocation, copies) for child in loop.body}
        if loop not in self._links:
            return (total := sum(alone for alone, _ in firings.values())), total
        ends: dict[Child, float] = {}
        ways: dict[Child, dict[Child, float]] = {}  # from the start of each earlier child, to this one's end
        for child, (alone, steady) in firings.items():
            producers = [link.producer for link in self._links[loop] if link.consumer is child]
            ends[child] = alone + max((ends[each] for each in producers), default=0)
            ways[child] = {child: steady}
            for start, way in (pair for each in producers for pair in ways[each].items()):
                ways[child][start] = max(ways[child].get(start, 0), way + steady)
        rounds = (ways[link.consumer][link.producer] / link.slots for link in self._links[loop])
        moving = copies * sum(self._moving[child] for child in loop.body if isinstance(child, Stage))
        further = max(*(steady for _, steady in firings.values()), moving, *rounds)
        return max(*ends.values(), further), further

    def _firing(self, child: Child, loop: Controller, allocation: Allocation, copies: int) -> tuple[float, float]:
        """From its start to its end, and from one start to the next."""
        if isinstance(child, Controller):
            trips = self.firings[child] / max(self.firings[loop], 1)
            first, further = self._pipeline(child, allocation, copies)
            whole = first * min(trips, 1) + max(trips - 1, 0) * further
            return whole, trips * further if child in self._streaming else whole
        model, dram = allocation.models[child], self._chip.dram
        count = (lambda index: self._means.get(index) or model.extent(index)) if self._means else None
        cycles: float = allocation.work_cycles(child, count)
        if self._moving[child]:
            access = (dram.t_rp + dram.t_rcd + dram.t_cl) * self._cycles_a_clock
            cycles = max(cycles, copies * self._moving[child] + self._straggling[child] + access)
        # The buffers on either side of it lie about as far away as the units of a copy are wide.
        side = math.sqrt(allocation.units[Kind.PCU] + allocation.units[Kind.PMU])
        cycles += allocation.depth_cycles(child) + self._chip.network.hop_cycles * 2 * side
        return cycles, cycles

    def _moving_cycles(self, place: Read, model: EngineModel) -> tuple[float, float]:
        """For which one tile keeps the DRAM busy: whole bursts, in runs that each open a row.

        And how much longer its busiest channel takes, if the runs fall among the channels as if at random.
        """
        dram, tensor = self._chip.dram, place.tensor
        elements = math.prod(self._means.get(index) or model.extent(index) for index in place.free)
        run = 1
        for position, size in zip(place.args[::-1], tensor.shape[::-1], strict=True):
            length = min(model.extent(position), size) if isinstance(position, Index) else size if position.free else 1
            run *= length
            if length < size:
                break
        run_bytes = max(min(run, elements), 1) * tensor.dtype.size_bytes
        clocks = math.ceil(run_bytes / dram.burst_bytes) * dram.burst_clocks
        openings = max(dram.t_rrd, dram.t_faw / 4) if run < elements else 0
        runs = elements * tensor.dtype.size_bytes / run_bytes
        if not (pieces := runs * math.ceil(run_bytes / dram.interleave_bytes)):
            return 0, 0
        channels = min(dram.channels, pieces)
        cycles = runs * max(clocks, openings) * self._cycles_a_clock / channels
        return cycles, cycles * math.sqrt(2 * math.log(channels) * channels / pieces) if run < elements else 0
