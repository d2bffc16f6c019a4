"""Branches. An arm is a Python function, which is called once. Only the arm that is taken runs."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.types import DType
from .graph import Array, fresh, operation, use
from .loops import Body
from .scalars import apply
from .views import loosened


def switch(which: Array, arms: Sequence[Body], operands: Sequence[Array], first: int = 0) -> list[Array]:
    """The arms count from `first`. They are halved, so that the branches nest no deeper than they must."""
    if not (half := len(arms) // 2):
        return list(arms[0](list(operands)))
    if which.op == "cast" and (flag := which.uses[0].array).dtype is DType.BOOL and len(arms) == 2 and not first:
        return branch(flag, arms[1], arms[0], operands)
    return branch(
        apply("lt", which, first + half),
        lambda given: switch(given[0], arms[:half], given[1:], first),
        lambda given: switch(given[0], arms[half:], given[1:], first + half),
        [which, *operands],
    )


def branch(condition: Array, then: Body, otherwise: Body, operands: Sequence[Array]) -> list[Array]:
    """The arguments of an "arm" are a variable, which all its work depends on, and then its results."""
    if condition.value is not None:
        return list((then if condition.value else otherwise)(list(operands)))
    marks = [operation("variable", (), DType.BOOL, ()) for _ in range(2)]
    results = [
        arm([_entered(each, mark) for each in operands]) for arm, mark in zip((then, otherwise), marks, strict=True)
    ]
    joint = [fresh(each.shape) for each in results[0]]
    arms = [
        operation("arm", [use(mark, ()), *map(use, own, joint, joint)], DType.F32, ())
        for mark, own in zip(marks, results, strict=True)
    ]
    whole = use(operation("if", [use(each, ()) for each in (condition, *arms)], DType.F32, ()), ())
    return [loosened(operation("final", (whole, at), each.dtype, joint[at])) for at, each in enumerate(results[0])]


def _entered(x: Array, mark: Array) -> Array:
    if not x.has_data:
        return x
    dims = fresh(x.shape)
    return operation("entered", (use(x, dims), use(mark, ())), x.dtype, dims, x.bounds)
