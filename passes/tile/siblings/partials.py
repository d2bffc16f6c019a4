"""The loops of a nest that has partial sums. One that needs no sweep of its own *rides* in that of another result."""

from __future__ import annotations

from dataclasses import dataclass, field

from ....ir.expr import Dot, Expr, Index, Read, Reduce, Ref
from ....ir.graph import Definition, Nest
from ....ir.schedule import Assign, Combine, Control, Engine, Store, Update, engine_for
from ....ir.types import Tensor
from ....ir.walk import with_args
from ...algebra.fold import Fold
from ..loops import Block, LoopBuilder


@dataclass(frozen=True, eq=False)
class Partial(Definition):
    """A sum to which each cell of a `grid` adds its part. It starts as `base`.

    The first of its `indices` tell apart the parts that meet, and the last are the tensor's. The grid's last index is
    the tiles' rows: a body that sums over that covers only the cell's own tile.
    """

    base: Tensor = field(kw_only=True)
    grid: tuple[Index, ...] = field(kw_only=True)
    has_sweep: bool = field(kw_only=True)  # whether it sums over more than the grid


def partials_in(nest: Nest) -> list[Partial]:
    return [each for each in nest.definitions if isinstance(each, Partial)]


class PartialLoopBuilder(LoopBuilder):
    _riders: list[Partial]  # that have no place yet

    def all_results(self) -> None:
        results = self._formulas.results
        self._riders = [each for each in results if isinstance(each, Partial) and not each.has_sweep]
        self._results(self.grid, [each for each in results if each not in self._riders])
        while self._riders:
            self._add_riders(loop := Block(Control.SEQUENTIAL, self._unlooped(self._riders[0]), self.grid))
            self.grid.body.append(loop)

    def _grid_indices(self) -> tuple[Index, ...]:
        return tuple(filter(self._is_cut, partials_in(self._formulas.nest)[0].grid))

    def _step(self, loop: Block, fold: Fold) -> None:
        super()._step(loop, fold)
        if loop.outer is self.grid:
            self._add_riders(loop)

    def _stored(self, block: Block, result: Definition, value: Expr | None = None) -> Store:
        store = super()._stored(block, result, value)
        if not isinstance(result, Partial):
            return store
        return Combine(store.tensor, store.indices, store.value, "add", store.indices[-len(store.tensor.axes) :])

    def _unlooped(self, result: Definition) -> tuple[Index, ...]:
        return tuple(index for index in result.indices if self._is_cut(index) and index not in self.grid.indices)

    def _add_riders(self, loop: Block) -> None:
        """Those that need a loop over just these indices. Its last product is put off, to hide their stores."""
        riders = [each for each in self._riders if set(self._unlooped(each)) == set(loop.indices)]
        is_product = loop.body and isinstance(last := loop.body[-1], Update) and engine_for(last) is Engine.MATRIX
        postponed = [loop.body.pop()] if riders and is_product else []
        for each in riders:
            self._riders.remove(each)
            is_across = each.grid[-1] not in each.indices
            self._sweeps(loop, each.body.args if is_across else [each.body])
            postponed.append(self._stored(loop, each, self._across_rows(each.body, loop) if is_across else None))
        loop.body += postponed

    def _across_rows(self, node: Expr, loop: Block) -> Expr:
        """An operand of such a product that is computed gets a second buffer, in which the workers exchange it."""
        assert isinstance(node, Reduce | Dot)
        if not isinstance(total := self._reduction(node, loop), Dot):
            return total
        filled = (each for block in loop.chain for each in block.body if isinstance(each, Assign))
        loaded, operands = {each.target for each in filled if isinstance(each.value, Read)}, []
        for arg, ref in zip(node.args, total.args, strict=True):
            assert isinstance(ref, Ref)
            if ref not in loaded:
                ref = self._buffered(ref, ref.stored, self._place(arg, loop), f"{ref.name}_shared")
                self.exchanged.add(ref)
            operands.append(ref)
        return with_args(total, operands)
