"""Whether a kernel is within the `Limits` of a target's generated code. `fuse` asks, and so does the back end."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..errors import Refusal, Unsupported
from ..expr import Apply, Dot, Index, Reduce, Scan, positions_in
from ..graph import Nest
from ..schedule import Combine, Control, Controller, Kernel, Stage, Store, extents_under
from ..target import Limits, Target
from ..types import LARGEST_SIZE, DType
from ..walk import postorder, reads_in
from .summation import MOST_DITHERED_TERMS, most_meeting, terms_of
from .tile_shapes import TileShapes
from .transfers import scatter_store
from .vectors import with_vectors_apart


def beyond_limits(kernel: Kernel, target: Target) -> Refusal | None:
    """Why the kernel would fall back, in the user's terms."""
    if target.limits is None:
        return None
    try:
        _check_contents(kernel, target.limits)
        for stage, around in ((node, around) for node, around in kernel.walk() if isinstance(node, Stage)):
            _check_stage(stage, around, target.limits)
        if target.limits.shares_rows:
            _check_rows(TileShapes(kernel, target), target.limits)
    except Unsupported as reason:
        return Refusal(str(reason))
    return None


def is_atomic(nest: Nest, target: Target) -> bool:
    """Whether it is a scatter whose updates can go straight to the memory, from all the units at once."""
    if not nest.scatter or not target.limits:
        return False
    store = scatter_store(nest)
    return not ((store.is_slice and store.op == "replace") or _atomic_refusal(store, target.limits))


def _atomic_refusal(scatter: Combine, limits: Limits, kernel: Kernel | None = None) -> str | None:
    if scatter.op != "replace" and scatter.tensor.dtype not in limits.atomic_types:
        return f"it scatters by '{scatter.op}' into {scatter.tensor.dtype}, which the memory cannot do itself"
    is_rounded = scatter.op in ("add", "mul") and scatter.tensor.dtype.is_float
    if is_rounded and not limits.reorders_floats and most_meeting(scatter, kernel) > 1:
        return "its updates would meet in any order"
    if terms_of(scatter, kernel) > MOST_DITHERED_TERMS:
        return f"it may add over {MOST_DITHERED_TERMS:,} terms to one element, too many for f32"
    return (
        None if scatter.op != "replace" or positions_in(scatter.indices) <= LARGEST_SIZE else "it has too many updates"
    )


def _check_contents(kernel: Kernel, limits: Limits) -> None:
    tensors = (*kernel.reads, *kernel.writes)
    if any(0 in each.shape for each in tensors) or any(each.trips == 0 for each in kernel.controllers):
        raise Unsupported("it has an empty axis")
    for scatter in (store for store in kernel.top.stores if isinstance(store, Combine)):
        if not limits.atomic_types:
            raise Unsupported("it scatters")
        is_slice = scatter.is_slice and scatter.op == "replace"
        if not is_slice and (refusal := _atomic_refusal(scatter, limits, kernel)):
            raise Unsupported(refusal)
        if not is_slice and kernel.top.control is not Control.PARALLEL:
            raise Unsupported("its schedule scatters in order")
        if scatter.tensor not in kernel.in_place:
            raise Unsupported("it scatters into a copy")
    if not limits.gathers and (kernel.lists or any(each.states and each.stores for each in kernel.controllers)):
        raise Unsupported("it takes its tiles from a list" if kernel.lists else "it stores while it carries a state")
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
        if isinstance(node, Reduce) and sides(node.over) and not limits.merges_lanes:
            _require_known(node, limits, "a tile")
        if isinstance(node, Scan) and sides([node.along]) and not limits.merges_lanes:
            raise Unsupported("it scans along a side of its tiles")
        is_matrix_product = isinstance(node, Dot) and len(sides((*node.free, *node.over))) > 2
        if isinstance(node, Dot) and is_matrix_product and not limits.multiplies(node):
            raise Unsupported(f"the matrix engine does not multiply {node.precision} at full precision")
    places = [*reads_in(stage.values), *(each.place for each in stage.statements if isinstance(each, Store))]
    for place in () if limits.gathers else places:
        pairs = [(arg, size) for arg, size in zip(place.args, place.tensor.shape, strict=True) if sides(arg.free)]
        if pairs != [(index, index.axis.size) for index in sides(place.free)]:
            raise Unsupported(f"it gathers from '{place.tensor.name}', and the copy engine moves only whole tiles")
        if not pairs and math.prod(place.tensor.shape) > limits.most_scalars:
            raise Unsupported(f"it takes more than {limits.most_scalars:,} numbers one at a time")


def _require_known(node: Reduce, limits: Limits, what: str) -> None:
    if not node.combiner.is_predefined or node.combiner.name not in limits.combiners:
        raise Unsupported(f"it reduces {what} by '{node.combiner.name}', not by {', '.join(limits.combiners)}")


def _check_rows(shapes: TileShapes, limits: Limits) -> None:
    for node in (each for each in shapes.values if isinstance(each, Reduce) and shapes.wide(each.over) and shapes.rows):
        if shapes.wide(node.free) != (shapes.rows,):
            _require_known(node, limits, "across the rows of two-sided tiles, or beside them,")
    for scan in (each for each in shapes.values if isinstance(each, Scan) and shapes.wide([each.along])):
        if shapes.rows and (scan.along is shapes.rows or len(shapes.wide(scan.free)) != 2):
            raise Unsupported("it scans across the rows of two-sided tiles, or beside them")
    if any(each.atomic and len(each.dims) == 1 and shapes.rows for each in shapes.transfers):
        raise Unsupported("several threads would hold each update of its scatter")
    for dot in shapes.products:
        depth = shapes.wide(dot.over)
        if len(depth) != 1 or any(len(shapes.span(arg)) != 2 or depth[0] not in arg.free for arg in dot.args):
            raise Unsupported("a product is not one matrix by another")
        shapes.apart(shapes.operands(dot)[1], shapes.kernel)
    for ref, dot in shapes.crossing.items():
        sides = {(shapes.rows, side) for side in shapes.span(ref)}
        operands = {tuple(sorted(shapes.span(arg), key=lambda each: each is not shapes.rows)) for arg in dot.args}
        if len(sides) != 2 or operands != sides or shapes.wide(dot.over) != (shapes.rows,):
            raise Unsupported("a sum across its blocks is no product of two matrices over their rows")
    kernel, vectors = with_vectors_apart(shapes.kernel, shapes)
    for each in vectors:
        shapes.apart(each, kernel)
    states = (state for loop in shapes.kernel.controllers for state in loop.produces)
    for ref in (*states, *(each.ref for each in shapes.transfers if each.is_store and each.ref not in shapes.crossing)):
        shapes.require_rows(shapes.span(ref), shapes.rows)
