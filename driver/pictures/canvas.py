"""A Graphviz graph in the making, which knows where each tensor comes from.

Nodes and clusters are numbered, never named: a name from the program appears only in a label.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import graphviz

from ...ir.program import Program
from ...ir.types import Tensor
from ..output.layout import BYTES, scaled
from ..output.text import Text
from . import labels, palette
from .labels import Markup
from .picture import Picture

FONT = "Arial,Helvetica,sans-serif"
_OFF_CHIP_CYLINDER = {
    "shape": "cylinder",
    "style": "filled",
    "fillcolor": palette.OFF_CHIP_FILL,
    "color": palette.OFF_CHIP,
    "margin": "0.08,0",
}


@dataclass(frozen=True)
class Origin:
    """The node, or its port, that has a value; and the tensor whose memory that is, which a view does not change."""

    node: str
    home: Tensor | None  # None for a value that never leaves its kernel
    is_sized: bool = False  # whether the node says how large it is


class Canvas:
    """On one that `is_brief`, a whole nest is a single box. One that is not `is_compiled` has no kernels yet."""

    def __init__(self, program: Program, resident: set[Tensor], *, is_brief: bool, is_compiled: bool) -> None:
        self.is_brief = is_brief
        self.is_compiled = is_compiled
        self.origins: dict[Tensor, Origin] = {}
        self.counters: set[Tensor] = set()  # of `for` loops. Nearly all in a loop reads one, so they get no arrows
        self.key: dict[str, str] = {}  # the colours that were used, by their meanings
        self._inputs = {each: each for each in program.inputs}  # also by their views
        self._resident = resident
        self._open = [graphviz.Digraph()]  # the graph, and the clusters that are being filled
        self._edges: dict[tuple[str, str, str | None], dict[str, str]] = {}
        self._results: list[str] = []
        self._boxes = self._clusters = 0

    def box(self, content: Markup, **attributes: str) -> str:
        return self._node(self._open[-1], content, attributes)

    @contextlib.contextmanager
    def cluster(self, title: Markup | None, **attributes: str) -> Iterator[None]:
        self._clusters += 1
        attributes = {"label": labels.label(title) if title else "", "labeljust": "l", "labelloc": "t"} | attributes
        with self._open[-1].subgraph(name=f"cluster{self._clusters}", graph_attr=attributes) as inner:
            self._open.append(inner)
            yield
            self._open.pop()

    def edge(self, tail: str, head: str, **attributes: str) -> None:
        self._edges.setdefault((tail, head, attributes.get("dir")), attributes)

    def result(self, tensor: Tensor) -> None:
        self._results.append(self._end(tensor))
        self.reads(self._results[-1], [tensor], label="")

    def line_up(self, nodes: Iterable[str], rank: str = "same") -> None:
        with self._open[-1].subgraph(graph_attr={"rank": rank}) as line:
            for node in nodes:
                line.node(node)

    def input_behind(self, tensor: Tensor) -> Tensor | None:
        """The input that it is, or is a view of."""
        return self._inputs.get(tensor)

    def writes(self, node: str, tensors: Iterable[Tensor]) -> None:
        self.origins.update({tensor: Origin(node, tensor) for tensor in tensors})

    def reads(self, node: str, tensors: Iterable[Tensor], **attributes: str) -> None:
        """Draws an arrow from each tensor's origin, in the colour of the memory that it passes through."""
        for tensor in (each for each in tensors if each not in self.counters):
            origin = self.origin(tensor)
            self.edge(origin.node, node, **(self._route(origin) | attributes))

    def feeds(self, node: str, inputs: Sequence[Tensor]) -> None:
        """Draws inputs as one cylinder right before one reader, in its frame, with their types and shapes."""
        self.key["input"] = palette.OFF_CHIP_FILL
        lines = [labels.text("", 4 + 3 * len(inputs))]  # the lid grows with the height
        for place, tensor in enumerate(inputs):
            name = labels.text(tensor.name, labels.SMALL if place else 13, bold=True)
            lines.append(labels.Markup(name + labels.note(f"  {self._size(tensor)}", palette.OFF_CHIP)))
            lines.append(labels.note(labels.shape_of(tensor)))
        store = self._node(self._open[-1], labels.stack(*lines), _OFF_CHIP_CYLINDER)
        self.edge(store, node, weight="3", **self._route(Origin(store, inputs[0], is_sized=True)))

    def origin(self, tensor: Tensor) -> Origin:
        """An input gets its node when it is first read."""
        tensor = self._inputs.get(tensor, tensor)
        if tensor not in self.origins:
            self.origins[tensor] = Origin(self._end(tensor), tensor, is_sized=True)
        return self.origins[tensor]

    def alias(self, tensor: Tensor, source: Tensor) -> None:
        if source in self._inputs:
            self._inputs[tensor] = self._inputs[source]
        else:
            self.origins[tensor] = self.origin(source)

    def picture(self, title: str, subtitle: str, *, is_wide: bool) -> Picture:
        """Data flows to the right in a wide picture, and otherwise downwards."""
        graph, key = self._open[0], dict(sorted(self.key.items(), key=lambda entry: entry[0].lower()))
        heading = labels.label(labels.heading(title, subtitle, key, columns=9 if is_wide else 5))
        graph.graph_attr.update(label=heading, labelloc="t", fontname=FONT, pad="0.15", nodesep="0.22", newrank="true")
        graph.graph_attr.update(rankdir="LR" if is_wide else "TB", ranksep="0.45" if is_wide else "0.25")
        self.line_up(self._results, rank="sink")
        graph.node_attr.update(fontname=FONT, shape="plain", width="0", height="0")
        graph.edge_attr.update(fontname=FONT, color=palette.FAINT, arrowsize="0.6")
        for (tail, head, _), attributes in self._edges.items():
            graph.edge(tail, head, **attributes)
        return Picture(Text(graph.source), self._boxes)

    def _end(self, tensor: Tensor) -> str:
        """An input or a result, outside every cluster. Only in a picture of one nest can it be on the chip."""
        lines = labels.text("", 3), labels.text(tensor.name, bold=True), labels.note(self._size(tensor))
        on_chip = {"fillcolor": palette.SPATIAL_FILL, "color": palette.RESIDENT} if tensor in self._resident else {}
        return self._node(self._open[0], labels.stack(*lines), _OFF_CHIP_CYLINDER | on_chip)

    def _node(self, graph: graphviz.Digraph, content: Markup, attributes: dict[str, str]) -> str:
        self._boxes += 1
        graph.node(f"n{self._boxes}", labels.label(content), **attributes)
        return f"n{self._boxes}"

    def _route(self, origin: Origin) -> dict[str, str]:
        if origin.home is None or not self.is_compiled:
            return {}
        if origin.home in self._resident:
            self.key["stays on chip"] = palette.RESIDENT
            return {"color": palette.RESIDENT, "penwidth": "1.6"}
        self.key["off chip"] = palette.OFF_CHIP
        size = labels.label(labels.note(f" {self._size(origin.home)}", palette.OFF_CHIP))
        return {"color": palette.OFF_CHIP, "penwidth": "1.6"} | ({} if origin.is_sized else {"label": size})

    @staticmethod
    def _size(tensor: Tensor) -> str:
        return scaled(tensor.size_bytes, BYTES)
