"""Shares the chip's units out: first to the slowest stage, again and again, and then to copies of the pipeline."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ..analysis.counts import kernel_cost, repeats, stage_work
from ..chip import Chip
from ..schedule import Control, Controller, Engine, Kernel, Stage, extents_under
from ..types import Tensor
from .allocation import Allocation, Budget, Parts
from .dealing import Cells
from .engines import HeldModel, engine_model
from .latency import Estimator
from .links import runs_in_turn
from .netlist import Kind

_NEGLIGIBLE_SHARE = 0.25  # a stage this far below the bottleneck gets no more units
_SHARED_HEADROOM = 0.8  # a stage that takes this share of the DRAM's time keeps it busy
_WORTHWHILE_GAIN = 0.97  # one more copy must bring the estimate down to this


class Share(NamedTuple):
    """What a nest gets of the chip."""

    allocation: Allocation  # of each copy
    copies: int
    cells: Cells
    estimator: Estimator
    cycles: float  # by that estimator


class Allocator:
    def __init__(
        self,
        kernel: Kernel,
        chip: Chip,
        is_frugal: bool,
        resident: Collection[Tensor] | None = None,
        held: Collection[Stage] = (),
        slack_cycles: float = 0,
    ) -> None:
        """A nest that shares the chip with others is told what is `resident` there, and takes only what it needs.

        That is to keep up with the DRAM, give or take `slack_cycles`. Its `held` loads find their tiles in place.
        """
        self._kernel, self._top = kernel, kernel.top
        stages = [(node, around) for node, around in kernel.walk() if isinstance(node, Stage)]
        models = {stage: engine_model(stage, extents_under(around), chip, resident or ()) for stage, around in stages}
        models |= {stage: HeldModel(stage, models[stage].extent, chip) for stage in held}
        self._estimator, self._cells = Estimator(kernel, chip, models, resident or ()), Cells(kernel)
        self._draining = {
            stage
            for stage, around in stages
            for loop in around[-1].body
            if isinstance(loop, Controller)
            and any(each.slots == 1 and each.ref in stage.consumes for each in loop.states)
        }
        byte_cycles = chip.clock_ghz * 1e9 / chip.dram.peak_bytes_per_second
        self._dram_cycles = kernel_cost(kernel, resident or ()).dram_bytes * byte_cycles
        self._enough_cycles = dict.fromkeys(models, 0.0)
        for stage, around in stages if resident is not None else ():
            # Stages that take turns add up, and so do those that fire only once.
            cycles = _SHARED_HEADROOM * self._dram_cycles
            if runs_in_turn(around[-1]) or self._estimator.firings[stage] == 1:
                work = stage_work(stage, tuple(each for loop in around for each in loop.ranges), resident or ())
                own_bytes = sum(amount * repeats(each) for each, amount in work.items() if each.engine is Engine.COPY)
                cycles = _SHARED_HEADROOM * own_bytes * byte_cycles if own_bytes else _NEGLIGIBLE_SHARE * cycles
            self._enough_cycles[stage] = cycles + slack_cycles
        self.least = Parts(models, kernel.buffers, is_frugal).least  # one unit or chain a stage, unless it is pinned

    def best(self, budget: Budget) -> Share:
        pinned, cells = self._kernel.grid.copies, self._top.trips if self._top.control is Control.PARALLEL else 1
        copies = pinned or 1
        best = Share(self.least, copies, self._cells, self._estimator, math.inf)
        while copies <= (pinned or max(cells, 1)) and self.least.fits(own := {k: budget[k] // copies for k in Kind}):
            part = self._cells.largest_share(copies)
            allocation = self._grown(own, part)
            if (cycles := self._estimator.cycles(allocation, copies, part)) < _WORTHWHILE_GAIN * best.cycles:
                best = Share(allocation, copies, self._cells, self._estimator, cycles)
            enough_cycles = (sum if runs_in_turn(self._top) else max)(self._enough_cycles.values())
            if self._steady_cycles(best) * _WORTHWHILE_GAIN < max(self._dram_cycles, enough_cycles):
                break
            copies *= 2
        return best

    def _steady_cycles(self, share: Share) -> float:
        part = self._cells.largest_share(share.copies)
        totals = [self._total_cycles(share.allocation, stage) * part for stage in share.allocation.models]
        return max(sum(totals) if runs_in_turn(self._top) else max(totals), self._dram_cycles)

    def _grown(self, budget: Budget, part: float) -> Allocation:
        """Counting PMUs is slow, so it is done for each step only from the last one that leaves enough of them."""
        trail = [*self._growth(self.least, budget, part, accepts=lambda _: True)]
        if trail[-1].fits(budget):
            return trail[-1]
        last = trail[bisect.bisect(trail, False, lo=1, key=lambda each: not each.fits(budget)) - 1]
        return [*self._growth(last, budget, part, accepts=lambda each: each.fits(budget))][-1]

    def _growth(
        self, allocation: Allocation, budget: Budget, part: float, accepts: Callable[[Allocation], bool]
    ) -> Iterator[Allocation]:
        models, room = allocation.models, {kind: count - allocation.units[kind] for kind, count in budget.items()}
        cycles = {stage: self._total_cycles(allocation, stage) for stage in models}
        growing = {stage: float(cycles[stage]) for stage in models if stage.units is None}  # by their urgency
        draining = [stage for stage in self._draining if models[stage].kind is Kind.PCU]
        yield allocation
        while growing:
            # A loop waits while its final states are read, so that stage's cycles add to the rest. The sum is least
            # when the two have units in proportion to their cycles.
            for stage in filter(growing.__contains__, draining):
                own = models[stage].units(allocation.widths[stage])
                growing[stage] = cycles[stage] * (budget[Kind.PCU] - room[Kind.PCU]) / own
            stage = max(growing, key=growing.__getitem__)
            if growing[stage] <= _NEGLIGIBLE_SHARE * max(self._dram_cycles / part, *cycles.values()):
                return
            kind, is_needy = models[stage].kind, cycles[stage] * part > self._enough_cycles[stage]
            for wider, added in allocation.widened(stage, room[kind]) if is_needy else ():
                if accepts(wider):
                    yield (allocation := wider)
                    growing[stage] = cycles[stage] = self._total_cycles(wider, stage)
                    room[kind] -= added
                    break
            else:
                del growing[stage]

    def _total_cycles(self, allocation: Allocation, stage: Stage) -> int:
        return self._estimator.firings[stage] * (allocation.work_cycles(stage) + allocation.depth_cycles(stage))
