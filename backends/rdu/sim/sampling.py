"""Times a long kernel from a sample of its iterations, when the rest are alike.

The sample is simulated again and again, each time twice as long. Filling and draining the pipeline cost the same in
each, so the difference between two runs is what that many iterations cost in the steady state. When two such
differences in a row predict the same total, the rest of the iterations are not simulated.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from ....ir.analysis.counts import kernel_cost
from ....ir.chip import Chip
from ....ir.expr import Index
from ....ir.fabric.engines import places_of
from ....ir.schedule import Engine, Kernel, Stage, coupled_by, extents_under
from ....ir.walk import refs_in
from ..mapping import Mapped
from .machine import Setting, Tally
from .simulation import simulate

_AGREEMENT = 0.003
_LEAST_STRETCH_CYCLES = 50_000  # shorter ones can agree by chance, while all their tiles lie in the same rows

# The first sample has at least this many firings, trips of each copy, and passes over one row of every bank.
# Where tiles are vast, each quarter of such a pass counts as a firing.
_LEAST_FIRINGS = 1000
_LEAST_ITERATIONS = 3
_LEAST_DRAM_SWEEPS = 16


@dataclass(frozen=True)
class Sample:
    length: int  # of the first run, less the tail
    tail: range  # the last iterations, which may differ from the others

    def cells(self, times: int) -> list[int]:
        return [*range(times * self.length), *self.tail]


def sample_of(mapped: Mapped, chip: Chip) -> Sample | None:
    """None if the iterations of the outermost loop may differ, or are too few to be worth it."""
    kernel = mapped.kernel
    top = kernel.top
    has_parts = any(each.part for controller in kernel.controllers for each in controller.ranges)
    if has_parts or top.bounds or not top.trips or refs_in(kernel.bounds) or kernel.lists or not _only_slices(kernel):
        return None

    # The pattern repeats with the ranges outside the outermost one that is ragged, or that a bound depends on.
    coupled = coupled_by(kernel.bounds)
    ranges = [each for each in top.ranges if each.trips > 1]
    uneven = [place for place, each in enumerate(ranges) if each.is_ragged or each.index in coupled]
    last = 0
    if uneven[:1] == [0] and ranges[0].index not in coupled:  # only its last tile differs
        uneven, last = uneven[1:], top.trips // ranges[0].trips
    period = mapped.copies * (math.prod(each.trips for each in ranges[uneven[0] :]) if uneven else 1)  # it deals evenly

    sweep_bytes = chip.dram.channels * chip.dram.banks * chip.dram.row_bytes
    dram_bytes = kernel_cost(kernel).dram_bytes
    share = max(
        _LEAST_FIRINGS / max(mapped.firings, 4 * dram_bytes / sweep_bytes, 1),
        _LEAST_DRAM_SWEEPS * sweep_bytes / max(dram_bytes, 1),
    )
    length = math.ceil(max(share * top.trips, _LEAST_ITERATIONS * mapped.copies) / period) * period
    tail = range((top.trips - last) // period * period, top.trips)
    return Sample(length, tail) if 8 * length + 3 * len(tail) <= top.trips else None


def extrapolate(mapped: Mapped, setting: Setting, sample: Sample) -> Tally:
    times, shorter = 1, simulate(mapped, setting, sample.cells(1))
    earlier_cycles = math.inf
    while 4 * times * sample.length <= sample.tail.start:
        step = times * sample.length
        longer = simulate(mapped, setting, sample.cells(2 * times))
        further = sample.tail.start - 2 * step
        whole = collections.Counter(
            {key: count + (count - shorter[key]) * further // step for key, count in longer.items()}
        )
        if abs(whole["cycles",] - earlier_cycles) <= _AGREEMENT * whole["cycles",]:
            return whole
        times, shorter, earlier_cycles = 2 * times, longer, whole["cycles",]
    return simulate(mapped, setting)


class Forecast:
    """The same for the trips of a loop inside a kernel, which are seen as they end, in stretches that double."""

    def __init__(self) -> None:
        self._trips = 0
        self._stretch: Tally = collections.Counter()
        self._stretch_start = 0
        self._earlier_cycles = math.inf  # of a trip, in the stretch before

    def rest(self, trip: Tally, end_cycle: int, further: int) -> Tally | None:
        """Is told of one trip. Gives the counts of so many further ones, once it can."""
        self._trips += 1
        self._stretch.update(trip)
        if self._trips.bit_count() > 1:
            return None
        stretch, length, cycles = self._stretch, max(self._trips // 2, 1), end_cycle - self._stretch_start
        is_steady = (
            cycles >= _LEAST_STRETCH_CYCLES
            and abs(cycles / length - self._earlier_cycles) <= _AGREEMENT * cycles / length
        )
        self._stretch, self._stretch_start, self._earlier_cycles = collections.Counter(), end_cycle, cycles / length
        stretch["skipped_cycles",] += cycles
        return (
            collections.Counter({key: count * further // length for key, count in stretch.items()})
            if is_steady
            else None
        )


def _only_slices(kernel: Kernel) -> bool:
    """Whether all the tiles of each copy have one shape in memory. Those of a gather need not."""
    for stage, around in kernel.walk():
        for place in places_of(stage) if isinstance(stage, Stage) and stage.engine is Engine.COPY else ():
            extents = extents_under(around)
            for position, axis in zip(place.args, place.tensor.axes, strict=True):
                is_slice = isinstance(position, Index) and position.axis.size <= axis.size
                if not is_slice and any(extents.get(index, index.axis.size) > 1 for index in position.free):
                    return False
    return True
