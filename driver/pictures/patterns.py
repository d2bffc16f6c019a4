"""Draws the inside of a nest: a box for each pattern, coloured by the engine that it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...ir.expr import Dot, Ranked, Read, Reduce, Scan
from ...ir.graph import Definition, Nest
from ...ir.schedule import Engine
from ...ir.text.printer import format_expr
from ...ir.walk import postorder, reads_in, scans_in
from ..output.layout import counted
from . import labels, palette
from .canvas import Canvas, Origin
from .summaries import draw_summary

_LONGEST_FORMULA = 44
_MOST_ROWS = 8
_KINDS = {Dot: "MM", Reduce: "Reduce", Scan: "Scan", Ranked: "TopK"}
_COLOURS = {
    "MM": palette.ENGINE_FILLS[Engine.MATRIX],
    "Reduce": palette.ENGINE_FILLS[Engine.VECTOR],
    "Scan": palette.ENGINE_FILLS[Engine.VECTOR],
    "TopK": palette.ENGINE_FILLS[Engine.VECTOR],
    "Map": palette.UNUSED,
    "Scatter": palette.ENGINE_FILLS[Engine.COPY],
}


def draw_nest(canvas: Canvas, nest: Nest, noun: str) -> None:
    if canvas.is_brief:
        draw_summary(canvas, nest, noun if canvas.is_compiled else "pattern", _rows(canvas, nest))
        return
    shown = [each for each in nest.definitions if not _only_stores(each, nest)]
    title = labels.text(f"{noun} {nest.name}", 12, palette.KERNEL, bold=True) if len(shown) > 1 else None
    looks = {"style": "rounded,filled", "color": palette.KERNEL, "fillcolor": palette.KERNEL_FILL, "labelloc": "b"}
    with (
        canvas.cluster(title, margin="8" if title else "4", **looks) if canvas.is_compiled else contextlib.nullcontext()
    ):
        for definition in nest.definitions:
            if definition in shown:
                node = _draw_pattern(canvas, definition, nest)
            else:
                node = canvas.origin(definition.reads[0]).node
            canvas.origins[definition.tensor] = Origin(node, home=None)
    if canvas.is_compiled and not title:
        canvas.key[noun] = palette.KERNEL
    for tensor in nest.writes:  # only now, since readers inside the nest do not wait for the store
        canvas.writes(canvas.origins[tensor].node, [tensor])


def _draw_pattern(canvas: Canvas, definition: Definition, nest: Nest) -> str:
    kind, tensor, reads = _kind(definition, nest), definition.tensor, definition.reads
    formula = format_expr(definition.body, {}, _LONGEST_FORMULA)
    if kind == "Scatter" and nest.scatter:
        formula = f"scatter {nest.scatter.op}{', in place' * bool(nest.overwrites)}"
        reads += tuple(read.tensor for read in reads_in([*nest.scatter.positions, nest.scatter.value]))
    line = labels.Markup(labels.text(tensor.name, bold=True) + labels.text(f" = {formula}"))
    looks = {"shape": "box", "style": "rounded,filled", "color": palette.LINE, "fillcolor": _colour(canvas, kind)}
    node = canvas.box(labels.stack(line, labels.note(labels.type_of(tensor))), margin="0.14,0.04", **looks)
    canvas.reads(node, reads)
    return node


def _rows(canvas: Canvas, nest: Nest) -> Iterator[labels.Markup]:
    """The patterns that are more than a `Map`, and a count of the rest."""
    kinds = {each: _kind(each, nest) for each in nest.definitions if not _only_stores(each, nest)}
    listed = [each for each, kind in kinds.items() if kind != "Map"][:_MOST_ROWS]
    rest = [kind for each, kind in kinds.items() if each not in listed]
    for each in listed:
        yield labels.row(labels.cell(labels.text(_gist(each, kinds[each]), 11), bgcolor=_colour(canvas, kinds[each])))
    if rest:
        words = counted(len(rest), "Map" if set(rest) == {"Map"} else "more pattern")
        yield labels.row(labels.cell(labels.text(words, 11), bgcolor=_colour(canvas, "Map")))


def _gist(definition: Definition, kind: str) -> str:
    reductions = [node for node in postorder([definition.body]) if isinstance(node, Dot | Reduce)]
    if kind in ("Scatter", "TopK"):
        return kind
    if kind == "Scan":
        scan = scans_in([definition.body])[-1]
        return f"{scan.combiner.name} along {scan.along}"
    last = reductions[-1]
    return f"{last.combiner.name if isinstance(last, Reduce) else 'MM'} over {', '.join(map(str, last.over))}"


def _kind(definition: Definition, nest: Nest) -> str:
    if nest.scatter and definition is nest.definitions[-1]:
        return "Scatter"
    nodes = {type(node) for node in postorder([definition.body])}
    return next((name for kind, name in _KINDS.items() if kind in nodes), "Map")


def _colour(canvas: Canvas, kind: str) -> str:
    canvas.key[kind] = _COLOURS[kind]
    return _COLOURS[kind]


def _only_stores(definition: Definition, nest: Nest) -> bool:
    """Whether it just gives a value of the same nest the name and the type of a result."""
    body = definition.body
    is_copy = isinstance(body, Read) and set(body.args) == set(definition.indices) and _kind(definition, nest) == "Map"
    return is_copy and definition.stored and definition.reads[0] not in nest.reads
