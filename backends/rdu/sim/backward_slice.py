"""Finds what must be computed even when only the time is wanted: whatever feeds a bound, an address or a `while`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ....ir.expr import Expr, Read, Ref
from ....ir.program import Loop, Program, Step, View, all_steps
from ....ir.schedule import Kernel, Stage, Statement, Store
from ....ir.types import Tensor
from ....ir.walk import postorder, reads_in

Positions = Callable[[Read], Iterable[Expr]]  # those of a load's or a store's that matter


@dataclass
class Needs:
    tensors: set[Tensor] = field(default_factory=set)
    statements: dict[Stage, tuple[Statement, ...]] = field(default_factory=dict)


def everything(program: Program) -> Needs:
    tensors = {*program.inputs, *(tensor for step in all_steps(program.body) for tensor in step.writes)}
    return Needs(tensors, {stage: stage.statements for kernel in program.kernels for stage in kernel.stages})


def for_timing(program: Program) -> Needs:
    return _traced(program.body, lambda place: place.args)


def deciding(body: Iterable[Step], burst_bytes: int) -> set[Tensor]:
    """The tensors whose values can change how long some steps take. Moving a slice by whole bursts does not."""

    def irregular(place: Read) -> Iterator[Expr]:
        for axis, position in enumerate(place.args):
            if position.free or place.tensor.dtype.size_bytes * math.prod(place.tensor.shape[axis + 1 :]) % burst_bytes:
                yield position

    return _traced(body, irregular).tensors


def _traced(body: Iterable[Step], positions: Positions) -> Needs:
    needs = Needs()
    steps = list(all_steps(body))
    size = -1
    while size < len(needs.tensors):  # what a loop carries can lead back to a later step
        size = len(needs.tensors)
        for step in reversed(steps):
            if isinstance(step, Kernel):
                _within(step, positions, needs)
            elif isinstance(step, View) and step.tensor in needs.tensors:
                needs.tensors.add(step.source)
            elif isinstance(step, Loop):
                needs.tensors.update([] if step.over else [step.control])
                carried = (carry for carry in step.carried if carry.tensor in needs.tensors)
                needs.tensors.update([tensor for carry in carried for tensor in (carry.initial, carry.next)])
    return needs


def _within(kernel: Kernel, positions: Positions, needs: Needs) -> None:
    if kernel.overwrites and kernel.writes[0] in needs.tensors:
        needs.tensors.add(kernel.overwrites)
    needs.tensors.update(tensor for each in kernel.lists for tensor in each.tensors)
    statements = [each for stage in kernel.stages for each in stage.statements]
    writers: dict[Expr, Statement] = {each.target: each for each in statements if not isinstance(each, Store)}
    needed = {each for each in statements if isinstance(each, Store) and each.tensor in needs.tensors}
    pending: list[Expr] = [bound for controller in kernel.controllers for bound in controller.bounds]
    pending += [position for read in reads_in(each.value for each in statements) for position in positions(read)]
    pending += [position for each in statements if isinstance(each, Store) for position in positions(each.place)]
    pending += [each.value for each in needed]
    wanted: set[Statement] = set(needed)
    while pending:
        for node in _sources([pending.pop()]):
            if isinstance(node, Read):
                needs.tensors.add(node.tensor)
            elif writers[node] not in wanted:
                wanted.add(writers[node])
                pending.append(writers[node].value)
    needs.statements.update(
        {stage: tuple(each for each in stage.statements if each in wanted) for stage in kernel.stages}
    )


def _sources(values: Iterable[Expr]) -> list[Read | Ref]:
    return [node for node in postorder(values) if isinstance(node, Read | Ref)]
