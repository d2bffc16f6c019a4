"""Give every unit a place on the chip, without annealing.

PCUs go first, since their arrays and chains have the most structure: the chip is halved again and again, and so is
the list of PCUs. Then each PMU and address generator takes the free place nearest to the units that it talks to.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ....ir.chip import Chip
from ....ir.errors import Refusal
from ....ir.fabric.netlist import PLURALS, Kind, Net, Netlist, Unit

Place = tuple[int, int]  # row and column
_Block = list[list[Unit]]  # PCUs that are placed together, row by row: an array, or a single one


# What counts against a place, beside the links that it adds to the unit's nets. All are in links.
_FARTHEST_HOP_COST = 0.05  # for each hop to the far end of a net, which sets its latency
_EDGE_HOP_COST = 0.3  # for each hop to the chip's edge, where an address generator will be
_SHARED_LINE_COST = 0.5  # for each such unit in the same row or column, whose streams reach this far


def place(netlist: Netlist, chip: Chip, room: int = 1) -> dict[Unit, Place] | Refusal:
    """A place of its own kind for each unit, or the kind that the chip has too few of.

    With more `room`, the units spread over that many times the area, away from the edges, where switches lack links.
    """
    sites = {kind: places_for(kind, chip) for kind in Kind}
    counts = {Kind.PCU: chip.pcu.count, Kind.PMU: chip.pmu.count, Kind.ADDRESS_GENERATOR: chip.dram.address_generators}
    needed = Counter(unit.kind for unit in netlist.units)
    for kind in Kind:
        available = min(counts[kind], len(sites[kind]))
        if needed[kind] > available:
            return Refusal(f"it needs {needed[kind]} {PLURALS[kind]}, and the chip has {available}")

    # A small program keeps to one corner, close to address generators. Where it has more PMUs than PCUs, the
    # PCUs spread out, so that the PMUs fit between them.
    def remoteness(site: Place) -> tuple[bool, int]:
        is_on_edge = site[0] in (0, chip.grid.rows - 1) or site[1] in (0, chip.grid.columns - 1)
        return room > 1 and is_on_edge, max(site)

    corner = sorted(sites[Kind.PCU], key=remoteness)[: room * max(needed[Kind.PCU], needed[Kind.PMU])]
    places = _bisect(_blocks(netlist), corner)
    for kind in (Kind.PMU, Kind.ADDRESS_GENERATOR):
        _place_near_partners(kind, sites[kind], places, netlist, chip)
    return {unit: places[unit] for unit in netlist.units}


def places_for(kind: Kind, chip: Chip) -> list[Place]:
    """Where units of this kind can be. A place that several address generators share is listed once for each."""
    rows, columns = chip.grid.rows, chip.grid.columns
    if kind is Kind.ADDRESS_GENERATOR:
        right = chip.dram.address_generators // 2
        sides = ((-1, chip.dram.address_generators - right), (columns, right))
        return [((2 * index + 1) * rows // (2 * count), column) for column, count in sides for index in range(count)]
    colour = 0 if kind is Kind.PCU else 1
    return [(row, column) for row in range(rows) for column in range(columns) if (row + column) % 2 == colour]


def distance(first: Place, second: Place) -> int:
    return abs(first[0] - second[0]) + abs(first[1] - second[1])


def _blocks(netlist: Netlist) -> list[_Block]:
    """The PCUs in dataflow order. A stage is an array if one net feeds its first row and another its first column."""
    stages: dict[tuple[str, int], list[Unit]] = defaultdict(list)
    for unit in netlist.units:
        if unit.kind is Kind.PCU:
            stages[unit.owner, unit.copy].append(unit)

    fed_together: dict[tuple[str, int], set[frozenset[int]]] = defaultdict(set)
    for net in netlist.nets:
        numbers: dict[tuple[str, int], set[int]] = defaultdict(set)
        for sink in net.sinks:
            if sink.kind is Kind.PCU:
                numbers[sink.owner, sink.copy].add(sink.number)
        for stage, group in numbers.items():
            fed_together[stage].add(frozenset(group))

    blocks: list[_Block] = []
    for stage, units in stages.items():
        units.sort(key=lambda unit: unit.number)
        width = _array_width(len(units), fed_together[stage])
        if width is None:
            blocks += [[[unit]] for unit in units]
        else:
            blocks.append([units[start : start + width] for start in range(0, len(units), width)])
    return blocks


def _array_width(count: int, fed_together: set[frozenset[int]]) -> int | None:
    for width in range(2, count // 2 + 1):
        if count % width == 0 and {frozenset(range(width)), frozenset(range(0, count, width))} <= fed_together:
            return width
    return None


def _bisect(blocks: list[_Block], region: list[Place]) -> dict[Unit, Place]:
    """Cut the blocks into an earlier and a later half, and the region in proportion, until each block is alone."""
    places: dict[Unit, Place] = {}
    latest = (0, 0)
    pending = [(blocks, region)] if blocks else []
    while pending:
        blocks, region = pending.pop()
        region = _along_longer_side(region)
        if len(blocks) == 1:
            places |= _fill(blocks[0], region)
            latest = region[len(region) // 2]
            continue
        # The earlier half starts at the end where the last block went, so that a chain of PCUs stays unbroken.
        if distance(region[-1], latest) < distance(region[0], latest):
            region.reverse()
        totals = list(accumulate(len(block) * len(block[0]) for block in blocks))
        half = min(range(1, len(blocks)), key=lambda count: abs(2 * totals[count - 1] - totals[-1]))
        cut = len(region) * totals[half - 1] // totals[-1]
        pending += [(blocks[half:], region[cut:]), (blocks[:half], region[:cut])]
    return places


def _is_wide(region: Sequence[Place]) -> bool:
    rows, columns = zip(*region, strict=True)
    return bool(max(columns) - min(columns) > max(rows) - min(rows))


def _along_longer_side(region: Sequence[Place]) -> list[Place]:
    return sorted(region, key=lambda place: place[::-1]) if _is_wide(region) else sorted(region)


def _fill(block: _Block, region: list[Place]) -> dict[Unit, Place]:
    """Slice a region, sorted along its longer side, into the block's lines, so that its broadcasts run straight."""
    # Of rows and columns, the more numerous take the short way across.
    lines = block if len(block) >= len(block[0]) else [list(column) for column in zip(*block, strict=True)]
    across = 0 if _is_wide(region) else 1
    places: dict[Unit, Place] = {}
    for index, line in enumerate(lines):
        strip = region[index * len(region) // len(lines) : (index + 1) * len(region) // len(lines)]
        strip.sort(key=lambda place: place[across])
        for position, unit in enumerate(line):
            places[unit] = strip[position * len(strip) // len(line)]
    return places


def _place_near_partners(
    kind: Kind, sites: list[Place], places: dict[Unit, Place], netlist: Netlist, chip: Chip
) -> None:
    """Add the units of one kind to `places`, each at the free site that costs least."""
    nets_of: dict[Unit, list[Net]] = {unit: [] for unit in netlist.units if unit.kind is kind}
    for net in netlist.nets:
        for unit in net.units:
            if unit.kind is kind:
                nets_of[unit].append(net)

    rows, columns = np.array(sites, dtype=np.int16).reshape(-1, 2).T
    # From each row, and each column, to each site. Address generators lie one column beyond either edge.
    down = np.abs(np.arange(chip.grid.rows, dtype=np.int16)[:, None] - rows)
    across = np.abs(np.arange(-1, chip.grid.columns + 1, dtype=np.int16)[:, None] - columns)
    hops_to_edge = np.minimum(columns, chip.grid.columns - 1 - columns)
    crowding, taken = np.zeros(len(sites)), np.zeros(len(sites))
    claims: dict[Unit, tuple[int, NDArray[np.bool_]]] = {}  # the site of each, and those that it crowds

    def has_later_partner(unit: Unit) -> bool:
        return any(other.kind is kind and order[other] > order[unit] for net in nets_of[unit] for other in net.units)

    # One that is placed before another that it talks to, as a resident tensor may be, chooses again when all are there.
    order = {unit: number for number, unit in enumerate(nets_of)}
    again = dict.fromkeys(filter(has_later_partner, nets_of))
    for unit in (*nets_of, *again):
        if unit in claims:
            del places[unit]
            taken[claims[unit][0]] = 0
            crowding -= _SHARED_LINE_COST * claims[unit][1]
        cost, reach = crowding + taken, np.zeros(len(sites))
        for net in nets_of[unit]:
            if partners := [places[other] for other in net.units if other in places]:
                hops = down.take([row for row, _ in partners], 0) + across.take([each + 1 for _, each in partners], 0)
                # A tree can be joined anywhere, so only its nearest unit costs links.
                cost += hops.min(axis=0) + _FARTHEST_HOP_COST * (farthest := hops.max(axis=0))
                reach = np.maximum(reach, farthest)
            if kind is Kind.PMU and any(other.kind is Kind.ADDRESS_GENERATOR for other in net.units):
                cost += _EDGE_HOP_COST * hops_to_edge
                reach[:] = np.inf
        best = int(cost.argmin())
        row, column = places[unit] = sites[best]
        crowded = (down[row] + across[column + 1] <= reach[best]) & ((rows == row) | (columns == column))
        claims |= {unit: (best, crowded)} if unit in again else {}
        crowding += _SHARED_LINE_COST * crowded
        taken[best] = np.inf
