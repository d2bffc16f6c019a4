"""Large tiles for `lax` loops on an accelerator, where every trip is a launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ....ir.analysis.capacity import buffer_bytes
from ....ir.expr import Index
from ....ir.schedule import Combine, Controller, Kernel, coupled_by

_BUDGET_BYTES = 2**30
_WIDEST_SKIPPING_TILE = 512


def widened(kernel: Kernel, fixed: Collection[str]) -> Kernel:
    """Doubles the tiles of all axes but the `fixed` ones in turn, as far as the budget goes.

    A schedule means the same at any tile size, so nothing else has to change.
    Only a split sweep's parts, tiles that are listed, and the order of a scatter that replaces, must stay as they are.
    """
    growing = dict.fromkeys(each.index for controller in kernel.controllers for each in controller.ranges)
    replaces = (each for each in kernel.top.stores if isinstance(each, Combine) and each.op == "replace")
    ordered = [index for each in replaces for index in [i for i in each.indices if i not in each.positions][:-1]]
    ordered += [each.part for controller in kernel.controllers for each in controller.ranges if each.part]
    listed = (each for controller in kernel.controllers for each in controller.ranges if each.listed)
    ordered += [*(each.index for each in listed), *(index for each in kernel.lists for index in each.per)]
    growing = dict.fromkeys(index for index in growing if index.axis.name not in fixed and index not in ordered)
    while growing:
        for index in list(growing):
            doubled = _doubled(kernel, index)
            if _is_wide_enough(kernel, index) or sum(buffer_bytes(doubled).values()) > _BUDGET_BYTES:
                del growing[index]
            else:
                kernel = doubled
    return kernel


def _is_wide_enough(kernel: Kernel, index: Index) -> bool:
    """Whole; or, where tiles are skipped, as wide as still lets most of them go."""
    ranges = [each for controller in kernel.controllers for each in controller.ranges]
    skipping = {each.index for each in ranges if each.visited}
    skipping |= coupled_by(end for each in ranges for end in each.skipping_bounds)
    widest = _WIDEST_SKIPPING_TILE if index in skipping else index.axis.size
    return all(each.trips <= 1 or each.tile >= widest for each in ranges if each.index is index)


def _doubled(kernel: Kernel, index: Index) -> Kernel:
    def double(controller: Controller) -> Controller:
        ranges = tuple(
            dataclasses.replace(each, tile=min(2 * each.tile, max(index.axis.size, 1))) if each.index is index else each
            for each in controller.ranges
        )
        return dataclasses.replace(controller, ranges=ranges)

    return kernel.rebuilt(double)
