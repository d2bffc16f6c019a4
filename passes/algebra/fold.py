"""A fold: several reductions, some needing the results of others, computed in one sweep.

before:  peak = max(j) s;  total = sum(j) exp(s - peak)                      two sweeps
after:   peak' = max(peak, max(j) s)                                         one step for each tile of j
         total' = total * exp(peak - peak') + sum(j) exp(s - peak')
Legal when `separate.py` can take the later summand apart. Nothing here knows what the program is for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...ir.expr import (
    Const,
    Dot,
    Expr,
    Index,
    Reduce,
    Reduction,
    Ref,
    apply,
    apply_all,
    combiner_of,
    reduce,
    side,
)
from ...ir.types import DType
from ...ir.walk import postorder, rebuild_reduction, replace
from .separate import ONE, ZERO, Exponential, Factor, Inseparable, Rounded, Separator, Term


@dataclass(frozen=True, eq=False)
class Accumulator:
    """One running reduction. It has several `states` only if its combiner merges tuples."""

    states: tuple[Ref, ...]
    takes: Reduction  # what one tile adds; it may use the `moved` states of earlier accumulators
    repaired: tuple[Expr, ...]  # the states as they would be had those earlier ones always had their new values

    def combined(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        merged = combiner_of(self.takes).merged
        sides: dict[Expr, Expr] = {
            side(which, part, value.dtype): value
            for which, values in enumerate((left, right))
            for part, value in enumerate(values)
        }
        new = replace(merged, sides)
        return [new[expr] for expr in merged]


def moved(state: Ref) -> Ref:
    """Stands for a state's value after the step."""
    return Ref(state.name + "'", state.stored, state.indices)


def parts(reduction: Reduction) -> list[Reduction]:
    if isinstance(reduction, Dot):
        return [reduction]
    return [Reduce(reduction.combiner, reduction.over, reduction.args, part) for part in range(len(reduction.args))]


class Fold:
    """Accumulators, in an order in which each needs only earlier ones.

    The *identity* is that of each accumulator's combiner. A *step* combines each one's repaired states with what it
    takes from a tile. `merge` joins two sweeps, and `finish` gives each of the reductions from the final states.
    """

    def __init__(self, over: tuple[Index, ...], name_for: Callable[[Expr, str], str]) -> None:
        self.over = over
        self.accumulators: dict[Reduction, Accumulator] = {}
        self.finish: dict[Expr, Expr] = {}
        self.labels: dict[Expr, str | Expr] = {}  # a name for a derived value, or the value that it is named after
        self._name_for = name_for

    def merge(self, left: Mapping[Expr, Expr], right: Mapping[Expr, Expr]) -> dict[Ref, Expr]:
        """The states of one sweep over two stretches of positions, from those of a sweep over each."""
        merged: dict[Ref, Expr] = {}
        for accumulator in self.accumulators.values():
            sides = []
            for states in (left, right):
                new = replace(accumulator.repaired, {**states, **{moved(ref): each for ref, each in merged.items()}})
                sides.append([new[expr] for expr in accumulator.repaired])
            merged.update(zip(accumulator.states, accumulator.combined(*sides), strict=True))
        return merged

    def add(self, original: Reduction, reduction: Reduction) -> Expr | None:
        """Takes in `original`, which is `reduction` once it is written in this fold's indices.

        Returns None, or, changing nothing, the part of the summand that stands in the way.
        """
        separator = Separator(reduction.args, reduction.over, running=self.finish)
        if not any(map(separator.moves, reduction.args)):
            states = self._accumulator(reduction, original, combiner_of(reduction).name).states
            self.finish[original] = states[reduction.part if isinstance(reduction, Reduce) else 0]
            return None
        try:
            choices = self._separated(reduction, separator)
        except Inseparable as stuck:
            return stuck.node
        sums = [self._sum_of(original, reduction, terms) for terms in choices]
        self.finish[original] = apply_all("add", sums) if sums else ZERO
        return None

    def _separated(self, reduction: Reduction, separator: Separator) -> list[tuple[Term, ...]]:
        """The sums that make up the reduction, each with one term for each of its operands."""
        stuck = Inseparable(next(filter(separator.moves, reduction.args)))
        if reduction.dtype is not DType.F32 or combiner_of(reduction).name != "add":
            raise stuck
        operands = [separator.terms(arg) if separator.moves(arg) else [Term((arg,))] for arg in reduction.args]
        if sum(len(terms) > 1 for terms in operands) > 1:
            raise stuck
        if isinstance(reduction, Dot) and reduction.precision is DType.F16:
            pairs = zip(reduction.args, operands, strict=True)
            if not all(term.fits_f16 for arg, terms in pairs if separator.moves(arg) for term in terms):
                raise stuck
        sums = list(itertools.product(*operands))
        for terms in sums:
            powers = [(leaf, term) for term in terms for leaf in term.leaves if isinstance(leaf, Exponential)]
            # In (x / peak) ** 8 the divisor is what keeps the power in range, so it cannot wait.
            if sum(len(term.scales) for term in terms) > max(len(powers), 1):
                raise stuck
            for power, term in powers:
                if not self._is_centred(power, term):
                    raise Inseparable(power.node)
        return sums

    def _is_centred(self, power: Exponential, term: Term) -> bool:
        """Whether the program subtracts an extreme of these very values, so that a pivot has the range it had."""
        extremes = [takes for takes in self._running_in(power) if combiner_of(takes).name in ("max", "min")]
        return any(takes.args[0] in (power.source, _gated(power.source, term)) for takes in extremes)

    def _running_in(self, power: Exponential) -> list[Reduction]:
        """What the accumulators take, for the reductions whose results the exponent subtracts."""
        states = {self.finish[node] for node in postorder([power.exponent(ZERO)]) if node in self.finish}
        return [takes for takes, accumulator in self.accumulators.items() if accumulator.states[0] in states]

    def _sum_of(self, original: Reduction, reduction: Reduction, terms: tuple[Term, ...]) -> Expr:
        """Adds the accumulators for one sum, and returns its final value."""
        repairs: list[Expr] = []
        corrections: list[Expr] = []

        def in_the_loop(factor: Factor, term: Term) -> Expr:
            if isinstance(factor, Rounded):
                return apply(factor.op, _product([in_the_loop(each, term) for each in factor.factors]))
            if not isinstance(factor, Exponential):
                return factor
            peak = self._peak(factor, term, reduction)
            before, after = _pivot(peak), _pivot(moved(peak))
            power = _power(factor, factor.value, after)
            repairs.append(_power(factor, before, after))
            corrections.append(apply(factor.node.op, factor.exponent(before)))
            self.labels |= {after: "pivot", power: factor.node, repairs[-1]: "repair", corrections[-1]: "settle"}
            return power

        products = [_product([in_the_loop(factor, term) for factor in term.factors]) for term in terms]
        operands = [apply("where", _all(term.gates), each, ZERO) for term, each in zip(terms, products, strict=True)]
        takes = rebuild_reduction(reduction, reduction.over, operands)
        (state,) = self._accumulator(takes, original, "sum", repair=_product(repairs)).states
        total = _product([state, *corrections])
        for function in (function for term in terms for function in term.late):
            total = function(total)
        if gates := [gate for term in terms for gate in term.gates]:
            # If every term was gated out the sum is 0, even where the late factor is infinite or NaN.
            passed = self._helper("add", apply("to_f32", _all(gates)), reduction, "passed")
            total = apply("where", apply("gt", passed, ZERO), total, ZERO)
        return total

    def _peak(self, power: Exponential, term: Term, reduction: Reduction) -> Ref:
        """The running maximum of the values that count. If the program subtracts their maximum itself, that one."""
        if (own := self._along("max", power.value, reduction)) in self._running_in(power):
            return self.accumulators[own].states[0]
        return self._helper("max", _gated(power.value, term), reduction, "pivot")

    def _helper(self, op: str, value: Expr, reduction: Reduction, name: str) -> Ref:
        """The state of a reduction that the program did not ask for."""
        takes = self._along(op, value, reduction)
        return self._accumulator(takes, takes, name).states[0]

    def _along(self, op: str, value: Expr, reduction: Reduction) -> Reduce:
        return reduce(op, tuple(index for index in reduction.over if index in (*self.over, *value.free)), value)

    def _accumulator(self, takes: Reduction, named_after: Expr, name: str, repair: Expr = ONE) -> Accumulator:
        every_part = parts(takes)
        if every_part[0] not in self.accumulators:
            states = tuple(Ref(self._name_for(named_after, name), part.dtype, takes.free) for part in every_part)
            repaired = tuple(state if repair is ONE else apply("mul", state, repair) for state in states)
            self.accumulators[every_part[0]] = Accumulator(states, every_part[0], repaired)
        return self.accumulators[every_part[0]]


def _pivot(peak: Expr) -> Expr:
    """The peak, kept finite: while all values so far are -inf, subtracting the peak itself would give NaN."""
    return apply("finite", peak)


def _power(power: Exponential, value: Expr, pivot: Expr) -> Expr:
    return apply(power.node.op, _product([apply("sub", value, pivot), power.slope]))


def _product(factors: Sequence[Expr]) -> Expr:
    factors = [factor for factor in factors if factor is not ONE]
    return apply_all("mul", factors) if factors else ONE


def _all(conditions: Sequence[Expr]) -> Expr:
    return apply_all("and", [Const(True), *conditions])


def _gated(value: Expr, term: Term) -> Expr:
    return apply("where", _all(term.gates), value, Const(-math.inf))
