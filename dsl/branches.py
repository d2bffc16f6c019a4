"""`if`. Each arm becomes a loop of at most one trip, which carries the values that it changes.

before:  if c:  y = f(x)           after:  if c:      carry y_1 = 0 next f(x)
         else:  y = g(x)                   if not c:  carry y = y_1 next g(x)

An arm that updates a tensor reads it as the carried value, as a loop's body does, so that it may do so in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from ..ir.errors import Error, Span
from ..ir.expr import Expr, Read, apply
from ..ir.graph import Nest
from ..ir.program import Carry, Loop, Step
from ..ir.types import DType, Tensor
from ..ir.walk import reads_in, rewrite
from .builder import GraphBuilder, Region, whole_tensor
from .calls import Argument
from .limits import MAX_NESTING, too_deep
from .loops import Evaluator, conformed, value_before
from .promotion import element_as, promote
from .tasks import Task
from .text import syntax
from .values import Deferred, Number, Operand, Scope, Value, axes_of, constant_in, describe, dtype_of, read


@dataclass
class _Arm:
    region: Region
    values: dict[str, Value | None]  # of the names that the statement assigns
    returned: Argument | None
    carried: list[Carry] = field(default_factory=list)
    stand_ins: dict[Tensor, Tensor] = field(default_factory=dict)  # carried tensors that equal older ones in this arm

    def makes(self, value: Number) -> bool:
        made = {tensor for step in self.region.close() for tensor in step.writes}
        return isinstance(value, Operand) and any(each.tensor in made for each in reads_in([value.element]))

    def updates(self, value: Number) -> Tensor | None:
        """The older tensor that this arm's scatters and loops have turned into `value`."""
        tensor = last = whole_tensor(value)
        for step in reversed(self.region.close()):
            if tensor in step.writes:
                tensor = _base(step, tensor)
        return None if tensor == last else tensor


def run_branches(
    evaluator: Evaluator, statement: syntax.If, rest: Sequence[syntax.Statement], scope: Scope
) -> Task[Argument | None]:
    """If the statement holds a `return`, each arm goes on with the `rest` of the function, and gives its result."""
    graph, node = evaluator.graph, statement.condition
    condition = Argument((yield evaluator.evaluate(node, scope)), node.span).number()
    bodies = [(*each, *rest) if syntax.returns_in([statement]) else each for each in (statement.body, statement.orelse)]
    if (known := constant_in(condition)) is not None:
        returned: Argument | None = yield evaluator.execute(bodies[not known], scope)
        return returned
    if graph.in_scalar_function:
        message = "a function that is given one element at a time can test only a constant with 'if'"
        raise Error(message, node.span, "choose between values with where(condition, a, b)")
    if axes_of(condition):
        repair = "where(condition, a, b) chooses for each element, and Reduce(max, condition, over=axes) tests for any"
        raise Error(f"'if' tests a scalar, not {describe(condition)}", node.span, repair)
    if graph.loop_depth == MAX_NESTING:
        raise too_deep("branches", statement.span)

    names = {name.text: name for name in syntax.names_bound(statement)}
    graph.budget.count_steps(len(names) + len(scope.bindings), statement.span)
    before, arms = dict(scope.bindings), []
    graph.loop_depth += 1
    for body in bodies:
        with graph.inner_region() as region:
            returned = yield evaluator.execute(body, scope)
        arms.append(_Arm(region, {text: value_before(name, scope) for text, name in names.items()}, returned))
        scope.bindings = dict(before)
    graph.loop_depth -= 1

    joint = _Joint(graph, arms, statement.span)
    if syntax.returns_in([statement]):
        returned = joint.result()
    else:
        joint.bind(list(names.values()), scope)
    joint.close(condition)
    return returned


class _Joint:
    """Gives each value one tensor, whichever arm has run."""

    def __init__(self, graph: GraphBuilder, arms: list[_Arm], span: Span) -> None:
        self._graph, self._arms, self._span = graph, arms, span

    def result(self) -> Argument:
        one, other = (arm.returned for arm in self._arms)
        if not (one and other):
            raise Error("one way through this 'if' returns nothing", self._span, "end the function with a 'return'")
        if not _are_alike(one.value, other.value):
            message = f"this returns {describe(other.value)}, but line {one.span.line} returns {describe(one.value)}"
            raise Error(message, other.span, _repair(one.value, other.value))
        return Argument(self._merged("result", one.value, other.value), one.span)

    def bind(self, names: list[syntax.Name], scope: Scope) -> None:
        """A name that the arms disagree on is an error only where it is used."""
        for name in names:
            one, other = (arm.values[name.text] for arm in self._arms)
            if one is not None and other is not None and _are_alike(one, other):
                scope.bind(name, self._merged(name.text, one, other))
            else:
                scope.bind(name, _unusable(*_disagreement(name.text, one, other, self._span)))

    def close(self, condition: Number) -> None:
        graph, holds = self._graph, element_as(condition, DType.BOOL, self._span)
        for arm, name, test in zip(self._arms, ("condition", "otherwise"), (holds, apply("not", holds)), strict=True):
            if arm.carried:
                control = graph.tensor(name, DType.BOOL, ())
                start = graph.materialise(f"{control.name}_start", Operand(DType.BOOL, (), test), control, self._span)
                carried = (*arm.carried, Carry(control, start, control))
                body, place = _reading(arm.region.close(), arm.stand_ins), graph.place(self._span)
                graph.region.steps.append(Loop(control, None, carried, body, place, is_branch=True))

    def _merged(self, name: str, one: Value, other: Value) -> Value:
        if isinstance(one, tuple) and isinstance(other, tuple):
            return tuple(self._merged(name, *pair) for pair in zip(one, other, strict=True))
        if one is other:
            return one
        assert isinstance(one, Operand | int | float) and isinstance(other, Operand | int | float)
        first, second = self._arms
        dtype = dtype_of(one) if dtype_of(one) is dtype_of(other) else promote([one, other])
        like = Tensor(name, dtype, max(axes_of(one), axes_of(other), key=len))
        old = first.updates(one) or second.updates(other)
        if old and (old.dtype, old.axes) == (like.dtype, like.axes):
            value = self._updated(old, like, (one, other))
        elif not second.makes(other):
            value = self._carried(first, like, other, one)
        else:
            value = self._carried(second, like, self._carried(first, like, 0, one) if first.makes(one) else one, other)
        self._graph.region.finished.update(each.tensor for each in reads_in([value.element]))
        return value

    def _updated(self, old: Tensor, like: Tensor, values: Sequence[Number]) -> Operand:
        tensor = old
        for arm, value in zip(self._arms, values, strict=True):
            if whole_tensor(value) != old:
                self._carried(arm, like, read(tensor), value)
                tensor = arm.carried[-1].tensor
            arm.stand_ins.setdefault(old, tensor)
        return read(tensor)

    def _carried(self, arm: _Arm, like: Tensor, unless_taken: Number, if_taken: Number) -> Operand:
        graph, span, tensor = self._graph, self._span, self._graph.tensor(like.name, like.dtype, like.axes)
        start = graph.materialise(f"{tensor.name}_start", conformed(unless_taken, like, span), like, span)
        with graph.inner_region(arm.region):
            following = graph.materialise(f"{tensor.name}_next", conformed(if_taken, like, span), like, span)
        arm.carried.append(Carry(tensor, start, following))
        return read(tensor)


def _base(step: Step, tensor: Tensor | None) -> Tensor | None:
    if isinstance(step, Loop):
        return next(each.initial for each in step.carried if each.tensor == tensor)
    return step.base if isinstance(step, Nest) else None


def _reading(steps: Sequence[Step], stand_ins: Mapping[Tensor, Tensor]) -> tuple[Step, ...]:
    def swapped(tensor: Tensor) -> Tensor:
        return stand_ins.get(tensor, tensor)

    def redirected(node: Expr) -> Expr:
        return Read(swapped(node.tensor), node.args) if isinstance(node, Read) else node

    def changed(step: Step) -> Step:
        if isinstance(step, Loop):
            carried = tuple(Carry(each.tensor, swapped(each.initial), swapped(each.next)) for each in step.carried)
            return replace(step, carried=carried, body=tuple(map(changed, step.body)))
        assert isinstance(step, Nest), "only the entry's results are views"
        return step.with_expressions(rewrite(step.expressions, redirected))

    return tuple(map(changed, steps) if stand_ins else steps)


def _are_alike(one: Value, other: Value) -> bool:
    """A value is repeated along the axes that only the other has."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_alike, one, other))
    if isinstance(one, Operand | int | float) and isinstance(other, Operand | int | float):
        ours, theirs = set(axes_of(one)), set(axes_of(other))
        return ours <= theirs or theirs <= ours
    return one is other


def _unusable(message: str, repair: str) -> Deferred:
    """It is still bound, so that a use does not quietly find an outer value of that name."""

    def refuse(use: Span) -> NoReturn:
        raise Error(message, use, repair)

    return Deferred(refuse)


def _disagreement(name: str, one: Value | None, other: Value | None, span: Span) -> tuple[str, str]:
    place = f"the 'if' on line {span.line}"
    if one is None or other is None:
        return f"'{name}' has no value on some way through {place}", "give it one before the 'if'"
    return f"{place} makes '{name}' {describe(one)} or {describe(other)}", _repair(one, other)


def _repair(one: Value, other: Value) -> str:
    if isinstance(one, tuple) or isinstance(other, tuple):
        return "give both as many items, with the same axes"
    if isinstance(one, Operand | int | float) and isinstance(other, Operand | int | float):
        return "give both the same axes"
    return "only tensors and numbers can be chosen at run time, so use it inside each arm"
