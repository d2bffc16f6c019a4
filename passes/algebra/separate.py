"""Splits the summand of a reduction into what can be summed now and what must wait for the end of the sweep.

A value *varies* if it depends on a reduced index, and *moves* if it needs the final value of another reduction in
the same sweep. A summand that does both cannot be computed as it stands. Each rule below takes one operation apart,
until the summand is a sum of terms of the form

    late(where(gates, product of factors, 0))

`late` is linear and does not vary, so it can be applied to the sum. A factor either does not move, or is an `Affine`
or an `Exponential`, which `expansion.py` can write about a running pivot.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ...ir.expr import Apply, Const, Expr, Index, Read, Reduce, apply
from ...ir.types import DType
from ...ir.walk import postorder, solve
from .scales import scaled

Function: TypeAlias = Callable[[Expr], Expr]

ZERO, ONE = Const(0.0), Const(1.0)

_MOST_TERMS = 8  # each one costs an accumulator
_LONGEST_CHAIN = 100  # of operations that are put off, since they are composed as nested calls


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


_Rule: TypeAlias = Generator[Expr, list[Term], list[Term]]  # yields an operand, and is sent that operand's terms


class Separator:
    def __init__(self, summands: Collection[Expr], over: Collection[Index], running: Mapping[Expr, object]) -> None:
        self._over = frozenset(over)
        self._running = running
        self._moving: set[Expr] = set()
        self._answers: dict[Expr, list[Term]] = {}
        self._find_moving(summands)

    def _find_moving(self, roots: Collection[Expr]) -> None:
        for node in postorder(roots, skip=self.moves):
            if node in self._running or not self._moving.isdisjoint(node.args):
                self._moving.add(node)

    def moves(self, node: Expr) -> bool:
        return node in self._moving

    def varies(self, node: Expr) -> bool:
        return not self._over.isdisjoint(node.free)

    def terms(self, summand: Expr) -> list[Term]:
        return solve(self._separate, summand, self._answers)

    def _separate(self, node: Expr) -> _Rule:
        if node is ZERO:
            return []
        if not self.varies(node):
            return [self._scale("mul", node)]
        if not self.moves(node):
            return [Term(factors=(node,))]
        match node:
            case Apply("mul", (left, right)):
                terms = product(node, (yield left), (yield right))
            case Apply("div", (_, divisor)) if not (self.varies(divisor) and self.moves(divisor)):
                terms = yield from self._quotient(node)
            case Apply("neg", (operand,)):
                terms = _negated((yield operand))
            case Apply("add" | "sub", operands) if all(self.varies(each) and self.moves(each) for each in operands):
                # Splitting `x - mean` like this would expand about 0 and cancel badly, so both sides must be mixed.
                left_terms, right_terms = (yield operands[0]), (yield operands[1])
                terms = left_terms + (right_terms if node.op == "add" else _negated(right_terms))
            case Apply("add" | "sub"):
                terms = [Term(factors=(self._affine(node),))]
            case Apply("log" | "log2"):
                terms = yield self._without_logarithm(node)
            case Apply("where", (condition, _, _)) if not (self.varies(condition) and self.moves(condition)):
                terms = yield from self._choice(node)
            case Apply("exp" | "exp2", (Apply("where", (condition, exponent, Const(value))),)) if value == -math.inf:
                terms = yield self._masked_exponential(node.op, condition, exponent)
            case Apply("exp" | "exp2"):
                terms = [Term(factors=(Exponential(node, self._affine(node.args[0])),))]
            case Apply("round_f32", (operand,)):
                terms = yield operand  # a kernel's floats are f32 already
            case Apply("round_bf16" | "round_f16", (operand,)):
                terms = yield operand
                has_affine = any(isinstance(leaf, Affine) for term in terms for leaf in term.leaves)
                if (
                    len(terms) > 1
                    or has_affine
                    or (node.op == "round_f16" and not all(term.fits_f16 for term in terms))
                ):
                    raise Inseparable(node)
                terms = [dataclasses.replace(term, factors=(Rounded(node.op, term.factors),)) for term in terms]
            case _:
                raise Inseparable(node)
        if len(terms) > _MOST_TERMS or any(len(term.late) > _LONGEST_CHAIN for term in terms):
            raise Inseparable(node)
        return terms

    def _quotient(self, node: Apply) -> _Rule:
        """sum(x / d) = sum(x) / d, if d does not vary."""
        dividend, divisor = node.args
        if self.varies(divisor):
            return product(node, (yield dividend), [Term(factors=(apply("div", ONE, divisor),))])
        return product(node, (yield dividend), [self._scale("div", divisor)])

    def _scale(self, op: str, amount: Expr) -> Term:
        return Term(late=(lambda total: apply(op, total, amount),), scales=(amount,) if self.moves(amount) else ())

    def _choice(self, node: Apply) -> _Rule:
        """where(c, x, y) = where(c, x, 0) + where(not c, y, 0), and either can wait if c does not vary."""
        condition, chosen, otherwise = node.args

        def only_if(holds: Expr) -> list[Term]:
            if self.varies(holds):
                return [Term(gates=(holds,))]
            return [_late(lambda total: apply("where", holds, total, ZERO))]

        terms = product(node, (yield chosen), only_if(condition))
        return terms + product(node, (yield otherwise), only_if(apply("not", condition)))

    def _masked_exponential(self, op: str, condition: Expr, exponent: Expr) -> Expr:
        """exp(where(c, x, -inf)) = where(c, exp(x), 0)"""
        power = apply(op, exponent)
        masked = apply("where", condition, power, ZERO)
        self._find_moving([masked])
        return masked

    def _without_logarithm(self, node: Apply) -> Expr:
        """log(exp(x) / t) = x - log(t), and likewise for a factor."""
        (value,), offsets = node.args, []
        while isinstance(value, Apply) and value.op in ("mul", "div", "round_f32"):
            varying, *others = sorted(value.args, key=self.varies, reverse=True)
            if any(map(self.varies, others)) or (value.op == "div" and varying is not value.args[0]):
                raise Inseparable(node)
            offsets += [("add" if value.op == "mul" else "sub", apply(node.op, other)) for other in others]
            value = varying
        if not (isinstance(value, Apply) and value.op in ("exp", "exp2")):
            raise Inseparable(node)
        bases = {"exp": 1.0, "log": 1.0, "exp2": math.log(2), "log2": math.log(2)}
        result, ratio = value.args[0], bases[value.op] / bases[node.op]
        for op, operand in [*([("mul", Const(ratio))] if ratio != 1 else []), *reversed(offsets)]:
            result = apply(op, result, operand)
        self._find_moving([result])
        return result

    def _is_summed(self, value: Expr) -> bool:
        """Whether the sweep sums these values as they are, perhaps under a mask."""
        sums = (each.args[0] for each in self._running if isinstance(each, Reduce) and each.combiner.name == "add")
        return any(
            each is value or (isinstance(each, Apply) and each.op == "where" and each.args[1] is value) for each in sums
        )

    def _affine(self, node: Expr) -> Affine:
        """Follows a value down to the one thing in it that varies, through operations that keep it affine."""
        path: list[tuple[Apply, int]] = []
        value = node
        scale: Expr = ONE
        is_last = False
        while not is_last and (self.moves(value) or (scaled(value) and not self._is_summed(value))):
            is_last = not self.moves(value)  # `scales.py` took this one constant out of the maximum as well
            places = [place for place, arg in enumerate(value.args) if self.varies(arg)]
            if not isinstance(value, Apply) or len(places) != 1:
                raise Inseparable(value)
            (place,) = places
            other = value.args[place - 1]
            match value.op, place:
                case ("add", _) | ("sub", 0) | ("round_f32", _):
                    pass
                case ("sub", 1) | ("neg", _):
                    scale = apply("neg", scale)
                case ("mul", _) | ("div", 0) if not self.moves(other):
                    scale = apply(value.op, scale, other)
                case _:
                    raise Inseparable(value)
            path.append((value, place))
            value = value.args[place]

        def at(pivot: Expr) -> Expr:
            # The program's own operations, in its own order: regrouping them would cancel differently.
            for parent, place in reversed(path):
                pivot = apply(parent.op, *parent.args[:place], pivot, *parent.args[place + 1 :])
            return pivot

        return Affine(node, value, scale, at)


def product(node: Expr, left: list[Term], right: list[Term]) -> list[Term]:
    """(a + b) * c = a * c + b * c. Multiplying out two sums could cancel badly, so that is refused."""
    if len(left) > 1 and len(right) > 1:
        raise Inseparable(node)
    return [one.times(other) for one in left for other in right]


def _late(function: Function) -> Term:
    return Term(late=(function,))


def _negated(terms: list[Term]) -> list[Term]:
    return [term.times(_late(lambda total: apply("neg", total))) for term in terms]
