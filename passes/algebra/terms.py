"""What a summand is taken apart into: a sum of terms of the form

    late(where(gates, product of factors, 0))

A value *varies* if it depends on a reduced index, and *moves* if it needs the final value of another reduction in
the same sweep. `late` is linear and does not vary, so it can be applied to the sum. A factor is *plain* if it does not
move. Any other is one of the kinds below, which `expansion.py` can write about a running pivot.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...ir.expr import Apply, Const, Expr, Read, apply, apply_all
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
class Share:
    """`log(source / total)`, which for any pivot is `log(source / pivot) + at(pivot)`.

    The total is at least each source. So about their maximum both parts are at most 0, and cannot cancel.
    """

    node: Apply  # as the program wrote it: log or log2
    source: Expr
    at: Function


@dataclass(frozen=True, eq=False)
class Combination:
    """The sum or the difference of two offsets. It is taken for each element, since sums of each could cancel."""

    node: Expr
    op: str
    left: Affine | Share
    right: Affine | Share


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
class Scaled:
    """`source` times or over an `amount` that does not vary. For any pivot, that is `source / pivot * at(pivot)`.

    The amount may be what keeps the source in range. With its greatest magnitude as the pivot, both parts stay so.
    """

    source: Expr
    op: str
    amount: Expr

    def at(self, pivot: Expr) -> Expr:
        return apply(self.op, pivot, self.amount)


@dataclass(frozen=True, eq=False)
class Rounded:
    """A cast, moved from after a late factor to before it, as the language allows."""

    op: str
    factors: tuple[Factor, ...]


Offset: TypeAlias = Affine | Share | Combination  # a moving pivot adds to these, and multiplies a `Weight`
Weight: TypeAlias = Exponential | Scaled
Leaf: TypeAlias = Expr | Offset | Weight
Factor: TypeAlias = Leaf | Rounded


@dataclass(frozen=True, eq=False)
class Term:
    factors: tuple[Factor, ...] = ()
    gates: tuple[Expr, ...] = ()
    late: tuple[Function, ...] = ()  # applied in turn, in the order that the program applied them
    scales: tuple[Expr, ...] = ()  # the late factors and divisors that may be of any size

    @property
    def leaves(self) -> list[Leaf]:
        leaves, pending = [], list(self.factors)
        while pending:
            if isinstance(factor := pending.pop(), Rounded):
                pending += factor.factors
            else:
                leaves.append(factor)
        return leaves

    @property
    def has_offset(self) -> bool:
        return any(isinstance(leaf, Offset) for leaf in self.leaves)

    @property
    def is_moderate(self) -> bool:
        """Whether its factors are too near 1 to take a product out of the range of f32."""
        return all(isinstance(leaf, Weight) or _is_moderate(leaf) for leaf in self.leaves)

    @property
    def fits_f16(self) -> bool:
        """Without its late factors it could leave the narrow range of f16, unless it is at most 2 or was f16."""
        plain = [leaf for leaf in self.leaves if not isinstance(leaf, Weight)]
        return len(plain) <= 1 and all(isinstance(leaf, Read) and leaf.tensor.dtype is DType.F16 for leaf in plain)

    def times(self, other: Term) -> Term:
        parts = (getattr(self, part.name) + getattr(other, part.name) for part in dataclasses.fields(self))
        return Term(*parts)

    def scaled(self, op: str, amount: Expr) -> Term:
        """Multiplied or divided by something that does not vary."""
        wild = [factor for factor in self.factors if isinstance(factor, Expr) and not _is_moderate(factor)]
        if wild and not self.has_offset and not _is_moderate(amount):
            others = (factor for factor in self.factors if factor not in wild)
            return dataclasses.replace(self, factors=(Scaled(apply_all("mul", wild), op, amount), *others))
        scales = () if _is_moderate(amount) else (amount,)
        return self.times(Term(late=(lambda total: apply(op, total, amount),), scales=scales))


class Inseparable(Exception):
    """No rule takes this node apart."""

    def __init__(self, node: Expr) -> None:
        super().__init__()
        self.node = node


def is_moderate_constant(node: Expr) -> bool:
    return isinstance(node, Const) and (node.value == 0 or 2.0**-20 < abs(node.value) < 2.0**20)


def _is_moderate(leaf: Leaf) -> bool:
    """By its type: an integer, a mask, or a float with the range of f16."""
    match leaf:
        case Read(tensor):
            return tensor.dtype is DType.F16 or tensor.dtype.is_fp8 or tensor.dtype is DType.F4E2M1
        case Apply(op):
            return op in ("to_f32", "round_f16")
    return isinstance(leaf, Const) and is_moderate_constant(leaf)


def product(node: Expr, left: list[Term], right: list[Term]) -> list[Term]:
    """(a + b) * c = a * c + b * c. Multiplying out two sums could cancel badly, so that is refused.

    So is a further factor for an offset whose scale has been put off: without that, the two might overflow.
    """
    if len(left) > 1 and len(right) > 1:
        raise Inseparable(node)
    for ours, theirs in ((left, right), (right, left)):
        if any(term.has_offset and term.scales for term in ours) and not all(term.is_moderate for term in theirs):
            raise Inseparable(node)
    return [one.times(other) for one in left for other in right]


def multiplied(factors: Sequence[Expr]) -> Expr:
    return apply_all("mul", [factor for factor in factors if factor is not ONE] or [ONE])


def late(function: Function) -> Term:
    return Term(late=(function,))


def negated(terms: list[Term]) -> list[Term]:
    return [term.times(late(lambda total: apply("neg", total))) for term in terms]


def only_if(holds: Expr) -> Term:
    """The late form of a condition that does not vary."""
    return late(lambda total: apply("where", holds, total, ZERO))
