"""The table of rules for ATen's operators. A rule takes the result that is wanted, and then the operator's arguments.

A rule that lacks a parameter for an argument does not apply, so no keyword is ever dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...ir.types import DType
from ..arrays.bounds import ANY_I32
from ..arrays.graph import Array, constant
from ..arrays.scalars import Operand, cast
from ..imported import CannotImport

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Wanted:
    """Of the first result. Whatever a rule gives is converted to its result's type, and reshaped to its shape."""

    dtype: DType
    shape: tuple[int, ...]
    promoted: DType  # the type that PyTorch brings the first two arguments to
    checks: list[Array]  # a rule adds what must be true throughout, or PyTorch would raise an error

    def typed(self, x: Operand) -> Array:
        return typed(x, self.dtype)


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def typed(x: Operand, dtype: DType) -> Array:
    if isinstance(x, Array):
        return cast(x, dtype)
    if dtype is DType.I32 and not ANY_I32[0] < x < ANY_I32[1]:
        raise CannotImport(f"the integer {x}, which needs 64 bits")
    return constant(x, dtype)


def axes_of(x: Array, dim: int | Sequence[int] | None) -> list[int]:
    """None, or no axis at all, means every axis."""
    given = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [each % x.rank for each in given if x.rank]
