"""Spatial fusion and kernel looping, for a target that can lay several nests out side by side.

before:  for i in layer:  kernel q;  kernel mixed;  kernel x          three calls a trip, and q and mixed go off chip
after:   for i in layer:  spatial x: resident q, mixed                one call a trip
then:    spatial x:  resident q, mixed;  for i in layer: ...          one call

`fuse` shares loops between patterns. Here each nest keeps its own loops and gets its own units, so any run of steps can
be joined that the target has room for. A loop whose body has become one kernel is then a step like any other.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ...ir.analysis.aliasing import may_be_resident, places_in_memory
from ...ir.analysis.horizontal_fusion import horizontal_refusal
from ...ir.decisions import Decision, Topic, goes_off_chip
from ...ir.errors import Refusal
from ...ir.fabric.sharing import room_for
from ...ir.options import Options
from ...ir.program import Loop, Program, SpatialKernel, Step, View, all_steps, map_regions, map_steps
from ...ir.schedule import Kernel
from ...ir.target import Target
from ...ir.types import Names, Tensor

_LONGEST_TRIED_WHOLE = 64  # steps


def join(program: Program, target: Target, options: Options) -> Program:
    if not target.joins_nests:
        return program
    joiner = _Joiner(target, options)
    body = map_regions(program.body, program.outputs, joiner.region)
    names = Names(tuple(kernel.name for kernel in program.kernels))

    def named(step: Step) -> Step:
        if not isinstance(step, SpatialKernel):
            return step
        return dataclasses.replace(step, name=names.fresh(program.name if len(body) == 1 else step.name))

    program = program.with_body(map_steps(body, named), joiner.decisions)
    resident = {tensor.name for tensor in program.resident}
    in_force = (each for each in program.decisions if each.topic is not Topic.STORED or each.subject not in resident)
    return dataclasses.replace(program, decisions=tuple(in_force))


class _Joiner:
    def __init__(self, target: Target, options: Options) -> None:
        self.decisions: list[Decision] = []
        self._target = target
        self._options = options

    def region(self, steps: list[Step], results: set[Tensor]) -> Iterator[Step]:
        last_read = {tensor: place for place, step in enumerate(steps) for tensor in step.reads}

        def wanted(start: int, stop: int) -> set[Tensor]:
            written = (tensor for step in steps[start:stop] for tensor in step.writes)
            return {each for each in written if each in results or last_read.get(each, -1) >= stop}

        def joined(start: int, stop: int) -> SpatialKernel:
            return self._kernel(steps[start:stop], wanted(start, stop))

        start = 0
        while start < len(steps):
            end = next((place for place in range(start, len(steps)) if not self._can_join(steps[place])), len(steps))
            stop = self._reach(steps, start, end, joined)
            is_joined = end > start and self._saves_a_launch(steps, start, stop, joined)
            if is_joined:
                yield (kernel := joined(start, stop))
                reason = "it is too large to stay on chip beside the tiles"
                large = (
                    each
                    for each in may_be_resident(kernel.body)
                    if self._target.chains_nests and each in kernel.writes and each not in wanted(start, stop)
                )
                self.decisions += (goes_off_chip(each.name, reason, kernel.span, is_remark=False) for each in large)
            else:
                yield from steps[start:stop]
            start = stop

    def _saves_a_launch(
        self, steps: list[Step], start: int, stop: int, joined: Callable[[int, int], SpatialKernel]
    ) -> bool:
        """`_reach` has found room for several steps, but has not asked about a loop that stands alone."""
        launches = [step for step in steps[start:stop] if not isinstance(step, View)]
        is_lone_loop = len(launches) == 1 and isinstance(launches[0], Loop)
        return self._room_for(joined(start, stop)) is None if is_lone_loop else len(launches) > 1

    def _reach(self, steps: list[Step], start: int, end: int, joined: Callable[[int, int], SpatialKernel]) -> int:
        """Where a kernel that begins at `start` stops. A longer one can need less, if it keeps more values on chip."""
        if end - start < 2 or (end - start <= _LONGEST_TRIED_WHOLE and not self._room_for(joined(start, end))):
            return max(end, start + 1)
        for stop in range(start + 1, end):
            is_first = all(isinstance(step, View) for step in steps[start:stop])
            if not is_first and not isinstance(steps[stop], View) and (no := self._room_for(joined(start, stop + 1))):
                first = next(step for step in all_steps([steps[stop]]) if isinstance(step, Kernel))
                choice = f"kernel '{first.name}' is not joined to the one before"
                is_news = self._target.chains_nests  # elsewhere it is the rule that kernels stay apart
                self.decisions.append(
                    Decision(choice, no.reason, first.span, Topic.APART, kernel=first.name, is_remark=is_news)
                )
                return stop
        return end

    def _room_for(self, kernel: SpatialKernel) -> Refusal | None:
        target = self._target
        if refusal := room_for(target.chip, kernel) if target.chip else horizontal_refusal(kernel, target):
            return refusal
        streams = sum(tensor not in kernel.resident for nest in kernel.nests for tensor in (*nest.loads, *nest.writes))
        if (most := target.most_streams) and streams > most:
            return Refusal(f"together they need {streams} loads and stores, and we plan for at most {most} in a kernel")
        return None

    def _can_join(self, step: Step) -> bool:
        if isinstance(step, Kernel):
            return self._options.overlap or not step.sends
        if not isinstance(step, Loop):
            return isinstance(step, SpatialKernel | View)
        launches = [each for each in step.body if not isinstance(each, View)]
        return (
            self._options.loop_kernels
            and len(launches) == 1
            and self._can_join(launches[0])
            and not isinstance(launches[0], Loop)
        )

    def _kernel(self, steps: Sequence[Step], wanted: set[Tensor]) -> SpatialKernel:
        body = tuple(_opened(steps))
        nests = [step.name for step in all_steps(body) if isinstance(step, Kernel)]
        return SpatialKernel(
            "_to_".join(dict.fromkeys([*nests[:1], *nests[-1:]])),
            body,
            self._residents(body, wanted),
            self._options.pipeline,
        )

    def _residents(self, body: Sequence[Step], wanted: set[Tensor]) -> tuple[Tensor, ...]:
        """What is made and used up inside, smallest first, while there is room."""
        made = may_be_resident(body)
        private, order = set(made) - wanted, {tensor: place for place, tensor in enumerate(made)}
        groups = [group for group in places_in_memory(body) if group <= private]
        room, resident = self._target.local.capacity_bytes * self._target.local.planned_share, set[Tensor]()
        for group in sorted(groups, key=lambda group: min((each.size_bytes, order[each]) for each in group)):
            room -= sum(tensor.size_bytes for tensor in group)
            resident |= group if room >= 0 else set()
        return tuple(tensor for tensor in made if tensor in resident)


def _opened(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, with the nests of spatial kernels in their place."""
    for step in steps:
        if isinstance(step, SpatialKernel):
            yield from step.body
        else:
            yield dataclasses.replace(step, body=tuple(_opened(step.body))) if isinstance(step, Loop) else step
