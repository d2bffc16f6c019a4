"""A kernel's tiles and buffers, and what keeps each tile from being larger.

`tile` does not record its search, so the next larger tile is tried here, against the same rules and capacities.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..ir.capacity import buffer_bytes, held_together
from ..ir.expr import Index
from ..ir.graph import Nest
from ..ir.schedule import Buffer, Controller, Kernel, extents_under
from ..ir.target import Role, Space, Target
from ..ir.types import Axis, Names
from ..passes.tiling.formulas import Formulas
from ..passes.tiling.roles import roles_of
from ..passes.tiling.search import candidates
from .compilation import Compilation
from .layout import BYTES, scaled
from .outline import Point


def explain_tiles(kernel: Kernel, nest: Nest | None, target: Target, compilation: Compilation) -> Point:
    """`nest` is what the kernel was made from, if that is known."""
    roles = roles_of(Formulas(nest, Names()), target) if nest else {}
    ranges = [each for controller in kernel.controllers for each in controller.ranges]
    cut = dict.fromkeys((each.index.axis, each.extent) for each in ranges if each.trips > 1)
    axes = dict.fromkeys(index.axis for ref in kernel.buffers for index in ref.indices)
    whole = [f"{axis.name} = {axis.size}" for axis in axes if all(axis != other for other, _ in cut)]
    lines = []
    for axis, tile in cut:
        if not compilation.reached("tile"):
            reason = "as the file has it"
        elif axis.name in compilation.options.tile:
            reason = "set by the tile option"
        elif any(each.part and each.part.axis == axis for each in ranges):
            reason = "each part of a split sweep runs on its own"
        else:
            reason = _limit(kernel, axis, tile, roles.get(axis, set()), target)
        lines.append(f"{axis.name} = {tile} of {axis.size}: {reason}")
    lines += [f"whole: {', '.join(whole)}"] if whole else []
    return Point("Tiles" if lines else "Tiles: none, since every value is a scalar", details=[*map(Point, lines)])


def _limit(kernel: Kernel, axis: Axis, tile: int, roles: set[Role], target: Target) -> str:
    rules = {role: target.rule(role) for role in Role if role in roles}
    larger = next((size for size in candidates(axis, rules.values(), is_reduced=False) if size > tile), None)
    if larger is None:
        role = min(rules, key=lambda role: rules[role].most)
        if rules[role].most < axis.size:
            return f"the tile rule for {role.value} allows at most {rules[role].most}"
        role = max(rules, key=lambda role: rules[role].whole_multiple)
        return f"the tile rule for {role.value} takes a whole axis only in multiples of {rules[role].whole_multiple}"
    grown = kernel.with_tiles({axis: larger})
    for space in target.spaces.values():
        room, needed = int(space.capacity_bytes * space.planned_share), _held_bytes(grown, space, target)
        if needed > room:
            verb = "holds" if room == space.capacity_bytes else "has room for"
            return (
                f"at {larger}, these buffers would take {scaled(needed, BYTES)}, "
                f"and '{space.name}' {verb} {scaled(room, BYTES)}"
            )
    if not rules:  # the axis's roles are not known, so neither is what the rules allow
        return f"memory is not the limit, since it has room for {larger}"
    return f"{larger} would fit too; the model of time chose this"


def _held_bytes(kernel: Kernel, space: Space, target: Target) -> int:
    sizes = buffer_bytes(kernel, target)
    return max((sum(sizes[buffer] for buffer in group) for group in held_together(kernel, space)), default=0)


def explain_buffers(kernel: Kernel, target: Target, compilation: Compilation) -> Iterator[Point]:
    """One point for each memory that the kernel uses."""
    sizes = buffer_bytes(kernel, target)
    for space in target.spaces.values():
        lines = [
            f"{_declared(buffer, extents_under((*around, node)))}, {scaled(sizes[buffer], BYTES)}"
            f"{_slots(buffer, target, compilation)}"
            for node, around in kernel.walk()
            if isinstance(node, Controller)
            for buffer in (*node.states, *node.buffers)
            if buffer.space == space.name
        ]
        if lines:
            held = f"{scaled(_held_bytes(kernel, space, target), BYTES)} of {scaled(space.capacity_bytes, BYTES)}"
            heading = f"Buffers in '{space.name}': {held}{' at the fullest' if space.recycled else ''}"
            yield Point(heading, details=[*map(Point, lines)])


def _declared(buffer: Buffer, extents: Mapping[Index, int]) -> str:
    shape = ", ".join(str(extents.get(index, index.axis.size)) for index in buffer.ref.indices)
    return f"{buffer.ref.name}: {buffer.ref.stored}" + (f"[{shape}]" if shape else "")


def _slots(buffer: Buffer, target: Target, compilation: Compilation) -> str:
    if buffer.initial is not None:
        return ", a state"
    if buffer.slots == 1:
        return ""
    if not compilation.reached("metapipeline"):
        return f" in {buffer.slots} slots, as the file has it"
    if compilation.options.buffers:
        return f" in {buffer.slots} slots, set by the buffers option"
    more = ", and there is room to load further ahead" if target.spare_slots else ", and skips others"
    return f" in {buffer.slots} slots: it joins two workers{more if buffer.slots > 2 else ''}"
