"""What a summand is taken apart into: a sum of terms of the form

    late(where(gates, product of factors, 0))

A value *varies* if it depends on a reduced index, and *moves* if it needs the final value of another reduction in
the same sweep. `late` is linear and does not vary, so it can be applied to the sum. A factor either does not move, or
is an `Affine` or an `Exponential`, which `expansion.py` can write about a running pivot.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ...ir.expr import Apply, Const, Expr, Read, apply
from ...ir.types import DType

Function: TypeAlias = Callable[[Expr], Expr]

ZERO, ONE = Const(0.0), Const(1.0)


@dataclass(frozen=True, eq=False)
class Affine:
    """`slope * source` plus something that moves. For any pivot, that is `slope * (source - pivot) + at(pivot)`."""

    node: Expr  # as the program wrote it
    source: Expr  # the one thing in it that varies
    slope: Expr
    at: Function


@dataclass(frozen=True, eq=False)
class Exponential:
    """`exp(exponent)`, which for any pivot is `exp(slope * (source - pivot)) * exp(exponent.at(pivot))`.

    The first factor does not move, and with the right extreme of the source as the pivot, it cannot overflow.
    """

    node: Apply  # as the program wrote it: exp or exp2
    exponent: Affine

    def oriented(self, x: Expr) -> Expr:
        """Negates under a negative slope, so that the right extreme is always a maximum. It is its own inverse."""
        return apply("where", apply("lt", self.exponent.slope, ZERO), apply("neg", x), x)


@dataclass(frozen=True, eq=False)
class Rounded:
    """A cast, moved from after a late factor to before it, as the language allows."""

    op: str
    factors: tuple[Factor, ...]


Factor: TypeAlias = Expr | Affine | Exponential | Rounded


@dataclass(frozen=True, eq=False)
class Term:
    factors: tuple[Factor, ...] = ()
    gates: tuple[Expr, ...] = ()
    late: tuple[Function, ...] = ()  # applied in turn, in the order that the program applied them
    scales: tuple[Expr, ...] = ()  # the late factors and divisors that move

    @property
    def leaves(self) -> list[Expr | Affine | Exponential]:
        leaves, pending = [], list(self.factors)
        while pending:
            if isinstance(factor := pending.pop(), Rounded):
                pending += factor.factors
            else:
                leaves.append(factor)
        return leaves

    @property
    def fits_f16(self) -> bool:
        """Without its late factors it could leave the narrow range of f16, unless it is at most 1 or was f16."""
        plain = [leaf for leaf in self.leaves if not isinstance(leaf, Exponential)]
        return len(plain) <= 1 and all(isinstance(leaf, Read) and leaf.tensor.dtype is DType.F16 for leaf in plain)

    def times(self, other: Term) -> Term:
        parts = (getattr(self, part.name) + getattr(other, part.name) for part in dataclasses.fields(self))
        return Term(*parts)


class Inseparable(Exception):
    """No rule takes this node apart."""

    def __init__(self, node: Expr) -> None:
        super().__init__()
        self.node = node


def product(node: Expr, left: list[Term], right: list[Term]) -> list[Term]:
    """(a + b) * c = a * c + b * c. Multiplying out two sums could cancel badly, so that is refused."""
    if len(left) > 1 and len(right) > 1:
        raise Inseparable(node)
    return [one.times(other) for one in left for other in right]


def late(function: Function) -> Term:
    return Term(late=(function,))


def negated(terms: list[Term]) -> list[Term]:
    return [term.times(late(lambda total: apply("neg", total))) for term in terms]


def only_if(holds: Expr) -> Term:
    """The late form of a condition that does not vary."""
    return late(lambda total: apply("where", holds, total, ZERO))
