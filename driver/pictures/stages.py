"""Draws the inside of a kernel: a frame for each controller, and a box for each stage and the buffers that it fills."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from ...ir.expr import Index, Ref
from ...ir.schedule import Buffer, Control, Controller, Kernel, Stage, Store, extents_under
from ...ir.walk import reads_in, refs_in
from ..output.layout import counted
from . import labels, palette
from .canvas import Canvas
from .labels import Markup
from .summaries import draw_summary

_MOST_SLOTS = 6  # that are drawn one by one
_MOST_ROWS = 16
_FILLS = {Control.PARALLEL: palette.PAPER, Control.SEQUENTIAL: "#f7f7f7", Control.METAPIPE: "#fffcf0"}


def draw_kernel(canvas: Canvas, kernel: Kernel, noun: str) -> None:
    canvas.key.update({f"{stage.engine.value} stage": palette.ENGINE_FILLS[stage.engine] for stage in kernel.stages})
    canvas.key["one slot of a buffer"] = palette.INK
    if canvas.is_brief:
        draw_summary(canvas, kernel, noun, _rows(kernel))
        return
    nodes: dict[Stage, str] = {}
    looks = {"style": "rounded,filled", "color": palette.KERNEL, "fillcolor": palette.KERNEL_FILL}
    with canvas.cluster(labels.text(f"{noun} {kernel.name}", 13, palette.KERNEL, bold=True), **looks):
        _draw_controller(canvas, (kernel.top,), kernel.buffers, nodes)
    _connect(canvas, kernel, nodes)


def _draw_controller(
    canvas: Canvas, path: tuple[Controller, ...], buffers: Mapping[Ref, Buffer], nodes: dict[Stage, str]
) -> None:
    """Draws the last controller of `path`, and adds its stages to `nodes`."""
    controller = path[-1]
    title = Markup(labels.text(controller.control.value, bold=True) + labels.text(f"  {_ranges(controller)}"))
    looks = {"style": "rounded,filled", "color": palette.LINE, "fillcolor": _FILLS[controller.control]}
    is_only_a_body = len(path) == 1 and controller.trips == 1
    with contextlib.nullcontext() if is_only_a_body else canvas.cluster(title, labelloc="b", **looks):
        for child in controller.body:
            if isinstance(child, Stage):
                nodes[child] = canvas.box(_stage(child, buffers, extents_under(path)))
            else:
                _draw_controller(canvas, (*path, child), buffers, nodes)


def _connect(canvas: Canvas, kernel: Kernel, nodes: Mapping[Stage, str]) -> None:
    fillers = {ref: (stage, port) for stage in nodes for port, ref in enumerate(stage.produces)}

    def feed(refs: list[Ref], stage: Stage, **looks: str) -> None:
        for filler, port in (fillers[ref] for ref in refs if ref in fillers):
            if filler is not stage:  # a stage keeps its own states
                canvas.edge(f"{nodes[filler]}:p{port}:e", nodes[stage], weight="4", **looks)

    for stage, node in nodes.items():
        feed(stage.consumes, stage)
        canvas.reads(node, (read.tensor for read in reads_in(stage.values)))
    for controller in (each for each in kernel.controllers if each.stages):
        feed(refs_in(controller.bounds), controller.stages[0], style="dotted", label=labels.label(labels.note("bound")))
    for stage, node in nodes.items():
        stored = [each.tensor for each in stage.statements if isinstance(each, Store)]
        if bases := [base for tensor, base in kernel.in_place.items() if tensor in stored]:
            canvas.reads(node, bases, label=labels.label(labels.note("in place", palette.OFF_CHIP)))
        canvas.writes(node, stored)


def _ranges(controller: Controller) -> str:
    cut = [each for each in controller.ranges if each.trips != 1]
    if not cut:
        return "once"
    may_skip = any(each.skips or each.part for each in cut)
    tiles = ", ".join(f"{each.index} by {each.tile}" for each in cut)
    return f"{tiles}: {'up to ' * may_skip}{counted(controller.trips, 'trip')}"


def _stage(stage: Stage, buffers: Mapping[Ref, Buffer], extents: Mapping[Index, int]) -> Markup:
    name = labels.text(stage.name, 13, bold=True)
    head = name if stage.worker == stage.name else labels.stack(name, labels.note(f"@{stage.worker}"))
    rows = [labels.row(labels.cell(head, bgcolor=palette.ENGINE_FILLS[stage.engine], cellpadding=6))]
    # States go last: what reads them comes after the loop, and its arrows then cross no others.
    for port, ref in sorted(enumerate(stage.produces), key=lambda each: buffers[each[1]].initial is not None):
        rows.append(labels.row(labels.cell(_buffer(buffers[ref], extents), port=f"p{port}", border=1, sides="t")))
    return labels.table(*rows, border=1, color=palette.ENGINES[stage.engine], bgcolor=palette.PAPER, cellpadding=3)


def _buffer(buffer: Buffer, extents: Mapping[Index, int]) -> Markup:
    ref = buffer.ref
    sides = [side for index in ref.indices if (side := extents.get(index, index.axis.size)) != 1]
    shape = f"{ref.stored} {'x'.join(map(str, sides))}".rstrip()
    slots = labels.note("state", palette.LOOP) if buffer.initial is not None else _slots(buffer.slots)
    return labels.table(
        labels.row(labels.cell(labels.text(ref.name, 11), align="left"), labels.cell(slots, align="right")),
        labels.row(labels.cell(labels.note(f"{shape}, {buffer.space}"), align="left", colspan=2)),
    )


def _slots(count: int) -> Markup:
    if count > _MOST_SLOTS:
        return labels.note(f"{count:,} slots", palette.INK)
    squares = [labels.swatch(palette.INK, 7, 7)] * count
    size = {"fixedsize": "true", "width": 9 * count + 2, "height": 11}
    return labels.table(labels.row(*squares), cellspacing=2, align="right", **size)


def _rows(kernel: Kernel) -> Iterator[Markup]:
    """A line for each stage, with the slots of its deepest buffer."""
    buffers, stages = kernel.buffers, kernel.stages
    for stage in stages[:_MOST_ROWS]:
        slots = max((buffers[ref].slots for ref in stage.produces), default=0)
        contents = labels.text(stage.name, 11), _slots(slots) if slots else labels.note("")
        looks = {"align": "left", "bgcolor": palette.ENGINE_FILLS[stage.engine], "cellpadding": 1}
        yield labels.row(*(labels.cell(each, **looks) for each in contents))
    if len(stages) > _MOST_ROWS:
        yield labels.row(labels.cell(labels.note(f"and {len(stages) - _MOST_ROWS} more"), colspan=2))
