"""What the passes expect a choice to cost. They all ask `model_for`, and reports give its `predicted_seconds`."""

from __future__ import annotations

import dataclasses

from ...ir.analysis.counts import runs_of
from ...ir.analysis.limits import beyond_limits
from ...ir.analysis.products import lone_product
from ...ir.program import Launch
from ...ir.schedule import Kernel
from ...ir.target import Target
from ...ir.types import Axis
from ...ir.walk import postorder
from .block_time import BlockModel
from .kernel_time import MODEL_ERROR, Model
from .library_time import library_seconds

__all__ = ["MODEL_ERROR", "model_for", "predicted_seconds", "tiles_in"]


def model_for(kernel: Kernel, target: Target, may_deepen: bool = False) -> Model:
    return BlockModel(kernel, target, may_deepen) if target.timings else Model(kernel, target)


def predicted_seconds(launch: Launch, target: Target, falls_back: bool = False) -> float:
    """Of one call, without the host's share of its launch. A `while` inside it counts for one trip."""
    nests = [(step, times) for step, times in runs_of([launch]) if isinstance(step, Kernel)]
    starts_saved = (len(nests) - 1) * target.timings.start_seconds if target.timings else 0
    return sum(times * _seconds(nest, target, falls_back) for nest, times in nests) - starts_saved


def _seconds(kernel: Kernel, target: Target, falls_back: bool) -> float:
    if kernel.grid.is_library and (product := lone_product(kernel)):
        return library_seconds(product, target)
    if target.timings and (falls_back or beyond_limits(kernel, target)):
        # Each stage of each trip is a launch, on the whole device.
        alone = dataclasses.replace(target, parallel_units=1, trip_seconds=target.launch_seconds * len(kernel.stages))
        return Model(kernel, alone).seconds(tiles_in(kernel))
    return model_for(kernel, target).seconds(tiles_in(kernel))


def tiles_in(kernel: Kernel) -> dict[Axis, int]:
    values = postorder([*(value for stage in kernel.stages for value in stage.values), *kernel.buffers])
    whole = {
        index.axis: max(index.axis.size, 1) for node in values for index in (*node.free, *getattr(node, "over", ()))
    }
    return whole | {each.index.axis: max(each.extent, 1) for loop in kernel.controllers for each in loop.ranges}
