"""Counts what one thread block does with tiles of some sizes: its instructions, products, traffic and waits."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...ir.expr import Dot, Expr, free_in
from ...ir.target import Role
from ...ir.timings import Timings
from ...ir.types import Axis
from .accesses import PATCH
from .census import Census, Loops, Meeting, Merge
from .kernel_time import Tiles, axes_of
from .layout import Layout, of_lanes, of_two_sides
from .traffic import Traffic, Trips, moving_instructions

_FULL_WIDTH = 64  # of a product; a narrower one waits for its operands to come from the staging memory
_RELOAD_COLUMNS = 8  # to read a left operand from there costs as much as so many more columns would
_COPIES_OF_A_ROW = 8  # beside two-sided tiles, several threads each compute the same element of a vector
_LANES_IN_A_ROW = 4
_DECODING_WORDS = 1.5  # for each element of an operand: as an f32, and then packed
_TREE_STEPS, _ROW_STEPS = 8, 3  # of a user's combiner: within a warp and among four, or among the lanes of a row


class Block:
    """The times are those that it would take with a unit to itself."""

    def __init__(self, census: Census, tiles: Tiles, trips: Trips, timings: Timings, cache_bytes: int) -> None:
        matrices = census.rows.products(lambda index: tiles[index.axis])
        vectors = [(dot, loops) for dot, loops in census.products if dot not in matrices]
        meetings = census.meetings + [Meeting.of(dot, loops) for dot, loops in vectors]
        self._census, self._trips, self._timings = census, trips, timings
        self.layout = _layout(census, tiles, meetings, has_products=bool(matrices))
        self.traffic = Traffic(self.layout, timings, cache_bytes)
        self.flops = self.instructions = self.waits = 0.0
        self.code = 0.0  # its length: the work of a thread on a tile is unrolled
        self.barriers = set[Loops]()  # the loops in which its warps meet
        self.crossing = 0.0  # to reduce across the rows of two-sided tiles, which other blocks cannot hide
        self.has_loader = False
        self.fed_trips = 0.0  # of the loops whose tiles a loader brings
        self.slots = 1  # of those tiles
        self.words: dict[Expr, float] = {}  # of a register, for each element of a tile that threads load
        self.prepares = False  # an operand, for which all its warpgroups stop

        self._count_instructions(vectors)
        if any(each.is_in_nibbles for each in census.accesses):  # an element is multiplied as soon as it is decoded
            self.words |= {arg: 0 for dot, _ in vectors for arg in dot.args}
        for dot, loops in (each for each in census.products if each[0] in matrices):
            self.flops += self._flops(dot) * trips(loops)
        for each in meetings:
            self._add_meeting(each)
        self.waits += timings.meeting_seconds * sum(map(trips, census.exchanges))
        self._add_accesses(operands={arg for dot in matrices for arg in dot.args})

    def elements(self, axes: tuple[Axis, ...]) -> int:
        """That its threads work on, for a tile with these axes. Those that have none are not free for other work."""
        sides = [self.layout.extents[axis] for axis in self.wide(axes)]
        copies = 1
        if self.layout.rows and len(sides) == 1:
            copies = _COPIES_OF_A_ROW if self.layout.rows in axes else self.layout.threads // _LANES_IN_A_ROW
        return max(math.prod(sides) * copies, self.layout.threads)

    def wide(self, axes: Iterable[Axis]) -> list[Axis]:
        return [axis for axis in axes if self.layout.tiles[axis] > 1]

    def _done(self, axes: tuple[Axis, ...], loops: Loops) -> float:
        """For how many elements, over all trips. A coarse block does once what all its cells have in common."""
        grid = axes_of(each.index for each in self._census.grid)
        cut = (axis for axis in grid if axis.size > self.layout.tiles[axis])
        is_common = not loops and set(axes).isdisjoint(cut)
        return self.elements(axes) * self._trips(loops) / (self._census.coarsening if is_common else 1)

    def _count_instructions(self, vector_products: list[tuple[Dot, Loops]]) -> None:
        layout, timings = self.layout, self._timings
        self.instructions = timings.block_instructions * layout.threads
        code = 0.0
        for (axes, loops, repeats), count in self._census.instructions.items():
            count /= max((math.gcd(run, layout.held) for axis, run in repeats if self.wide([axis])), default=1)
            self.instructions += count * self._done(axes, loops)
            code += count * self.elements(axes)
        sums = [
            Merge(2, axes_of(free_in([*dot.args, *dot.over])), axes_of(dot.free), loops, is_own=False)
            for dot, loops in vector_products
        ]
        for each in sums:  # the first term is a product too
            self.instructions += each.instructions * self._done(each.results, each.loops)
        for count, terms, results, loops, is_own in (*self._census.merges, *sums):
            steps = max(self.elements(terms) - self.elements(results), 0)  # a vector's copies may outnumber them
            code += count * steps
            self.instructions += count * steps * self._trips(loops)
            if set(self.wide(terms)) - set(results):  # then each thread merges its result with the others'
                lanes = _LANES_IN_A_ROW * layout.extents[layout.rows] * (layout.rows in results) if layout.rows else 0
                across = lanes * (timings.row_shuffle_instructions + is_own * _ROW_STEPS * count)
                among = layout.threads * (timings.shuffle_instructions + is_own * _TREE_STEPS * count)
                self.instructions += (across if layout.rows else among) * self._trips(loops)
        self.code = code / layout.threads

    def _flops(self, dot: Dot) -> float:
        """Of one trip, with what a poor shape costs as so many more."""
        layout, axes = self.layout, axes_of(free_in([*dot.args, *dot.over]))
        columns = math.prod(layout.tiles[index.axis] for index in dot.free if index.axis != layout.rows)
        widest = self._census.target.rule(Role.COLUMNS).most
        reloads = _RELOAD_COLUMNS * (1 / max(columns, _FULL_WIDTH) - 1 / widest) * (self._census.readers == 1)
        slowdown = max(1 + reloads, (1 + _FULL_WIDTH / max(columns, 8)) / 2)
        extents = [layout.extents[axis] for axis in self.wide(axes)]
        if not self._census.target.has_free_engines and layout.rows:  # each warp fetches all of the right operand
            slowdown = (1 + _FULL_WIDTH * layout.warpgroups / layout.extents[layout.rows]) / 2
        has_slabs = any(each > _FULL_WIDTH and each % _FULL_WIDTH for each in extents)
        slowdown *= (self._timings.slab_slowdown if has_slabs else 1) / self._census.target.speed_up(dot)
        return 2 * math.prod(extents) * slowdown

    def _add_meeting(self, meeting: Meeting) -> None:
        timings, layout, times = self._timings, self.layout, self._trips(meeting.loops)
        over, kept = self.wide(meeting.over), self.wide(meeting.kept)
        if not meeting.over:
            self.prepares = True
            self.waits += times * timings.handover_seconds
        elif over and layout.rows is None:
            self.waits += times * (timings.cluster_seconds if layout.cluster > 1 else timings.meeting_seconds)
        elif layout.rows in over or (over and kept and layout.rows not in kept):  # that has rows of its own
            columns = math.prod(layout.tiles[axis] for axis in kept)
            self.crossing += times * timings.across_rows_seconds * max(columns, PATCH) / _FULL_WIDTH
        else:
            return
        self.barriers.add(meeting.loops)

    def _add_accesses(self, operands: set[Expr]) -> None:
        timings, layout, waits = self._timings, self.layout, dict[Loops, float]()
        for access in self._census.accesses:
            times, axes = self._trips(access.loops), axes_of(access.place.free)
            if access.joins_earlier and self.elements(axes) == layout.threads:  # with more for a thread, it does not
                continue
            self.traffic.add(access, self._trips)
            if not (is_bulk := access.is_bulk(layout.tiles, layout.rows)):
                self.instructions += moving_instructions(access, layout, timings) * self._done(axes, access.loops)
                if not (access.is_store or self.flops):
                    run = access.moved_together(layout.tiles, layout.rows, layout.held)
                    self.words[access.buffer.ref] = max(access.buffer.ref.stored.size_bytes / 4, 1 / run)
                elif access.is_in_nibbles:
                    self.words[access.buffer.ref] = _DECODING_WORDS
                self.prepares |= access.buffer.ref in operands and layout.rows not in axes
            is_fed = is_bulk and access.is_ahead
            self.has_loader |= is_fed and self._census.target.has_free_engines
            if not access.is_store:
                if is_fed and (access.loops or not self.fed_trips):
                    self.slots, self.fed_trips = access.buffer.slots, times * bool(access.loops)
                is_hidden = is_fed and (access.loops or access.buffer.slots > 1)
                is_cached = access.place.tensor.size_bytes <= self.traffic.cache_bytes
                wait = 0 if is_hidden else timings.cached_load_seconds if is_cached else timings.load_seconds
                wait += timings.load_seconds * (access.awaits_positions and not is_hidden)
                waits[access.loops] = max(waits.get(access.loops, 0), wait * times)
        for loops, wait in waits.items():  # with no barrier in it, a loop is unrolled, and its trips' loads overlap
            self.waits += wait * (timings.unrolled_share if loops and loops not in self.barriers else 1)
        self.waits += timings.trip_seconds * sum(map(self._trips, self._census.mixed_loops)) * self.has_loader


def _layout(census: Census, tiles: Tiles, meetings: list[Meeting], has_products: bool) -> Layout:
    def size(axes: tuple[Axis, ...]) -> int:
        return math.prod(tiles[axis] for axis in axes)

    if not (rows := census.rows.chosen(lambda index: tiles[index.axis])):
        return of_lanes(tiles, max(map(size, census.shapes), default=1), census.accesses, census.target)
    is_divided = all(rows.axis not in over and size(kept) > 1 for over, kept, _ in meetings if size(over) > 1)
    overhangs = has_products or any(each.is_staged and len(each.sides(tiles)) > 1 for each in census.accesses)
    warpgroups = census.rows.workers(rows, lambda index: tiles[index.axis]) if is_divided else 1
    return of_two_sides(tiles, rows.axis, warpgroups, overhangs, census.target)
