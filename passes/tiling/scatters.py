"""Tiles a scatter: one loop stores the base, and when that has ended, another combines the updates into it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from ...ir.expr import Expr, Index
from ...ir.graph import Definition, Nest
from ...ir.schedule import Combine, Control, Controller, Kernel, Stage, Store
from ...ir.types import Tensor

# Tiles an ordinary nest, given tiles that it must use, and names that it must not.
TileNest = Callable[[Nest, Mapping[str, int], tuple[str, ...]], Kernel]


def tile_scatter(nest: Nest, tile_nest: TileNest) -> Kernel:
    scatter, (base,) = nest.scatter, nest.definitions
    assert scatter
    start = tile_nest(Nest(nest.name, nest.definitions), {}, ())

    # The updates and their positions are computed as if they were results; then one stage replaces their stores.
    axes = tuple(index.axis for index in scatter.indices)
    computed = {position: "position" for position in scatter.positions if not isinstance(position, Index)}
    tensors = {
        expr: Tensor(f"{name}_{number}", expr.dtype, axes)
        for number, (expr, name) in enumerate((computed | {scatter.value: "update"}).items())
    }
    operands = tuple(Definition(tensor, scatter.indices, expr, base.span) for expr, tensor in tensors.items())

    # Row-major order survives tiling only if the looped axes outside the last go one position at a time.
    looped = [index for index in scatter.indices if index not in scatter.positions]
    fixed = {index.axis.name: 1 for index in looped[:-1]} if scatter.op == "replace" else {}
    taken = (*(ref.name for ref in start.buffers), *(stage.name for stage in start.stages))
    loop = tile_nest(Nest(nest.name, operands), fixed, taken).top

    tiles: dict[Tensor, Expr] = {store.tensor: store.value for store in loop.stores}
    positions = tuple(tiles[tensors[each]] if each in computed else each for each in scatter.positions)
    combine = Combine(base.tensor, scatter.indices, tiles[tensors[scatter.value]], scatter.op, positions)
    stores = [child for child in loop.body if isinstance(child, Stage) and isinstance(child.statements[0], Store)]
    stage = dataclasses.replace(stores[0], name=f"scatter_{base.tensor.name}", statements=(combine,))
    loop = dataclasses.replace(
        loop,
        control=Control.SEQUENTIAL,
        ranges=tuple(sorted(loop.ranges, key=lambda each: scatter.indices.index(each.index))),
        body=(*(child for child in loop.body if child not in stores), stage),
    )
    return dataclasses.replace(start, top=Controller(Control.SEQUENTIAL, (), (), (), (start.top, loop)))
