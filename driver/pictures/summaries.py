"""Draws a whole nest as one box, for a program that is too large to show in full."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from ...ir.graph import Nest
from ...ir.schedule import Kernel
from ...ir.types import Tensor
from . import labels, palette
from .canvas import Canvas

_LINE_LENGTH = 22


def draw_summary(canvas: Canvas, nest: Nest | Kernel, noun: str, rows: Iterable[labels.Markup]) -> None:
    """Each input is drawn beside the box, once for each nest that reads it: arrows from afar would hide all else.

    One that is a single number is only named in the box.
    """
    inputs = list(dict.fromkeys(filter(None, map(canvas.input_behind, nest.reads))))
    scalars = [tensor for tensor in inputs if not tensor.axes]
    canvas.key[noun] = palette.KERNEL
    head = [labels.row(labels.cell(labels.text(nest.name, 12, palette.PAPER, bold=True), bgcolor=palette.KERNEL))]
    for line in textwrap.wrap(", ".join(tensor.name for tensor in scalars), _LINE_LENGTH):
        canvas.key["input"] = palette.OFF_CHIP_FILL
        head.append(labels.row(labels.cell(labels.note(line, palette.OFF_CHIP), bgcolor=palette.OFF_CHIP_FILL)))
    body = labels.row(labels.cell(labels.table(*rows, cellpadding=3), cellpadding=0))
    node = canvas.box(labels.table(*head, body, border=1, color=palette.KERNEL, cellpadding=3, bgcolor=palette.PAPER))
    canvas.reads(node, (tensor for tensor in nest.reads if not canvas.input_behind(tensor)))
    for family in _families([tensor for tensor in inputs if tensor.axes]):
        canvas.feeds(node, family)
    canvas.writes(node, nest.writes)


def _families(inputs: list[Tensor]) -> Iterable[list[Tensor]]:
    """`wq` with `wq_scale` and `wq_zero`, the largest first: a quantised matrix is several arrays."""
    families: dict[str, list[Tensor]] = {}
    for tensor in sorted(inputs, key=lambda each: -each.size_bytes):
        head = next((name for name in families if tensor.name.startswith(f"{name}_")), tensor.name)
        families.setdefault(head, []).append(tensor)
    return families.values()
