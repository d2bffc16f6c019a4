"""Adds a reduction to a fold, by writing what moves in its summand about running pivots.

One identity does all the work. With `d = x - p` for a pivot `p`, moving the pivot to `q` gives

    x - q = d + (p - q)        and        exp(x - q) = exp(d) * exp(p - q)

So sums of `exp(d) * d ** k`, for each k up to the highest, can be repaired from each other when the pivot moves. The
same identity, with the program's own reduced value for `q`, gives the result at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...ir.expr import Apply, Const, Dot, Expr, Reduce, Reduction, Ref, apply, apply_all, combiner_of, is_one_of, reduce
from ...ir.types import DType
from ...ir.walk import rebuild_reduction
from .fold import Fold
from .pivots import Pivots, gated
from .separate import Separator
from .terms import (
    ONE,
    ZERO,
    Combination,
    Exponential,
    Factor,
    Inseparable,
    Offset,
    Rounded,
    Scaled,
    Share,
    Term,
    multiplied,
    product,
)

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
    if isinstance(reduction, Dot):
        product(stuck.node, *operands)  # which refuses what cannot be multiplied out
    if isinstance(reduction, Dot) and reduction.precision is DType.F16:
        pairs = zip(reduction.args, operands, strict=True)
        if not all(term.fits_f16 for arg, terms in pairs if separator.moves(arg) for term in terms):
            raise stuck
    return list(itertools.product(*operands))


@dataclass
class _Rescaling:
    """What the weights of a sum ask for: whenever their pivots move, and once at the end."""

    repairs: list[Expr] = field(default_factory=list)
    settlings: list[Expr] = field(default_factory=list)


@dataclass(frozen=True)
class _Expanded:
    """An offset about its pivot: `slope * deviation + rest`. When the pivot moves, each deviation grows by `shift`."""

    deviation: Expr
    shift: Expr
    slope: Expr
    rest: Expr


class _Sum:
    """One product of terms, summed. Making one only checks that it can be done; `accumulate` changes the fold."""

    def __init__(self, fold: Fold, reduction: Reduction, terms: tuple[Term, ...]) -> None:
        self._fold = fold
        self._reduction = reduction
        self._terms = terms
        self._pivots = Pivots(fold, reduction.over, terms)
        self._offsets = [leaf for term in terms for leaf in term.leaves if isinstance(leaf, Offset)]

        # In (softmax(x) * size) ** 8 each divisor is what keeps the next factor in range, so they cannot all wait.
        weights = sum(isinstance(leaf, Exponential | Scaled) for term in terms for leaf in term.leaves)
        if sum(len(term.scales) for term in terms) > weights + 1:
            raise Inseparable(reduction.args[0])
        # Each degree is one more accumulator, which is no bargain if it takes a matrix product of its own.
        is_product = len({frozenset(arg.free) for arg in reduction.args}) > 1
        if self._offsets and (is_product or len(self._offsets) > _HIGHEST_DEGREE):
            raise Inseparable(self._offsets[0].node)
        self._pivots.require_safe()

    def accumulate(self, original: Reduction) -> Expr:
        """Adds the accumulators, and returns the sum's final value."""
        rescaling = _Rescaling()
        products = [multiplied([self._settled(each, rescaling) for each in term.factors]) for term in self._terms]
        repair, settling = multiplied(rescaling.repairs), multiplied(rescaling.settlings)
        if self._offsets:
            total = self._moments(original, multiplied(products), repair, settling)
        else:
            operands = [gated(each, term.gates, ZERO) for term, each in zip(self._terms, products, strict=True)]
            takes = rebuild_reduction(self._reduction, self._reduction.over, operands)
            total = multiplied([*self._fold.accumulate(takes, original, "sum", repair), settling])
        for function in (function for term in self._terms for function in term.late):
            total = function(total)
        if gates := self._pivots.gates:
            # If every term was gated out the sum is 0, even where a late factor is infinite or NaN.
            witness = self._pivots.running("max", gated(ONE, gates, Const(-math.inf)), "passed")
            self._fold.witnesses.add(witness)
            total = apply("where", apply("gt", witness, ZERO), total, ZERO)
        return total

    def _settled(self, factor: Factor, rescaling: _Rescaling) -> Expr:
        """A factor as the loop computes it. A weight adds what repairs it, and what finishes it."""
        match factor:
            case Rounded(op, factors):
                return apply(op, multiplied([self._settled(each, rescaling) for each in factors]))
            case Exponential(node, exponent):
                pivot, is_as_written = self._pivots.for_exponential(factor), self._pivots.is_as_written(factor)
                slope = exponent.slope if is_as_written else apply("abs", exponent.slope)
                source, peak = (
                    each if is_as_written else factor.oriented(each) for each in (exponent.source, pivot.before.args[0])
                )
                value, repair = (
                    apply(node.op, multiplied([apply("sub", each, pivot.after), slope]))
                    for each in (source, pivot.before)
                )
                repair = apply("finite", repair) if is_as_written else repair  # the first one multiplies a 0
                # Unclamped: if the peak is -inf, so was every term, and the program's exponent says what they give.
                settling = apply(node.op, exponent.at(peak))
                self._fold.labels[value] = node
            case Scaled(source):
                pivot = self._pivots.for_scaled(factor)
                value = apply("mul", source, apply("div", ONE, pivot.after))
                repair, settling = apply("div", pivot.before, pivot.after), factor.at(pivot.before)
            case _:
                return ONE if isinstance(factor, Offset) else factor
        rescaling.repairs.append(repair)
        rescaling.settlings.append(settling)
        self._fold.labels |= {pivot.after: "pivot", repair: "repair", settling: "settle"}
        return value

    def _expanded(self, offset: Offset, weight: Expr, repair: Expr) -> _Expanded:
        if isinstance(offset, Combination):
            left, right = (self._expanded(each, weight, repair) for each in (offset.left, offset.right))
            deviation, shift = (
                apply(offset.op, multiplied([ours, left.slope]), multiplied([theirs, right.slope]))
                for ours, theirs in ((left.deviation, right.deviation), (left.shift, right.shift))
            )
            return _Expanded(deviation, shift, ONE, _combined(offset.op, left.rest, right.rest))
        if isinstance(offset, Share):
            pivot, sizes = self._pivots.for_share(offset), apply("abs", offset.source)
            deviation, shift = (apply(offset.node.op, apply("div", x, pivot.after)) for x in (sizes, pivot.before))
            return _Expanded(deviation, apply("finite", shift), ONE, offset.at(pivot.before))
        pivot = self._pivots.for_affine(offset, weight, repair)
        deviation, shift = (apply("sub", each, pivot.after) for each in (offset.source, pivot.before))
        return _Expanded(deviation, apply("finite", shift), offset.slope, offset.at(pivot.before))

    def _moments(self, original: Reduction, weight: Expr, repair: Expr, settling: Expr) -> Expr:
        """Sums the weight times every selection of the deviations from their pivots."""
        parts = [self._expanded(offset, weight, repair) for offset in self._offsets]
        deviations = [each.deviation for each in parts]
        shifts = [each.shift if _is_clamped(each.shift) else apply("finite", each.shift) for each in parts]
        self._fold.labels |= dict.fromkeys(deviations, "deviation") | dict.fromkeys(shifts, "shift")
        everything = tuple(range(len(parts)))
        moments: dict[tuple[int, ...], Ref] = {}

        def binomial(chosen: tuple[int, ...], scale: Expr, rests: Sequence[Expr], slopes: Sequence[Expr]) -> list[Expr]:
            """The terms of the moments so far. Each is scaled first, so that while it is 0 no rest can overflow."""
            return [
                multiplied([moments[kept], scale, *(slopes[each] if each in kept else rests[each] for each in chosen)])
                for kept in reversed(list(_selections(chosen)))
                if kept in moments
            ]

        for chosen in _selections(everything):
            summand = multiplied([weight, *sorted((deviations[place] for place in chosen), key=deviations.index)])
            takes = reduce("add", self._reduction.over, gated(summand, self._pivots.gates, ZERO))
            from_lower = binomial(chosen, repair, shifts, [ONE] * len(shifts))
            named_after = original if chosen == everything else takes
            (moments[chosen],) = self._fold.accumulate(takes, named_after, f"moment{len(chosen)}", repair, from_lower)
        rests, slopes = [each.rest for each in parts], [each.slope for each in parts]
        return apply_all("add", binomial(everything, settling, rests, slopes))


def _is_clamped(value: Expr) -> bool:
    return is_one_of(value, "finite")


def _combined(op: str, left: Expr, right: Expr) -> Expr:
    """log(p) - log(q) = log(p / q), which does not round each logarithm before they cancel."""
    match op, left, right:
        case "sub", Apply("log" | "log2" as name, (p,)), Apply(other, (q,)) if name == other:
            return apply(name, apply("div", p, q))
    return apply(op, left, right)


def _selections(places: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Every subset, the smaller ones first."""
    return (chosen for size in range(len(places) + 1) for chosen in itertools.combinations(places, size))
