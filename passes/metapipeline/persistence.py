"""Makes a grid persistent, so that a unit's loader fetches the next iteration's tiles while the last one finishes.

before:  parallel head, seq by 128                              a block for each iteration, which starts with no tiles
after:   grid persistent, pair seq;  parallel head, seq by 128  a block for each unit, which takes iterations in turn
The work is then dealt out in advance, so it must be even. Under a mask it grows along an index, and a tile from each
end of that index make an even pair.
"""

from __future__ import annotations

import dataclasses

from ...ir.analysis.tile_shapes import shapes_of
from ...ir.decisions import Decision, on_order
from ...ir.schedule import Control, Kernel, coupled_by
from ...ir.target import Target
from ...ir.walk import refs_in

_LEAST_OCCUPANCY = 0.9  # of the units, when pairs are dealt out


def persistent(kernel: Kernel, target: Target) -> tuple[Kernel, list[Decision]]:
    top, grid, units = kernel.top, kernel.grid, target.parallel_units
    is_open = top.control is Control.PARALLEL and not (grid.paired or grid.coarsening > 1 or grid.is_library)
    shapes = shapes_of(kernel, target) if is_open and top.trips > units else None
    # With one worker for all the rows, several blocks fit a unit, and the hardware overlaps those.
    if not (
        shapes and any(each.is_ahead for each in shapes.bulk_loads.values()) and shapes.row_workers(shapes.values) > 1
    ):
        return kernel, []

    def refused(why: str) -> tuple[Kernel, list[Decision]]:
        choice, reason = "each tile has a block of its own", "the hardware then evens the work out"
        return kernel, [on_order(kernel.name, choice, reason, ("a persistent grid", why))]

    if refs_in(kernel.skipping_bounds):
        return refused("how much work a tile has is known only at run time")
    coupled = [each for each in top.ranges if each.index in coupled_by(kernel.skipping_bounds) and each.trips > 1]
    paired = coupled[-1].index if coupled else None
    decisions = [on_order(kernel.name, "the grid is persistent", "a unit's loader then runs on into its next tile")]
    if coupled:
        pairs = top.trips // coupled[-1].trips * -(-coupled[-1].trips // 2)
        if (occupancy := pairs / (units * -(-pairs // units))) < _LEAST_OCCUPANCY:
            return refused(f"its {pairs} pairs of tiles would keep {occupancy:.0%} of the units busy")
        decisions.append(
            on_order(kernel.name, f"a tile from each end of '{paired}' go together", "that evens the work out")
        )
    grid = dataclasses.replace(kernel.grid, is_persistent=True, paired=paired, is_reversed=False)
    return dataclasses.replace(kernel, grid=grid), decisions
