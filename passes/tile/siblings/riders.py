"""The loops of a nest whose results are stored while it sums, so that one sweep serves them all."""

from __future__ import annotations

from dataclasses import dataclass, field

from ....ir.expr import Index
from ....ir.graph import Definition, Nest
from ...algebra.fold import Fold
from ..loops import Block, LoopBuilder


@dataclass(frozen=True, eq=False)
class Rider(Definition):
    """A result that is stored in the sweep `along` one of its indices. It needs nothing that this sweep finds."""

    along: Index = field(kw_only=True)


def riders_in(nest: Nest) -> list[Rider]:
    return [each for each in nest.definitions if isinstance(each, Rider)]


class RiderLoopBuilder(LoopBuilder):
    _waiting: list[Definition]

    def all_results(self) -> None:
        results = self._formulas.results
        self._waiting = [each for each in results if isinstance(each, Rider)]
        self._results(self.grid, [each for each in results if each not in self._waiting])
        self._results(self.grid, self._waiting)  # if the sums fit one tile, there was no sweep

    def _step(self, loop: Block, fold: Fold) -> None:
        super()._step(loop, fold)
        if loop.outer is self.grid and fold.over == (riders_in(self._formulas.nest)[0].along,):
            riders, self._waiting = self._waiting, []
            self._results(loop, riders)
