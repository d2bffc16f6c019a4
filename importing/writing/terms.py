"""Expressions of the language, along axes that are settled. Equal ones are one object."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from ...ir.errors import Span
from ...ir.types import DType
from ..arrays.dims import Dim
from ..arrays.graph import Constant, Over

RESHAPES = ("rename", "split", "merge")
REDUCTIONS = ("Reduce", "sum", "mean", "variance", "logsumexp", "MM")


@dataclass(frozen=True, eq=False)
class Term:
    op: str  # as in `Array`
    args: tuple[Argument, ...]
    dtype: DType
    axes: frozenset[Dim]
    span: Span | None

    @property
    def operands(self) -> list[Term]:
        return [each for each in self.args if isinstance(each, Term)]

    @property
    def over(self) -> tuple[Dim, ...]:
        return next((each.dims for each in self.args if isinstance(each, Over)), ())


Argument: TypeAlias = Term | Over | Constant | DType | str
Value: TypeAlias = Term | Constant


class Terms:
    """Makes each term once."""

    def __init__(self) -> None:
        self._made: dict[object, Term] = {}

    def make(self, op: str, args: Iterable[Argument], dtype: DType, span: Span | None) -> Term:
        args = tuple(args)
        key = op, dtype, *(repr(each) if isinstance(each, int | float) else each for each in args)  # 0.0 == -0.0
        if key not in self._made:
            self._made[key] = Term(op, args, dtype, _axes(op, args), span)
        return self._made[key]


def axes_of(value: Argument) -> frozenset[Dim]:
    return value.axes if isinstance(value, Term) else frozenset()


def _axes(op: str, args: tuple[Argument, ...]) -> frozenset[Dim]:
    every = frozenset[Dim]().union(*map(axes_of, args))
    over = [frozenset(each.dims) for each in args if isinstance(each, Over)]
    if op in (*REDUCTIONS, "Gather"):
        return every - over[0]
    if op in (*RESHAPES, "TopK"):
        return every - over[0] | over[1]
    if op in ("variable", "final"):
        return over[0]
    return axes_of(args[1]) if op == "Scatter" else every.union(*over)


def operands_first(results: Iterable[Value]) -> list[Term]:
    """Every term that the results need, from left to right."""
    done: dict[Term, None] = {}
    waiting = [each for each in results if isinstance(each, Term)][::-1]
    while waiting:
        if missing := [each for each in waiting[-1].operands if each not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)
