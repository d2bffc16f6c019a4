"""What `explain` says of a sharded program: what each device holds, and why each collective is there."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.analysis.counts import collectives_of
from ...ir.mesh import Piece, Side, devices_in, place_on
from ...ir.program import Program
from ..output.layout import BYTES, scaled
from .outline import Point, quoted


def explain_mesh(program: Program) -> Point:
    points = [
        Point(f"Along '{side.name}': {side.devices} devices", details=[*_held(program, side)]) for side in program.mesh
    ]
    staged = {send.tensor: kernel for kernel in program.kernels for send in kernel.sends}
    for each, _ in collectives_of(program):
        details = [Point(each.reason or "it is written in the IR")]
        if kernel := staged.get(each.tensor):
            how = "waits for the whole of its source, in" if kernel.only_relays else "sends each tile as it is made, by"
            details.append(Point(f"it {how} '{kernel.name}'"))
        sent = f"each of {each.side.devices} devices sends {scaled(each.link_bytes, BYTES)}"
        points.append(Point(f"The {each.kind} '{each.tensor.name}': {sent}", each.span, details))
    if len(points) == len(program.mesh):
        points.append(Point("No device needs anything from another"))
    return Point(f"Mesh of {devices_in(program.mesh)} devices; every other figure is that of one", details=points)


def _held(program: Program, side: Side) -> Iterator[Point]:
    tensors = (*program.inputs, *program.outputs)
    places = {tensor: place_on(side, tensor) for tensor in tensors}
    axes = {tensor.name: None if place is None else tensor.axes[place] for tensor, place in places.items()}
    for axis in dict.fromkeys(axes.values()):
        names = quoted([name for name, own in axes.items() if own == axis])
        if isinstance(axis, Piece):
            padding = ", with padding at the end" * axis.is_ragged
            yield Point(f"each holds {axis.size:,} of the {axis.whole.size:,} of '{axis.whole.name}'{padding}: {names}")
        else:
            yield Point(f"each holds all of {names}")
