"""Times a long kernel from a sample of its iterations, when the rest are alike.

The sample is simulated twice, the second time with twice as many iterations. Filling and draining the pipeline cost
the same in both, so the difference is what that many iterations cost in the steady state.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from ...ir.cost import kernel_cost
from ...ir.expr import Apply, Const, Expr, Index, TileEnd
from ...ir.schedule import Kernel
from ...ir.walk import postorder, reads_in, refs_in
from .mapping import Mapped
from .simulation import Setting, Tally, simulate

# Effort is in firings, with this many bytes of DRAM traffic counting as one.
_BYTES_PER_FIRING = 16 * 2**10
_SAMPLE_EFFORT = 4000
_LEAST_ITERATIONS = 6  # for each copy: enough for its pipeline to settle


@dataclass(frozen=True)
class Sample:
    length: int  # of the first run, less the tail
    tail: range  # the last iterations, which may differ from the others


def depends_on_values(kernel: Kernel) -> bool:
    """Whether two calls could take different times. Where a slice starts makes too little difference to count."""
    bounds = [bound for controller in kernel.controllers for bound in controller.bounds]
    positions = (arg for stage in kernel.stages for read in reads_in(stage.values) for arg in read.args)
    return bool(refs_in([*bounds, *(arg for arg in positions if arg.free)]))


def sample_of(mapped: Mapped) -> Sample | None:
    """None if the iterations of the outermost loop may differ, or are too few to be worth it."""
    kernel = mapped.kernel
    (top,) = kernel.nests
    positions = (arg for stage in kernel.stages for read in reads_in(stage.values) for arg in read.args)
    if top.bounds or not top.trips or depends_on_values(kernel) or not all(map(_is_linear, positions)):
        return None

    # The pattern repeats with the ranges outside the outermost one that is ragged, or that a bound depends on.
    bounds = (bound for controller in kernel.controllers for bound in controller.bounds)
    coupled = {node.index for node in postorder(bounds) if isinstance(node, TileEnd)}
    ranges = [each for each in top.ranges if each.trips > 1]
    uneven = [place for place, each in enumerate(ranges) if each.is_ragged or each.index in coupled]
    last = 0
    if uneven[:1] == [0] and ranges[0].index not in coupled:  # only its last tile differs
        uneven, last = uneven[1:], top.trips // ranges[0].trips
    period = math.lcm(math.prod(each.trips for each in ranges[uneven[0] :]) if uneven else 1, mapped.copies)

    effort = sum(mapped.firings.values()) + kernel_cost(kernel).dram_bytes / _BYTES_PER_FIRING
    wanted = max(_SAMPLE_EFFORT / effort * top.trips, _LEAST_ITERATIONS * mapped.copies)
    length = math.ceil(wanted / period) * period
    tail = range((top.trips - last) // period * period, top.trips)
    return Sample(length, tail) if 4 * length + 2 * len(tail) <= top.trips else None


def extrapolate(mapped: Mapped, setting: Setting, sample: Sample) -> Tally:
    once, twice = (simulate(mapped, setting, [*range(times * sample.length), *sample.tail]) for times in (1, 2))
    further = sample.tail.start - 2 * sample.length
    return collections.Counter({key: twice[key] + (twice[key] - once[key]) * further // sample.length for key in twice})


def _is_linear(position: Expr) -> bool:
    """Whether the position steps evenly with the indices, so that all tiles have one shape in memory."""
    return all(
        isinstance(node, Index)
        or (isinstance(node, Apply) and (node.op in ("add", "sub", "neg") or _is_scaling(node)))
        for node in postorder([position], skip=lambda node: not node.free)
    )


def _is_scaling(node: Apply) -> bool:
    return node.op == "mul" and any(isinstance(arg, Const) for arg in node.args)
