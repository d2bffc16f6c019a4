"""Chooses what a forward pass saves, and so what its backward pass computes again.

before:  y = sigmoid(sigmoid(x));  d_x needs both sigmoids
after:   forward:  y = sigmoid(sigmoid(x))          backward, from x and d_y:  both sigmoids again, and then d_x

A value that the backward pass needs is either read, or computed from its operands, which are then needed in their turn.
Each has a time by the cost model, and the cheapest choice for all values at once is a minimum cut of their graph.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import networkx as nx

from ...ir.analysis.lineage import Lineage, union
from ...ir.decisions import Decision
from ...ir.expr import Dot, positions_in
from ...ir.graph import Definition, Nest
from ...ir.program import Loop, Program, Step, View, is_plain_nest, map_steps
from ...ir.target import Target
from ...ir.types import DType, Tensor
from ...ir.verify.rounding import LONGEST_REPEATED_SUM, Repetitions, Roundings
from ..cost.recomputation import added_seconds
from ..fuse.rounding import retyped, with_marks
from ..simplify.dead_code import live_steps
from .derivation import derive
from .factors import homes_in
from .tape import whole

_TICK = 1e-15  # seconds; a flow is exact only in integers


class Checkpoints:
    """`forward` gives the program's results, and then the further values that are saved.

    Without a `target` there are none: a program's meaning is in float64, which saving a value would round.
    """

    def __init__(
        self, program: Program, wrt: Sequence[Tensor], target: Target | None, tiled: Collection[str] = ()
    ) -> None:
        self._program, self._wrt = program, wrt
        self._all = found = derive(program, wrt, program.outputs)
        copies = (step for step in found.forward if {*step.writes} & {*found.results} and _is_a_copy(step))
        self._shown = {step.reads[0]: step.writes[0] for step in copies if step.reads[0] not in program.inputs}
        self._backward = live_steps(found.backward, {*found.gradients})
        self._forced = set[Tensor]()  # their last bits show, and cannot be computed twice alike
        values = {each for step in found.forward for each in step.writes}
        while True:
            self.saved = self._cut(target) if target else []
            self._again = self._recomputed(found.forward, self._backward)
            lineage = Lineage(self._as_program([*found.forward, *self._again, *self._backward]))
            # A sum of cotangents promises no exact cancellation.
            lineage.meetings = [each for each in lineage.meetings if each.is_decisive or each.value.tensor in values]
            if not (repetitions := Repetitions(lineage, tiled)).to_store or not target:
                break
            self._forced.add(max(repetitions.to_store, key=lambda each: each.bit).tensor)
        self._repetitions, self._wider = repetitions, self._widened(lineage)

        # What a loop carries can be a result only through a view.
        carried = {each for step in found.forward if isinstance(step, Loop) for each in step.writes} - {*self._shown}
        views = [View(dataclasses.replace(each, name=f"{each.name}#"), each) for each in self.saved if each in carried]
        self._shown |= {each.source: each.tensor for each in views}
        kept = [
            self._shown.get(each) or self._wider.get(each, each) for each in self.saved if each not in program.inputs
        ]
        outputs = tuple(dict.fromkeys((*found.results, *kept)))
        self.places = tuple(dict.fromkeys(map(outputs.index, kept)))  # among those, of what the backward pass takes
        body = live_steps([*self._alike(found.forward), *views], {*outputs})
        self.forward = dataclasses.replace(program, axes=found.axes, outputs=outputs, body=(*body,), donated=())

    def backward(self, of: Collection[Tensor]) -> Program:
        """From the inputs, the values at `places`, and a cotangent for each of the results `of`."""
        program, found = self._program, derive(self._program, self._wrt, of)
        views = [View(each, self._shown[each]) for each in self.saved if each in self._shown]
        steps = live_steps(found.backward, {*found.gradients})
        body = live_steps([*views, *self._alike([*self._recomputed(found.forward, steps), *steps])], {*found.gradients})
        inputs = (*program.inputs, *(self.forward.outputs[each] for each in self.places), *found.seeds)
        return Program(f"{program.name}_grad", found.axes, inputs, found.gradients, (*body,), span=program.span)

    @property
    def decisions(self) -> Iterator[Decision]:
        homes = homes_in(self._all.forward)
        for tensor in (each for each in self.saved if each not in self._program.inputs):
            if tensor in self._forced:
                reason = "its last bits show, and could differ if it were computed twice"
            else:
                reason = "reading it takes less than computing it again" if tensor in homes else "it is a kernel's own"
            size = self._wider.get(tensor, tensor).size_bytes
            room = "it is a result" if self._shown.get(tensor, tensor) in self._all.results else f"{size:,} bytes"
            yield Decision(
                f"'{tensor.name}' is saved ({room})", reason, homes[tensor].span if tensor in homes else None
            )
        tables = _tables(homes.values())
        for each in (homes[step.writes[0]] for step in filter(is_plain_nest, self._again)):
            if each.reduces or each.tensor in {read for step in self._backward for read in step.reads}:
                reason = "it outgrows what it comes from" if each.tensor in tables else "that takes less than saving it"
                yield Decision(f"'{each.tensor.name}' is computed again", reason, each.span)

    def _cut(self, target: Target) -> list[Tensor]:
        """Each value is an edge, from where it is computed to where it is used. Edges without a time are never cut."""
        flow, forward = nx.DiGraph(), self._all.forward
        flow.add_nodes_from(("forward", "backward"))
        values = [*self._program.inputs, *(each for step in forward for each in step.writes)]
        plain = {step.writes[0]: step for step in forward if is_plain_nest(step) or isinstance(step, View)}
        tables = _tables(homes_in(forward).values()) - self._forced
        off_chip = {*self._program.inputs, *self._all.results, *self._shown}
        own_bytes = sum(each.size_bytes for each in (*self._program.inputs, *self._all.results)) or 1

        def add(start: object, end: object, seconds: float | None) -> None:
            flow.add_edge(start, end, **({} if seconds is None else {"capacity": math.ceil(seconds / _TICK)}))

        for tensor in values:
            step, accesses = None if tensor in self._forced else plain.get(tensor), 1 if tensor in off_chip else 2
            growth = max(tensor.size_bytes / own_bytes, 1)  # it takes memory, too, until the backward pass
            moving = accesses * growth * tensor.size_bytes / target.dram_bytes_per_second
            add((tensor, "made"), (tensor, "used"), None if tensor in tables and step and accesses > 1 else moving)
            work = (added_seconds(each, target) for each in getattr(step, "definitions", ()))
            add("forward", (tensor, "made"), sum(work) if step else None)
            for operand in step.reads if step else ():
                add((operand, "used"), (tensor, "made"), None)
        for tensor in {each for step in self._backward for each in step.reads}.intersection(values):
            add((tensor, "used"), "backward", None)
        _, (before, after) = nx.minimum_cut(flow, "forward", "backward")
        return [each for each in values if (each, "made") in before and (each, "used") in after]

    def _recomputed(self, forward: list[Step], backward: list[Step]) -> list[Step]:
        given = {*self.saved, *(self._shown[each] for each in self.saved if each in self._shown)}
        others = (step for step in forward if given.isdisjoint(step.writes))
        return live_steps(others, {each for step in backward for each in step.reads})

    def _as_program(self, body: list[Step]) -> Program:
        return dataclasses.replace(self._program, inputs=(*self._program.inputs, *self._all.seeds), body=(*body,))

    def _widened(self, lineage: Lineage) -> dict[Tensor, Tensor]:
        """Neither pass sees the whole of a meeting between them, so neither may round what leads to it."""
        members = union(each.members for each in lineage.meetings if each.private & lineage.repeated)
        opaque = (step for step in (*self._all.forward, *self._backward) if not is_plain_nest(step))
        fixed = {*self._all.results, *self._shown, *(each for step in opaque for each in (*step.reads, *step.writes))}
        own = {each for step in self._all.forward for each in step.writes} - fixed
        inexact = lineage.among(members & Roundings(lineage).inexact(rounded=0))
        tensors = own.intersection(each.tensor for each in inexact if each.cone & lineage.repeated)
        return {each: dataclasses.replace(each, dtype=DType.F32) for each in tensors}

    def _alike(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """So that both passes compute the same bits."""
        marked = with_marks(steps, self._repetitions)
        return map_steps(marked, lambda step: retyped(step, self._wider) if isinstance(step, Nest) else step)


def _is_a_copy(step: Step) -> bool:
    if not (is_plain_nest(step) and len(step.reads) == 1):
        return isinstance(step, View)
    (source,), (copy,) = step.reads, step.definitions
    return copy.body is whole(source) and (source.dtype, source.axes) == (copy.tensor.dtype, copy.tensor.axes)


def _tables(definitions: Iterable[Definition]) -> set[Tensor]:
    """Values for all pairs, as scores are: what outgrows its operands, bar a deep product, and what follows."""
    tables = set[Tensor]()
    for each in definitions:
        size, operands = positions_in(each.indices), [math.prod(read.shape) for read in each.reads]
        is_shallow = not each.reduces or (
            isinstance(each.body, Dot) and positions_in(each.body.over) <= LONGEST_REPEATED_SUM
        )
        follows = any(read in tables and math.prod(read.shape) <= size for read in each.reads)
        if is_shallow and (follows or size > sum(operands)):
            tables.add(each.tensor)
    return tables
