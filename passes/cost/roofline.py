"""The least time that a kernel can take (Williams, Waterman and Patterson, 2009).

Nothing runs faster than its engine's peak rate, nor than its bytes can cross the bus. To make this a true floor, work
that the data may skip does not count, nor do bytes that a cache may serve.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from ...ir.analysis.counts import repeats, runs_of, stage_work
from ...ir.expr import Dot, Index, Read
from ...ir.program import Launch, SpatialKernel
from ...ir.schedule import Engine, Kernel, Stage, Store
from ...ir.target import Peaks, Target
from ...ir.types import Tensor
from ...ir.walk import postorder, reads_in, refs_in


@dataclass(frozen=True)
class Floor:
    amounts: Counter[Engine]  # bytes, or FLOPs
    seconds: float


def floor_of(launch: Launch, target: Target) -> Floor:
    amounts, touched, spared_flops = Counter[Engine](), Counter[Tensor](), 0
    resident = launch.resident if isinstance(launch, SpatialKernel) else ()
    for kernel, times in runs_of([launch], while_trips={}):
        for stage, around in kernel.walk() if isinstance(kernel, Kernel) else ():
            ranges = tuple(each for loop in around for each in loop.ranges)
            if isinstance(stage, Stage) and not any(each.is_sparse or refs_in(each.skipping_bounds) for each in ranges):
                work = Counter[Engine]()
                for each, amount in stage_work(stage, ranges, resident).items():
                    work[each.engine] += times * math.ceil(amount * repeats(each))
                amounts += work
                gains = (target.speed_up(each) for each in postorder(stage.values) if isinstance(each, Dot))
                spared_flops += work[Engine.MATRIX] - work[Engine.MATRIX] // max(gains, default=1)
                stores = (each.place for each in stage.statements if isinstance(each, Store))
                for place in (*reads_in(stage.values), *stores):
                    touched[place.tensor] = max(touched[place.tensor], min(_least_bytes(place), work[Engine.COPY]))
    peaks = target.peaks or Peaks(
        target.dram_bytes_per_second, target.matrix_flops_per_second, target.vector_flops_per_second
    )
    if peaks.cache_bytes:
        amounts[Engine.COPY] = touched.total()
    return Floor(
        amounts,
        max(
            (amounts[Engine.COPY] - peaks.cache_bytes) / peaks.dram_bytes_per_second,
            amounts[Engine.COPY] / peaks.vector_flops_per_second / 4,  # however it is cached, each word takes a lane
            (amounts[Engine.MATRIX] - spared_flops) / peaks.matrix_flops_per_second,
            amounts[Engine.VECTOR] / peaks.vector_flops_per_second,
        ),
    )


def _least_bytes(place: Read) -> int:
    """A position that is computed may be the same everywhere."""
    plain = {each for each in place.args if isinstance(each, Index)}
    return min(place.tensor.dtype.bytes_for(math.prod(each.axis.size for each in plain)), place.tensor.size_bytes)
