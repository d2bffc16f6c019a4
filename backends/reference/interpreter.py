"""Runs a program after any pass, slowly and suspiciously: the yardstick for the passes and for the reports.

A schedule runs in float32, tile by tile. Padding and unused slots hold NaN, every `edge` condition is checked where
it is claimed to hold, and calls, bytes and FLOPs are counted as they happen.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...ir.analysis.capacity import require_fit
from ...ir.analysis.counts import Amounts, received_bytes, stage_work
from ...ir.expr import Ref
from ...ir.graph import Nest
from ...ir.program import Launch, Program, SpatialKernel
from ...ir.schedule import Controller, Engine, Kernel, Range
from ...ir.target import Target
from ...ir.types import Tensor
from ..evaluator import Array, Tile
from .devices import Devices
from .meaning import evaluate
from .regions import deliver, run_steps
from .tiles import Point, fresh_arrays, poisoned, window_at


@dataclass
class Counts:
    kernel_calls: int = 0
    dram_bytes: int = 0
    flops: int = 0
    while_trips: Counter[str] = field(default_factory=Counter)


def interpret(
    program: Program, arrays: Sequence[Array], target: Target | None = None
) -> tuple[tuple[Array, ...], Counts]:
    """The results, and the busiest device's counts. Given a target, it refuses a kernel that would not fit there."""
    counts = Counts()
    if not program.kernels:
        return evaluate(program, arrays, counts.while_trips), counts
    devices, resident = Devices(program, arrays), program.resident

    def run_nest(kernel: Nest | Launch) -> None:
        assert isinstance(kernel, Kernel)
        if target:
            require_fit(kernel, target)
        efforts = []
        for tensors in devices:
            tensors.update(fresh_arrays(kernel, tensors, kernel.writes))
            done: Amounts = defaultdict(int)
            _run(kernel.top, (), Point(tensors, {}, {}), resident, done)
            efforts.append(totals := Counter({Engine.COPY: received_bytes(kernel, resident)}))
            for work, amount in done.items():
                totals[work.engine] += math.ceil(amount)
        deliver(devices, kernel, list(devices))
        counts.dram_bytes += max(each[Engine.COPY] for each in efforts)
        counts.flops += max(each[Engine.MATRIX] + each[Engine.VECTOR] for each in efforts)

    def launch(kernel: Nest | Launch) -> None:
        counts.kernel_calls += 1
        run_steps(kernel.body if isinstance(kernel, SpatialKernel) else [kernel], devices, run_nest, counts.while_trips)

    with np.errstate(all="ignore"):
        run_steps(program.body, devices, launch, counts.while_trips)
    return devices.results(), counts


def _run(
    controller: Controller, around: tuple[Range, ...], outside: Point, resident: set[Tensor], done: Amounts
) -> dict[Ref, Tile]:
    """Runs every iteration, and returns the final states."""
    states, ranges = outside.initial(controller.states), (*around, *controller.ranges)
    numbers = [outside.tile_numbers(each) for each in controller.ranges]
    for tiles in itertools.product(*(visited for visited, _ in numbers)):
        windows = {each.index: window_at(each, tile) for each, tile in zip(controller.ranges, tiles, strict=True)}
        is_interior = any(tile in interior for tile, (_, interior) in zip(tiles, numbers, strict=True))
        refs = {**outside.refs, **states}
        here = Point(outside.tensors, {**outside.windows, **windows}, refs, is_interior)
        for buffer in controller.buffers:
            dims = here.dims(buffer.ref.indices)
            refs[buffer.ref] = Tile(dims, poisoned(here.shape(dims), buffer.ref.stored))
        for child in controller.body:
            if isinstance(child, Controller):
                refs.update(_run(child, ranges, here, resident, done))
                continue
            for work, amount in stage_work(child, ranges, resident).items():
                done[work] += amount * math.prod(map(here.count, work.indices))
            states.update(here.execute(child.statements))
    return states
