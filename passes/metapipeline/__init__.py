"""Lets the stages of a loop overlap across iterations.

before:  sequential kv by 128:   one worker loads a tile, then computes on it; every buffer has one slot
after:   metapipe kv by 128:     the loads have a worker of their own, which fills one slot while the other is read
On a spatial target every stage gets a worker of its own, in the grid as well as in the loops.
Legal but for a scatter, which reads what its kernel has stored. A state stays with the one stage that updates it.

Where the target has an `Ordering`, the overlap then reaches further: `persistence.py` takes it across the iterations of
the grid, and `software_pipelining.py` between the matrix and vector stages of one worker.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ...ir.analysis.capacity import overflow
from ...ir.decisions import Decision, Topic, on_kernel
from ...ir.options import Options
from ...ir.program import Program, map_kernels
from ...ir.schedule import Control, Controller, Engine, Kernel, Stage
from ...ir.target import Target
from .persistence import persistent
from .software_pipelining import pipelined
from .workers import overlapped


def metapipeline(program: Program, target: Target, options: Options) -> Program:
    return with_further_overlap(map_kernels(program, lambda each: _with_slots(each, target, options.buffers)), target)


def with_further_overlap(program: Program, target: Target) -> Program:
    if target.ordering is None:
        return program
    program = map_kernels(program, lambda each: persistent(each, target))
    return map_kernels(program, lambda each: pipelined(each, target))


def _with_slots(kernel: Kernel, target: Target, given: int | None) -> tuple[Kernel, list[Decision]]:
    rejected: dict[str, str] = {}
    for depth, deep in [("", overlapped(kernel, target, given))] if given else _deepest_first(kernel, target):
        if given or (found := overflow(deep, target)) is None:
            reason = "set by the buffers option" if given else "since it joins two workers"
            chosen = Decision(
                depth, reason, None, Topic.SLOTS, None, kernel.name, (*rejected.items(),), is_remark=False
            )
            return deep, [chosen]
        rejected[depth] = f"'{found.space.name}' would need {found.needed_bytes:,} bytes"
    reason = f"'{found and found.space.name}' has no room for more"
    return overlapped(kernel, target, slots=1), [
        on_kernel(kernel.name, "keeps one slot for each buffer", reason, kernel.span)
    ]


def _deepest_first(kernel: Kernel, target: Target) -> Iterator[tuple[str, Kernel]]:
    """Room that is left over goes first to a second slot for the grid's loads, then to more for those in loops."""
    deepened = {
        f"the slots that overlap takes{f', and {spare} to spare' if spare else ''}": overlapped(
            kernel, target, None, spare
        )
        for spare in range(target.spare_slots, -1, -1)
    }
    if target.loads_ahead and kernel.top.trips > target.parallel_units > 1:
        for depth, each in deepened.items():
            yield f"{depth}; two for the grid's loads", each.rebuilt(lambda loop: _fed_ahead(loop, target))
    yield from deepened.items()
    yield "two slots", overlapped(kernel, target, slots=2)


def _fed_ahead(grid: Controller, target: Target) -> Controller:
    """A unit that runs several of the grid's iterations can load for the next during this one."""
    loads = (child for child in grid.body if isinstance(child, Stage) and child.worker == target.workers[Engine.COPY])
    fed = {ref for stage in loads for ref in stage.produces if grid.control is Control.PARALLEL}
    buffers = (dataclasses.replace(each, slots=2) if each.ref in fed else each for each in grid.buffers)
    return dataclasses.replace(grid, buffers=tuple(buffers))
