"""Completes the reductions over sharded axes, by the merge of their fold.

before:  peak = max(kv) s;  total = sum(kv) exp(s - peak)
after:   peak_part = max(kv_own) s;  total_part = sum(kv_own) exp(s - peak_part)       one step, over the whole piece
         all-gather both;  peak = max(device) peak_part;  total = sum(device) total_part * exp(peak_part - peak)

So reductions that need each other's results cost one round of messages, as they cost one sweep in `tile`. A sum that
needs no repair is simply all-reduced.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from ...ir.errors import Span
from ...ir.expr import Dot, Expr, Index, Read, Reduce, Reduction, Ref, combiner_of
from ...ir.graph import Definition, Nest
from ...ir.mesh import Collective, Piece
from ...ir.program import Step, is_plain_nest
from ...ir.types import Names, Tensor
from ...ir.walk import Substitution, postorder, rebuild_reduction, refs_in, replace
from ..algebra.expansion import join
from ..algebra.fold import Fold, moved, parts
from .narrowing import narrowed
from .pieces import Pieces, without_padding


class Merger:
    """Each nest has one definition. Those of the `unmerged` tensors reduce over pieces."""

    def __init__(self, unmerged: Collection[Tensor], pieces: Pieces, names: Names, may_fuse: bool) -> None:
        self._unmerged = unmerged
        self._pieces = pieces
        self._names = names
        self._may_fuse = may_fuse

    def region(self, steps: list[Step]) -> Iterator[Step]:
        """A round stays open for as long as further reductions can join it."""
        current = _Round(self._pieces, self._names)
        for step in steps:
            if not is_plain_nest(step):
                if not current.waiting.keys().isdisjoint(step.reads):
                    yield from current.closed()
                    current = _Round(self._pieces, self._names)
                yield step
            elif step.writes[0] in self._unmerged:
                is_allowed = self._may_fuse or all(nest.name == step.name for nest in current.waiting.values())
                if not (is_allowed and current.takes_in(step)):
                    yield from current.closed()
                    current = _Round(self._pieces, self._names)
                    current.takes_in(step)
            elif current.waiting.keys().isdisjoint(step.reads):
                yield step
            else:
                current.hold(step)
        yield from current.closed()


class _Round:
    """One fold across the devices, and the definitions that wait for its results."""

    def __init__(self, pieces: Pieces, names: Names) -> None:
        self.waiting: dict[Tensor, Nest] = {}
        self._pieces = pieces
        self._names = names
        self._reductions: dict[Tensor, Reduction] = {}  # with what is waiting written in
        self._nests: dict[Reduction, Nest] = {}  # that each accumulator was added for
        self._state_names = Names()
        self._joining: tuple[Reduction | None, str] = None, ""  # and the name of its tensor
        self._fold = Fold((), self._name_for)

    def hold(self, nest: Nest) -> None:
        self.waiting[nest.writes[0]] = nest

    def takes_in(self, nest: Nest) -> bool:
        (definition,), fold = nest.definitions, self._fold
        held = (each for other in self.waiting.values() for each in other.definitions)
        reduction = Substitution({each.tensor: (each.indices, each.body) for each in held})(definition.body, {})
        assert isinstance(reduction, Reduce | Dot)
        over = _cut_indices(reduction)
        inner = (node for node in postorder(reduction.args) if isinstance(node, Reduce | Dot) and _cut_indices(node))
        if (fold.over and set(over) != set(fold.over)) or not all(node in fold.finish for node in inner):
            return False
        fold.over, self._joining = fold.over or over, (reduction, definition.tensor.name.removesuffix("_all"))
        if join(fold, reduction, reduction) is not None:
            return False
        self._reductions[definition.tensor] = reduction
        self._nests = dict.fromkeys(fold.accumulators, nest) | self._nests
        self.hold(nest)
        return True

    def closed(self) -> Iterator[Step]:
        """This device's states, the collectives, and all that was waiting."""
        pieces = [index.axis for index in self._fold.over if isinstance(index.axis, Piece)]
        gathered = self._to_gather()
        states = dict(self._own_states(pieces, gathered))
        yield from states.values()
        yield from narrowed(list(self._merge(states, pieces, gathered)), self._pieces, self._names)

    def _merge(self, states: Mapping[Ref, Nest], pieces: list[Piece], gathered: set[Ref]) -> Iterator[Step]:
        devices = tuple(Index(self._pieces.across(piece.side), 0) for piece in pieces)
        totals, partial = dict[Expr, Expr](), dict[Ref, Expr]()
        for state, nest in states.items():
            (tensor,) = nest.writes
            for piece in pieces:
                collective = self._collective(state, tensor, piece, state in gathered, nest.span)
                tensor = collective.tensor
                yield collective
            if state in gathered:
                partial[state] = Read(tensor, (*devices, *state.indices))
            else:
                totals[state] = Read(tensor, state.indices)
        # Each merged state is a definition of its own, so that `fuse` can keep those of another shape apart.
        wholes, named = self._fold.merged(devices, partial), dict[Expr, Expr]()
        for state, merged in ((state, wholes[state]) for state in partial):
            tensor = Tensor(self._names.fresh(f"{state.name}_merged"), state.stored, tuple(i.axis for i in merged.free))
            definition = Definition(tensor, merged.free, replace([merged], named)[merged], states[state].span)
            totals[state] = named[merged] = Read(tensor, merged.free)
            yield Nest(f"{states[state].name}_merge", (definition,))
        yield from self._finished(totals)

    def _own_states(self, pieces: list[Piece], gathered: set[Ref]) -> Iterator[tuple[Ref, Nest]]:
        """One step from the identity. A state that will be gathered has an axis for that, of one position here."""
        own = tuple(Index(self._pieces.of(self._pieces.across(each.side), each.side), 0) for each in pieces)
        known: dict[Expr, Expr] = {}
        for takes, accumulator in self._fold.accumulators.items():
            new, origin = replace(takes.args, known), self._nests[takes]
            step = without_padding(rebuild_reduction(takes, takes.over, (new[arg] for arg in takes.args)))
            for state, value in zip(accumulator.states, parts(step), strict=True):
                indices = (*own, *state.indices) if state in gathered else state.indices
                tensor = Tensor(self._names.fresh(f"{state.name}_part"), state.stored, tuple(i.axis for i in indices))
                known[moved(state)] = Read(tensor, indices)
                yield state, Nest(origin.name, (Definition(tensor, indices, value, origin.span),))

    def _finished(self, known: dict[Expr, Expr]) -> Iterator[Nest]:
        """What was waiting, with each reduction made of the `known` states of the whole."""
        for tensor, nest in self.waiting.items():
            if reduction := self._reductions.get(tensor):
                (definition,), finish = nest.definitions, self._fold.finish[reduction]
                known[reduction] = replace([finish], known)[finish]
                nest = Nest(f"{nest.name}_merge", (dataclasses.replace(definition, body=known[reduction]),))
            yield nest

    def _to_gather(self) -> set[Ref]:
        """The states of all but the sums that no repair touches."""
        accumulators = self._fold.accumulators.values()
        touched = refs_in(value for each in accumulators if each.repaired != each.states for value in each.repaired)
        return {
            state
            for each in accumulators
            for state in each.states
            if combiner_of(each.takes).name != "add" or state in touched or moved(state) in touched
        }

    def _collective(self, state: Ref, source: Tensor, piece: Piece, is_gathered: bool, span: Span | None) -> Collective:
        name = self._names.fresh(f"{state.name}_{'parts' if is_gathered else 'sum'}")
        tensor = self._pieces.recut(dataclasses.replace(source, name=name), piece.side, None)
        reason = f"'{state.name}' {'reduces' if is_gathered else 'sums'} over '{piece.whole.name}', which is sharded"
        return Collective(tensor, source, piece.side, reason + "; each device merges the parts" * is_gathered, span)

    def _name_for(self, node: Expr, otherwise: str) -> str:
        reduction, name = self._joining
        return self._state_names.fresh(name if node is reduction else f"{name}_{otherwise}")


def _cut_indices(reduction: Reduction) -> tuple[Index, ...]:
    return tuple(index for index in reduction.over if isinstance(index.axis, Piece))
