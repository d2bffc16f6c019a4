"""A kernel's tiles and buffers, with what `tile` and `metapipeline` recorded of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ...ir.analysis.capacity import buffer_bytes, held_together
from ...ir.decisions import Decision, Topic
from ...ir.expr import Index
from ...ir.schedule import Buffer, Controller, Kernel, extents_under
from ...ir.target import Space, Target
from ..output.layout import BYTES, scaled
from .outline import Point, point_for


def explain_tiles(kernel: Kernel, decisions: Sequence[Decision]) -> Point:
    chosen = {each.subject: each for each in decisions if each.topic is Topic.TILE}
    ranges = [each for controller in kernel.controllers for each in controller.ranges]
    cut = dict.fromkeys((each.index.axis, each.extent) for each in ranges if each.trips > 1)
    axes = dict.fromkeys(index.axis for ref in kernel.buffers for index in ref.indices)
    whole = [f"{axis.name} = {axis.size}" for axis in axes if all(axis != other for other, _ in cut)]
    points = [
        point_for(chosen.get(axis.name) or Decision(f"{axis.name} = {tile} of {axis.size}", "as the file has it"))
        for axis, tile in cut
    ]
    points += [Point(f"whole: {', '.join(whole)}")] if whole else []
    return Point("Tiles" if points else "Tiles: none, since every value is a scalar", details=points)


def _held_bytes(kernel: Kernel, space: Space, target: Target) -> int:
    sizes = buffer_bytes(kernel, target)
    return max((sum(sizes[buffer] for buffer in group) for group in held_together(kernel, space)), default=0)


def explain_buffers(kernel: Kernel, target: Target, decisions: Sequence[Decision]) -> Iterator[Point]:
    """One point for each memory that the kernel uses."""
    sizes, depth = buffer_bytes(kernel, target), next((each for each in decisions if each.topic is Topic.SLOTS), None)
    for space in target.spaces.values():
        lines = [
            f"{_declared(buffer, extents_under((*around, node)))}, {scaled(sizes[buffer], BYTES)}"
            + (", a state" if buffer.initial is not None else "")
            + (f" in {buffer.slots} slots, {depth.choice if depth else 'as the file has it'}" * (buffer.slots > 1))
            for node, around in kernel.walk()
            if isinstance(node, Controller)
            for buffer in (*node.states, *node.buffers)
            if buffer.space == space.name
        ]
        if lines:
            held = f"{scaled(_held_bytes(kernel, space, target), BYTES)} of {scaled(space.capacity_bytes, BYTES)}"
            heading = f"Buffers in '{space.name}': {held}{' at the fullest' if space.recycled else ''}"
            yield Point(heading, details=[*map(Point, lines)])
    if depth and depth.rejected:
        yield Point(f"Depth: {depth.choice}", details=point_for(depth).details)


def _declared(buffer: Buffer, extents: Mapping[Index, int]) -> str:
    shape = ", ".join(str(extents.get(index, index.axis.size)) for index in buffer.ref.indices)
    return f"{buffer.ref.name}: {buffer.ref.stored}" + (f"[{shape}]" if shape else "")
