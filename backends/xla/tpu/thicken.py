"""Many rows at a time, for a kernel whose tiles are single rows.

`tile` gives a kernel without products one row of its arrays at a time if the rows are long, which suits a GPU's thread
block. On a TPU that would fill an eighth of each register, and no DMA can cut one row out of a block.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ....ir.capacity import buffer_bytes, overflow
from ....ir.schedule import Controller, Kernel
from ....ir.types import Axis
from ..targets import TPU
from .plan import Plan
from .transfers import Unsupported

_HEIGHTS = (256, 128, 64, 32, 16, 8)


def thickened(kernel: Kernel, fixed: Collection[str]) -> Kernel:
    """The kernel with the highest tile that is within budget, or else the lowest that works, or else as it is.

    A schedule means the same at any tile size, so nothing else has to change.
    """
    rows = _rows(kernel)
    if rows is None or rows.name in fixed:
        return kernel
    options = [each for height in _HEIGHTS if _works(each := _with_tile(kernel, rows, min(height, rows.size)))]
    budget_bytes = TPU.local.capacity_bytes * TPU.local.planned_share
    small = [each for each in options if sum(buffer_bytes(each).values()) <= budget_bytes]
    return (small or options[::-1] or [kernel])[0]


def _rows(kernel: Kernel) -> Axis | None:
    """The last axis but one of the largest array, if the kernel takes just a row of everything."""
    try:
        plan = Plan(kernel)
    except Unsupported:
        return None
    largest = max(plan.transfers, key=lambda each: each.tensor.size_bytes)
    if any(len(each.sides) > 1 for each in plan.transfers) or not largest.sides:
        return None
    thin = [index for index in largest.place.free if index in largest.cuts and index not in largest.sides]
    parts = {each.part for controller in kernel.controllers for each in controller.ranges}
    return thin[-1].axis if thin and thin[-1] not in parts else None


def _works(kernel: Kernel) -> bool:
    try:
        Plan(kernel)
    except Unsupported:
        return False
    return overflow(kernel, TPU) is None


def _with_tile(kernel: Kernel, axis: Axis, tile: int) -> Kernel:
    def resized(controller: Controller) -> Controller:
        ranges = (
            dataclasses.replace(each, tile=tile) if each.index.axis == axis else each for each in controller.ranges
        )
        return dataclasses.replace(controller, ranges=tuple(ranges))

    return kernel.rebuilt(resized)
