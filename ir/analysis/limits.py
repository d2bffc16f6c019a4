"""Whether a kernel is within the `Limits` of a target's generated code. `fuse` asks, and so does the back end."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..errors import Refusal, Unsupported
from ..expr import Apply, Dot, Index, Reduce
from ..schedule import Combine, Controller, Kernel, Stage, Store, extents_under
from ..target import Limits, Target
from ..types import DType
from ..walk import postorder, reads_in
from .tile_shapes import TileShapes


def beyond_limits(kernel: Kernel, target: Target) -> Refusal | None:
    """Why the kernel would fall back, in the user's terms."""
    if target.limits is None:
        return None
    try:
        _check_contents(kernel, target.limits)
        for stage, around in ((node, around) for node, around in kernel.walk() if isinstance(node, Stage)):
            _check_stage(stage, around, target.limits)
        if target.limits.shares_rows:
            _check_rows(TileShapes(kernel, target))
    except Unsupported as reason:
        return Refusal(str(reason))
    return None


def _check_contents(kernel: Kernel, limits: Limits) -> None:
    tensors = (*kernel.reads, *kernel.writes)
    if any(0 in each.shape for each in tensors) or any(each.trips == 0 for each in kernel.controllers):
        raise Unsupported("it has an empty axis")
    for scatter in (store for store in kernel.top.stores if isinstance(store, Combine)):
        if not limits.replaces_slices:
            raise Unsupported("it scatters")
        if not scatter.is_slice or scatter.op != "replace":
            raise Unsupported("it scatters, and not just by replacing a slice")
        if not kernel.overwrites:
            raise Unsupported("it scatters into a copy")
    nodes = postorder(value for stage in kernel.stages for value in stage.values)
    operations = {node.op for node in nodes if isinstance(node, Apply) and node.dtype is DType.F32}
    types = {*(each.dtype for each in tensors), *(ref.stored for ref in kernel.buffers)}
    for dtype in (each for each in limits.lacking_types if each in types or f"round_{each}" in operations):
        raise Unsupported(f"the device has no {dtype}")
    if not (limits.has_float_remainders or operations.isdisjoint(("mod", "floordiv"))):
        raise Unsupported("it takes `%` or `//` of floats")


def _check_stage(stage: Stage, around: tuple[Controller, ...], limits: Limits) -> None:
    extents = extents_under(around)

    def sides(indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(index for index in dict.fromkeys(indices) if extents.get(index, index.axis.size) > 1)

    for node in postorder([*stage.values, *stage.produces]):
        if len(sides(node.free)) > 2:
            raise Unsupported("it has a tile of more than two dimensions")
        if isinstance(node, Reduce) and sides(node.over) and node.combiner.name not in limits.combiners:
            raise Unsupported(f"it reduces a tile by '{node.combiner.name}', not by {', '.join(limits.combiners)}")
        is_matrix_product = isinstance(node, Dot) and len(sides((*node.free, *node.over))) > 2
        if isinstance(node, Dot) and is_matrix_product and node.precision not in limits.product_types:
            raise Unsupported(f"the matrix engine does not multiply {node.precision} at full precision")
    places = [*reads_in(stage.values), *(each.place for each in stage.statements if isinstance(each, Store))]
    for place in () if limits.gathers else places:
        pairs = [(arg, size) for arg, size in zip(place.args, place.tensor.shape, strict=True) if sides(arg.free)]
        if pairs != [(index, index.axis.size) for index in sides(place.free)]:
            raise Unsupported(f"it gathers from '{place.tensor.name}', and the copy engine moves only whole tiles")
        if not pairs and math.prod(place.tensor.shape) > limits.most_scalars:
            raise Unsupported(f"it takes more than {limits.most_scalars:,} numbers one at a time")


def _check_rows(shapes: TileShapes) -> None:
    for dot in shapes.products:
        depth = shapes.wide(dot.over)
        if len(depth) != 1 or any(len(shapes.span(arg)) != 2 or depth[0] not in arg.free for arg in dot.args):
            raise Unsupported("a product is not one matrix by another")
        shapes.apart(shapes.operands(dot)[1], shapes.kernel)
    states = (state for loop in shapes.kernel.controllers for state in loop.produces)
    for ref in (*states, *(each.ref for each in shapes.transfers if each.is_store)):
        shapes.require_rows(shapes.span(ref), shapes.rows)
