"""How much on-chip memory a kernel holds at once, and whether the target has that much."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..errors import Error, did_you_mean
from ..expr import Index, Reduce, Ref, Scan
from ..schedule import Assign, Buffer, Controller, Engine, Kernel, Stage, extents_under
from ..target import Space, Target
from ..walk import postorder
from .tile_shapes import shapes_of


@dataclass(frozen=True)
class Overflow:
    space: Space
    needed_bytes: int
    largest: Buffer
    largest_bytes: int


def buffer_bytes(kernel: Kernel, target: Target | None = None) -> dict[Buffer, int]:
    """The room that each buffer takes, all of its slots together. On a target, that is in one unit, and padded."""

    def room(buffer: Buffer, extents: Mapping[Index, int]) -> int:
        ref, space = buffer.ref, target and target.spaces.get(buffer.space)
        sides = [extents.get(index, index.axis.size) for index in ref.indices]
        return buffer.slots * ref.stored.bytes_for(space.elements(sides) if space else math.prod(sides))

    return {
        buffer: room(buffer, extents_under((*around, node)))
        for node, around in kernel.walk()
        if isinstance(node, Controller)
        for buffer in (*node.states, *node.buffers)
    }


def held_together(kernel: Kernel, space: Space) -> list[tuple[Buffer, ...]]:
    """The groups of buffers that are in a space at the same time. They do not depend on the sizes of the tiles."""
    buffers = {ref: buffer for ref, buffer in kernel.buffers.items() if buffer.space == space.name}
    if not space.recycled:
        return [tuple(buffers.values())]

    # Time is a stage's place in the kernel. A tile that a loop reads from outside is held until that loop ends.
    times = {stage: time for time, stage in enumerate(kernel.stages)}
    lives: dict[Ref, tuple[int, int]] = {}

    def hold(ref: Ref, during: list[Stage]) -> None:
        if during:
            first, last = lives.get(ref, (times[during[0]], 0))
            lives[ref] = min(first, times[during[0]]), max(last, times[during[-1]])

    for controller in kernel.controllers:
        stages = controller.stages
        for ref in controller.consumes:
            hold(ref, stages)
        for buffer in (*controller.states, *(buffer for buffer in controller.buffers if buffer.slots > 1)):
            hold(buffer.ref, stages)
    for stage in times:
        for ref in (*stage.consumes, *stage.produces):
            hold(ref, [stage])
    for stage, time in times.items() if space.overwrites_tiles else ():
        spent = [ref for ref in stage.consumes if ref in buffers and lives[ref][1] == time]
        for ref in _made_in_place(stage, spent):
            lives[ref] = min(time + 1, lives[ref][1]), lives[ref][1]
    starts = {lives[ref][0] for ref in buffers}
    return [tuple(buffers[ref] for ref in buffers if lives[ref][0] <= time <= lives[ref][1]) for time in sorted(starts)]


def _made_in_place(stage: Stage, spent: list[Ref]) -> Iterator[Ref]:
    """An elementwise stage can put each result where a tile lay that it is the last to read."""
    if stage.engine is Engine.VECTOR and not any(isinstance(node, Reduce | Scan) for node in postorder(stage.values)):
        for ref, value in ((each.target, each.value) for each in stage.statements if isinstance(each, Assign)):
            fits = (each for each in spent if each.stored.size_bytes > ref.stored.size_bytes or each is value)
            if room := next((each for each in fits if {*each.indices} == {*ref.indices}), None):
                spent.remove(room)
                yield ref


def prepared_bytes(kernel: Kernel, target: Target) -> int:
    """The matrix engine reads a right operand from the staging memory, so one that is computed has a copy there."""
    if target.staging == target.local or not (shapes := shapes_of(kernel, target)):
        return 0
    operands = {shapes.operands(dot)[1] for dot in shapes.products}
    return sum(
        ref.stored.bytes_for(target.staging.elements([shapes.tiles[index] for index in ref.indices]))
        for ref in operands
        if kernel.buffers[ref].space != target.staging.name
    )


def overflow(kernel: Kernel, target: Target, reserved_bytes: int = 0) -> Overflow | None:
    """`reserved_bytes` of the staging memory are taken by what is no buffer."""
    sizes = buffer_bytes(kernel, target)
    for space in target.spaces.values():
        reserved = reserved_bytes if space == target.staging else 0
        for group in filter(None, held_together(kernel, space)):
            if (needed := reserved + sum(sizes[buffer] for buffer in group)) > space.capacity_bytes:
                largest = max(group, key=sizes.__getitem__)
                return Overflow(space, needed, largest, sizes[largest])
    return None


def require_fit(kernel: Kernel, target: Target) -> None:
    """Raises an `Error` unless the target can hold the kernel."""
    for buffer in kernel.buffers.values():
        if buffer.space not in target.spaces:
            repair = did_you_mean(buffer.space, target.spaces) or f"it has {' and '.join(target.spaces)}"
            raise Error(f"'{target.name}' has no memory called '{buffer.space}'", buffer.span, repair)
    if found := overflow(kernel, target):
        raise Error(
            f"the tiles of kernel '{kernel.name}' do not fit: buffer '{found.largest.ref.name}' takes "
            f"{found.largest_bytes:,} bytes, and with the others {found.needed_bytes:,}, "
            f"but '{found.space.name}' holds {found.space.capacity_bytes:,}",
            found.largest.span or kernel.span,
            "use smaller tiles or fewer buffers",
        )
