"""Builds the one nest that does the work of several siblings, and those that start and finish its crossing sums."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ....ir.analysis.crossing import summed_indices
from ....ir.expr import Const, Dot, Expr, Index, Read, Reduce
from ....ir.graph import Definition, Nest
from ....ir.types import DType, Names, Tensor
from ....ir.walk import rebuild_reduction
from ..packing.operands import without_dead
from .partials import Partial, partials_in


@dataclass(frozen=True)
class Merger:
    siblings: tuple[Nest, ...]
    nests: tuple[Nest, ...]  # that take their place
    main: Nest
    grid: tuple[Index, ...]

    @property
    def partials(self) -> list[Partial]:
        return partials_in(self.main)


def merged(
    siblings: Sequence[Nest], table: Tensor, grid: tuple[Index, ...], names: Names, nest_names: Names
) -> Merger | None:
    """None if something that comes from the `table` lacks an axis of the `grid`, and is no plain sum over it."""
    definitions = {each.tensor: each for nest in siblings for each in nest.definitions}.values()
    inner, outer = list[Definition](), list[Definition]()  # of the merged nest, and of the one that finishes
    paired, later = {table}, set[Tensor]()  # what comes from the table, and what from a crossing sum
    for each in definitions:
        is_own = all(index in each.indices or index.axis.size == 1 for index in grid)
        if not later.isdisjoint(each.reads):
            later.add(each.tensor)
            outer.append(each)
        elif is_own or paired.isdisjoint(each.reads):
            paired.update(() if paired.isdisjoint(each.reads) else [each.tensor])
            inner.append(each)
            outer += [] if each.stored else [each]
        elif partial := _partial(each, grid, names):
            later.add(each.tensor)
            inner.append(partial)
            if partial.tensor != each.tensor:
                outer.append(dataclasses.replace(each, body=Read(partial.tensor, each.indices)))
        else:
            return None
    main = without_dead(Nest(siblings[-1].name, tuple(inner)))
    if not (main.writes and all(map(_has_distinct_axes, main.definitions))):
        return None
    merger = Merger(tuple(siblings), (), main, grid)
    starts = (
        Definition(each.base, each.indices[-len(each.base.axes) :], Const(0.0), each.span) for each in merger.partials
    )
    finishes = (cone(each, outer) for each in outer if each.stored)
    before, after = (
        [Nest(nest_names.fresh(each[-1].tensor.name), each) for each in group]
        for group in ([(each,) for each in starts], finishes)
    )
    return dataclasses.replace(merger, nests=(*before, main, *after))


def _partial(total: Definition, grid: tuple[Index, ...], names: Names) -> Partial | None:
    """A cell sums over its rows, or else over what it sweeps. Every other index of the sum tells the parts apart."""
    over, body = summed_indices(total.body), total.body
    is_covered = all(index in (*over, *total.indices) or index.axis.size == 1 for index in grid)
    if not (is_covered and isinstance(body, Dot | Reduce) and body.dtype is DType.F32 and total.indices):
        return None
    kept = grid[-1:] if grid[-1] in over else tuple(index for index in over if index not in grid)
    if isinstance(body, Dot) and not (kept and body.precision.is_narrow):
        return None
    value: Expr = rebuild_reduction(body, kept, body.args) if kept else body.args[0]
    tensor, base = (
        Tensor(names.fresh(f"{total.tensor.name}_{end}"), DType.F32, total.tensor.axes) for end in ("sum", "start")
    )
    tensor = total.tensor if total.stored and total.tensor.dtype is DType.F32 else tensor
    indices = (*(index for index in over if index not in kept), *total.indices)
    return Partial(tensor, indices, value, total.span, base=base, grid=grid, has_sweep=not set(kept) <= set(grid))


def _has_distinct_axes(definition: Definition) -> bool:
    """Then each axis has one index throughout the nest, which the grid can bind."""
    axes = [index.axis for index in (*definition.indices, *summed_indices(definition.body))]
    return len(set(axes)) == len(axes)


def cone(result: Definition, definitions: Iterable[Definition]) -> tuple[Definition, ...]:
    """The result, with the local values that it needs."""
    return without_dead(Nest("", tuple(each for each in definitions if each is result or not each.stored))).definitions
