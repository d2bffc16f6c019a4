"""Chooses, for each side of the mesh, which index of each definition is cut.

Forwards, a definition cuts an index over an axis that the user named, or else one that lines up with an operand's
pieces; of several, the one that moves the fewest bytes. Backwards, a value that is still whole is cut if all its
readers want the same pieces of it. That reaches the weights behind a `split` or a `rename`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ...ir.decisions import Decision
from ...ir.expr import Dot, Expr, Index, Ranked, Read, Reduce, Scan, positions_in
from ...ir.graph import Definition, Nest
from ...ir.mesh import Side
from ...ir.packing import packed_indices
from ...ir.program import Loop, Program, Step, View, all_steps
from ...ir.types import Tensor
from ...ir.walk import postorder, reads_in


class Placement:
    """Each nest has one definition, with a reduction only at its root."""

    def __init__(self, program: Program, mesh: Mapping[Side, tuple[str, ...]]) -> None:
        self.cuts: defaultdict[Definition, dict[Side, Index]] = defaultdict(dict)
        self.places: defaultdict[Tensor, dict[Side, int]] = defaultdict(dict)
        self.decisions: list[Decision] = []
        self._mesh = mesh
        self.dependent: set[Definition] = set()  # reductions that may want to share a fold with an earlier one
        steps = list(all_steps(program.body))
        for side in mesh:
            for tensor in program.inputs:
                self._place(tensor, side, self._named_place(tensor, side))
            self._forwards(steps, side)
        for side in mesh:
            wishes = self._backwards(steps, side, program.outputs)
            for tensor in program.inputs:
                self._place(tensor, side, _agreed(wishes[tensor]))

    def update_cuts(self, nest: Nest) -> dict[Side, Index]:
        """A scatter's updates are cut where they line up with the pieces that they land in."""
        assert nest.scatter
        target, cuts = Read(nest.writes[0], nest.scatter.positions), dict[Side, Index]()
        for side, place in self.places[target.tensor].items():
            if isinstance(index := target.args[place], Index) and lined_up(target, index, side) == place:
                cuts |= {} if index in cuts.values() else {side: index}
        return cuts

    def _forwards(self, steps: Iterable[Step], side: Side) -> None:
        running: set[Tensor] = set()  # made from a sharded reduction, by elementwise work and other sharded reductions
        for step in steps:
            if isinstance(step, Loop):
                for tensor in step.writes:
                    self._place(tensor, side, self._named_place(tensor, side))
            elif isinstance(step, View) and (place := self.places[step.source].get(side)) is not None:
                self._place(step.tensor, side, same_place(step.source, place, step.tensor, side))
            elif isinstance(step, Nest):
                (definition,) = step.definitions
                self._cut(definition, side, cut := self._cheapest_cut(definition, side))
                is_moving, over = not running.isdisjoint(definition.reads), _reduced(definition)
                self.dependent.update([definition] if is_moving else [])
                running.update([definition.tensor] if cut in over or (is_moving and not over) else [])
                if cut in over and not is_moving:
                    self._place(definition.tensor, side, self._named_place(definition.tensor, side))

    def _cheapest_cut(self, definition: Definition, side: Side) -> Index | None:
        sent = {each: self._bytes(definition, each, side) for each in self._candidates(definition, side)}
        cut = min(sent, key=sent.__getitem__, default=None)
        if cut and len(sent) > 1:
            name, reason = definition.tensor.name, f"that sends about {sent.pop(cut):,} bytes"
            rejected = tuple((f"along '{each}'", f"that would send about {count:,}") for each, count in sent.items())
            choice = f"'{name}' is cut along '{cut}'"
            self.decisions.append(
                Decision(choice, reason, definition.span, subject=name, rejected=rejected, is_remark=False)
            )
        return cut

    def _candidates(self, definition: Definition, side: Side) -> list[Index]:
        taken = {*self.cuts[definition].values(), *_in_order(definition)}
        free = [each for each in (*definition.indices, *_reduced(definition)) if each not in taken]
        named = [index for name in self._mesh[side] for index in free if index.axis.name == name and index.axis.size]
        cut = [(read, self.places[read.tensor].get(side)) for read in reads_in([definition.body])]
        following = [
            each for each in free if any(at is not None and lined_up(read, each, side) == at for read, at in cut)
        ]
        return named or [index for index in following if not self._is_named(index.axis.name)]

    def _bytes(self, definition: Definition, index: Index, side: Side) -> int:
        """Roughly what cutting this index would send."""
        moved = 0 if index in definition.indices else definition.tensor.size_bytes
        for read in reads_in([definition.body]):
            place, wanted = self.places[read.tensor].get(side), lined_up(read, index, side)
            if place not in (None, wanted):  # an all-gather brings all of it, and an all-to-all only a piece
                moved += read.tensor.size_bytes // (1 if wanted is None else side.devices)
        return moved

    def _backwards(
        self, steps: list[Step], side: Side, results: tuple[Tensor, ...]
    ) -> Mapping[Tensor, set[int | None]]:
        """Returns the axis, or none, that each reader of a tensor wants cut."""
        wishes: defaultdict[Tensor, set[int | None]] = defaultdict(set)

        def wish(exprs: Iterable[Expr], cut: Index | None) -> None:
            for read in reads_in(exprs):
                wishes[read.tensor].add(lined_up(read, cut, side) if cut else None)

        for carry in (carry for step in steps if isinstance(step, Loop) for carry in step.carried):
            for tensor in (carry.initial, carry.next):
                wishes[tensor].add(self.places[carry.tensor].get(side))
        for step in reversed(steps):
            if isinstance(step, View):
                wishes[step.source] |= {
                    None if place is None else same_place(step.tensor, place, step.source, side)
                    for place in wishes[step.tensor]
                }
            elif isinstance(step, Nest):
                (definition,) = step.definitions
                tensor, place = definition.tensor, _agreed(wishes[definition.tensor])
                if step.scatter:
                    wish(step.expressions[1:], self.update_cuts(step).get(side))
                elif self.cuts[definition].get(side) in _reduced(definition):
                    is_final = tensor in results and not wishes[tensor]
                    self._place(tensor, side, self._roomy_place(tensor, side) if is_final else place)
                elif place is not None and side not in self.cuts[definition] and self._is_free(tensor, place):
                    self._cut(definition, side, definition.indices[place])
                wish([definition.body], self.cuts[definition].get(side))
        return wishes

    def _roomy_place(self, tensor: Tensor, side: Side) -> int | None:
        """Of the axes that give every device something, the one that leaves the least padding."""
        places = [
            place for place, size in enumerate(tensor.shape) if size >= side.devices and self._is_free(tensor, place)
        ]
        return min(places, key=lambda place: -tensor.shape[place] % side.devices / tensor.shape[place], default=None)

    def _cut(self, definition: Definition, side: Side, index: Index | None) -> None:
        if index in _in_order(definition):
            return
        if index:
            self.cuts[definition][side] = index
        if index in definition.indices:
            places = self.places[definition.tensor]
            place = definition.indices.index(index)
            self.places[definition.tensor] = {each: at for each, at in places.items() if at != place} | {side: place}

    def _place(self, tensor: Tensor, side: Side, place: int | None) -> None:
        if place is not None and self._is_free(tensor, place):
            self.places[tensor].setdefault(side, place)

    def _is_free(self, tensor: Tensor, place: int) -> bool:
        return place not in self.places[tensor].values() and tensor.shape[place] > 0

    def _is_named(self, axis: str) -> bool:
        return any(axis in axes for axes in self._mesh.values())

    def _named_place(self, tensor: Tensor, side: Side) -> int | None:
        axes = [axis.name for axis in tensor.axes]
        return next((axes.index(name) for name in self._mesh[side] if name in axes), None)


def lined_up(read: Read, index: Index, side: Side) -> int | None:
    """The axis of an operand such that a piece of the index reads only the same piece of that axis."""
    for place, (position, size) in enumerate(zip(read.args, read.tensor.shape, strict=True)):
        parts = packed_indices(position)
        if (
            parts[:1] == [index]
            and positions_in(parts) == size
            and (len(parts) == 1 or index.axis.size % side.devices == 0)
        ):
            return place
    return None


def same_place(tensor: Tensor, place: int, view: Tensor, side: Side) -> int | None:
    """The axis of another shape of the same bytes whose pieces hold the same elements."""
    size = tensor.shape[place]
    for other, other_size in enumerate(view.shape):
        are_even = size == other_size or size % side.devices == other_size % side.devices == 0
        if are_even and math.prod(view.shape[:other]) == math.prod(tensor.shape[:place]):
            return other
    return None


def _reduced(definition: Definition) -> tuple[Index, ...]:
    return definition.body.over if isinstance(definition.body, Reduce | Dot) else ()


def _in_order(definition: Definition) -> set[Expr]:
    """The indices that it scans along, or ranks by. Each device takes all of those."""
    return {node.args[-1] for node in postorder([definition.body]) if isinstance(node, Scan | Ranked)}


def _agreed(wishes: set[int | None]) -> int | None:
    return next(iter(wishes)) if len(wishes) == 1 else None
