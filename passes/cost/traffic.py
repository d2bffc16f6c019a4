"""What a block's loads and stores ask of its unit, and what all the blocks' ask of the DRAM."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.analysis.transfers import WARP
from ...ir.expr import Index
from ...ir.schedule import Range
from ...ir.timings import Timings
from .accesses import LINE_BYTES, SECTOR_BYTES, Access
from .kernel_time import Tiles, all_trips, axes_of
from .layout import Layout

Trips = Callable[[tuple[Range, ...]], float]  # of some nested loops, in one block

_NARROWEST_SIDE = 32  # to which the copy engine pads a tile's columns


class _Fetch(NamedTuple):
    """Of one load by threads, over all trips. It saves what the unit's cache still holds."""

    sector_bytes: float
    fresh_bytes: float  # if a trip finds the sectors of the last one there
    line_bytes: float  # of room that this takes
    first_bytes: float  # if it finds those of its last sweep too, where a loop repeats that
    sweep_bytes: float  # of room that this takes


@dataclass
class Traffic:
    """The sum of one block's loads and stores."""

    layout: Layout
    timings: Timings
    cache_bytes: int  # that all units share
    bulk_bytes: float = 0
    padding_bytes: float = 0
    stored_bytes: float = 0
    lookups: float = 0  # of its threads' loads
    requests: float = 0  # of their stores
    merging_seconds: float = 0  # of the cache that all units share, for atomic updates and partly written sectors
    fetches: list[_Fetch] = field(default_factory=list)

    @property
    def copying_seconds(self) -> float:
        return self.bulk_bytes / self.timings.bulk_bytes_per_second

    def moving_seconds(self, together: int) -> float:
        """For its threads' bytes to pass between the caches, if its unit holds so many blocks."""
        room, fetched = self.timings.near_bytes / together, 0.0
        for each in self.fetches:
            kept, swept = (min(room / n, 1) ** self.timings.thrashing for n in (each.line_bytes, each.sweep_bytes))
            fetched += each.sector_bytes - kept * (each.sector_bytes - each.fresh_bytes)
            fetched -= swept * (each.fresh_bytes - each.first_bytes)
        return (fetched + self.stored_bytes) / self.timings.unit_bytes_per_second

    @property
    def issuing_seconds(self) -> float:
        return self.requests * self.timings.request_seconds + self.lookups * self.timings.lookup_seconds

    def add(self, access: Access, trips: Trips) -> None:
        tiles, times = self.layout.tiles, trips(access.loops)
        sides, size = axes_of(access.sides(tiles)), access.place.tensor.dtype.size_bytes
        if not access.is_bulk(tiles, self.layout.rows):
            (self._add_store if access.is_store else self._add_load)(access, trips)
            return
        if len(sides) == 1:
            return  # beside the matrices, a vector counts for nothing
        height, width = (tiles[axis] for axis in sides)
        is_lined_up = math.gcd(width, sides[-1].size) * size % LINE_BYTES == 0
        self.bulk_bytes += height * (width * size + (not is_lined_up) * self.timings.ragged_row_bytes) * times
        self.merging_seconds += (
            bool(access.combines) * height * width * size * times / SECTOR_BYTES * self.timings.atomic_sector_seconds
        )
        padded = math.prod(max(self.layout.extents[axis], _NARROWEST_SIDE) for axis in sides)
        self.padding_bytes += (padded - height * width) * size * times * (not access.is_store)

    def _add_load(self, access: Access, trips: Trips) -> None:
        layout, timings, tensor, times = self.layout, self.timings, access.place.tensor, trips(access.loops)
        footprint = access.footprint(layout.tiles, layout.rows, layout.held)
        # The blocks on a unit share much of a small array.
        missed = tensor.size_bytes / (tensor.size_bytes + timings.near_bytes / 4)
        missed *= times * (timings.missed_share if tensor.size_bytes <= self.cache_bytes else 1)
        repeating = [place for place, loop in enumerate(access.loops) if loop.index not in access.place.free]
        repeats = all_trips((access.loops[place] for place in repeating), layout.tiles)
        inner = (each for each in access.loops[min(repeating, default=0) :] if each.index in access.place.free)
        sweep_bytes, fresh = footprint.line_bytes * all_trips(inner, layout.tiles), footprint.fresh_bytes * missed
        self.fetches.append(
            _Fetch(
                footprint.sector_bytes * missed, fresh, footprint.line_bytes, fresh / (repeats or 1), sweep_bytes or 1
            )
        )
        sides = axes_of(access.sides(layout.tiles))
        is_copied = not sides or (layout.rows and len(sides) == 1 and layout.rows not in sides)
        self.lookups += (
            footprint.lookups
            * times
            / access.patches_together(layout.tiles, layout.rows)
            * (layout.threads // WARP if is_copied else 1)
        )

    def _add_store(self, access: Access, trips: Trips) -> None:
        layout, timings, times = self.layout, self.timings, trips(access.loops)
        footprint = access.footprint(layout.tiles, layout.rows, layout.held)
        sides = [layout.tiles[index.axis] for index in access.sides(layout.tiles)]
        is_relayed = len(sides) > 1 and access.is_staged and not access.is_scatter and sides[-1] >= WARP
        relayed = math.prod(sides) / WARP + footprint.line_bytes / LINE_BYTES  # it is turned in the staging memory
        self.stored_bytes += footprint.sector_bytes * times
        together = access.moved_together(layout.tiles, layout.rows, layout.held)
        times *= timings.dither_slowdown ** math.sqrt(together) if access.combines == "dithered" else 1
        self.requests += (relayed if is_relayed else footprint.lookups) * times
        if access.combines:
            sectors, is_sum = footprint.sector_bytes / SECTOR_BYTES, access.combines in ("add", "dithered")
            run = together if is_sum else 1
            repeats = math.prod(sides) - footprint.useful_bytes / access.place.tensor.dtype.size_bytes
            sectors += repeats / run  # updates of one element each take a turn
            conflicts = sectors / math.ceil(access.place.tensor.size_bytes / LINE_BYTES or 1)
            self.merging_seconds += times * (
                sectors * timings.atomic_sector_seconds
                + math.prod(sides) / run * timings.atomic_seconds
                + conflicts * timings.conflict_seconds
            )
        else:
            unwritten = (footprint.sector_bytes - footprint.useful_bytes) / SECTOR_BYTES
            self.merging_seconds += times * unwritten * timings.partial_sector_seconds


def moving_instructions(access: Access, layout: Layout, timings: Timings) -> float:
    """For each element that threads load or store."""
    tiles, rows, sides = layout.tiles, layout.rows, access.sides(layout.tiles)
    run, is_masked = access.moved_together(tiles, rows, layout.held), any(layout.is_masked(i.axis) for i in sides)
    each = timings.plain_instructions
    if (patches := access.patches_together(tiles, rows)) > 1:
        return timings.scattered_instructions / (patches * layout.held)
    if is_masked or not access.is_slice(tiles) or (rows and run == 1 and axes_of(sides) != (rows,)):
        clamped = sum(not set(sides).isdisjoint(position.free) for position in access.place.args)
        each = timings.scattered_instructions + is_masked + access.is_store + clamped * (not access.is_slice(tiles))
    is_packed = run == 1 and access.place.tensor.dtype.size_bytes < 4
    each += timings.turned_instructions * (len(sides) > 1 and sides[-1].axis == rows)
    return each / run + is_packed + (len(sides) > 1) * timings.unstaged_instructions


def dram_bytes(
    accesses: Sequence[Access], grid: tuple[Range, ...], tiles: Tiles, trips: Trips, cells: int, running: int, room: int
) -> float:
    """A tile comes from the cache if its array has `room` there, or if a block that is `running` beside it loads it."""
    total, seen, owns = 0.0, set(), [each.tile_bytes(tiles) * trips(each.loops) for each in accesses]
    passing = {each.place.tensor: own for each, own in zip(accesses, owns, strict=True)}
    stays = sum(min(own * running, tensor.size_bytes) for tensor, own in passing.items()) <= room
    for access, own in zip(accesses, owns, strict=True):
        axes, tensor = axes_of(access.place.free), access.place.tensor
        parts = {each.part for each in access.loops if each.index.axis in axes}
        sharers = all_trips((each for each in grid if each.index.axis not in axes and each.index not in parts), tiles)
        distinct = min(math.prod(axis.size for axis in axes) * tensor.dtype.size_bytes, tensor.size_bytes)
        if tensor in seen and (stays or access.earlier or not access.loops or distinct <= room):
            continue
        seen.add(tensor)
        once, missed = min(distinct, own * cells), own * cells / max(min(sharers, running), 1)
        if distinct <= room:
            missed = 0
        elif access.is_indirect:
            missed *= 1 - room / access.bytes_within(_wave(grid, tiles, running))
        elif access.is_computed and sharers == 1:  # it may map several positions to one element, for a wave to share
            wave = _wave(grid, tiles, running)
            missed = min(missed, access.bytes_within(wave) * math.prod(i.axis.size / n for i, n in wave.items()))
        total += (2 if access.combines else 1) * max(once, missed)
    return total


def _wave(grid: tuple[Range, ...], tiles: Tiles, running: float) -> dict[Index, int]:
    """How far the blocks that run together reach along each index of the grid."""
    lengths = {}
    for each in reversed(grid):
        lengths[each.index] = min(math.ceil(running) * tiles[each.index.axis], each.index.axis.size) or 1
        running /= all_trips([each], tiles) or 1
    return lengths
