"""The table of rules for ATen's operators. A rule takes the result that is wanted, and then the operator's arguments.

A rule that lacks a parameter for an argument does not apply, so no keyword is ever dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...ir.types import DType
from ..arrays.bounds import ANY_I32, range_of
from ..arrays.graph import Array, constant
from ..arrays.scalars import Operand, apply, cast, is_narrow_integer, where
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
        return cast(_on_the_way(x, dtype), dtype)
    if is_narrow_integer(dtype) and not range_of(dtype)[0] <= x <= range_of(dtype)[1]:
        raise CannotImport(f"the number {x}, which does not fit in {dtype}")
    if dtype is DType.I32 and not ANY_I32[0] < x < ANY_I32[1]:
        raise CannotImport(f"the integer {x}, which needs 64 bits")
    return constant(x, dtype)


def _on_the_way(x: Array, dtype: DType) -> Array:
    """PyTorch wraps even a float that a narrow integer cannot hold. For an f8e8m0 it drops the sign, and has no 0."""
    if dtype is DType.F8E8M0 and x.dtype is not dtype:
        size, least = apply("abs", cast(x, DType.F32)), float(dtype.limits.min)
        return where(apply("le", size, least), least, size)
    return cast(x, DType.I32) if is_narrow_integer(dtype) and x.dtype.is_float else x


def axes_of(x: Array, dim: int | Sequence[int] | None) -> list[int]:
    """None, or no axis at all, means every axis."""
    given = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [each % x.rank for each in given if x.rank]
