"""`if`. Each arm becomes a loop of at most one trip, which carries the values that it changes.

before:  if c:  y = f(x)           after:  if c:      carry y_1 = 0 next f(x)
         else:  y = g(x)                   if not c:  carry y = y_1 next g(x)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.errors import Error, Span
from ..ir.expr import apply
from ..ir.program import Carry, Loop
from ..ir.types import DType, Tensor
from ..ir.walk import reads_in
from .builder import GraphBuilder, Region
from .calls import Argument
from .limits import MAX_NESTING, too_deep
from .loops import Evaluator, conformed, value_before
from .promotion import element_as, promote
from .tasks import Task
from .text import syntax
from .values import Number, Operand, Scope, Value, axes_of, constant_in, describe, dtype_of, read


@dataclass
class _Arm:
    region: Region
    values: dict[str, Value | None]  # of the names that the statement assigns
    returned: Argument | None
    carried: list[Carry] = field(default_factory=list)

    def makes(self, value: Number) -> bool:
        made = {tensor for step in self.region.close() for tensor in step.writes}
        return isinstance(value, Operand) and any(each.tensor in made for each in reads_in([value.element]))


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
            raise Error(message, other.span, "give both the same axes")
        return Argument(self._merged("result", one.value, other.value), one.span)

    def bind(self, names: list[syntax.Name], scope: Scope) -> None:
        """A name that the arms disagree on is an error only where it is used."""
        for name in names:
            one, other = (arm.values[name.text] for arm in self._arms)
            if one is not None and other is not None and _are_alike(one, other):
                scope.bind(name, self._merged(name.text, one, other))
                continue
            scope.bindings.pop(name.text, None)
            place = f"the 'if' on line {self._span.line}"
            scope.absent[name.text] = (
                (f"'{name.text}' gets a value in only one arm of {place}", "give it one before the 'if'")
                if one is None or other is None
                else (f"{place} makes '{name.text}' {describe(one)} or {describe(other)}", "give both the same axes")
            )

    def close(self, condition: Number) -> None:
        graph, holds = self._graph, element_as(condition, DType.BOOL, self._span)
        for arm, name, test in zip(self._arms, ("condition", "otherwise"), (holds, apply("not", holds)), strict=True):
            if arm.carried:
                control = graph.tensor(name, DType.BOOL, ())
                start = graph.materialise(f"{control.name}_start", Operand(DType.BOOL, (), test), control, self._span)
                carried = (*arm.carried, Carry(control, start, control))
                graph.region.steps.append(Loop(control, None, carried, arm.region.close(), self._span, is_branch=True))

    def _merged(self, name: str, one: Value, other: Value) -> Value:
        if isinstance(one, tuple) and isinstance(other, tuple):
            return tuple(self._merged(name, *pair) for pair in zip(one, other, strict=True))
        if one is other:
            return one
        assert isinstance(one, Operand | int | float) and isinstance(other, Operand | int | float)
        first, second = self._arms
        dtype = dtype_of(one) if dtype_of(one) is dtype_of(other) else promote([one, other])
        like = Tensor(name, dtype, max(axes_of(one), axes_of(other), key=len))
        if not second.makes(other):
            value = self._carried(first, like, other, one)
        else:
            value = self._carried(second, like, self._carried(first, like, 0, one) if first.makes(one) else one, other)
        self._graph.region.finished.update(each.tensor for each in reads_in([value.element]))
        return value

    def _carried(self, arm: _Arm, like: Tensor, unless_taken: Number, if_taken: Number) -> Operand:
        graph, span, tensor = self._graph, self._span, self._graph.tensor(like.name, like.dtype, like.axes)
        start = graph.materialise(f"{tensor.name}_start", conformed(unless_taken, like, span), like, span)
        with graph.inner_region(arm.region):
            following = graph.materialise(f"{tensor.name}_next", conformed(if_taken, like, span), like, span)
        arm.carried.append(Carry(tensor, start, following))
        return read(tensor)


def _are_alike(one: Value, other: Value) -> bool:
    """A value is repeated along the axes that only the other has."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_alike, one, other))
    if isinstance(one, Operand | int | float) and isinstance(other, Operand | int | float):
        ours, theirs = set(axes_of(one)), set(axes_of(other))
        return ours <= theirs or theirs <= ours
    return one is other
