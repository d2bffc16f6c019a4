"""Splits the summand of a reduction into what can be summed now and what must wait for the end of the sweep.

A summand that both varies and moves, in the words of `terms.py`, cannot be computed as it stands. Each rule below
takes one operation apart, until only terms are left.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Generator, Mapping
from typing import TypeAlias

from ...ir.expr import Apply, Expr, Index, Reduce, apply, is_one_of
from ...ir.walk import postorder, solve
from .guards import Guard
from .logarithms import Logarithm
from .scales import scaled
from .spellings import usual_spelling
from .terms import (
    ONE,
    ZERO,
    Affine,
    Combination,
    Exponential,
    Inseparable,
    Rounded,
    Share,
    Term,
    negated,
    only_if,
    product,
)

_MOST_TERMS = 8  # each one costs an accumulator
_LONGEST_CHAIN = 100  # of operations that are put off, since they are composed as nested calls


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
            return [Term().scaled("mul", node)]
        if not self.moves(node):
            return [Term(factors=(node,))]
        if (spelled := usual_spelling(node, self.varies, self.moves)) is not None:
            self._find_moving([spelled])
            return (yield spelled)
        match node:
            case Apply("mul", operands) if not all(map(self.varies, operands)):
                amount, varying = sorted(operands, key=self.varies)
                terms = [term.scaled("mul", amount) for term in (yield varying)]
            case Apply("mul", (left, right)):
                terms = product(node, (yield left), (yield right))
            case Apply("div", (_, divisor)) if not (self.varies(divisor) and self.moves(divisor)):
                terms = yield from self._quotient(node)
            case Apply("neg", (operand,)):
                terms = negated((yield operand))
            case Apply("add" | "sub", operands) if all(self.varies(each) and self.moves(each) for each in operands):
                # Splitting `x - mean` like this would expand about 0 and cancel badly, so both sides must be mixed.
                terms = _sum(node, (yield operands[0]), (yield operands[1]))
            case Apply("add" | "sub"):
                terms = [Term(factors=(self._affine(node),))]
            case Apply("log" | "log2"):
                terms = self._logarithm(node)
            case Apply("where", (condition, _, _)) if not (self.varies(condition) and self.moves(condition)):
                terms = yield from self._choice(node)
            case Apply("where"):
                terms = yield from self._guarded(node)
            case Apply("exp" | "exp2"):
                terms = [Term(factors=(Exponential(node, self._affine(node.args[0])),))]
            case Apply("round_f32", (operand,)):
                terms = yield operand  # a kernel's floats are f32 already
            case Apply("round_bf16" | "round_f16", (operand,)):
                terms = yield operand
                if (
                    len(terms) > 1
                    or any(term.has_offset for term in terms)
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
            reciprocal = Term(factors=(apply("div", ONE, divisor),))
            if not self.varies(dividend):
                return [reciprocal.scaled("mul", dividend)]
            return product(node, (yield dividend), [reciprocal])
        return [term.scaled("div", divisor) for term in (yield dividend)]

    def _choice(self, node: Apply) -> _Rule:
        """where(c, x, y) = where(c, x, 0) + where(not c, y, 0), and either can wait if c does not vary."""
        condition, chosen, otherwise = node.args

        def where(holds: Expr) -> list[Term]:
            return [Term(gates=(holds,)) if self.varies(holds) else only_if(holds)]

        terms = product(node, (yield chosen), where(condition))
        return terms + product(node, (yield otherwise), where(apply("not", condition)))

    def _guarded(self, node: Apply) -> _Rule:
        """where(p > 0, p * log(p), 0): a condition that varies and moves, but only keeps out the zeros of a factor."""
        guard = Guard.of(node)
        tested, terms = (yield guard.tested), (yield guard.value)
        return guard.applied(tested, terms)

    def _logarithm(self, node: Apply) -> list[Term]:
        """The logarithm of a product is a sum."""
        logarithm = Logarithm.of(node, self.varies)
        if not self.moves(logarithm.varying):
            return [Term(factors=(logarithm.as_share(),)), *logarithm.undefined()]
        if not logarithm.is_of_exponential:
            raise Inseparable(node)
        return [Term(factors=(logarithm.as_affine(self._affine(logarithm.varying.args[0])),))]

    def _is_summed(self, value: Expr) -> bool:
        """Whether the sweep sums these values as they are, perhaps under a mask."""
        sums = (each.args[0] for each in self._running if isinstance(each, Reduce) and each.combiner.name == "add")
        return any(each is value or (is_one_of(each, "where") and each.args[1] is value) for each in sums)

    def _affine(self, node: Expr) -> Affine:
        """Follows a value down to the one thing in it that varies, through operations that keep it affine."""
        path: list[tuple[Apply, int]] = []
        value = node
        scale: Expr = ONE
        is_last = False
        while not is_last and (self.moves(value) or (scaled(value) and not self._is_summed(value))):
            if self.moves(value) and is_one_of(value, "sub"):
                value = usual_spelling(value, self.varies, self.moves) or value
                self._find_moving([value])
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


def _sum(node: Apply, left: list[Term], right: list[Term]) -> list[Term]:
    """Two offsets, such as the logarithms in a divergence, stay together. Other terms get accumulators of their own."""
    match left, right:
        case [Term((Affine() | Share() as one,), (), ()), *ours], [
            Term((Affine() | Share() as other,), (), ()),
            *theirs,
        ]:
            left, right = [Term(factors=(Combination(node, node.op, one, other),)), *ours], theirs
    return left + (right if node.op == "add" else negated(right))
