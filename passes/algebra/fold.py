"""A fold: several reductions, some needing the results of others, computed in one sweep.

before:  peak = max(j) s;  total = sum(j) exp(s - peak)                      two sweeps
after:   peak' = max(peak, max(j) s)                                         one step for each tile of j
         total' = total * exp(peak - peak') + sum(j) exp(s - peak')
`separate.py` takes a summand apart, and `expansion.py` makes accumulators of the parts, about the pivots that
`pivots.py` chooses. Nothing here knows what the program is for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...ir.expr import Dot, Expr, Index, Reduce, Reduction, Ref, apply_all, combiner_of, side
from ...ir.walk import postorder, replace
from .terms import ONE, multiplied


@dataclass(frozen=True, eq=False)
class Accumulator:
    """One running reduction. It has several `states` only if its combiner merges tuples."""

    states: tuple[Ref, ...]
    takes: Reduction  # what one tile adds; it may use the `moved` states of earlier accumulators
    repair: Expr  # what a sum so far is multiplied by when those move
    shifts: tuple[Expr, ...]  # and what is then added to it

    @property
    def repaired(self) -> tuple[Expr, ...]:
        """The states as they would be had the earlier accumulators always had their new values."""
        return tuple(apply_all("add", [multiplied([state, self.repair]), *self.shifts]) for state in self.states)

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
    takes from a tile. `merged` joins several sweeps, and `finish` gives each of the reductions from the final states.
    """

    def __init__(self, over: tuple[Index, ...], name_for: Callable[[Expr, str], str], is_long: bool = False) -> None:
        self.over = over
        self.is_long = is_long  # whether it has so many steps that a rounding in each would show
        self.accumulators: dict[Reduction, Accumulator] = {}
        self.finish: dict[Expr, Expr] = {}
        self.labels: dict[Expr, str | Expr] = {}  # a name for a derived value, or the value that it is named after
        self.witnesses: set[Ref] = set()  # states that only tell whether any term got through a gate
        self._name_for = name_for

    def merged(self, over: tuple[Index, ...], partial: Mapping[Ref, Expr]) -> dict[Expr, Expr]:
        """The states of one whole sweep, from the `partial` ones of the shorter sweeps that `over` counts."""
        known: dict[Expr, Expr] = dict(partial.items())
        for takes, accumulator in self.accumulators.items():
            new = replace(accumulator.repaired, known)
            repaired = tuple(new[each] for each in accumulator.repaired)
            for number, state in enumerate(accumulator.states):
                known[moved(state)] = Reduce(combiner_of(takes), over, repaired, number)
        return {state: known[moved(state)] for state in partial}

    def with_products_last(self) -> list[tuple[Reduction, Accumulator]]:
        """Where no other needs them. The vector work on a tile is then done before the products start."""
        used = set(postorder(value for each in self.accumulators.values() for value in (each.takes, *each.repaired)))
        is_last = {
            takes: isinstance(takes, Dot) and moved(each.states[0]) not in used
            for takes, each in self.accumulators.items()
        }
        return sorted(self.accumulators.items(), key=lambda item: is_last[item[0]])

    def running_in(self, expr: Expr) -> list[Reduction]:
        """What the accumulators take, for those of the sweep's plain reductions that an expression uses."""
        states = {self.finish[node] for node in postorder([expr]) if node in self.finish}
        return [takes for takes, accumulator in self.accumulators.items() if accumulator.states[0] in states]

    def accumulate(
        self, takes: Reduction, named_after: Expr, name: str, repair: Expr = ONE, shifts: Sequence[Expr] = ()
    ) -> tuple[Ref, ...]:
        """The states of the accumulator that takes this, which is added unless it is there."""
        every_part = parts(takes)
        if every_part[0] not in self.accumulators:
            states = tuple(Ref(self._name_for(named_after, name), part.dtype, takes.free) for part in every_part)
            self.accumulators[every_part[0]] = Accumulator(states, every_part[0], repair, tuple(shifts))
        return self.accumulators[every_part[0]].states
