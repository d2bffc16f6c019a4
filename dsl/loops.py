"""`for` and `while`. The body is evaluated for one symbolic trip, with a fresh tensor for each carried value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..ir.decisions import Decision
from ..ir.errors import Error, Span
from ..ir.expr import Const, apply
from ..ir.program import Carry, Loop
from ..ir.types import Axis, DType, Tensor
from .advice import FOR_LOOP
from .builder import GraphBuilder
from .calls import Argument, hidden_axis
from .limits import MAX_NESTING, too_deep
from .promotion import element_as, join, promote
from .tasks import Task
from .text import syntax
from .values import (
    Binding,
    Deferred,
    Number,
    Operand,
    Scope,
    Value,
    axes_of,
    constant_in,
    describe,
    dtype_of,
    format_type,
    read,
)

_STEPS_PER_TRIAL = 200  # trials multiply when loops nest, so they are charged well above the evaluator's steps


class Evaluator(Protocol):
    """What a loop needs of the evaluator that has met it."""

    @property
    def graph(self) -> GraphBuilder: ...

    def evaluate(self, node: syntax.Expression, scope: Scope, *, wants_axis: bool = False) -> Task[Value]: ...

    def execute(self, body: Sequence[syntax.Statement], scope: Scope) -> Task[Argument | None]: ...


@dataclass(frozen=True)
class _Variable:
    """A carried name. One that holds a tuple is carried as one tensor for each item."""

    name: syntax.Name  # where the body assigns it
    initial: Argument


def run_loop(evaluator: Evaluator, statement: syntax.For | syntax.While, scope: Scope) -> Task[None]:
    graph = evaluator.graph
    if graph.in_scalar_function:
        repair = "call the function on whole tensors, without Map or Zip"
        raise Error("a function that is given one element at a time cannot hold a loop", statement.span, repair)
    if graph.loop_depth == MAX_NESTING:
        raise too_deep("loops", statement.span)
    graph.loop_depth += 1
    yield _LoopBuilder(evaluator, statement, scope).build()
    graph.loop_depth -= 1


class _LoopBuilder:
    def __init__(self, evaluator: Evaluator, statement: syntax.For | syntax.While, scope: Scope) -> None:
        self._evaluator, self._graph = evaluator, evaluator.graph
        self._statement, self._scope, self._span = statement, scope, statement.span
        self._over: Axis | None = None
        self._variables: list[_Variable] = []
        self._locals: dict[str, Binding | None] = {}  # what ends with the loop, and the binding that it hides
        assigned = syntax.names_bound(statement)
        self._graph.budget.count_steps(len(assigned) + 1, self._span)
        for name in {name.text: name for name in assigned}.values():
            if (initial := value_before(name, scope)) is None:
                self._locals[name.text] = None
            else:
                self._variables.append(_Variable(name, Argument(initial, name.span)))
        if isinstance(statement, syntax.For):
            self._locals[statement.counter.text] = scope.bindings.get(statement.counter.text)
        # From here on, lists run in step with these two: one entry for each carried tensor.
        self._names = [variable.name for variable in self._variables for _ in variable.initial.parts()]
        self._initial = [number for variable in self._variables for number in _numbers(variable, variable.initial)]

    def build(self) -> Task[None]:
        graph, statement = self._graph, self._statement
        if isinstance(statement, syntax.For):
            self._over = yield self._axis(statement.axis)
        forms: list[Tensor] = yield self._infer_forms()
        tensors = [graph.tensor(form.name, form.dtype, form.axes, f"{form.name}_carried") for form in forms]
        control = self._control()
        self._remark_on_narrow(forms)

        entering = [conformed(value, tensor, self._span) for value, tensor in zip(self._initial, tensors, strict=True)]
        initial: list[Tensor] = yield self._boundary(entering, tensors, control, "start")
        with graph.inner_region() as body:
            results: list[Number] = yield self._trip([read(tensor) for tensor in tensors], control)
            leaving = [self._checked(position, result, tensors[position]) for position, result in enumerate(results)]
            following: list[Tensor] = yield self._boundary(leaving, tensors, control, "next")

        carried = tuple(map(Carry, tensors if self._over else [*tensors, control], initial, following))
        graph.region.steps.append(Loop(control, self._over, carried, body.close(), graph.place(self._span)))
        graph.region.finished.update(tensors)
        self._bind([read(tensor) for tensor in tensors])

    def _axis(self, node: syntax.Expression) -> Task[Axis]:
        value = yield self._evaluator.evaluate(node, self._scope, wants_axis=True)
        try:
            return Argument(value, node.span).axis()
        except Error as error:
            raise hidden_axis(error, [node], self._scope) or Error(error.message, node.span, FOR_LOOP) from None

    def _control(self) -> Tensor:
        if isinstance(self._statement, syntax.While):
            return self._graph.tensor("condition", DType.BOOL, ())
        assert self._over is not None
        counter = self._graph.tensor(self._statement.counter.text, DType.I32, ())
        self._graph.trip_counts[read(counter).element] = self._over.size
        return counter

    def _boundary(self, values: list[Operand], tensors: list[Tensor], control: Tensor, role: str) -> Task[list[Tensor]]:
        """The real tensors that enter a trip: the carried values, and then a `while`'s condition on them."""
        stored = [
            self._graph.materialise(f"{tensor.name}_{role}", value, tensor, self._span)
            for value, tensor in zip(values, tensors, strict=True)
        ]
        if isinstance(self._statement, syntax.While):
            node = self._statement.condition
            self._bind(values)
            condition = Argument((yield self._evaluator.evaluate(node, self._scope)), node.span).number()
            if axes_of(condition):
                repair = "reduce it first: Reduce(max, condition, over=axes) is true when any element is"
                raise Error(f"'while' tests a scalar, not {describe(condition)}", node.span, repair)
            stored.append(self._graph.materialise(f"{control.name}_{role}", condition, control, self._span))
            if role == "next" and constant_in(condition):
                raise Error("this loop would never end", node.span, "test a value that the body changes")
        return stored

    def _trip(self, values: Sequence[Number], control: Tensor) -> Task[list[Number]]:
        """Evaluates the body with these carried values, and gives the ones that it leaves."""
        scope = self._scope
        self._bind(values)
        if isinstance(self._statement, syntax.For):
            scope.bind(self._statement.counter, read(control))
        yield self._evaluator.execute(self._statement.body, scope)
        for name, hidden in self._locals.items():
            scope.bindings.pop(name, None)
            if hidden:
                scope.bindings[name] = hidden
            scope.absent[name] = (
                f"'{name}' was first bound inside the loop on line {self._span.line}, and ended with it",
                "give it a value before the loop, so that it is carried",
            )
        results = []
        for variable in self._variables:
            result = Argument((yield self._evaluator.evaluate(variable.name, scope)), variable.name.span)
            results.extend(_numbers(variable, result))
        return results

    def _bind(self, values: Sequence[Number]) -> None:
        remaining = iter(values)
        for variable in self._variables:
            parts = tuple(next(remaining) for _ in variable.initial.parts())
            self._scope.bind(variable.name, parts if isinstance(variable.initial.value, tuple) else parts[0])

    def _infer_forms(self) -> Task[list[Tensor]]:
        """The type and axes of each carried tensor.

        One that starts as a constant takes what the body gives it, which may depend on the others. So the body is
        tried on a scratch graph until nothing changes. Types only widen and axes only grow, so that ends.
        """
        open_ = [position for position, value in enumerate(self._initial) if constant_in(value) is not None]
        forms = {
            position: Tensor(name.text, dtype_of(value), axes_of(value))
            for position, (name, value) in enumerate(zip(self._names, self._initial, strict=True))
            if constant_in(value) is None
        }
        while open_:
            self._graph.budget.count_steps(_STEPS_PER_TRIAL, self._span)
            values = [read(forms[at]) if at in forms else value for at, value in enumerate(self._initial)]
            with self._graph.scratch():
                results: list[Number] = yield self._trip(values, self._control())
            # A value that is still a constant waits while others change: it may yet meet a narrow float.
            ready = [at for at in open_ if at in forms or constant_in(results[at]) is None]
            widened = {at: self._widened(at, forms.get(at), results[at]) for at in ready}
            if widened.items() <= forms.items():
                widened = {at: self._widened(at, None, results[at]) for at in open_ if at not in forms}
                if not widened:
                    break
            forms |= widened
        return [forms[position] for position in range(len(self._initial))]

    def _widened(self, position: int, form: Tensor | None, result: Number) -> Tensor:
        initial = self._initial[position]
        if form is not None:
            axes = self._graph.joint_axes([read(form), result], self._span)
            same = len(axes) == len(form.axes)
            dtype = form.dtype if dtype_of(result) is form.dtype else promote([read(form), result])
            return Tensor(form.name, dtype, form.axes if same else axes)
        dtype = dtype_of(result)
        if not _holds(dtype, initial):
            dtype = join([dtype, dtype_of(initial)])
        return Tensor(self._names[position].text, dtype, axes_of(result))

    def _remark_on_narrow(self, forms: Sequence[Tensor]) -> None:
        """Nobody wrote the type of `total = 0.0`, and in bf16 it stops growing at 256 times what is added."""
        for name, start, form in zip(self._names, self._initial, forms, strict=True):
            if form.dtype.is_narrow and form.dtype is not dtype_of(start):
                text = f"'{name.text}' takes the type {form.dtype} from the body, and is rounded to it on every trip"
                place = self._graph.place(name.span)
                self._graph.remarks.append(Decision(text, "to keep more digits, cast its terms to f32", place))

    def _checked(self, position: int, result: Number, tensor: Tensor) -> Operand:
        """What the body leaves in a carried variable, as the type that the variable keeps."""
        name = self._names[position]
        broadcasts = constant_in(result) is not None or constant_in(self._initial[position]) is not None
        missing, extra = set(tensor.axes) - set(axes_of(result)), set(axes_of(result)) - set(tensor.axes)
        if extra or (missing and not broadcasts):
            repair = "a carried value keeps its axes; full(value, over=axes) adds some"
        elif not tensor.dtype.is_float and tensor.dtype not in (
            dtype_of(result),
            join([tensor.dtype, dtype_of(result)]),
        ):
            repair = "a carried value keeps its type; cast it here, or before the loop"
        else:
            return conformed(result, tensor, name.span)
        before, after = format_type(tensor.dtype, tensor.axes), format_type(dtype_of(result), axes_of(result))
        raise Error(f"'{name.text}' enters the loop as {before}, but the body makes it {after}", name.span, repair)


def value_before(name: syntax.Name, scope: Scope) -> Value | None:
    """The function's own variables are carried, and the file's constants. Other outer names are only hidden."""
    binding = scope.find(name.text)
    if binding is None or binding.span is None or isinstance(binding.value, Deferred):
        return None
    return binding.value if name.text in scope.bindings or constant_in(binding.value) is not None else None


def _numbers(variable: _Variable, given: Argument) -> list[Number]:
    name, before = variable.name.text, variable.initial
    for part in given.parts():
        if not isinstance(part.value, Operand | int | float):
            message = f"'{name}' is carried by the loop, so it holds tensors or numbers, not {describe(part.value)}"
            raise Error(message, given.span, "use another name inside the loop")
    if isinstance(given.value, tuple) != isinstance(before.value, tuple) or len(given.parts()) != len(before.parts()):
        message = f"'{name}' enters the loop as {describe(before.value)}, but the body makes it {describe(given.value)}"
        raise Error(message, given.span)
    return [part.number() for part in given.parts()]


def _holds(dtype: DType, start: Number) -> bool:
    """Whether a starting constant keeps its value in this type: 0.0 may become an i32, but not 0.5 or -inf."""
    value = constant_in(start)
    assert value is not None
    if dtype.is_float:
        return not dtype.is_quantised or apply(f"round_{dtype}", Const(float(value))) is Const(float(value))
    if dtype is DType.BOOL:
        return value in (0, 1)
    return float(value).is_integer() and bool(dtype.limits.min <= value <= dtype.limits.max)


def conformed(value: Number, tensor: Tensor, span: Span) -> Operand:
    """`value` with the type of `tensor`, and repeated along any of its axes that it lacks."""
    axes = axes_of(value) if len(axes_of(value)) == len(tensor.axes) else tensor.axes
    return Operand(tensor.dtype, axes, element_as(value, tensor.dtype, span))
