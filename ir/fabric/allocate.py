"""Shares the chip's units out: first to the slowest stage, again and again, and then to copies of the pipeline."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..analysis.counts import Work, kernel_cost, repeats, stage_work
from ..chip import Chip
from ..expr import Ref
from ..schedule import Control, Controller, Engine, Kernel, Stage, extents_under
from ..types import Tensor
from .engines import Count, EngineModel, Width, engine_model
from .memories import Access, Storage, store_buffer
from .netlist import Kind

_NEGLIGIBLE_SHARE = 0.25  # a stage this far below the bottleneck gets no more units
_SHARED_HEADROOM = 0.8  # a stage that takes this share of the DRAM's time keeps it busy
_WORTHWHILE_GAIN = 0.97  # one more copy must bring the estimate down to this

Budget = Mapping[Kind, int]


@dataclass(frozen=True)
class Allocation:
    """The units of one copy of a kernel's pipeline."""

    models: Mapping[Stage, EngineModel]
    widths: Mapping[Stage, Width]
    storage: Mapping[Ref, Storage]
    step_cycles: Mapping[Stage, float]  # set by the stage's slowest port
    units: Counter[Kind]

    def work_cycles(self, stage: Stage, count: Count) -> int:
        """One firing, without its latency."""
        return math.ceil(self.models[stage].steps(self.widths[stage], count) * self.step_cycles[stage])

    def fits(self, budget: Budget) -> bool:
        return all(self.units[kind] <= budget[kind] for kind in Kind)


def units_of(chip: Chip) -> Budget:
    return {Kind.PCU: chip.pcu.count, Kind.PMU: chip.pmu.count, Kind.ADDRESS_GENERATOR: chip.dram.address_generators}


def runs_in_turn(controller: Controller) -> bool:
    return controller.control is Control.SEQUENTIAL or len({stage.worker for stage in controller.stages}) == 1


class Allocator:
    def __init__(self, kernel: Kernel, chip: Chip, is_frugal: bool, resident: Collection[Tensor] | None = None) -> None:
        """A nest that shares the chip with others is told what is `resident` there, and takes only what it needs."""
        self._chip = chip
        self._is_frugal = is_frugal
        self._buffers = kernel.buffers
        self._top = kernel.top
        stages = [(node, around) for node, around in kernel.walk() if isinstance(node, Stage)]
        self._models = {
            stage: engine_model(stage, extents_under(around), chip, resident or ()) for stage, around in stages
        }
        self.firings = {
            stage: repeats(Work(stage.engine, (), tuple(each for loop in around for each in loop.ranges)))
            for stage, around in stages
        }
        self._draining = {
            stage
            for stage, around in stages
            for loop in around[-1].body
            if isinstance(loop, Controller) and not set(loop.produces).isdisjoint(stage.consumes)
        }
        byte_cycles = chip.clock_ghz * 1e9 / chip.dram.peak_bytes_per_second
        self._dram_cycles = kernel_cost(kernel, resident or ()).dram_bytes * byte_cycles
        self._enough_cycles = dict.fromkeys(self._models, 0.0)
        for stage, around in stages if resident is not None else ():
            # It must keep up with the DRAM, give or take the launch that sharing saves. Stages that take turns add up.
            cycles = _SHARED_HEADROOM * self._dram_cycles
            if runs_in_turn(around[-1]):
                work = stage_work(stage, tuple(each for loop in around for each in loop.ranges), resident or ())
                own_bytes = sum(amount * repeats(each) for each, amount in work.items() if each.engine is Engine.COPY)
                cycles = _SHARED_HEADROOM * own_bytes * byte_cycles if own_bytes else _NEGLIGIBLE_SHARE * cycles
            self._enough_cycles[stage] = cycles + chip.launch_cycles / 4
        self.least = self._allocation(
            {stage: model.of_units(stage.units or 1) for stage, model in self._models.items()}
        )

    def best(self, budget: Budget) -> tuple[Allocation, int]:
        """An allocation, and how many copies of it to make."""
        cells = max(self._top.trips, 1) if self._top.control is Control.PARALLEL else 1
        best, copies = (self.least, 1, math.inf), 1
        while copies <= cells and self.least.fits(share := {kind: budget[kind] // copies for kind in Kind}):
            part = math.ceil(cells / copies) / cells  # of the work, that the busiest copy does
            allocation = self._grown(share, part)
            cycles = self._estimate(allocation, part)
            if cycles < _WORTHWHILE_GAIN * best[2]:
                best = allocation, copies, cycles
            enough_cycles = (sum if runs_in_turn(self._top) else max)(self._enough_cycles.values())
            if best[2] * _WORTHWHILE_GAIN < max(self._dram_cycles, enough_cycles):
                break
            copies *= 2
        return best[0], best[1]

    def _estimate(self, allocation: Allocation, part: float) -> float:
        totals = [self._total_cycles(allocation, stage) * part for stage in self._models]
        return max(sum(totals) if runs_in_turn(self._top) else max(totals), self._dram_cycles)

    def _grown(self, budget: Budget, part: float) -> Allocation:
        allocation = self.least
        growing = [stage for stage in self._models if stage.units is None]
        while growing:
            slowest = max(growing, key=lambda stage: self._urgency(allocation, stage))
            cycles = self._total_cycles(allocation, slowest)
            bottleneck = max(
                self._dram_cycles / part, *(self._total_cycles(allocation, stage) for stage in self._models)
            )
            if self._urgency(allocation, slowest) <= _NEGLIGIBLE_SHARE * bottleneck:
                break
            wider = self._widened(allocation, slowest, budget) if cycles * part > self._enough_cycles[slowest] else None
            if wider is None:
                growing.remove(slowest)
            else:
                allocation = wider
        return allocation

    def _urgency(self, allocation: Allocation, stage: Stage) -> float:
        """A stage's cycles. A loop waits while its final states are read, so that stage's cycles add to the rest.

        The sum is least when the two have units in proportion to their cycles.
        """
        cycles, model = self._total_cycles(allocation, stage), self._models[stage]
        if stage in self._draining and model.kind is Kind.PCU:
            return cycles * allocation.units[Kind.PCU] / model.units(allocation.widths[stage])
        return cycles

    def _widened(self, allocation: Allocation, stage: Stage, budget: Budget) -> Allocation | None:
        """The stage made faster, with the most gain for the units that takes, or None if the budget has no room."""
        model, width = self._models[stage], allocation.widths[stage]
        steps = model.steps(width, model.extent)
        if steps <= model.depth_cycles:
            return None

        def merit(wider: Width) -> tuple[float, int]:
            waste = model.steps(wider, model.extent) * math.prod(wider) / (steps * math.prod(width))
            return waste * sum(wider) ** 0.5, model.units(wider)  # a squarer array needs fewer ports

        for wider in sorted(
            (each for each in model.wider(width) if model.steps(each, model.extent) < steps), key=merit
        ):
            if allocation.units[model.kind] + model.units(wider) - model.units(width) <= budget[model.kind]:
                candidate = self._allocation({**allocation.widths, stage: wider})
                if candidate.fits(budget):
                    return candidate
        return None

    def _total_cycles(self, allocation: Allocation, stage: Stage) -> int:
        model = self._models[stage]
        return self.firings[stage] * (allocation.work_cycles(stage, model.extent) + model.depth_cycles)

    def _allocation(self, widths: Mapping[Stage, Width]) -> Allocation:
        accesses: defaultdict[Ref, list[Access]] = defaultdict(list)
        units: Counter[Kind] = Counter()
        for stage, model in self._models.items():
            units[model.kind] += model.units(widths[stage])
            for port in model.ports(widths[stage]):
                accesses[port.ref].append((model, port))
        storage = {
            ref: store_buffer(self._buffers[ref], each, self._chip, self._is_frugal) for ref, each in accesses.items()
        }
        step_cycles = dict.fromkeys(self._models, 1.0)
        for each in storage.values():
            units[Kind.PMU] += each.pmus
            for (model, _), cycles in each.step_cycles.items():
                step_cycles[model.stage] = max(step_cycles[model.stage], cycles)
        return Allocation(self._models, widths, storage, step_cycles, units)
