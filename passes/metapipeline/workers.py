"""Gives stages their workers, and the buffers between two workers their slots."""

from __future__ import annotations

import dataclasses

from ...ir.expr import Read, Ref
from ...ir.fabric.links import inner_pipelines
from ...ir.schedule import Buffer, Control, Controller, Engine, Kernel, Stage
from ...ir.target import Target


def overlapped(kernel: Kernel, target: Target, slots: int | None, spare: int = 0) -> Kernel:
    """As `buffered`. Where each stage has units of its own, inner pipelines also go on from one cell into the next."""
    kernel = buffered(kernel, target, slots, spare)
    return _streaming(kernel, state_slots=1 if slots else 2) if target.has_stage_workers else kernel


def buffered(kernel: Kernel, target: Target, slots: int | None, spare: int = 0) -> Kernel:
    """The kernel with every loop that can be a metapipeline made one.

    `slots` overrides the usual depth, and `spare` adds to it.
    """
    buffers = kernel.buffers
    plain_loads = (stage for stage in kernel.stages if stage.engine is Engine.COPY and not stage.consumes)
    scalars = {ref for stage in plain_loads for ref in stage.produces if not ref.indices}

    def with_workers(loop: Controller) -> tuple[Stage | Controller, ...]:
        own = {buffer.ref for buffer in (*loop.states, *loop.buffers)}
        return tuple(with_worker(child, own) if isinstance(child, Stage) else child for child in loop.body)

    def with_worker(stage: Stage, own: set[Ref]) -> Stage:
        if target.has_stage_workers:
            return dataclasses.replace(stage, worker=stage.name)
        # Another worker can only fill a buffer that it can reach, from addresses that it can work out in advance.
        is_reachable = all(buffers[ref].space == target.staging.name for ref in stage.produces)
        is_known = all(ref in scalars and ref not in own for ref in stage.consumes)
        is_known |= all(isinstance(each, Read) and each.is_guarded for each in stage.values)
        if stage.engine is Engine.COPY and not (stage.produces and is_reachable and is_known):
            return stage
        return dataclasses.replace(stage, worker=target.workers[stage.engine])

    def feed(grid: Controller) -> Controller:
        """An inner loop's loader can fetch the grid's tiles too, while a unit finishes the iteration before."""
        if len({stage.worker for stage in grid.stages}) == 1:
            return grid
        return dataclasses.replace(grid, body=with_workers(grid))

    def overlap(loop: Controller) -> Controller:
        # A grid's iterations overlap by running on different units, unless one unit, or one pipeline, runs them all.
        is_in_turn = target.has_stage_workers or (target.loads_ahead and target.parallel_units == 1)
        if loop.control is not Control.SEQUENTIAL and not is_in_turn:
            return feed(loop) if loop.control is Control.PARALLEL and target.loads_ahead else loop
        if loop.scatters and len(loop.stores) > 1 and not kernel.accumulates:
            return loop  # the updates wait for the whole of their base
        body = with_workers(loop)
        depths = _depths(body)
        if not depths and not target.has_stage_workers:
            return loop

        def deepened(buffer: Buffer) -> Buffer:
            if buffer.ref not in depths:
                return buffer
            return dataclasses.replace(buffer, slots=slots or max(min(depths[buffer.ref] + spare, loop.trips), 1))

        control = Control.PARALLEL if loop.control is Control.PARALLEL else Control.METAPIPE
        return dataclasses.replace(loop, control=control, buffers=tuple(map(deepened, loop.buffers)), body=body)

    return kernel.rebuilt(overlap)


def _streaming(kernel: Kernel, state_slots: int) -> Kernel:
    """With a second slot, a state starts afresh while its last is read."""
    top, loops = kernel.top, inner_pipelines(kernel.top)
    if top.control is not Control.PARALLEL or top.trips < 2 or not loops:
        return kernel

    def deepened(loop: Controller) -> Controller:
        states = (dataclasses.replace(each, slots=state_slots) for each in loop.states)
        return dataclasses.replace(loop, states=tuple(states))

    body = tuple(deepened(each) if isinstance(each, Controller) and each in loops else each for each in top.body)
    grid = dataclasses.replace(kernel.grid, is_persistent=True)
    return dataclasses.replace(kernel, top=dataclasses.replace(top, body=body), grid=grid)


def _depths(body: tuple[Stage | Controller, ...]) -> dict[Ref, int]:
    """The slots of each buffer between two workers: two, and one more for each worker that its tiles skip.

    A worker's level is the length of the longest chain of hand-overs that leads to it. While a tile waits for a
    consumer that is n levels on, n younger ones are made. A load need not start until its first consumer's turn.
    """
    levels: dict[str, int] = {}
    makers: dict[Ref, str] = {}
    handed: list[tuple[Ref, str]] = []
    for child in body:
        worker = child.worker if isinstance(child, Stage) else child.stages[-1].worker
        foreign = [ref for ref in child.consumes if makers.get(ref, worker) != worker]
        levels[worker] = max([levels.get(worker, 0), *(levels[makers[ref]] + 1 for ref in foreign)])
        handed += [(ref, worker) for ref in foreign]
        makers.update(dict.fromkeys(child.produces, worker))
    for source in {makers[ref] for ref, _ in handed if levels[makers[ref]] == 0}:
        levels[source] = min(levels[worker] for ref, worker in handed if makers[ref] == source) - 1
    depths: dict[Ref, int] = {}
    for ref, worker in handed:
        depths[ref] = max(depths.get(ref, 2), 1 + levels[worker] - levels[makers[ref]])
    return depths
