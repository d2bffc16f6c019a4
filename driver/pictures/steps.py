"""Draws a program's steps: what is around and between the nests."""

from __future__ import annotations

from collections.abc import Iterable
from typing import assert_never

from ...ir.graph import Nest
from ...ir.mesh import Collective
from ...ir.program import Loop, Program, Release, SpatialKernel, Step, View
from ...ir.schedule import Engine, Kernel
from ..output.layout import BYTES, counted, scaled
from . import labels, palette
from .canvas import Canvas, Origin
from .patterns import draw_nest
from .stages import draw_kernel


def draw_program(canvas: Canvas, program: Program, noun: str) -> None:
    _draw_steps(canvas, program.body, noun)
    for tensor in program.outputs:
        canvas.result(tensor)


def _draw_steps(canvas: Canvas, body: Iterable[Step], noun: str) -> None:
    """`noun` is what a nest is called here: inside a spatial kernel it is no kernel of its own."""
    for step in body:
        match step:
            case Nest():
                draw_nest(canvas, step, noun)
            case Kernel():
                draw_kernel(canvas, step, noun)
            case SpatialKernel():
                _draw_spatial(canvas, step)
            case Loop():
                _draw_loop(canvas, step, noun)
            case Collective():
                _draw_collective(canvas, step)
            case View():
                canvas.alias(step.tensor, step.source)
            case Release():
                pass  # it moves no data
            case _:
                assert_never(step)


def _draw_collective(canvas: Canvas, collective: Collective) -> None:
    canvas.key["between devices"] = fill = palette.ENGINE_FILLS[Engine.LINK]
    content = labels.stack(
        labels.text(f"{collective.kind} {collective.tensor.name}", 13, bold=True),
        labels.note(f"{collective.side.devices} devices send {scaled(collective.link_bytes, BYTES)} each"),
    )
    looks = {"shape": "box", "style": "filled", "color": palette.ENGINES[Engine.LINK], "fillcolor": fill}
    node = canvas.box(content, margin="0.1,0.06", peripheries="2", **looks)
    canvas.reads(node, collective.reads)
    canvas.writes(node, collective.writes)


def _draw_spatial(canvas: Canvas, kernel: SpatialKernel) -> None:
    how = "overlap" if kernel.is_overlapped else "take turns"
    title = labels.text(f"kernel {kernel.name}: one launch, whose nests {how}", 14, palette.RESIDENT, bold=True)
    looks = {"style": "rounded,filled", "color": palette.RESIDENT, "fillcolor": palette.SPATIAL_FILL}
    with canvas.cluster(title, labeljust="r", **looks):
        _draw_steps(canvas, kernel.body, noun="nest")


def _draw_loop(canvas: Canvas, loop: Loop, noun: str) -> None:
    """Each carried value has a node where a trip begins, and a dashed arrow back to it from where the trip ends."""
    if loop.over:
        title = f"for {loop.control.name} in {loop.over.name}: {counted(loop.over.size, 'trip')}"
    else:
        title = f"{loop.keyword} {loop.control.name}"
    looks = {"style": "rounded,dashed", "color": palette.LOOP, "penwidth": "1.6", "labeljust": "r"}
    with canvas.cluster(labels.text(title, 14, palette.LOOP, bold=True), **looks):
        starts = {carry: _carried(canvas, carry.tensor.name) for carry in loop.carried}
        canvas.line_up(starts.values())
        for carry, node in starts.items():
            canvas.reads(node, [carry.initial], label="")
        canvas.origins.update({carry.tensor: Origin(node, carry.tensor, True) for carry, node in starts.items()})
        canvas.counters.update([loop.control] if loop.over else [])
        _draw_steps(canvas, loop.body, noun)
    ends = {carry: canvas.origin(carry.next) for carry in loop.carried}
    for carry, end in ends.items():
        if end.node != starts[carry] or not loop.is_branch:
            canvas.key["takes the place of" if loop.is_branch else "to the next trip"] = palette.LOOP
            canvas.edge(starts[carry], end.node, dir="back", style="dashed", color=palette.LOOP, weight="0")
        if not loop.is_branch:  # which may leave the value as it was
            canvas.origins[carry.tensor] = end


def _carried(canvas: Canvas, name: str) -> str:
    looks = {"shape": "box", "style": "rounded,filled", "color": palette.LOOP, "fillcolor": palette.LOOP_FILL}
    return canvas.box(labels.text(name, bold=True), margin="0.08,0.04", **looks)
