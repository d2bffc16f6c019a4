"""Lists the tiles in which a mask from data may hold, so that a loop takes only those.

before:  sequential kv by 128:                                     ... where(doc[seq] == doc[kv], score, -inf) ...
after:   kinds[I, J] = 2 if the mask must hold, 1 if it may, else 0;   order[I, t] = ranked(kinds[I, J], t over J)
         sequential kv by 128 from order[seq] count counts:        ... where(edge(doc[seq] == doc[kv]), ...

`summaries.py` derives the kinds. Sorted by them, a row has its interior first, and the tiles that never run last.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.errors import Span
from ...ir.expr import Const, Expr, Index, Ranked, Read, apply, reduce
from ...ir.graph import Definition, Nest
from ...ir.schedule import Range, TileList
from ...ir.types import DType, Tensor
from ..tape import Tape
from .summaries import Summary

_NEVER, _EDGE, _INTERIOR = Const(0), Const(1), Const(2)


class TileLister:
    """Adds the nests that make a kernel's lists to the tape."""

    def __init__(self, tape: Tape, name: str, span: Span | None) -> None:
        self._tape, self._name, self._span = tape, name, span

    def of_sweep(self, mask: Expr, cut: Range, outer: Sequence[Range], least: int) -> TileList:
        """At `least` so many tiles run."""
        per = [each for each in outer if each.index in mask.free]
        tiles = {each.index: self._index(f"{each.index.axis.name}_tiles", each.trips) for each in (*per, cut)}
        *rows, number = order = list(tiles.values())

        def keep(values: Sequence[Expr]) -> list[Expr]:
            return self._tape.patterns(f"{self._name}_summary", values, order, self._span)

        summary = Summary([*per, cut], tiles, self._tape, keep)
        must, may = map(summary.by_tile, summary.of(mask, cut.index))
        if cut.is_ragged:  # the last tile needs a mask of its own, and so comes last among those that run
            must = apply("and", must, apply("lt", number, Const(cut.trips - 1)))
        kinds = Read(
            self._stored("kinds", order, apply("where", must, _INTERIOR, apply("where", may, _EDGE, _NEVER))), (*order,)
        )
        which, turn = self._index("count", 2), self._index("turn", cut.trips)
        count = reduce("add", (number,), apply("to_i32", apply("gt", kinds, which)))
        counts = self._stored("counts", [*rows, which], apply("max", count, apply("sub", Const(least), which)))
        numbers = self._stored("order", [*rows, turn], Ranked((number,), (kinds, turn)))
        return TileList(tuple(each.index for each in per), numbers, counts)

    def longest_first(self, sweep: TileList, along: Index) -> TileList:
        """For the range of the grid along which the sweep's work varies."""
        assert sweep.counts
        rows = [Index(axis, 0) for axis in sweep.counts.axes[:-1]]
        own = rows[sweep.per.index(along)]
        work: Expr = Read(sweep.counts, (*rows, Const(0)))
        if others := tuple(each for each in rows if each is not own):
            work = Read(self._stored("work", [own], reduce("add", others, work)), (own,))
        return TileList(
            (), self._stored("turns", [turn := self._index("turn", own.axis.size)], Ranked((own,), (work, turn)))
        )

    def _index(self, name: str, size: int) -> Index:
        return Index(self._tape.axis(name, size), 0)

    def _stored(self, name: str, indices: Sequence[Index], body: Expr) -> Tensor:
        tensor = self._tape.tensor(f"{self._name}_{name}", DType.I32, (each.axis for each in indices))
        self._tape.steps.append(Nest(tensor.name, (Definition(tensor, tuple(indices), body, self._span),)))
        return tensor
