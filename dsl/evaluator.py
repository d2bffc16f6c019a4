"""Runs a program at compile time: calls are inlined, and patterns are left behind in the graph.

Every method that can nest is a task (see `tasks.py`), so `yield` here reads as "call".
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import assert_never

from ..ir.errors import Error, Span
from ..ir.types import Axis, DType
from .branches import run_branches
from .builder import GraphBuilder
from .builtins.scalars import OPERATIONS
from .calls import Argument, Call, hidden_axis, match_arguments, refuse_numbered_axis
from .limits import MAX_NESTING, too_deep_in_itself
from .loops import run_loop
from .tasks import Task
from .text import syntax
from .text.syntax import Expression, Name
from .values import Builtin, Closure, Deferred, Scope, Value, describe

PRELUDE = "prelude.hr"
_AXIS_PARAMETERS = ("over", "into", "a", "b", "parts")  # only to say "unknown axis" rather than "unknown name"


class Evaluator:
    def __init__(self, graph: GraphBuilder, prelude: Scope) -> None:
        self.graph = graph
        self._prelude = prelude
        self._active: set[tuple[object, ...]] = set()  # the calls under way, to notice recursion
        self._depths: Counter[syntax.Function] = Counter()  # how many of those each function has

    def enter(self, entry: syntax.Function, scope: Scope) -> Task[Argument]:
        """Runs the entry's body, in a scope that holds its parameters."""
        self._active.add((entry, scope.parent))
        returned: Argument | None = yield self.execute(entry.body, scope)
        if returned is None:
            raise _no_return(entry)
        return returned

    def execute(
        self, body: Sequence[syntax.Statement], scope: Scope, target: Expression | None = None
    ) -> Task[Argument | None]:
        """Runs statements up to a `return`, and gives what it returns. The caller will assign that to `target`."""
        for place, statement in enumerate(body):
            match statement:
                case syntax.Assign():
                    first = statement.targets[0]
                    with self.graph.assignment([first.text] if isinstance(first, Name) else []):
                        value = yield self.evaluate(statement.value, scope, first)
                    for assigned in statement.targets:
                        self._assign(assigned, value, scope)
                case syntax.Return():
                    return Argument((yield self.evaluate(statement.value, scope, target)), statement.value.span)
                case syntax.Function():
                    scope.bind(Name(statement.name, statement.span), (yield self.evaluate(statement, scope)))
                case syntax.For() | syntax.While():
                    yield run_loop(self, statement, scope)
                case syntax.If():
                    returned: Argument | None = yield run_branches(self, statement, body[place + 1 :], scope)
                    if syntax.returns_in([statement]):
                        return returned
                case _:
                    assert_never(statement)
        return None

    def _assign(self, target: Expression, value: Value, scope: Scope) -> None:
        self.graph.budget.count_steps(1, target.span)
        if isinstance(target, Name):
            scope.bind(target, value)
            return
        assert isinstance(target, syntax.Tuple), "the parser allows no other target"
        if not isinstance(value, tuple) or len(value) != len(target.items):
            raise Error(f"cannot unpack {describe(value)} into {len(target.items)} names", target.span)
        for item, part in zip(target.items, value, strict=True):
            self._assign(item, part, scope)

    def evaluate(
        self, node: Expression, scope: Scope, target: Expression | None = None, wants_axis: bool = False
    ) -> Task[Value]:
        """The value of an expression. A pattern that produces it is named after `target`."""
        self.graph.budget.count_steps(1, node.span)
        value: Value
        match node:
            case syntax.Literal():
                value = node.value
            case Name():
                while (binding := scope.find(node.text)) and isinstance(binding.value, Deferred):
                    yield binding.value.settle(node.span)
                if binding is None or isinstance(binding.value, Deferred):
                    raise scope.unknown(node, wants_axis)
                value = binding.value
            case syntax.Operation():
                operands: list[Argument] = []
                for operand in node.operands:
                    value = yield self.evaluate(operand, scope, None if operands else _before_scaling(node, target))
                    operands.append(Argument(value, operand.span))
                value = yield self._call_builtin(OPERATIONS[node.op], operands, node.span, scope, target)
            case syntax.Tuple():
                value = yield self._tuple(node, scope, target, wants_axis)
            case syntax.Call():
                value = yield self._call(node, scope, target)
            case syntax.Function():
                defaults = {}
                for parameter in node.parameters:
                    if parameter.default:
                        defaults[parameter.name.text] = yield self.evaluate(parameter.default, scope)
                value = Closure(node, scope, defaults)
            case _:
                assert_never(node)
        return value

    def _tuple(self, node: syntax.Tuple, scope: Scope, target: Expression | None, wants_axis: bool) -> Task[Value]:
        targets = dict(enumerate(target.items)) if isinstance(target, syntax.Tuple) else {}
        items = []
        for position, item in enumerate(node.items):
            items.append((yield self.evaluate(item, scope, targets.get(position), wants_axis)))
        return tuple(items)

    def _call(self, node: syntax.Call, scope: Scope, target: Expression | None) -> Task[Value]:
        function = yield self.evaluate(node.function, scope)
        if not isinstance(function, Closure | Builtin):
            raise _not_callable(function, node.function, scope)
        by_position = dict(enumerate(_parameters(function)))
        arguments, over = [], None
        for position, argument in enumerate(node.arguments):
            parameter = argument.keyword.text if argument.keyword else by_position.get(position)
            wants_axis = parameter in (_AXIS_PARAMETERS if isinstance(function, Builtin) else ("over",))
            is_result = isinstance(function, Builtin) and function.is_view and parameter == function.parameters[0]
            value = yield self.evaluate(argument.value, scope, target if is_result else None, wants_axis)
            arguments.append(Argument(value, argument.value.span, argument.keyword))
            over = arguments[-1] if parameter == "over" and "over" in by_position.values() else over
        try:
            if over and (isinstance(function, Builtin) or function.scope is self._prelude):
                refuse_numbered_axis(function.name, over, arguments)
            result: Value = yield self._apply(function, arguments, node.span, scope, target)
        except Error as error:
            # Arguments are searched from the last, where axes go: in `MM(q, k, over=k)` the second `k` is at fault.
            written = [argument.value for argument in reversed(node.arguments)]
            raise hidden_axis(error, written, scope) or _at_users_call(error, function, node, scope) from None
        return result

    def _apply(
        self,
        function: Closure | Builtin,
        arguments: Sequence[Argument],
        span: Span,
        scope: Scope,
        target: Expression | None,
    ) -> Task[Value]:
        if isinstance(function, Builtin):
            return self._call_builtin(function, arguments, span, scope, target)
        return self._inline(function, arguments, span, scope, target)

    def _call_builtin(
        self, function: Builtin, arguments: Sequence[Argument], span: Span, scope: Scope, target: Expression | None
    ) -> Task[Value]:
        if scope.axes_are_sizes and function.name != "size":
            arguments = [axis_as_size(argument) for argument in arguments]
        matched = match_arguments(function.name, function.parameters, function.optional, arguments, span)
        if self.graph.in_scalar_function and not function.is_scalar:
            message = f"'{function.name}' works on whole tensors, and this function is given one element at a time"
            raise Error(message, span, "compute it outside the Map, Zip or Reduce, and give the result a name")

        def invoke(callee: Closure | Builtin, given: Sequence[Argument], place: Span) -> Task[Value]:
            return self._apply(callee, given, place, scope, None)

        result = function.run(Call(function.name, matched, self.graph, scope.site or span, target, invoke))
        value: Value = (yield result) if isinstance(result, Generator) else result
        return value

    def _inline(
        self, closure: Closure, arguments: Sequence[Argument], span: Span, caller: Scope, target: Expression | None
    ) -> Task[Value]:
        function, site = closure.function, caller.site or span
        self.graph.budget.count_call(site)
        self.graph.budget.count_steps(len(function.parameters), site)
        # `twice(lambda a: twice(f, a), x)` enters `twice` again and still ends, so the functions passed count too.
        passed = (given.value for given in arguments if isinstance(given.value, Closure | Builtin))
        activation = (function, closure.scope, *passed)
        if activation in self._active:
            raise _recursion(closure, span)
        # A recursion that makes a new lambda each time round never repeats a call, so only its depth gives it away.
        if self._depths[function] >= MAX_NESTING:
            raise too_deep_in_itself(function.name, site)
        optional = {parameter.name.text for parameter in function.parameters if parameter.default}
        matched = match_arguments(function.name, _parameters(closure), optional, arguments, span)

        self._active.add(activation)
        self._depths[function] += 1
        scope = Scope(closure.scope, site=site if self._is_prelude(closure) else None)
        if target is None and closure.scope is self._prelude:
            target = Name(function.name, span)  # "softmax" says more than "zip" does
        with self.graph.call(span):
            yield self._bind_parameters(closure, matched, scope)
            returned: Argument | None = yield self.execute(function.body, scope, target)
        self._active.remove(activation)
        self._depths[function] -= 1
        if returned is None:
            raise _no_return(function)
        return returned.value

    def _bind_parameters(self, closure: Closure, matched: Mapping[str, Argument], scope: Scope) -> Task[None]:
        for parameter in closure.function.parameters:
            name = parameter.name.text
            if name in matched:
                scope.bind(parameter.name, matched[name].value)
            elif name in closure.defaults:
                scope.bind(parameter.name, closure.defaults[name])
            elif parameter.default:
                scope.bind(parameter.name, (yield self.evaluate(parameter.default, closure.scope)))

    def _is_prelude(self, closure: Closure) -> bool:
        return closure.scope is self._prelude or closure.scope.site is not None


def _before_scaling(node: syntax.Operation, target: Expression | None) -> Name | None:
    """In `scores = MM(q, k, dim) / 8`, the product is `scores_unscaled`."""
    if node.op in ("mul", "div") and isinstance(node.operands[0], syntax.Call) and isinstance(target, Name):
        return Name(f"{target.text.removesuffix('_unscaled')}_unscaled", target.span)
    return None


def _at_users_call(error: Error, function: Closure | Builtin, node: syntax.Call, scope: Scope) -> Error:
    """Moves an error that arose in the prelude, or in an imported file, to the call that the user wrote."""
    if scope.site is None and (error.span is None or error.span.source is not node.span.source):
        place = f" at {error.span}" if error.span and error.span.source.name != PRELUDE else ""
        error.span, error.message = node.span, f"in '{function.name}'{place}: {error.message}"
        error.args = (error.message,)
    return error


def _parameters(function: Closure | Builtin) -> Sequence[str]:
    if isinstance(function, Builtin):
        return function.parameters
    return [parameter.name.text for parameter in function.function.parameters]


def axis_as_size(argument: Argument) -> Argument:
    return dataclasses.replace(argument, value=argument.value.size) if isinstance(argument.value, Axis) else argument


def _no_return(function: syntax.Function) -> Error:
    return Error(f"'{function.name}' returns nothing", function.span, "end it with a 'return'")


def _recursion(closure: Closure, span: Span) -> Error:
    repair = "repeat work with 'for' or 'while'"
    if closure.scope.hidden_by(closure.name):
        repair = f"your '{closure.name}' hides the one that comes with the language; give yours another name"
    return Error(f"'{closure.name}' calls itself, and recursion cannot be inlined", span, repair)


def _not_callable(value: Value, node: Expression, scope: Scope) -> Error:
    repair = f"write cast(x, {value})" if isinstance(value, DType) else "is an operator missing after it?"
    if isinstance(node, Name) and scope.hidden_by(node.text) and (binding := scope.find(node.text)):
        repair = f"the name bound at {binding.span} hides the function '{node.text}'; rename it"
    return Error(f"{describe(value)} cannot be called", node.span, repair)
