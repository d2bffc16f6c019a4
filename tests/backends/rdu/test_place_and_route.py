"""Layouts are checked against the chip's rules, not against the places and paths that happen to be chosen."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import networkx as nx
import pytest
from headrace.backends.rdu.chip import load_chip
from headrace.backends.rdu.mapping.place import places_for
from headrace.backends.rdu.mapping.route import Layout, place_and_route
from headrace.ir.chip import Chip
from headrace.ir.errors import Refusal
from headrace.ir.fabric.netlist import Kind, Net, Netlist, Unit

PLASTICINE = load_chip("plasticine")
SN40L = load_chip("sn40l")


class Builder:
    """Writes netlists of the shapes that the mapping makes."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self.nets: list[Net] = []
        self.copy = 0

    def add(self, kind: Kind, count: int) -> list[Unit]:
        units = [Unit(kind, f"owner{len(self.units)}", number, self.copy) for number in range(count)]
        self.units += units
        return units

    def join(self, sources: Sequence[Unit], sinks: Sequence[Unit]) -> None:
        self.nets.append(Net(tuple(sources), tuple(sinks)))

    def load(self, generators: int, pmus: int) -> list[Unit]:
        sources, buffer = self.add(Kind.ADDRESS_GENERATOR, generators), self.add(Kind.PMU, pmus)
        for index, source in enumerate(sources):
            self.join([source], buffer[index::generators])
        return buffer

    def store(self, buffer: list[Unit]) -> None:
        for pmu, generator in zip(buffer, self.add(Kind.ADDRESS_GENERATOR, len(buffer)), strict=True):
            self.join([pmu], [generator])

    def matrix(self, left: list[Unit], right: list[Unit], results: int) -> list[Unit]:
        width = len(right)
        array, buffer = self.add(Kind.PCU, len(left) * width), self.add(Kind.PMU, results)
        for row, pmu in enumerate(left):
            self.join([pmu], array[row * width : (row + 1) * width])
        for column, pmu in enumerate(right):
            self.join([pmu], array[column::width])
        for index, pmu in enumerate(buffer):
            self.join(array[index * len(array) // results : (index + 1) * len(array) // results], [pmu])
        return buffer

    def vector(self, operands: list[list[Unit]], length: int) -> list[Unit]:
        chains = len(operands[0])
        (small,), pcus = self.add(Kind.PMU, 1), self.add(Kind.PCU, chains * length)
        buffer = self.add(Kind.PMU, chains)
        self.join([small], pcus[::length])
        for index in range(chains):
            chain = pcus[index * length : (index + 1) * length]
            for operand in operands:
                self.join([operand[index]], chain[:1])
            for source, sink in pairwise([*chain, buffer[index]]):
                self.join([source], [sink])
        return buffer

    def netlist(self) -> Netlist:
        return Netlist(tuple(self.units), tuple(self.nets))


def matmul(rows: int, columns: int, results: int) -> Netlist:
    build = Builder()
    build.store(build.matrix(build.load(min(rows, 8), rows), build.load(min(columns, 8), columns), results))
    return build.netlist()


def attention(rows: int, columns: int, length: int, copies: int = 1) -> Netlist:
    """Two arrays with a vector stage between them, and another after."""
    build = Builder()
    for build.copy in range(copies):
        generators = min(rows, 8 if copies == 1 else 3)
        scores = build.matrix(build.load(generators, rows), build.load(generators, columns), rows)
        mixed = build.matrix(build.vector([scores], length), build.load(generators, columns), rows)
        build.store(build.vector([mixed], 1))
    return build.netlist()


def elementwise(chains: int, operands: int, length: int) -> Netlist:
    build = Builder()
    build.store(build.vector([build.load(min(chains, 8), chains) for _ in range(operands)], length))
    return build.netlist()


def with_links(chip: Chip, links: int) -> Chip:
    return replace(chip, network=replace(chip.network, links=links))


def checked_layout(netlist: Netlist, chip: Chip) -> Layout:
    layout = place_and_route(netlist, chip)
    assert isinstance(layout, Layout), layout
    check_places(layout, netlist, chip)
    for net in netlist.nets:
        check_tree(layout, net, chip)
    streams = Counter(edge for net in netlist.nets for edge in layout.routes[net])
    assert layout.busiest_link == max(streams.values(), default=0) <= chip.network.links
    return layout


def check_places(layout: Layout, netlist: Netlist, chip: Chip) -> None:
    assert set(layout.places) == set(netlist.units)
    for kind in Kind:
        taken = Counter(place for unit, place in layout.places.items() if unit.kind is kind)
        assert taken <= Counter(places_for(kind, chip))


def check_tree(layout: Layout, net: Net, chip: Chip) -> None:
    edges = layout.routes[net]
    assert len(set(edges)) == len(edges)
    for start, end in edges:
        assert abs(start[0] - end[0]) + abs(start[1] - end[1]) == 1
        assert all(0 <= row < chip.grid.rows and 0 <= column < chip.grid.columns for row, column in (start, end))

    tree = nx.DiGraph(edges)
    for unit in net.units:
        row, column = layout.places[unit]
        switch = (row, min(max(column, 0), chip.grid.columns - 1))
        tree.add_edge(*((unit, switch) if unit in net.sources else (switch, unit)), hops=int(switch != (row, column)))
    root, leaves = (net.sinks[0], net.sources) if net.gathers else (net.sources[0], net.sinks)
    tree = tree.reverse() if net.gathers else tree
    assert nx.is_arborescence(tree)
    assert {node for node, children in tree.out_degree if not children} == set(leaves)
    assert layout.hops[net] == max(nx.single_source_dijkstra_path_length(tree, root, weight="hops").values())


@pytest.mark.parametrize(
    ("netlist", "chip"),
    [
        pytest.param(matmul(8, 8, results=8), PLASTICINE, id="one array on every PCU"),
        pytest.param(attention(4, 7, length=1), PLASTICINE, id="two arrays"),
        pytest.param(elementwise(4, operands=2, length=15), PLASTICINE, id="long chains"),
        pytest.param(elementwise(20, operands=1, length=3), PLASTICINE, id="many chains"),
        pytest.param(attention(20, 22, length=4), SN40L, id="two large arrays"),
        pytest.param(attention(7, 8, length=1, copies=8), SN40L, id="eight copies"),
    ],
)
def test_dense_netlists_route(netlist: Netlist, chip: Chip) -> None:
    checked_layout(netlist, chip)


def test_nets_give_way_when_links_are_scarce() -> None:
    netlist = attention(4, 7, length=1)
    assert checked_layout(netlist, PLASTICINE).busiest_link > 2
    checked_layout(netlist, with_links(PLASTICINE, 2))


def test_equal_netlists_get_equal_layouts() -> None:
    chip = with_links(PLASTICINE, 2)
    assert checked_layout(matmul(8, 8, results=8), chip) == checked_layout(matmul(8, 8, results=8), chip)


def test_the_places_form_a_checkerboard_between_address_generators() -> None:
    pcus, pmus = places_for(Kind.PCU, PLASTICINE), places_for(Kind.PMU, PLASTICINE)
    assert len(set(pcus)) == len(set(pmus)) == 64
    assert {sum(place) % 2 for place in pcus} == {0}
    assert {sum(place) % 2 for place in pmus} == {1}
    generators = Counter(places_for(Kind.ADDRESS_GENERATOR, PLASTICINE))
    assert set(generators) == {(row, column) for row in range(8) for column in (-1, 16)}
    assert generators.total() == 34
    assert set(generators.values()) == {2, 3}


def test_a_small_program_stays_small_on_a_large_chip() -> None:
    assert max(checked_layout(elementwise(2, operands=2, length=3), SN40L).hops.values()) <= 6


def test_a_netlist_may_lack_pcus_or_be_empty() -> None:
    build = Builder()
    checked_layout(build.netlist(), PLASTICINE)
    build.store(build.load(generators=4, pmus=4))
    checked_layout(build.netlist(), PLASTICINE)


def test_a_net_that_is_listed_twice_takes_links_twice() -> None:
    build = Builder()
    source, sink = build.add(Kind.PCU, 1), build.add(Kind.PMU, 1)
    for _ in range(4 * PLASTICINE.network.links + 1):  # one more than can leave any switch
        build.join(source, sink)
    assert isinstance(place_and_route(build.netlist(), PLASTICINE), Refusal)


@pytest.mark.parametrize(
    ("kind", "count", "reason"),
    [
        (Kind.PCU, 70, "it needs 70 PCUs, and the chip has 64"),
        (Kind.PMU, 65, "it needs 65 PMUs, and the chip has 64"),
        (Kind.ADDRESS_GENERATOR, 35, "it needs 35 address generators, and the chip has 34"),
    ],
)
def test_too_many_units_are_refused(kind: Kind, count: int, reason: str) -> None:
    build = Builder()
    build.add(kind, count)
    assert place_and_route(build.netlist(), PLASTICINE) == Refusal(reason)


def test_a_chip_may_have_fewer_units_than_places() -> None:
    chip = replace(PLASTICINE, pcu=replace(PLASTICINE.pcu, count=32))
    checked_layout(matmul(4, 8, results=4), chip)
    assert place_and_route(matmul(5, 7, results=4), chip) == Refusal("it needs 35 PCUs, and the chip has 32")


def test_too_few_links_are_refused() -> None:
    refusal = place_and_route(matmul(8, 8, results=8), with_links(PLASTICINE, 1))
    assert isinstance(refusal, Refusal)
    assert re.fullmatch(r"the only link from \(\d+, \d+\) to \(\d+, \d+\) is taken", refusal.reason)

    refusal = place_and_route(elementwise(4, operands=6, length=15), with_links(PLASTICINE, 2))
    assert isinstance(refusal, Refusal)
    assert re.fullmatch(r"the 2 links from \(\d+, \d+\) to \(\d+, \d+\) are all taken", refusal.reason)


def test_a_net_has_a_single_end() -> None:
    build = Builder()
    with pytest.raises(ValueError, match="2 sources to 2 sinks"):
        build.join(build.add(Kind.PMU, 2), build.add(Kind.PCU, 2))
