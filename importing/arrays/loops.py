"""Loops. A body is a Python function, which is called once with variables for what the loop carries."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.types import DType
from .graph import Array, Over, Use, fresh, operation, use
from .indexing import put, select
from .scalars import apply
from .views import loosened

Body = Callable[[list[Array]], Sequence[Array]]


def while_loop(condition: Callable[[list[Array]], Array], body: Body, initial: Sequence[Array]) -> list[Array]:
    """The condition is carried last."""

    def trip(carried: list[Array]) -> list[Array]:
        following = list(body(carried[:-1]))
        return [*following, condition(following)]

    return _loop("while", [], trip, [*initial, condition(list(initial))])[:-1]


def scan(
    body: Body, initial: Sequence[Array], xs: Sequence[Array], stacked: Sequence[Array], length: int, reverse: bool
) -> list[Array]:
    """`body` takes the carried values and a slice of each of `xs`, and gives the next and one of each `stacked`."""
    if not length:
        return [*initial, *stacked]
    counter = operation("variable", (), DType.I32, (), (0, length - 1))
    position = apply("sub", length - 1, counter) if reverse else counter

    def trip(carried: list[Array]) -> list[Array]:
        results = body([*carried[: len(initial)], *(select(each, 0, position) for each in xs)])
        slices = zip(carried[len(initial) :], results[len(initial) :], strict=True)
        return [
            *results[: len(initial)],
            *(put("replace", all, [position, *range(one.rank)], one) for all, one in slices),
        ]

    return _loop("for", [Over(fresh([length], whole=[0])), use(counter, ())], trip, [*initial, *stacked])


def _loop(op: str, control: list[Over | Use], body: Body, initial: Sequence[Array]) -> list[Array]:
    """The arguments of a loop are its control, and then the variables, their first values, and their next ones."""
    variables = [operation("variable", (), each.dtype, fresh(each.shape)) for each in initial]
    following = body([loosened(each) for each in variables])
    edges = [
        use(value, variable.dims, needs=variable.dims)
        for values in (variables, initial, following)
        for value, variable in zip(values, variables, strict=True)
    ]
    loop = use(operation(op, [*control, *edges], DType.F32, ()), ())
    return [loosened(operation("final", (loop, at), each.dtype, each.dims)) for at, each in enumerate(variables)]
