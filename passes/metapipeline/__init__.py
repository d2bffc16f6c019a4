"""Lets the stages of a loop overlap across iterations.

before:  sequential kv by 128:   one worker loads a tile, then computes on it; every buffer has one slot
after:   metapipe kv by 128:     the loads have a worker of their own, which fills one slot while the other is read
Where the target has a worker for each stage, every stage gets one, in the grid as well as in the loops.
Legal but for a scatter, which reads what its kernel has stored. A state stays with the one stage that updates it.

Where a GPU's engines run by themselves, the overlap then reaches further: `persistence.py` takes it across the grid's
iterations, and `software_pipelining.py` between the matrix and vector stages of one worker.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from ...ir.analysis.capacity import overflow, prepared_bytes
from ...ir.decisions import Decision, Topic, on_kernel, on_order
from ...ir.options import Options
from ...ir.program import Program, map_kernels
from ...ir.schedule import Control, Controller, Engine, Kernel, Stage
from ...ir.target import Target
from ..cost import predicted_seconds
from ..tile.grid import REVERSAL
from .persistence import persistent
from .software_pipelining import pipelined
from .workers import overlapped


def metapipeline(program: Program, target: Target, options: Options) -> Program:
    return with_persistence_and_pipelining(
        map_kernels(program, lambda each: _with_slots(each, target, options.buffers)), target
    )


def with_persistence_and_pipelining(program: Program, target: Target) -> Program:
    if target.ordering is None or not target.has_free_engines:
        return program
    program = map_kernels(program, lambda each: persistent(each, target))
    overruled = {on_order(each.name, *REVERSAL) for each in program.kernels if not each.grid.is_reversed}
    program = dataclasses.replace(program, decisions=tuple(each for each in program.decisions if each not in overruled))
    return map_kernels(program, lambda each: pipelined(each, target))


def _with_slots(kernel: Kernel, target: Target, given: int | None) -> tuple[Kernel, list[Decision]]:
    """The deepest that fits, unless the model says that its room is better spent on other blocks."""
    options = (
        [("set by the buffers option", overlapped(kernel, target, given))] if given else _deepest_first(kernel, target)
    )
    rejected: dict[str, str] = {}
    fitting: dict[str, Kernel] = {}
    reserved_bytes = prepared_bytes(kernel, target)
    for depth, deep in options:
        if not given and (found := overflow(deep, target, reserved_bytes)):
            rejected[depth] = f"'{found.space.name}' would need {found.needed_bytes:,} bytes"
        elif not fitting or target.timings:
            fitting[depth] = deep
    if not fitting:
        reason = f"'{found and found.space.name}' has no room for more"
        return overlapped(kernel, target, slots=1), [
            on_kernel(kernel.name, "keeps one slot for each buffer", reason, kernel.span)
        ]
    seconds = {depth: predicted_seconds(each, target) if len(fitting) > 1 else 0 for depth, each in fitting.items()}
    best = min(seconds, key=seconds.__getitem__)
    rejected |= dict.fromkeys(itertools.takewhile(best.__ne__, seconds), "fewer blocks would have room on a unit")
    decision = Decision(best, "it fits", None, Topic.SLOTS, None, kernel.name, (*rejected.items(),), is_remark=False)
    if target.has_stage_workers and fitting[best].grid.is_persistent:
        choice = "its inner pipeline goes on from one outer tile into the next"
        return fitting[best], [decision, on_order(kernel.name, choice, "draining it in between would gain nothing")]
    return fitting[best], [decision]


def _deepest_first(kernel: Kernel, target: Target) -> Iterator[tuple[str, Kernel]]:
    """Room that is left over goes first to a second slot for the grid's loads, then to more for those in loops."""
    deepened = {
        "as many as overlap" + f", and up to {spare} more" * bool(spare): overlapped(kernel, target, None, spare)
        for spare in range(target.spare_slots, -1, -1)
    }
    if target.loads_ahead and kernel.top.trips > target.parallel_units > 1:
        for depth, each in deepened.items():
            yield f"{depth}, across the grid too", each.rebuilt(lambda loop: _fed_ahead(loop, target))
    yield from deepened.items()
    yield "the fewest that overlap at all", overlapped(kernel, target, slots=2)


def _fed_ahead(grid: Controller, target: Target) -> Controller:
    """A unit that runs several of the grid's iterations can load for the next during this one."""
    loads = (child for child in grid.body if isinstance(child, Stage) and child.worker == target.workers[Engine.COPY])
    fed = {ref for stage in loads for ref in stage.produces if grid.control is Control.PARALLEL}
    buffers = (dataclasses.replace(each, slots=2) if each.ref in fed else each for each in grid.buffers)
    return dataclasses.replace(grid, buffers=tuple(buffers))
