"""Refuses exponential inlining before doing any of it.

Every call that a function spells out before any `if` does happen. Counting those along the call graph gives a lower
bound at once. The rest, and calls through lambdas and parameters, are left to the evaluator, which counts as it goes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .limits import MAX_CALLS, too_many_calls
from .tasks import Task, run
from .text import syntax


def check_call_count(declarations: Sequence[syntax.Declaration], entry: syntax.Function) -> None:
    functions = {each.name: each for each in declarations if isinstance(each, syntax.Function)}
    counts: dict[syntax.Function, int] = {}

    def count(function: syntax.Function) -> Task[int]:
        if function not in counts:
            counts[function] = total = 0  # what a recursive call sees; the evaluator has a better message for it
            for name in _outer_names_called(function):
                if name.text in functions:
                    total += 1 + (yield count(functions[name.text]))
                    if total > MAX_CALLS:
                        raise too_many_calls(name.span)
            counts[function] = total
        return counts[function]

    run(count(entry))


def _outer_names_called(function: syntax.Function) -> Iterator[syntax.Name]:
    local = {parameter.name.text for parameter in function.parameters}
    local |= {name.text for statement in function.body for name in syntax.names_bound(statement)}
    for node in syntax.subexpressions(_evaluated(function.body)):
        if isinstance(node, syntax.Call) and isinstance(node.function, syntax.Name) and node.function.text not in local:
            yield node.function


def _evaluated(body: Sequence[syntax.Statement]) -> Iterator[syntax.Expression]:
    for statement in body:
        match statement:
            case syntax.Assign():
                yield statement.value
            case syntax.For() | syntax.While():
                yield from _evaluated(statement.body)
            case syntax.Return():
                yield statement.value
                return
            case syntax.If():
                return
