"""Makes a graph keep the rules of `ir/verify/rounding.py`, so that its results do not show where its nests are cut.

before:  nest peak:  local s = dot(a, b);  peak: bf16 = max(s)        nest out:  local s = dot(a, b);  s == peak
after:   nest s:     s: f32 = dot(a, b)      nest peak:  peak: f32 = max(s)        nest out:  s == peak

The repairs are tried from the most accurate: a value is stored once, or stored as f32, or rounded for all its readers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import networkx as nx

from ...ir.analysis.lineage import Lineage, union
from ...ir.decisions import Decision, goes_off_chip
from ...ir.expr import Apply, Const, Expr, Read, apply
from ...ir.graph import Definition, Nest
from ...ir.mesh import Collective
from ...ir.program import Loop, Program, Step, View, all_steps, map_regions, map_steps
from ...ir.types import DType, Names, Tensor
from ...ir.verify.rounding import Repetitions, Roundings, needs_mark
from ...ir.walk import rewrite


def reconciled(program: Program, tiled: Collection[str], to_widen: Collection[str] | None = None) -> Program:
    """The user has cut the `tiled` axes. Only `fuse` widens: those named `to_widen`, and any that a meeting sees."""
    lineage = Lineage(program)
    while (repetitions := Repetitions(lineage, tiled)).to_store:
        value, meeting = max(repetitions.to_store.items(), key=lambda item: item[0].bit)
        reason = f"'{meeting.value.tensor.name}' depends on its last bits, which could differ if it were computed twice"
        remark = goes_off_chip(value.tensor.name, reason, value.span)
        program = program.with_body(_stored_once(program, value.tensor), [remark])
        lineage = Lineage(program)
    if repetitions.to_mark:
        program = program.with_body(with_marks(program.body, repetitions))
        lineage = Lineage(program)
    if to_widen is not None and (wider := _wider(program, lineage, to_widen)):
        program = with_types(program, wider)
        lineage = Lineage(program)
    breaches = {each.value.tensor: each for each in Roundings(lineage).breaches()}
    remarks = (
        Decision(f"'{tensor.name}' is rounded to {tensor.dtype} for every reader", each.reason, each.value.span)
        for tensor, each in breaches.items()
    )
    rounded = _redefined(program.body, breaches, lambda each: apply(f"round_{each.tensor.dtype}", each.body))
    return program.with_body(rounded, remarks) if breaches else program


def with_marks(body: Iterable[Step], repetitions: Repetitions) -> tuple[Step, ...]:
    """An exact quotient is dear, so a constant divisor becomes a factor where the value's type hides the difference."""

    def marked(definition: Definition) -> Expr:
        match body := definition.body:
            case Apply("div", (x, Const(float(by)))) if definition.tensor in hidden and 2**-30 < abs(by) < 2**30:
                body = apply("mul", x, Const(1 / by))
        return rewrite([body], _marked)[body]

    tensors = {value.tensor for value in repetitions.to_mark}
    hidden = {each for each in tensors if each.dtype.is_narrow} - repetitions.decisive
    return _redefined(body, tensors, marked)


def _marked(node: Expr) -> Expr:
    match node:
        case Apply("strict", (Apply("strict") as inner,)):
            return inner
    return apply("strict", node) if needs_mark(node) else node


def _redefined(
    body: Iterable[Step], tensors: Collection[Tensor], body_for: Callable[[Definition], Expr]
) -> tuple[Step, ...]:
    def changed(step: Step) -> Step:
        if not isinstance(step, Nest):
            return step
        new = (dataclasses.replace(d, body=body_for(d)) if d.tensor in tensors else d for d in step.definitions)
        return dataclasses.replace(step, definitions=tuple(new))

    return map_steps(body, changed)


def _stored_once(program: Program, tensor: Tensor) -> tuple[Step, ...]:
    """A nest of its own computes the value, ahead of the first that did. It takes along what it needs of that one."""
    name = Names(tuple(nest.name for nest in program.nests)).fresh(tensor.name)

    def region(steps: list[Step], _: set[Tensor]) -> Iterator[Step]:
        moved: set[Tensor] = set()
        for step in steps:
            if not (isinstance(step, Nest) and any(each.tensor in (tensor, *moved) for each in step.definitions)):
                yield step
                continue
            if not moved:
                own = [
                    dataclasses.replace(d, stored=True) if d.tensor == tensor else d for d in _needed(step, {tensor})
                ]
                moved = {each.tensor for each in own if each.stored}
                yield Nest(name, tuple(own))
            rest = dataclasses.replace(step, definitions=tuple(d for d in step.definitions if d.tensor not in moved))
            scattered = Nest(name, rest.definitions[-1:], rest.scatter).reads if rest.scatter else ()
            if rest.writes:
                yield dataclasses.replace(rest, definitions=tuple(_needed(rest, {*rest.writes, *scattered})))

    return map_regions(program.body, (), region)


def _needed(nest: Nest, wanted: set[Tensor]) -> list[Definition]:
    for definition in reversed(nest.definitions):
        wanted.update(definition.reads if definition.tensor in wanted else ())
    return [each for each in nest.definitions if each.tensor in wanted]


def _wider(program: Program, lineage: Lineage, asked: Collection[str]) -> dict[Tensor, Tensor]:
    """An f32 tensor for each stored value that is worth it. What is passed on as it is changes with it."""
    roundings, aliases = Roundings(lineage), nx.utils.UnionFind()
    fixed = [*program.inputs, *program.outputs]
    for step in all_steps(program.body):
        if isinstance(step, View | Collective):
            aliases.union(step.tensor, step.source)
        elif isinstance(step, Loop):
            fixed += [tensor for each in step.carried for tensor in (each.tensor, each.initial, each.next)]
        elif isinstance(step, Nest) and step.scatter:
            fixed += [*step.writes, *([step.base] if step.base else [])]
    roots = {aliases[tensor] for tensor in fixed}
    stored = list(lineage.among(roundings.stored))
    rounded = union(value.bit for value in stored if aliases[value.tensor] in roots)
    roots |= {aliases[value.tensor] for value in roundings.spreading(rounded & roundings.inexact(rounded))}

    free = [value for value in stored if aliases[value.tensor] not in roots]
    inexact = roundings.inexact(roundings.stored & ~union(value.bit for value in free))
    watched = union(meeting.private if meeting.is_share else meeting.members for meeting in lineage.meetings)
    worthy = {
        aliases[value.tensor]
        for value in free
        if value.bit & inexact & roundings.seen and (value.bit & watched or value.tensor.name in asked)
    }
    return {
        value.tensor: dataclasses.replace(value.tensor, dtype=DType.F32)
        for value in free
        if aliases[value.tensor] in worthy
    }


def widened_in(program: Program, earlier: Program) -> dict[Tensor, Tensor]:
    """The values of an earlier form of the program that it stores as f32, in place of their own type."""
    now = {each.name: each for step in all_steps(program.body) for each in step.writes if each.dtype is DType.F32}
    before = (each for step in all_steps(earlier.body) for each in step.writes if each.dtype.is_narrow)
    return {each: now[each.name] for each in before if now.get(each.name) == dataclasses.replace(each, dtype=DType.F32)}


def with_types(program: Program, wider: Mapping[Tensor, Tensor]) -> Program:
    def changed(step: Step) -> Step:
        if isinstance(step, View | Collective) and step.tensor in wider:
            return dataclasses.replace(step, tensor=wider[step.tensor], source=wider[step.source])
        return retyped(step, wider) if isinstance(step, Nest) else step

    return program.with_body(map_steps(program.body, changed))


def retyped(nest: Nest, wider: Mapping[Tensor, Tensor]) -> Nest:
    def read_wider(node: Expr) -> Expr:
        return Read(wider[node.tensor], node.args) if isinstance(node, Read) and node.tensor in wider else node

    nest = nest.with_expressions(rewrite(nest.expressions, read_wider))
    definitions = (dataclasses.replace(each, tensor=wider.get(each.tensor, each.tensor)) for each in nest.definitions)
    return dataclasses.replace(nest, definitions=tuple(definitions))
