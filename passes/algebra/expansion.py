"""Adds a reduction to a fold, by writing what moves in its summand about running pivots.

One identity does all the work. With `d = x - p` for a pivot `p`, moving the pivot to `q` gives

    x - q = d + (p - q)        and        exp(x - q) = exp(d) * exp(p - q)

So sums of `exp(d) * d ** k`, for each k up to the highest, can be repaired from each other when the pivot moves. The
same identity, with the program's own reduced value for `q`, gives the result at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...ir.expr import (
    Apply,
    Const,
    Dot,
    Expr,
    Read,
    Reduce,
    Reduction,
    Ref,
    apply,
    apply_all,
    combiner_of,
    constant,
    reduce,
)
from ...ir.types import DType
from ...ir.walk import postorder, rebuild_reduction, replace
from .fold import Fold, moved
from .separate import Separator
from .terms import ONE, ZERO, Affine, Exponential, Factor, Inseparable, Rounded, Term

_HIGHEST_DEGREE = 4


def join(fold: Fold, original: Reduction, reduction: Reduction) -> Expr | None:
    """Gives the fold `original`, which is `reduction` once it is written in the fold's indices.

    Returns None, or, changing nothing, the part of the summand that stands in the way.
    """
    separator = Separator(reduction.args, reduction.over, running=fold.finish)
    if not any(map(separator.moves, reduction.args)):
        states = fold.accumulate(reduction, original, combiner_of(reduction).name)
        fold.finish[original] = states[reduction.part if isinstance(reduction, Reduce) else 0]
        return None
    try:
        sums = [_Sum(fold, reduction, terms) for terms in _separated(reduction, separator)]
    except Inseparable as stuck:
        return stuck.node
    fold.finish[original] = apply_all("add", [each.accumulate(original) for each in sums] or [ZERO])
    return None


def _separated(reduction: Reduction, separator: Separator) -> list[tuple[Term, ...]]:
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
    return list(itertools.product(*operands))


@dataclass(frozen=True)
class _Pivot:
    before: Expr  # the step; and after the loop, its final value
    after: Expr


class _Sum:
    """One product of terms, summed. Making one only checks that it can be done; `accumulate` changes the fold."""

    def __init__(self, fold: Fold, reduction: Reduction, terms: tuple[Term, ...]) -> None:
        self._fold = fold
        self._reduction = reduction
        self._terms = terms
        self._gates = list(dict.fromkeys(gate for term in terms for gate in term.gates))
        self._powers = {leaf: term for term in terms for leaf in term.leaves if isinstance(leaf, Exponential)}
        self._affines = [leaf for term in terms for leaf in term.leaves if isinstance(leaf, Affine)]

        # In (x / peak) ** 8 the divisor is what keeps the power in range, so it cannot wait.
        powers = sum(isinstance(leaf, Exponential) for term in terms for leaf in term.leaves)
        if sum(len(term.scales) for term in terms) > max(powers, 1):
            raise Inseparable(reduction.args[0])
        for power, term in self._powers.items():
            if not self._centre(power.exponent, term.gates, ("max", "min")):
                raise Inseparable(power.node)
        # Each degree is one more accumulator, which is no bargain if it takes a matrix product of its own.
        is_product = len({frozenset(arg.free) for arg in reduction.args}) > 1
        for affine in self._affines:
            if is_product or len(self._affines) > _HIGHEST_DEGREE:
                raise Inseparable(affine.node)
            if not self._has_safe_pivot(affine) and not self._may_be_centred(affine):
                raise Inseparable(affine.node)

    def accumulate(self, original: Reduction) -> Expr:
        """Adds the accumulators, and returns the sum's final value."""
        repairs: list[Expr] = []
        settlings: list[Expr] = []
        products = [
            _product([self._settled(each, repairs, settlings) for each in term.factors]) for term in self._terms
        ]
        if self._affines:
            total = self._moments(original, _product(products), _product(repairs), _product(settlings))
        else:
            operands = [_gated(each, term.gates, ZERO) for term, each in zip(self._terms, products, strict=True)]
            takes = rebuild_reduction(self._reduction, self._reduction.over, operands)
            (state,) = self._fold.accumulate(takes, original, "sum", lambda old: _product([old, _product(repairs)]))
            total = _product([state, *settlings])
        for function in (function for term in self._terms for function in term.late):
            total = function(total)
        if self._gates:  # if every term was gated out the sum is 0, even where a late factor is infinite or NaN
            witness = self._helper("max", _gated(ONE, self._gates, Const(-math.inf)), "passed")
            self._fold.witnesses.add(witness)
            total = apply("where", apply("gt", witness, ZERO), total, ZERO)
        return total

    def _settled(self, factor: Factor, repairs: list[Expr], settlings: list[Expr]) -> Expr:
        """A factor as the loop computes it. An exponential adds what repairs it, and what finishes it."""
        if isinstance(factor, Rounded):
            return apply(factor.op, _product([self._settled(each, repairs, settlings) for each in factor.factors]))
        if not isinstance(factor, Exponential):
            return ONE if isinstance(factor, Affine) else factor
        pivot, op, slope = self._peak(factor), factor.node.op, apply("abs", factor.exponent.slope)
        power = apply(op, _product([apply("sub", factor.oriented(factor.exponent.source), pivot.after), slope]))
        repairs.append(apply(op, _product([apply("sub", pivot.before, pivot.after), slope])))
        # At the unclamped peak: if that is -inf, so was every term, and the program's exponent says what they give.
        settlings.append(apply(op, factor.exponent.at(factor.oriented(pivot.before.args[0]))))
        self._fold.labels |= {pivot.after: "pivot", power: factor.node, repairs[-1]: "repair", settlings[-1]: "settle"}
        return power

    def _moments(self, original: Reduction, weight: Expr, repair: Expr, settling: Expr) -> Expr:
        """Sums the weight times every selection of the deviations from their pivots."""
        pivots = [
            self._pivot_for(affine) if self._has_safe_pivot(affine) else self._weighted_mean(affine, weight, repair)
            for affine in self._affines
        ]
        deviations = [apply("sub", each.source, pivot.after) for each, pivot in zip(self._affines, pivots, strict=True)]
        shifts = [apply("finite", apply("sub", pivot.before, pivot.after)) for pivot in pivots]
        self._fold.labels |= dict.fromkeys(deviations, "deviation") | dict.fromkeys(shifts, "shift")
        everything = tuple(range(len(pivots)))
        moments: dict[tuple[int, ...], Ref] = {}

        def expanded(
            chosen: tuple[int, ...], own: Ref, scale: Expr, offsets: Sequence[Expr], slopes: Sequence[Expr]
        ) -> Expr:
            """The binomial theorem. The moment is scaled first, so that while it is 0 no huge offset can overflow."""
            terms = []
            for kept in reversed(list(_selections(chosen))):
                others = [slopes[place] if place in kept else offsets[place] for place in chosen]
                terms.append(_product([own if kept == chosen else moments[kept], scale, *others]))
            return apply_all("add", terms)

        for chosen in _selections(everything):
            summand = _product([weight, *sorted((deviations[place] for place in chosen), key=deviations.index)])
            takes = reduce("add", self._reduction.over, _gated(summand, self._gates, ZERO))
            (moments[chosen],) = self._fold.accumulate(
                takes,
                original if chosen == everything else takes,
                f"moment{len(chosen)}",
                lambda old, chosen=chosen: expanded(chosen, old, repair, shifts, [ONE] * len(shifts)),  # type: ignore[misc]
            )
        rests = [affine.at(pivot.before) for affine, pivot in zip(self._affines, pivots, strict=True)]
        return expanded(everything, moments[everything], settling, rests, [each.slope for each in self._affines])

    def _centre(self, affine: Affine, gates: Sequence[Expr], ops: tuple[str, ...]) -> Reduction | None:
        """The reduction of these very values that the program subtracts. A pivot like it is as safe as it was."""
        for takes in self._fold.running_in(affine.at(ZERO)):
            combiner = combiner_of(takes)
            if isinstance(takes, Reduce) and combiner.name in ops and takes.dtype is DType.F32:
                sources = [affine.source, _gated(affine.source, gates, combiner.identity[0])]
                if takes.args[0] in sources or apply("finite", takes.args[0]) in sources:
                    return takes
        return None

    def _has_safe_pivot(self, affine: Affine) -> bool:
        """The binomial theorem cancels badly if the pivot strays from the values that carry the weight."""
        weights = [leaf for term in self._terms for leaf in term.leaves if not isinstance(leaf, Affine)]
        if power := self._power_of(affine):
            return all(each is power for each in weights) or len(self._affines) == 1
        takes = self._centre(affine, self._gates, ("max", "min", "add"))
        if takes and combiner_of(takes).name == "add":  # their own mean, if all of them count alike
            return not weights and takes.args[0] is _gated(affine.source, self._gates, ZERO)
        # Deviations from an extreme all have one sign. Their higher powers would turn an infinity into NaN.
        return takes is not None and len(self._affines) == 1 and self._moves_with(affine, takes)

    def _may_be_centred(self, affine: Affine) -> bool:
        """Whether an infinite source gives NaN as the program is written too, so that a weighted mean can be the pivot.

        It does if the program's own centre is a sum of the source, or if the source is the logarithm of a weight.
        """
        sums = (node for node in postorder([affine.at(ZERO)]) if node in self._fold.finish)
        summed = (arg for node in sums if isinstance(node, Reduce | Dot) and _is_sum(node) for arg in node.args)
        match affine.source:
            case Apply("log" | "log2", (Apply("abs", (weight,)),)) if len(self._affines) == 1:
                return any(weight in term.leaves for term in self._terms)
        return affine.source in _factors(summed)

    def _weighted_mean(self, affine: Affine, weight: Expr, repair: Expr) -> _Pivot:
        """The mean so far of the source, weighted as its terms are. It costs two more accumulators."""
        size = weight if weight is ONE else apply("abs", weight)
        mass, moment = (
            self._fold.accumulate(takes, takes, name, lambda old: _product([old, repair]))[0]
            for name, summand in (("mass", size), ("weighted", _product([size, affine.source])))
            for takes in [reduce("add", self._reduction.over, _gated(summand, self._gates, ZERO))]
        )
        before, after = (
            apply("where", apply("gt", below, ZERO), apply("finite", apply("div", above, below)), ZERO)
            for above, below in ((moment, mass), (moved(moment), moved(mass)))
        )
        self._fold.labels[after] = "centre"
        return _Pivot(before, after)

    def _moves_with(self, affine: Affine, takes: Reduction) -> bool:
        """Whether the program subtracts the extreme itself, not a multiple: shifting both then changes nothing."""
        state = self._fold.accumulators[takes].states[0]
        outcomes = []
        for shift in (Const(1.0), Const(1e6)):
            value = affine.at(shift)
            unknowns = (node for node in postorder([value]) if isinstance(node, Read | Reduce | Dot))
            guesses: dict[Expr, Expr] = {
                node: shift if self._fold.finish.get(node) is state else constant(1, node.dtype) for node in unknowns
            }
            outcomes.append(replace([value], guesses)[value])
        near, far = outcomes
        return isinstance(near, Const) and isinstance(far, Const) and abs(near.value - far.value) < 1e-6

    def _power_of(self, affine: Affine) -> Exponential | None:
        return next((power for power in self._powers if power.exponent.source is affine.source), None)

    def _peak(self, power: Exponential) -> _Pivot:
        """The running maximum of the values that count. If the program subtracts their maximum itself, that one."""
        value = power.oriented(power.exponent.source)
        if self._along("max", value) not in self._fold.running_in(power.exponent.at(ZERO)):
            value = _gated(value, self._powers[power].gates, Const(-math.inf))
        return _finite(self._helper("max", value, "peak"))

    def _pivot_for(self, affine: Affine) -> _Pivot:
        if power := self._power_of(affine):
            peak = self._peak(power)
            return _Pivot(power.oriented(peak.before), power.oriented(peak.after))
        takes = self._centre(affine, self._gates, ("max", "min", "add"))
        assert takes
        (state,) = self._fold.accumulators[takes].states
        if combiner_of(takes).name != "add":
            return _finite(state)
        # The mean so far. The sum so far over the whole count would lie far from the data.
        count = self._helper("add", ONE if takes.args[0] is affine.source else _gated(ONE, self._gates, ZERO), "count")
        before, after = (
            apply("div", total, apply("max", n, ONE)) for total, n in ((state, count), (moved(state), moved(count)))
        )
        self._fold.labels[after] = "centre"
        return _Pivot(before, after)

    def _helper(self, op: str, value: Expr, name: str) -> Ref:
        """The state of a reduction that the program may not have asked for."""
        takes = self._along(op, value)
        return self._fold.accumulate(takes, takes, name)[0]

    def _along(self, op: str, value: Expr) -> Reduce:
        needed = self._reduction.over if op == "add" else (*self._fold.over, *value.free)
        return reduce(op, tuple(index for index in self._reduction.over if index in needed), value)


def _finite(extreme: Ref) -> _Pivot:
    """While all values so far are -inf, subtracting their maximum itself would give NaN."""
    return _Pivot(apply("finite", extreme), apply("finite", moved(extreme)))


def _is_sum(reduction: Reduction) -> bool:
    return combiner_of(reduction).name == "add"


def _factors(products: Iterable[Expr]) -> set[Expr]:
    """What these are multiples of, under a mask or not."""
    found, pending = set(), list(products)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            match node:
                case Apply("mul" | "round_f32"):
                    pending += node.args
                case Apply("div", (x, _)) | Apply("where", (_, x, Const(0))):
                    pending.append(x)
    return found


def _selections(places: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Every subset, the smaller ones first."""
    return (chosen for size in range(len(places) + 1) for chosen in itertools.combinations(places, size))


def _product(factors: Sequence[Expr]) -> Expr:
    return apply_all("mul", [factor for factor in factors if factor is not ONE] or [ONE])


def _gated(value: Expr, gates: Sequence[Expr], otherwise: Expr) -> Expr:
    return apply("where", apply_all("and", [Const(True), *gates]), value, otherwise)
