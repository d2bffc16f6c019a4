"""Tiles a scatter: one loop stores the base, unless that is in place, and then another combines the updates into it.

Where the memory can combine updates itself, the second loop is parallel, and its updates arrive in any order:

before:  nest y:        y = old;                 scatter replace y[at[n], c] = x[n, c]
after:   nest y_last:   y_last = -1;             scatter max y_last[at[n]] = n
         nest y_start:  y_start = old
         nest y:        overwrite y = y_start;   scatter replace y[where(y_last[at[n]] == n, at[n], -1), c] = x[n, c]

The base is then stored by an earlier kernel, since nothing else makes all blocks wait. Only `replace` depends on the
order, so each of its updates first finds out whether it is the last for its place.

A sum that may be long has to see what it adds to, which takes time. So a *census* of a sample of the positions may go
first, and then only the updates of crowded places need to.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

from ...ir.analysis.limits import is_atomic
from ...ir.analysis.summation import FEW_TERMS, is_long_sum
from ...ir.analysis.transfers import scatter_store
from ...ir.decisions import Decision, on_order, times_as_long
from ...ir.expr import Const, Expr, Index, Read, apply, free_in, indices_of, positions_in
from ...ir.graph import Definition, Nest, Scatter
from ...ir.packing import pack
from ...ir.schedule import Control, Controller, Kernel
from ...ir.target import Target
from ...ir.types import DType, Names, Tensor
from .estimates import NOTHING, Estimate, estimate

# Tiles the updates of a scatter or an ordinary nest, given tiles that it must use, and names that it must not.
TileNest = Callable[[Nest, Mapping[str, int], tuple[str, ...]], Kernel]

_SAMPLED = 16  # a census counts one update in so many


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


def counted_if_faster(nest: Nest, target: Target, names: Names, nest_names: Names) -> tuple[list[Nest], list[Decision]]:
    """For the last nest that `in_any_order` gives. Any gain will do: the model prices a census as if it counted all."""
    if not (counted := _with_census(nest, names, nest_names)):
        return [nest], []
    plain, informed = (
        estimate(nest, target),
        sum((estimate(each, target) for each in counted), start=NOTHING),
    )
    if not informed.beats(plain):
        return [nest], []
    why = f"waiting for every sum would take {times_as_long(plain.seconds, informed.seconds)}"
    return counted, [on_order(nest.name, "a census finds the crowded places first", why)]


def atomic_estimate(nest: Nest, target: Target) -> Estimate:
    """Of all the kernels that a scatter becomes, if the memory combines its updates."""
    *start, updates = in_any_order(nest, Names(), Names())
    counted, _ = counted_if_faster(updates, target, Names(), Names())
    return sum((estimate(each, target) for each in (*start, *counted)), start=NOTHING)


def _with_census(nest: Nest, names: Names, nest_names: Names) -> list[Nest] | None:
    """None unless most places would get few terms, at random positions."""
    assert nest.scatter
    scatter, (*locals_, start) = nest.scatter, nest.definitions
    looped = [index for index in scatter.indices if index not in scatter.positions]
    if not is_long_sum(scatter_store(nest)) or all(isinstance(each, Index) for each in scatter.positions):
        return None
    counts, positions, indices, first = _by_place(
        start.tensor, scatter, looped, names.fresh(f"{start.tensor.name}_terms")
    )
    if 2 * positions_in(indices) > FEW_TERMS * math.prod(counts.shape):
        return None
    is_drawn = apply("eq", apply("and", apply("mix", pack(looped)), Const(_SAMPLED - 1)), Const(0))
    drawn = _replaced(positions, first, apply("where", is_drawn, first, Const(-1)))
    zeros = Definition(counts, indices_of(counts.axes), Const(0), start.span)
    census = Nest(nest_names.fresh(counts.name), (*locals_, zeros), Scatter("add", indices, drawn, Const(_SAMPLED)))
    told = _replaced(scatter.positions, first, apply("among", first, Read(counts, positions)))
    informed = dataclasses.replace(nest, scatter=dataclasses.replace(scatter, positions=told))
    return [*in_any_order(census, names, nest_names), informed]


def _by_place(
    tensor: Tensor, scatter: Scatter, looped: list[Index], name: str
) -> tuple[Tensor, tuple[Expr, ...], tuple[Index, ...], Expr]:
    """An i32 for each place, less the axes that only follow an index; its positions, their indices, and one of them."""
    computed: list[Expr] = [each for each in scatter.positions if not isinstance(each, Index)]
    computed = computed or [scatter.positions[0]]
    needed = free_in(computed)
    places = [place for place, each in enumerate(scatter.positions) if each in (*computed, *needed)]
    indices = tuple(index for index in scatter.indices if index in (*looped, *needed))
    numbers = Tensor(name, DType.I32, tuple(tensor.axes[place] for place in places))
    return numbers, tuple(scatter.positions[place] for place in places), indices, computed[0]


def _replaced(positions: tuple[Expr, ...], old: Expr, new: Expr) -> tuple[Expr, ...]:
    place = positions.index(old)
    return (*positions[:place], new, *positions[place + 1 :])


def _race(tensor: Tensor, scatter: Scatter, looped: list[Index], name: str) -> tuple[Nest, Scatter]:
    """The nest that finds the last update for each place, and the scatter without the others."""
    (last, positions, indices, first), order = _by_place(tensor, scatter, looped, name), pack(looped)
    race = Nest(name, (Definition(last, indices_of(last.axes), Const(-1)),), Scatter("max", indices, positions, order))
    kept = apply("where", apply("eq", Read(last, positions), order), first, Const(-1))
    return race, dataclasses.replace(scatter, positions=_replaced(scatter.positions, first, kept))
