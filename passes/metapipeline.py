"""Lets the stages of a loop overlap across iterations.

before:  sequential kv by 128:   one worker loads a tile, then computes on it; every buffer has one slot
after:   metapipe kv by 128:     the loads have a worker of their own, which fills one slot while the other is read
Legal always: a kernel never reads what it stores, and a state stays with the one stage that updates it.
"""

from __future__ import annotations

import dataclasses

from ..ir.capacity import overflow
from ..ir.errors import Remark
from ..ir.expr import Ref
from ..ir.options import Options
from ..ir.program import Program, Step, map_steps
from ..ir.schedule import Buffer, Control, Controller, Engine, Kernel, Stage
from ..ir.target import Target


def metapipeline(program: Program, target: Target, options: Options) -> Program:
    remarks = []

    def overlap_kernel(step: Step) -> Step:
        if not isinstance(step, Kernel):
            return step
        kernel = overlapped(step, target, options.buffers)
        if options.buffers is None and (found := overflow(kernel, target)):
            text = f"kernel '{step.name}' keeps one slot for each buffer: '{found.space.name}' has no room for more"
            remarks.append(Remark(text, step.span))
            return overlapped(step, target, slots=1)
        return kernel

    return program.with_body(map_steps(program.body, overlap_kernel), remarks)


def overlapped(kernel: Kernel, target: Target, slots: int | None) -> Kernel:
    """The kernel with every loop that can be a metapipeline made one. `slots` overrides the usual depth."""
    buffers = kernel.buffers

    def with_worker(stage: Stage) -> Stage:
        # Another worker can only fill a buffer that it can reach.
        is_reachable = all(buffers[ref].space == target.staging.name for ref in stage.produces)
        needs_nothing = not stage.consumes
        if stage.engine is Engine.COPY and not (is_reachable and needs_nothing):
            return stage
        return dataclasses.replace(stage, worker=target.workers[stage.engine])

    def overlap(loop: Controller) -> Controller:
        if loop.control is not Control.SEQUENTIAL:
            return loop
        body = tuple(with_worker(child) if isinstance(child, Stage) else child for child in loop.body)
        depths = _depths(body)
        if not depths:
            return loop

        def deepened(buffer: Buffer) -> Buffer:
            return dataclasses.replace(buffer, slots=slots or depths[buffer.ref]) if buffer.ref in depths else buffer

        deep = tuple(map(deepened, loop.buffers))
        return dataclasses.replace(loop, control=Control.METAPIPE, buffers=deep, body=body)

    return kernel.rebuilt(overlap)


def _depths(body: tuple[Stage | Controller, ...]) -> dict[Ref, int]:
    """The slots of each buffer between two workers: two, and one more for each worker that its tiles skip.

    A worker's level is the length of the longest chain of hand-overs that leads to it. While a tile waits for a
    consumer that is n levels on, n younger ones are made.
    """
    levels: dict[str, int] = {}
    makers: dict[Ref, str] = {}
    handed: list[tuple[Ref, str]] = []
    for child in body:
        for stage in [child] if isinstance(child, Stage) else child.stages:
            foreign = [ref for ref in stage.consumes if makers.get(ref, stage.worker) != stage.worker]
            levels[stage.worker] = max([levels.get(stage.worker, 0), *(levels[makers[ref]] + 1 for ref in foreign)])
            handed += [(ref, stage.worker) for ref in foreign]
        if isinstance(child, Stage):
            makers.update(dict.fromkeys(child.produces, child.worker))
    depths: dict[Ref, int] = {}
    for ref, worker in handed:
        depths[ref] = max(depths.get(ref, 2), 1 + levels[worker] - levels[makers[ref]])
    return depths
