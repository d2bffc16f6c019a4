"""Chooses the running values that a sum's factors are written about, and refuses where none would be safe.

A pivot is safe if the parts that it splits a factor into are no larger than the factor was, where the terms count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ...ir.expr import Apply, Const, Dot, Expr, Index, Reduce, Reduction, Ref, apply, apply_all, combiner_of, reduce
from ...ir.ops import SMALLEST_NORMAL
from ...ir.types import DType
from ...ir.walk import postorder
from .fold import Fold, moved
from .scales import scaled
from .shifts import is_shift_invariant
from .terms import ONE, ZERO, Affine, Combination, Exponential, Inseparable, Offset, Scaled, Share, Term, multiplied

_LOWEST = Const(-math.inf)


@dataclass(frozen=True)
class Pivot:
    before: Expr  # the step; and after the loop, its final value
    after: Expr

    @staticmethod
    def of(function: Callable[..., Expr], *states: Ref) -> Pivot:
        return Pivot(function(*states), function(*map(moved, states)))


class Pivots:
    """For one product of `terms`, summed `over` some indices. All but `require_safe` may add states to the fold."""

    def __init__(self, fold: Fold, over: tuple[Index, ...], terms: Sequence[Term]) -> None:
        self.gates = list(dict.fromkeys(gate for term in terms for gate in term.gates))
        self._fold = fold
        self._over = over
        self._leaves = [leaf for term in terms for leaf in term.leaves]
        self._gates_of = {leaf: term.gates for term in terms for leaf in term.leaves}
        self._offsets = [leaf for leaf in self._leaves if isinstance(leaf, Offset)]
        self._exponentials = [leaf for leaf in self._leaves if isinstance(leaf, Exponential)]

    def require_safe(self) -> None:
        for power in self._exponentials:
            takes = self._centre(power.exponent, self._gates_of[power], ("max", "min"))
            if not takes or (len(self._leaves) > 1 and not self._peaks_near_one(power, takes)):
                raise Inseparable(power.node)
        for offset in self._offsets:
            for part in (offset.left, offset.right) if isinstance(offset, Combination) else (offset,):
                if isinstance(part, Share):
                    is_safe = len(self._offsets) == 1
                else:
                    is_safe = self._has_safe_pivot(part) or self._may_be_centred(part)
                if not is_safe:
                    raise Inseparable(part.node)

    def running(self, op: str, value: Expr, name: str) -> Ref:
        """The state of a reduction that the program may not have asked for."""
        takes = self._along(op, value)
        return self._fold.accumulate(takes, takes, name)[0]

    def is_as_written(self, power: Exponential) -> bool:
        """With a slope of unknown sign, the maximum that the program subtracts can be the pivot in either case.

        Under a negative one the weights then only grow as it moves, so none is ever larger than it is as written.
        """
        takes = self._centre(power.exponent, (), ("max",))
        is_unknown = not isinstance(power.exponent.slope, Const) and not self._offsets
        return is_unknown and takes is not None and self._follows(power.exponent, takes)

    def for_exponential(self, power: Exponential) -> Pivot:
        """The peak so far. Each move of it costs the sum a rounding, so in a long sweep it goes up in steps."""
        peak = self._peak(power)
        if not self._fold.is_long:
            return _finite(peak)
        step = apply("binade", apply("div", ONE, apply("abs", power.exponent.slope)))

        def raised(value: Expr) -> Expr:
            ceiling = apply("neg", apply("mul", apply("floor", apply("div", apply("neg", value), step)), step))
            return apply("finite", apply("max", value, apply("min", ceiling, apply("add", value, step))))

        return Pivot.of(raised, peak)

    def for_scaled(self, factor: Scaled) -> Pivot:
        """A power of two, so that neither the scaling nor a repair rounds."""
        return Pivot.of(lambda size: apply("binade", size), self._largest(factor.source, self._gates_of[factor]))

    def for_share(self, share: Share) -> Pivot:
        return Pivot.of(
            lambda size: apply("max", size, Const(SMALLEST_NORMAL)), self._largest(share.source, self.gates)
        )

    def for_affine(self, affine: Affine, weight: Expr, repair: Expr) -> Pivot:
        if not self._has_safe_pivot(affine):
            return self._weighted_mean(affine, weight, repair)
        if power := self._power_of(affine):
            return Pivot.of(lambda peak: power.oriented(apply("finite", peak)), self._peak(power))
        takes = self._centre(affine, self.gates, ("add", "max", "min"))
        assert takes
        (state,) = self._fold.accumulators[takes].states
        return self._mean(affine, takes, state) if _is_sum(takes) else _finite(state)

    def _mean(self, affine: Affine, takes: Reduction, total: Ref) -> Pivot:
        """The mean so far, as exact as the program's. The sum so far over the whole count would lie far off."""
        count = self.running("add", ONE if takes.args[0] is affine.source else gated(ONE, self.gates, ZERO), "count")
        ends = self._ends(affine)

        def mean(total: Expr, count: Expr) -> Expr:
            if ends and len(count.free) < len(total.free):  # any pivot so near will do, and this one is less work
                return apply("round_f32", apply("mul", total, apply("div", ONE, apply("max", count, ONE))))
            return apply("div", total, apply("max", count, ONE))

        return self._labelled(_exact_between(ends, Pivot.of(mean, total, count)))

    def _weighted_mean(self, affine: Affine, weight: Expr, repair: Expr) -> Pivot:
        """The mean so far of the source, weighted as its terms are. It costs two more accumulators."""
        size = weight if weight is ONE else apply("abs", weight)
        states = (
            self._fold.accumulate(takes, takes, name, repair)[0]
            for name, summand in (("mass", size), ("weighted", multiplied([size, affine.source])))
            for takes in [reduce("add", self._over, gated(summand, self.gates, ZERO))]
        )

        def mean(mass: Expr, moment: Expr) -> Expr:
            return apply("where", apply("gt", mass, ZERO), apply("finite", apply("div", moment, mass)), ZERO)

        return self._labelled(_exact_between(self._ends(affine), Pivot.of(mean, *states)))

    def _ends(self, affine: Affine) -> list[Pivot]:
        """The least and the greatest of the source so far, if the program's mean keeps both."""
        found = scaled(affine.source)  # `scales.py` took this constant out of them
        bare = replace(affine, source=found[1]) if found else affine
        extremes = [takes for op in ("min", "max") if (takes := self._centre(bare, (), (op,)))]

        def end(state: Expr) -> Expr:
            return apply(found[0], state, found[2]) if found else state

        return [Pivot.of(end, *self._fold.accumulators[each].states) for each in extremes] if extremes[1:] else []

    def _labelled(self, centre: Pivot) -> Pivot:
        self._fold.labels[centre.after] = "centre"
        return centre

    def _peak(self, power: Exponential) -> Ref:
        """The running maximum of the values that count. If the program subtracts their maximum itself, that one."""
        value = power.exponent.source if self.is_as_written(power) else power.oriented(power.exponent.source)
        if self._along("max", value) not in self._fold.running_in(power.exponent.at(ZERO)):
            value = gated(value, self._gates_of[power], _LOWEST)
        return self.running("max", value, "peak")

    def _largest(self, value: Expr, gates: Sequence[Expr]) -> Ref:
        """The greatest magnitude so far. Zeros are left out, so that a tile of them can be skipped."""
        return self.running("max", gated(apply("abs", value), [*gates, apply("ne", value, ZERO)], _LOWEST), "largest")

    def _centre(self, affine: Affine, gates: Sequence[Expr], ops: tuple[str, ...]) -> Reduction | None:
        """The reduction of these very values that the program subtracts, by the first of the `ops` that has one."""
        running = self._fold.running_in(affine.at(ZERO))
        for takes in (each for op in ops for each in running if combiner_of(each).name == op):
            if isinstance(takes, Reduce) and takes.dtype is DType.F32:
                sources = [affine.source, gated(affine.source, gates, takes.combiner.identity[0])]
                if takes.args[0] in sources or apply("finite", takes.args[0]) in sources:
                    return takes
        return None

    def _has_safe_pivot(self, affine: Affine) -> bool:
        """The binomial theorem cancels badly if the pivot strays from the values that carry the weight."""
        weights = [leaf for leaf in self._leaves if not isinstance(leaf, Offset)]
        if power := self._power_of(affine):
            return all(each is power for each in weights) or len(self._offsets) == 1
        takes = self._centre(affine, self.gates, ("add", "max", "min"))
        if takes and _is_sum(takes):  # their own mean, if all of them count alike
            return not weights and takes.args[0] is gated(affine.source, self.gates, ZERO)
        # Deviations from an extreme all have one sign. Their higher powers would turn an infinity into NaN.
        return takes is not None and len(self._offsets) == 1 and self._follows(affine, takes)

    def _peaks_near_one(self, power: Exponential, takes: Reduction) -> bool:
        """Or else the weights that underflow about the peak might be the only ones whose other factors count."""
        slope = power.exponent.slope
        is_upside_down = isinstance(slope, Const) and (slope.value > 0) != (combiner_of(takes).name == "max")
        return not is_upside_down and self._follows(power.exponent, takes)

    def _follows(self, affine: Affine, takes: Reduction) -> bool:
        """Whether what the program subtracts keeps pace with this extreme."""
        (state,) = self._fold.accumulators[takes].states
        extremes = [node for node, value in self._fold.finish.items() if value is state]
        return is_shift_invariant(affine.at(state), {state, *extremes}, combiner_of(takes).name)

    def _may_be_centred(self, affine: Affine) -> bool:
        """Whether the program's own centre is a sum of the source.

        An infinite source then gives NaN as the program is written too, so that a weighted mean can be the pivot.
        """
        sums = (node for node in postorder([affine.at(ZERO)]) if node in self._fold.finish)
        summed = (arg for node in sums if isinstance(node, Reduce | Dot) and _is_sum(node) for arg in node.args)
        return affine.source in _factors(summed)

    def _power_of(self, affine: Affine) -> Exponential | None:
        return next((power for power in self._exponentials if power.exponent.source is affine.source), None)

    def _along(self, op: str, value: Expr) -> Reduce:
        needed = self._over if op == "add" else (*self._fold.over, *value.free)
        return reduce(op, tuple(index for index in self._over if index in needed), value)


def gated(value: Expr, gates: Sequence[Expr], otherwise: Expr) -> Expr:
    return apply("where", apply_all("and", [Const(True), *gates]), value, otherwise)


def _exact_between(ends: Sequence[Pivot], mean: Pivot) -> Pivot:
    """While all values so far are equal, that value: a power of even their last place might overflow."""
    if not ends:
        return mean
    least, greatest = ends
    return Pivot(
        apply("where", apply("eq", least.before, greatest.before), least.before, mean.before),
        apply("where", apply("eq", least.after, greatest.after), least.after, mean.after),
    )


def _finite(extreme: Ref) -> Pivot:
    """While all values so far are -inf, subtracting their maximum itself would give NaN."""
    return Pivot.of(lambda value: apply("finite", value), extreme)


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
