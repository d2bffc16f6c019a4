"""Chooses the order in which a grid's tiles run, and how many of them each unit takes.

before:  parallel m by 128, n by 256                          the blocks that run together load one row of tiles
after:   grid swizzle 8;  parallel m by 128, n by 256         they cover a square, whose operands stay in the cache
Always legal: the iterations of a `parallel` controller are independent.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from ...ir.analysis.tile_shapes import TileShapes, shapes_of
from ...ir.decisions import Decision, on_order
from ...ir.expr import Const
from ...ir.program import Program, map_kernels
from ...ir.schedule import Control, Grid, Kernel, coupled_by
from ...ir.target import Ordering, Target

REVERSAL = "the last tiles start first", "under a mask they tend to have the most work"
_LEAST_BLOCKS_A_UNIT = 2  # so that one can compute while another waits for memory


def with_ordered_grids(program: Program, target: Target) -> Program:
    if (ordering := target.ordering) is None:
        return program

    def ordered(kernel: Kernel) -> tuple[Kernel, list[Decision]]:
        is_listed = any(each.listed for each in kernel.top.ranges)
        shapes = (
            shapes_of(kernel, target)
            if kernel.top.control is Control.PARALLEL and kernel.grid == Grid() and not is_listed
            else None
        )
        steps = list(_refinements(shapes, ordering)) if shapes else []
        grid = steps[-1][0] if steps else kernel.grid
        return dataclasses.replace(kernel, grid=grid), [on_order(kernel.name, choice, why) for _, choice, why in steps]

    return dataclasses.replace(map_kernels(program, ordered), version=2)


def _refinements(shapes: TileShapes, ordering: Ordering) -> Iterator[tuple[Grid, str, str]]:
    """The grid after each choice, with that choice and its reason."""
    kernel, grid = shapes.kernel, Grid()
    visits = [each.visited for loop in kernel.controllers for each in loop.ranges if each.visited]
    do_shrink = all(coupled_by([each.start]) and isinstance(each.stop, Const) for each in visits)
    if not do_shrink and kernel.top.trips > 1:
        grid = dataclasses.replace(grid, is_reversed=True)
        yield grid, *REVERSAL

    varying = [each.index for each in kernel.top.ranges if each.trips > 1][-2:]
    shared = [index for index in varying if any(index not in ref.indices for ref in shapes.bulk_loads)]
    if len(shared) == 2 and kernel.top.trips > shapes.target.parallel_units:  # or else all tiles run together anyway
        grid = dataclasses.replace(grid, swizzle=ordering.swizzle)
        reason = f"tiles share operands along both '{varying[0]}' and '{varying[1]}', and a band's stay in the cache"
        yield grid, f"tiles run in bands of {grid.swizzle}", reason

    spare = kernel.top.trips // (_LEAST_BLOCKS_A_UNIT * shapes.target.parallel_units)
    if shapes.invariant_stages and spare > 1:
        grid = dataclasses.replace(grid, coarsening=min(spare, ordering.most_coarsening))
        yield grid, f"a unit takes {grid.coarsening} tiles", "it then does the work that they have in common once"

    # A short kernel is bound by latency. A long one already fills the bus, and measures a tenth slower with this.
    sizes = (
        each.ref.stored.size_bytes * math.prod(map(shapes.tiles.__getitem__, each.dims))
        for each in shapes.varying_loads
    )
    is_short = grid.coarsening > 1 and 0 < sum(sizes) * kernel.top.trips <= ordering.cache_bytes
    if is_short or any(map(shapes.stalling_loads, kernel.controllers)):
        grid = dataclasses.replace(grid, prefetches=True)
        yield grid, "it prefetches each next tile", "it would have nothing in flight while it computes"
