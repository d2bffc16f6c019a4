"""Draws a whole nest as one box, for a program that is too large to show in full."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from ...ir.graph import Nest
from ...ir.schedule import Kernel
from . import labels, palette
from .canvas import Canvas

_LINE_LENGTH = 22


def draw_summary(canvas: Canvas, nest: Nest | Kernel, noun: str, rows: Iterable[labels.Markup]) -> None:
    """The program's inputs are listed in the box: arrows from every weight of a model would hide all else."""
    inputs = [tensor for tensor in nest.reads if canvas.is_input(tensor)]
    canvas.key[noun] = palette.KERNEL
    head = [labels.row(labels.cell(labels.text(nest.name, 12, palette.PAPER, bold=True), bgcolor=palette.KERNEL))]
    for line in textwrap.wrap(", ".join(tensor.name for tensor in inputs), _LINE_LENGTH):
        canvas.key["input"] = palette.OFF_CHIP_FILL
        head.append(labels.row(labels.cell(labels.note(line, palette.OFF_CHIP), bgcolor=palette.OFF_CHIP_FILL)))
    body = labels.row(labels.cell(labels.table(*rows, cellpadding=3), cellpadding=0))
    node = canvas.box(labels.table(*head, body, border=1, color=palette.KERNEL, cellpadding=3, bgcolor=palette.PAPER))
    canvas.reads(node, (tensor for tensor in nest.reads if tensor not in inputs))
    canvas.writes(node, nest.writes)
