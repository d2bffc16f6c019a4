"""Tiles a scatter: one loop stores the base, unless that is in place, and then another combines the updates into it.

Where the memory can combine updates itself, the second loop is parallel, and its updates arrive in any order:

before:  nest y:        y = old;                 scatter replace y[at[n], c] = x[n, c]
after:   nest y_last:   y_last = -1;             scatter max y_last[at[n]] = n
         nest y_start:  y_start = old
         nest y:        overwrite y = y_start;   scatter replace y[where(y_last[at[n]] == n, at[n], -1), c] = x[n, c]

The base is then stored by an earlier kernel, since nothing else makes all blocks wait. Only `replace` depends on the
order, so each of its updates first finds out whether it is the last for its place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from ...ir.analysis.limits import is_atomic
from ...ir.expr import Const, Expr, Index, Read, apply, free_in, indices_of
from ...ir.graph import Definition, Nest, Scatter
from ...ir.packing import pack
from ...ir.schedule import Control, Controller, Kernel
from ...ir.target import Target
from ...ir.types import DType, Names, Tensor

# Tiles the updates of a scatter or an ordinary nest, given tiles that it must use, and names that it must not.
TileNest = Callable[[Nest, Mapping[str, int], tuple[str, ...]], Kernel]


def tile_scatter(nest: Nest, target: Target, tile_nest: TileNest) -> Kernel:
    scatter = nest.scatter
    assert scatter
    # Row-major order survives tiling only if the looped axes outside the last go one position at a time.
    looped = [index for index in scatter.indices if index not in scatter.positions]
    fixed = {index.axis.name: 1 for index in looped[:-1]} if scatter.op == "replace" else {}
    if scatter.overwrites:
        return tile_nest(nest, {} if is_atomic(nest, target) else fixed, ())
    start = tile_nest(Nest(nest.name, nest.definitions[-1:]), {}, ())
    updates = tile_nest(nest, fixed, (*(ref.name for ref in start.buffers), *(stage.name for stage in start.stages)))
    return dataclasses.replace(updates, top=Controller(Control.SEQUENTIAL, (), (), (), (start.top, updates.top)))


def in_any_order(nest: Nest, names: Names, nest_names: Names) -> Iterator[Nest]:
    """The last of these writes what the nest did."""
    assert nest.scatter
    scatter, (*locals_, start) = nest.scatter, nest.definitions
    looped = [index for index in scatter.indices if index not in scatter.positions]
    if scatter.op == "replace" and looped:
        race, scatter = _race(start.tensor, scatter, looped, names.fresh(f"{start.tensor.name}_last"))
        yield from in_any_order(dataclasses.replace(race, name=nest_names.fresh(race.name)), names, nest_names)
    if not (base := scatter.overwrites):
        base = dataclasses.replace(start.tensor, name=names.fresh(f"{start.tensor.name}_start"))
        yield Nest(nest_names.fresh(f"{nest.name}_start"), (dataclasses.replace(start, tensor=base),))
        start = dataclasses.replace(start, body=Read(base, start.indices))
    indices = (*looped, *(index for index in scatter.indices if index not in looped))  # as they lie in the array
    yield Nest(nest.name, (*locals_, start), dataclasses.replace(scatter, indices=indices, overwrites=base))


def _race(tensor: Tensor, scatter: Scatter, looped: list[Index], name: str) -> tuple[Nest, Scatter]:
    """The nest that finds the last update for each place, and the scatter without the others."""
    computed: list[Expr] = [each for each in scatter.positions if not isinstance(each, Index)]
    computed = computed or [scatter.positions[0]]
    needed = free_in(computed)
    places = [place for place, each in enumerate(scatter.positions) if each in (*computed, *needed)]
    last = Tensor(name, DType.I32, tuple(tensor.axes[place] for place in places))
    positions, order = tuple(scatter.positions[place] for place in places), pack(looped)
    indices = tuple(index for index in scatter.indices if index in (*looped, *needed))
    race = Nest(name, (Definition(last, indices_of(last.axes), Const(-1)),), Scatter("max", indices, positions, order))
    kept = apply("where", apply("eq", Read(last, positions), order), computed[0], Const(-1))
    first = scatter.positions.index(computed[0])
    return race, dataclasses.replace(
        scatter, positions=(*scatter.positions[:first], kept, *scatter.positions[first + 1 :])
    )
