"""Writes the program of one device: cut indices run over pieces, and operands that lie elsewhere are fetched.

A reduction over a piece still stands for that over the whole axis. `merging.py` sees to those.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping

from ...ir.errors import Span
from ...ir.expr import Const, Dot, Expr, Index, Read, Reduce, apply, combiner_of, free_in, indices_of, positions_in
from ...ir.graph import Definition, Nest, Scatter
from ...ir.mesh import Collective, Piece, Side, place_on, whole_axis, whole_of
from ...ir.program import Carry, Loop, Program, Step, View
from ...ir.types import DType, Names, Tensor
from ...ir.walk import Substitution, postorder, rebuild_reduction, replace, with_args
from .pieces import Pieces, position_in_whole, start_of, without_padding
from .placement import Placement, lined_up, same_place

Cuts = Mapping[Side, Index]


class Partitioner:
    def __init__(self, placement: Placement, pieces: Pieces, names: Names) -> None:
        self.unmerged: set[Tensor] = set()  # those whose definitions reduce over a piece
        self._placement = placement
        self._pieces = pieces
        self._names = names
        self._local: dict[Tensor, Tensor] = {}
        self._steps: list[Step] = []
        self._homes: dict[Tensor, list[Step]] = {}  # the region of each tensor: a loop need not fetch it on every trip
        self._fetched: dict[tuple[Tensor, Side, int | None], Tensor] = {}
        self._formulas: dict[Tensor, tuple[tuple[Index, ...], Expr]] = {}  # of positions and scalars: never fetched
        self._results: tuple[Tensor, ...] = ()

    def program(self, program: Program) -> Program:
        self._results = program.outputs
        for tensor in program.inputs:
            self._declare(tensor, self._as_placed(tensor))
        self._region(program.body)
        inputs, outputs, donated = (
            tuple(map(self._local.__getitem__, each)) for each in (program.inputs, program.outputs, program.donated)
        )
        return dataclasses.replace(program, inputs=inputs, outputs=outputs, donated=donated, body=tuple(self._steps))

    def _region(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, View):
                self._view(step)
            elif isinstance(step, Nest):
                self._nest(step)

    def _nest(self, nest: Nest) -> None:
        (whole,) = nest.definitions
        cuts = self._placement.cuts[whole]
        indices = self._indices(whole.indices, cuts)
        tensor = dataclasses.replace(whole.tensor, axes=tuple(index.axis for index in indices))
        own = Definition(tensor, indices, self._expr(whole.body, cuts, nest), whole.span)
        reduced = [side for side, index in cuts.items() if index not in whole.indices]
        place = self._placement.places[whole.tensor].get(reduced[0]) if len(reduced) == 1 else None
        if place is None or isinstance(tensor.axes[place], Piece):
            self.unmerged.update([tensor] if reduced else [])
            scatter = nest.scatter and self._scatter(nest, nest.scatter, tensor)
            self._steps.append(Nest(nest.name, (own,), scatter))
        elif _is_sum(own.body) and whole not in self._placement.dependent:
            tensor = self._scattered_sum(nest.name, own, cuts[reduced[0]], reduced[0], place)
        else:
            tensor = self._piece_of_reduction(nest.name, own, reduced[0], place)
        self._declare(whole.tensor, tensor)
        is_cheap = all(each in self._formulas or not each.axes for each in whole.reads)
        is_cheap &= not whole.tensor.dtype.is_narrow  # or some readers would have it rounded, and others not
        if is_cheap and whole.indices and not nest.scatter and not whole.reduces:
            self._formulas[whole.tensor] = whole.indices, whole.body

    def _scattered_sum(self, name: str, own: Definition, over: Index, side: Side, place: int) -> Tensor:
        """The parts of a result in bf16 are rounded to that, which halves the bytes and cannot overflow."""
        assert isinstance(own.body, Reduce | Dot)
        tensor = total = self._pieces.recut(own.tensor, side, place)
        is_final = whole_of(tensor) in self._results and tensor.dtype is DType.BF16
        dtype = tensor.dtype if is_final else tensor.dtype.computed
        part = Tensor(self._names.fresh(f"{tensor.name}_part"), dtype, own.tensor.axes)
        self._define(name, part, own.indices, without_padding(own.body), own.span)
        if dtype is not tensor.dtype:
            total = Tensor(self._names.fresh(f"{tensor.name}_sum"), dtype, tensor.axes)
        reason = (
            f"'{tensor.name}' sums over '{over.axis.name}', which is sharded, "
            f"and no device needs more than its piece of '{own.tensor.axes[place].name}'"
        )
        self._steps.append(Collective(total, part, side, reason, own.span))
        if total is not tensor:
            indices = indices_of(tensor.axes)
            self._define(name, tensor, indices, Read(total, indices), own.span)
        return tensor

    def _piece_of_reduction(self, name: str, own: Definition, side: Side, place: int) -> Tensor:
        """Written as a slice of the whole. `merging.py` then fetches only the states that the slice reads."""
        whole = dataclasses.replace(own.tensor, name=self._names.fresh(f"{own.tensor.name}_all"))
        self._define(name, whole, own.indices, own.body, own.span)
        self.unmerged.add(whole)
        tensor = self._pieces.recut(own.tensor, side, place)
        indices = indices_of(tensor.axes)
        positions = (*indices[:place], position_in_whole(indices[place]), *indices[place + 1 :])
        self._define(f"{name}_merge", tensor, indices, Read(whole, positions), own.span)
        return tensor

    def _scatter(self, nest: Nest, scatter: Scatter, target: Tensor) -> Scatter:
        """Each device takes the updates that land in its piece. The others fall outside it, and are dropped."""
        cuts = self._placement.update_cuts(nest)
        positions: list[Expr] = []
        for position, axis in zip(scatter.positions, target.axes, strict=True):
            if isinstance(axis, Piece) and isinstance(position, Index) and position is cuts.get(axis.side):
                positions += self._indices([position], cuts)
            else:
                here = self._expr(position, cuts, nest)
                positions.append(apply("sub", here, start_of(axis)) if isinstance(axis, Piece) else here)
        value = self._expr(scatter.value, cuts, nest)
        return Scatter(scatter.op, self._indices(scatter.indices, cuts), tuple(positions), value)

    def _view(self, view: View) -> None:
        source, tensor = self._local[view.source], view.tensor
        for place, axis in enumerate(source.axes):
            if isinstance(axis, Piece):
                other = same_place(view.source, place, view.tensor, axis.side)
                if other is None or isinstance(tensor.axes[other], Piece):
                    source = self._fetch(source, axis.side, None, f"the reshaped '{tensor.name}'", view.span)
                else:
                    tensor = self._pieces.recut(tensor, axis.side, other)
        self._steps.append(View(tensor, source, view.span))
        self._declare(view.tensor, tensor)

    def _loop(self, loop: Loop) -> None:
        carried = [self._as_placed(tensor) for tensor in loop.writes]
        initial = [
            self._like(each, carry.initial, loop.span) for each, carry in zip(carried, loop.carried, strict=True)
        ]
        outside, self._steps = self._steps, []
        for whole, tensor in ((loop.control, loop.control), *zip(loop.writes, carried, strict=True)):
            self._declare(whole, tensor)
        self._region(loop.body)
        following = [self._like(each, carry.next, loop.span) for each, carry in zip(carried, loop.carried, strict=True)]
        body, self._steps = tuple(self._steps), outside
        self._steps.append(dataclasses.replace(loop, carried=tuple(map(Carry, carried, initial, following)), body=body))
        self._homes.update(dict.fromkeys(carried, outside))
        self._fetched = {key: tensor for key, tensor in self._fetched.items() if key[0] not in carried}

    def _like(self, carried: Tensor, whole: Tensor, span: Span | None) -> Tensor:
        """A value, cut as the tensor that carries it is."""
        indices = indices_of(whole.axes)
        cuts = {axis.side: index for axis, index in zip(carried.axes, indices, strict=True) if isinstance(axis, Piece)}
        reader = Nest(f"{whole.name}_own", (Definition(carried, indices, Read(whole, indices), span),))
        value = self._expr(Read(whole, indices), cuts, reader)
        if isinstance(value, Read) and value.tensor.axes == carried.axes:
            return value.tensor
        tensor = dataclasses.replace(carried, name=self._names.fresh(reader.name))
        self._define(tensor.name, tensor, self._indices(indices, cuts), value, span)
        return tensor

    def _expr(self, expr: Expr, cuts: Cuts, nest: Nest) -> Expr:
        own = dict(zip(cuts.values(), self._indices(cuts.values(), cuts), strict=True))
        new: dict[Expr, Expr] = {}
        for node in postorder([expr]):
            args = [new[arg] for arg in node.args]
            if isinstance(node, Index):
                new[node] = position_in_whole(own.get(node, node))
            elif isinstance(node, Read):
                new[node] = self._operand(node, args, cuts, nest)
            elif isinstance(node, Reduce | Dot):
                new[node] = rebuild_reduction(node, self._indices(node.over, cuts), args)
            else:
                new[node] = with_args(node, args)
        return new[expr]

    def _operand(self, read: Read, positions: list[Expr], cuts: Cuts, nest: Nest) -> Expr:
        """`positions` are those in the whole tensor."""
        tensor = self._local[read.tensor]
        sides = [axis.side for axis in tensor.axes if isinstance(axis, Piece)]
        wanted = {side: lined_up(read, cuts[side], side) if side in cuts else None for side in sides}
        elsewhere = [side for side in sides if wanted[side] != place_on(side, tensor)]
        if elsewhere and read.tensor in self._formulas:
            indices = indices_of(read.tensor.axes)
            return Substitution(self._formulas)(Read(read.tensor, indices), dict(zip(indices, positions, strict=True)))
        sought = next((side for side in elsewhere if cuts.get(side) not in read.free and _is_worth_seeking(read)), None)
        for side in (each for each in elsewhere if each != sought):
            place = wanted[side]
            place = None if place is None or isinstance(tensor.axes[place], Piece) else place
            tensor = self._fetch(tensor, side, place, f"'{nest.writes[0].name}'", nest.span)
        for place, axis in enumerate(tensor.axes):
            if isinstance(axis, Piece) and axis.side != sought:
                positions[place] = self._position_in_piece(read.args[place], axis.side, cuts)
        return self._seek(tensor, positions, sought, nest) if sought else Read(tensor, tuple(positions))

    def _position_in_piece(self, position: Expr, side: Side, cuts: Cuts) -> Expr:
        """For a position that lines up with the side's cut index."""
        pairs = zip(position.free, self._indices(position.free, cuts), strict=True)
        own: dict[Expr, Expr] = {old: new if old is cuts[side] else position_in_whole(new) for old, new in pairs}
        return replace([position], own)[position]

    def _seek(self, table: Tensor, positions: list[Expr], side: Side, nest: Nest) -> Read:
        """A few elements of a sharded table: the device that has each one gives it, and the others a zero."""
        place = place_on(side, table) or 0
        piece = table.axes[place]
        assert isinstance(piece, Piece)
        positions[place] = at = apply("sub", positions[place], start_of(piece))
        is_here = apply("and", apply("ge", at, Const(0)), apply("lt", at, Const(piece.size)))
        zero = Const(-0.0 if table.dtype.is_float else 0)  # the one that leaves both zeros as they are
        indices = free_in(positions)
        part, found = (
            Tensor(self._names.fresh(f"{table.name}_{word}"), table.dtype.widened, tuple(each.axis for each in indices))
            for word in ("part", "found")
        )
        self._define(part.name, part, indices, apply("where", is_here, Read(table, tuple(positions)), zero), nest.span)
        reason = f"'{nest.writes[0].name}' looks up '{table.name}' along '{piece.whole.name}', which is sharded"
        self._steps.append(Collective(found, part, side, reason, nest.span))
        return Read(found, indices)

    def _fetch(self, tensor: Tensor, side: Side, place: int | None, reader: str, span: Span | None) -> Tensor:
        """An all-gather, or an all-to-all that cuts another axis instead."""
        if (tensor, side, place) not in self._fetched:
            name = self._names.fresh(f"{tensor.name}_{'all' if place is None else 'recut'}")
            fetched = self._fetched[tensor, side, place] = dataclasses.replace(
                self._pieces.recut(tensor, side, place), name=name
            )
            cut = whole_axis(tensor.axes[place_on(side, tensor) or 0])
            need = "all of that axis" if place is None else f"it sharded along '{tensor.axes[place].name}'"
            reason = f"'{tensor.name}' is sharded along '{cut.name}', and {reader} needs {need}"
            self._homes[fetched] = self._homes[tensor]
            self._homes[tensor].append(Collective(fetched, tensor, side, reason, span))
        return self._fetched[tensor, side, place]

    def _define(self, name: str, tensor: Tensor, indices: tuple[Index, ...], body: Expr, span: Span | None) -> None:
        self._steps.append(Nest(name, (Definition(tensor, indices, body, span),)))

    def _declare(self, whole: Tensor, tensor: Tensor) -> None:
        self._local[whole], self._homes[tensor] = tensor, self._steps

    def _as_placed(self, tensor: Tensor) -> Tensor:
        for side, place in self._placement.places[tensor].items():
            tensor = self._pieces.recut(tensor, side, place)
        return tensor

    def _indices(self, indices: Iterable[Index], cuts: Cuts) -> tuple[Index, ...]:
        own = {index: Index(self._pieces.of(index.axis, side), 0) for side, index in cuts.items()}
        return tuple(own.get(index, index) for index in indices)


def _is_sum(body: Expr) -> bool:
    return isinstance(body, Reduce | Dot) and combiner_of(body).name == "add"


def _is_worth_seeking(read: Read) -> bool:
    """An all-reduce sends twice what an all-gather of as many elements does."""
    return read.dtype is not DType.BOOL and 2 * positions_in(read.free) < math.prod(read.tensor.shape)
