"""Draws one kernel on the emulated chip: the units that it takes, and the routes between them.

A square is a PCU, a circle a PMU, and a diamond beyond the edge an address generator. Each unit has its switch at its
lower right, so that routes run in the channels between the units.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping

import graphviz

from ...backends.rdu.mapping import Configuration
from ...backends.rdu.mapping.place import Place, places_for
from ...backends.rdu.mapping.route import Layout
from ...ir.chip import Chip
from ...ir.fabric.netlist import Kind, Unit
from ..output.text import Text
from . import labels, palette
from .canvas import FONT
from .picture import Picture

Point = tuple[float, float]

_WIDTH_POINTS = 900  # of the grid, if its places are neither tiny nor huge then
_SHAPES = {Kind.PCU: "square", Kind.PMU: "circle", Kind.ADDRESS_GENERATOR: "diamond"}
_NAMES = {Kind.PCU: "PCUs (squares)", Kind.PMU: "PMUs (circles)", Kind.ADDRESS_GENERATOR: "address generators"}
_MOST_PIECES = 200  # of one edge, since a string in DOT has at most 16,384 characters
_TRACKS = 7  # side by side in a channel

# In places:
_UNIT_SIDE = 0.52
_CHANNEL_WIDTH = 0.34


def floor_plan(configuration: Configuration, chip: Chip, title: str) -> Picture:
    layout, groups = configuration.layout, _groups(configuration)
    colours = {name: palette.SERIES[at % len(palette.SERIES)] for at, name in enumerate(dict.fromkeys(groups.values()))}
    pitch = min(max(_WIDTH_POINTS / chip.grid.columns, 14), 60)
    graph = graphviz.Graph()
    heading = labels.label(labels.heading(title, _usage(layout, chip), colours, columns=9))
    graph.attr(layout="nop2")  # which leaves everything where it is put
    graph.attr(label=heading, labelloc="t", fontname=FONT, pad="0.2", outputorder="edgesfirst")
    graph.node_attr.update(label="", style="filled", fixedsize="true", penwidth="0", fillcolor=palette.UNUSED)
    graph.node_attr.update(width=f"{_UNIT_SIDE * pitch / 72:.3f}", height=f"{_UNIT_SIDE * pitch / 72:.3f}")

    def spelt(point: Point) -> str:
        return f"{point[1] * pitch:.1f},{(chip.grid.rows - point[0]) * pitch:.1f}"

    for number, (kind, point, unit) in enumerate(_sites(layout, chip)):
        looks = {"fillcolor": colours[groups[unit.owner]]} if unit else {}
        graph.node(f"n{number}", pos=spelt(point), shape=_SHAPES[kind], **looks)
    for track, (name, colour) in enumerate(colours.items()):
        # An edge may have any number of pieces, each a spline of four points. Its two nodes do not matter.
        lines = [(spelt(start), spelt(end)) for start, end in _lines(layout, groups, name, track, chip)]
        for first in range(0, len(lines), _MOST_PIECES):
            pieces = ";".join(f"{start} {start} {end} {end}" for start, end in lines[first : first + _MOST_PIECES])
            graph.edge("n0", "n1", pos=pieces, color=colour, penwidth=f"{max(pitch / 36, 0.7):.2f}")
    return Picture(Text(graph.source))


def _groups(configuration: Configuration) -> dict[str, str]:
    """What each owner of units is coloured as: its stage, or among several nests, its nest."""
    groups = {}
    for nest, mapped in configuration.nests.items():
        for stage in nest.stages:
            for owner in (stage.name, *(ref.name for ref in stage.produces)):
                groups[mapped.prefix + owner] = nest.name if len(configuration.nests) > 1 else stage.name
    owners = dict.fromkeys(unit.owner for unit in configuration.layout.places)
    return {owner: groups.get(owner, "resident values") for owner in owners}


def _sites(layout: Layout, chip: Chip) -> Iterator[tuple[Kind, Point, Unit | None]]:
    """Every site of the chip, and the unit that is there. Address generators that share a place stand in a row."""
    taken: collections.defaultdict[Place, list[Unit]] = collections.defaultdict(list)
    for unit, place in layout.places.items():
        taken[place].append(unit)
    for kind in Kind:
        for (row, column), count in collections.Counter(places_for(kind, chip)).items():
            here, outwards = taken[row, column], _UNIT_SIDE if column > 0 else -_UNIT_SIDE
            for number in range(count):
                yield kind, (row, column + number * outwards), here[number] if number < len(here) else None


def _lines(layout: Layout, groups: Mapping[str, str], name: str, track: int, chip: Chip) -> list[tuple[Point, Point]]:
    """The links of the streams that a group sends, and the stubs between their units and the switches."""
    offset = 0.5 + _CHANNEL_WIDTH * (track % _TRACKS / (_TRACKS - 1) - 0.5)

    def switch(place: Place) -> Point:
        return place[0] + offset, min(max(place[1], 0), chip.grid.columns - 1) + offset

    lines: set[tuple[Point, Point]] = set()
    for net, edges in layout.routes.items():
        if groups[net.sources[0].owner] == name:
            lines.update((switch(min(edge)), switch(max(edge))) for edge in edges)
            for place in (layout.places[unit] for unit in net.units):
                is_outside = not 0 <= place[1] < chip.grid.columns
                corner = (switch(place)[0], place[1]) if is_outside else switch(place)
                lines.update({(place, corner), (corner, switch(place))})
    return sorted((start, end) for start, end in lines if start != end)


def _usage(layout: Layout, chip: Chip) -> str:
    used = collections.Counter(unit.kind for unit in layout.places)
    totals = {Kind.PCU: chip.pcu.count, Kind.PMU: chip.pmu.count, Kind.ADDRESS_GENERATOR: chip.dram.address_generators}
    return ", ".join(f"{used[kind]:,} of {totals[kind]:,} {_NAMES[kind]}" for kind in Kind)
