"""Give every net a tree of links between the switches, within the links' capacity.

A tree grows one branch at a time. A branch is a path with at most one turn if such a path has room, and otherwise
the result of a search. As in PathFinder (McMurchie and Ebeling, 1995), a search may overfill an edge at a price.
The nets on such edges are then ripped up and routed again, at a higher price, until those with a choice give way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import networkx as nx

from ....ir.chip import Chip, Grid
from ....ir.errors import Refusal
from ....ir.fabric.netlist import Net, Netlist, Unit
from .place import Place, distance, place

Edge = tuple[Place, Place]  # from a switch to its neighbour, in the direction that the data flows

# The mapping can retry with less parallelism, so an early refusal is worth more than a late success. Effort is
# counted, not timed, so that every machine gives the same answer.
_ROUNDS = 12
_SEARCH_STEPS_PER_SWITCH = 100
_LEAST_SEARCH_STEPS = 8_000

_OVERFILL_COST = 4.0  # in hops, for each stream too many on an edge
_HISTORY_COST = 1.0  # in hops, for each round that an edge ended overfull


@dataclass(frozen=True)
class Layout:
    """Where everything went. Of a net that the netlist lists twice, this shows the slower tree."""

    places: Mapping[Unit, Place]
    routes: Mapping[Net, tuple[Edge, ...]]  # between switches; an address generator's own connection is no link
    hops: Mapping[Net, int]  # on the longest path from a source to a sink, that connection included
    busiest_link: int  # the most streams that go from one switch to one neighbour


@dataclass(frozen=True)
class _Tree:
    edges: tuple[Edge, ...]
    hops: int


def place_and_route(netlist: Netlist, chip: Chip, room: int = 1) -> Layout | Refusal:
    """Lay the netlist out on the chip, or name the resource that ran out."""
    places = place(netlist, chip, room)
    if isinstance(places, Refusal):
        return places
    router = _Router(chip, places)
    trees = router.route_all(netlist.nets)
    if isinstance(trees, Refusal):
        return trees
    slowest = dict(sorted(zip(netlist.nets, trees, strict=True), key=lambda routed: routed[1].hops))
    return Layout(
        places=places,
        routes={net: slowest[net].edges for net in netlist.nets},
        hops={net: slowest[net].hops for net in netlist.nets},
        busiest_link=max(router.streams.values(), default=0),
    )


class _Router:
    """The links that are taken so far, and what the earlier rounds have taught about them."""

    def __init__(self, chip: Chip, places: Mapping[Unit, Place]) -> None:
        self.grid = chip.grid
        self.links = chip.network.links
        self.places = places
        self.streams: Counter[Edge] = Counter()
        self.history: dict[Edge, float] = {}
        self.steps_left = max(_LEAST_SEARCH_STEPS, _SEARCH_STEPS_PER_SWITCH * self.grid.rows * self.grid.columns)

    def route_all(self, nets: tuple[Net, ...]) -> list[_Tree] | Refusal:
        trees = [self._route(net) for net in nets]
        for _ in range(_ROUNDS):
            overfull = self._overfull()
            if not overfull or self.steps_left <= 0:
                break
            for edge in overfull:
                self.history[edge] = self.history.get(edge, 0.0) + _HISTORY_COST
            for index, tree in enumerate(trees):
                # An earlier net may have given way already, and then this one can stay.
                if self.steps_left > 0 and any(self.streams[edge] > self.links for edge in tree.edges):
                    self.streams.subtract(tree.edges)
                    trees[index] = self._route(nets[index])
        if overfull := self._overfull():
            start, end = max(overfull, key=self.streams.__getitem__)
            if self.links == 1:
                return Refusal(f"the only link from {start} to {end} is taken")
            return Refusal(f"the {self.links} links from {start} to {end} are all taken")
        return trees

    def _overfull(self) -> list[Edge]:
        return [edge for edge, streams in self.streams.items() if streams > self.links]

    def _route(self, net: Net) -> _Tree:
        """Grow a tree from the net's single end, joining each leaf to the nearest switch that is already in it."""
        (root,), leaves = (net.sinks, net.sources) if net.gathers else (net.sources, net.sinks)
        origin, root_hops = self._entry(root)
        entries = sorted(map(self._entry, leaves), key=lambda entry: distance(entry[0], origin))
        depths = {origin: root_hops}
        edges: list[Edge] = []
        nearest = {leaf: (distance(leaf, origin), origin) for leaf, _ in entries}  # of those that are still to join
        for leaf in list(nearest):
            _, target = nearest.pop(leaf)
            if leaf in depths:
                continue
            branch = self._branch(leaf, target, depths, net.gathers)
            edges += _edges(branch, net.gathers)
            for parent, child in pairwise(reversed(branch)):
                depths[child] = depths[parent] + 1
            for (row, column), (gap, _) in nearest.items():
                for switch in branch[:-1]:
                    if (new_gap := abs(row - switch[0]) + abs(column - switch[1])) < gap:
                        gap, _ = nearest[row, column] = new_gap, switch
        self.streams.update(edges)
        return _Tree(tuple(edges), max(depths[switch] + hops for switch, hops in entries))

    def _entry(self, unit: Unit) -> tuple[Place, int]:
        """The unit's switch, and the hops to it: one from beyond the edge of the grid, and otherwise none."""
        row, column = self.places[unit]
        inside = min(max(column, 0), self.grid.columns - 1)
        return (row, inside), abs(column - inside)

    def _branch(self, leaf: Place, target: Place, tree: Mapping[Place, int], gathers: bool) -> list[Place]:
        """The switches from a leaf to the tree, of which `target` is the nearest."""

        def load(path: list[Place]) -> tuple[int, int]:
            streams = [self.streams.get(edge, 0) for edge in _edges(path, gathers)]
            return max(streams), sum(streams)

        def cost(near: Place, far: Place, _: object) -> float:
            self.steps_left -= 1
            if near in tree:  # the branch has arrived, and the rest of the way to the target is cut off below
                return 0.0 if far in tree else 1.0
            edge = (near, far) if gathers else (far, near)
            excess = max(0, self.streams.get(edge, 0) + 1 - self.links)
            return (1.0 + self.history.get(edge, 0.0)) * (1.0 + _OVERFILL_COST * excess)

        is_straight = leaf[0] == target[0] or leaf[1] == target[1]
        paths = [_one_turn(leaf, target), *([] if is_straight else [_one_turn(target, leaf)[::-1]])]
        (fullest, _), path = min(((load(each), each) for each in paths), key=lambda pair: pair[0])
        if fullest < self.links or self.steps_left <= 0:
            return path
        found: list[Place] = nx.astar_path(_switches(self.grid), leaf, target, heuristic=distance, weight=cost)
        arrival = next(index for index, switch in enumerate(found) if switch in tree)
        return found[: arrival + 1]


@cache
def _switches(grid: Grid) -> nx.Graph:
    return nx.freeze(nx.grid_2d_graph(grid.rows, grid.columns))


def _one_turn(start: Place, end: Place) -> list[Place]:
    """The dimension-order path: along the row of `start`, then along the column of `end`."""
    along = [(start[0], column) for column in range(start[1], end[1], 1 if end[1] > start[1] else -1)]
    down = [(row, end[1]) for row in range(start[0], end[0], 1 if end[0] > start[0] else -1)]
    return [*along, *down, end]


def _edges(branch: list[Place], gathers: bool) -> list[Edge]:
    """A branch is listed from its leaf, which is the way that data flows only in a gathering tree."""
    return list(pairwise(branch if gathers else reversed(branch)))
