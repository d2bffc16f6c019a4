"""Keeps one rounding for each value across a forward pass and its backward pass, which are compiled apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...ir.analysis.lineage import Lineage, Meeting, union
from ...ir.expr import Apply, Dot, is_one_of
from ...ir.graph import Definition
from ...ir.program import Program, Step, is_plain_nest, map_steps
from ...ir.types import DType, Tensor
from ...ir.verify.rounding import Roundings
from ...ir.walk import postorder
from .derivation import Derivation
from .factors import homes_in

_LINEAR = ("add", "sub", "mul", "div", "neg")


def lineage_of(program: Program, found: Derivation, again: Sequence[Step] = ()) -> Lineage:
    """Of both passes, with twins of what is computed `again`. A sum of cotangents promises no exact cancellation."""
    inputs, body = (*program.inputs, *found.seeds), (*found.forward, *again, *found.backward)
    lineage, own = Lineage(dataclasses.replace(program, inputs=inputs, body=body)), _values(found)
    lineage.meetings = [each for each in lineage.meetings if each.is_decisive or each.value.tensor in own]
    return lineage


def spoilt_by_rounding(lineage: Lineage, found: Derivation) -> set[Tensor]:
    """The narrow values that are not saved in their own types: 1 - y * y needs all of a tanh, and a tie all of a peak.

    A product and its bias may be, since the operands have been rounded as much. So may what only products read.
    """
    roundings, linear = Roundings(lineage), set[Tensor]()
    for each in homes_in(found.forward).values():
        is_linear = all(node.op in _LINEAR for node in postorder([each.body]) if isinstance(node, Apply))
        if isinstance(each.body, Dot) or (is_linear and not each.reduces and not linear.isdisjoint(each.reads)):
            linear.add(each.tensor)
    watched = union(each.members for each in lineage.meetings)
    inexact = lineage.among(roundings.inexact(rounded=0) & (roundings.seen | watched))
    results = (each for each in lineage.among(roundings.inexact(rounded=0)) if each.tensor in found.results)
    return {each.tensor for each in (*inexact, *results) if each.bit & watched or each.tensor not in linear}


def between_twins(lineage: Lineage) -> set[Tensor]:
    """Neither pass sees the whole of a meeting between them, so neither may round what leads to it."""
    members = union(each.members for each in lineage.meetings if each.private & lineage.repeated)
    inexact = lineage.among(members & Roundings(lineage).inexact(rounded=0))
    return {each.tensor for each in inexact if each.cone & lineage.repeated}


def roughened(steps: Sequence[Step], lineage: Lineage, found: Derivation) -> tuple[Step, ...]:
    """With a GPU's own `tanh` in both passes, if the results are narrow and only an exponent sees its last bits."""

    def is_exponent(meeting: Meeting) -> bool:
        return any(is_one_of(each, "exp") for each in lineage.expressions(meeting.value))

    seen = union(
        each.members for each in lineage.meetings if each.is_decisive or not (each.is_share or is_exponent(each))
    )
    hidden = {each for each in _values(found) if each.dtype is DType.BF16} - {
        each.tensor for each in lineage.among(seen)
    }

    def rough(definition: Definition) -> Definition:
        match definition.body:
            case Apply("strict", (Apply("tanh", args),)) if definition.tensor in hidden:
                return dataclasses.replace(definition, body=Apply("rough_tanh", args))
        return definition

    def changed(step: Step) -> Step:
        return (
            dataclasses.replace(step, definitions=tuple(map(rough, step.definitions))) if is_plain_nest(step) else step
        )

    return map_steps(steps, changed) if all(each.dtype.is_narrow for each in found.results) else tuple(steps)


def wider_forms(found: Derivation) -> dict[Tensor, Tensor]:
    """An f32 tensor for each narrow value whose type no result, view, loop or scatter fixes."""
    opaque = (step for step in (*found.forward, *found.backward) if not is_plain_nest(step))
    fixed = {*found.results, *(each for step in opaque for each in (*step.reads, *step.writes))}
    return {each: dataclasses.replace(each, dtype=DType.F32) for each in _values(found) - fixed if each.dtype.is_narrow}


def _values(found: Derivation) -> set[Tensor]:
    return {each for step in found.forward for each in step.writes}
