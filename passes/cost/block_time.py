"""Predicts the time of a kernel on a GPU, whose units each hold as many thread blocks as have room.

Three things can bound it: the memories that all units share; a unit's engines; and the length of one block's path,
with its waits, which only the other blocks on that unit can hide.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.analysis.positions import Runs
from ...ir.analysis.precision import may_use_rough_functions
from ...ir.analysis.rows import Rows
from ...ir.expr import Dot, Expr, Read, Reduce, Ref, free_in
from ...ir.schedule import Assign, Controller, Engine, Kernel, Range, Stage
from ...ir.target import Role, Target, Timings
from ...ir.types import Axis
from ...ir.walk import postorder
from .accesses import PATCH, Access, accesses_of
from .instructions import addressing, held_values, idle_instructions, instructions, merging, narrowing, unmasked_nodes
from .kernel_time import MODEL_ERROR, Model, Tiles, all_trips, axes_of, room_for_parts
from .layout import Layout, of_lanes, of_two_sides
from .traffic import Traffic, Trips, dram_bytes, moving_instructions

_MOST_WARPGROUPS = 16  # on a unit
_UNIT_REGISTERS = 512  # for each thread of a warpgroup, between all of them
_THREAD_REGISTERS = 255
_SPARE_REGISTERS = 24  # for addresses and temporaries
_FULL_WIDTH = 64  # of a product; a narrower one waits for its operands to come from the staging memory
_RELOAD_COLUMNS = 8  # to read a left operand from there costs as much as so many more columns would
_SHARPNESS = 10  # the order of the norm of limits, which slow each other down only when they are close
_COPIES_OF_A_VECTOR = 8  # beside two-sided tiles, several threads each compute the same element of one
_COPIES_OF_A_COLUMN = 2  # and so many times more load one that lies along the columns
_LANES_IN_A_ROW = 4
_TREE_STEPS, _ROW_STEPS = 8, 3  # of a user's combiner: within a warp and among four, or among the lanes of a row

_Loops = tuple[Range, ...]


class _Meeting(NamedTuple):
    """Of a block's warps: to reduce a tile `over` some axes, or with none to hand an operand over."""

    over: tuple[Axis, ...]
    kept: tuple[Axis, ...]
    loops: _Loops

    @staticmethod
    def of(node: Reduce | Dot, loops: _Loops) -> _Meeting:
        return _Meeting(axes_of(node.over), axes_of(node.free), loops)


class _Merge(NamedTuple):
    """A reduction within a tile, which takes a step for each of its terms but the first of each result."""

    instructions: float  # of a step
    terms: tuple[Axis, ...]
    results: tuple[Axis, ...]
    loops: _Loops
    is_own: bool  # whether the combiner is the user's

    @staticmethod
    def of(node: Reduce, loops: _Loops, is_narrow: bool) -> _Merge:
        terms = axes_of(free_in([*node.args, *node.over]))
        each = merging(node.combiner, is_narrow)
        return _Merge(each, terms, axes_of(node.free), loops, is_own=not node.combiner.is_predefined)


class _Times(NamedTuple):
    """That one block takes of each part of its unit."""

    matrix: float
    vector: float
    crossing: float
    issuing: float  # its threads' loads and stores
    moving: float  # their bytes
    copying: float


@dataclass
class _Block:
    """What one block does. The times are those that it would take with a unit to itself."""

    layout: Layout
    traffic: Traffic
    trips: Trips
    flops: float = 0
    instructions: float = 0
    code: float = 0  # its length: the work of a thread on a tile is unrolled
    waits: float = 0
    barriers: set[_Loops] = field(default_factory=set)  # the loops in which its warps meet
    crossing: float = 0  # to reduce across the rows of two-sided tiles, which other blocks cannot hide
    has_loader: bool = False
    fed_trips: float = 0  # of the loops whose tiles a loader brings
    slots: int = 1  # of those tiles
    prepares: bool = False  # an operand, for which all its warpgroups stop

    def elements(self, axes: tuple[Axis, ...]) -> int:
        """That its threads work on, for a tile with these axes. Those that have none are not free for other work."""
        sides = [self.layout.extents[axis] for axis in self.wide(axes)]
        copies = _COPIES_OF_A_VECTOR if self.layout.rows and len(sides) == 1 else 1
        is_whole = self.layout.rows not in axes and len(sides) == 1  # each warpgroup has all of it
        return max(math.prod(sides) * copies * (self.layout.warpgroups if is_whole else 1), self.layout.threads)

    def wide(self, axes: Iterable[Axis]) -> list[Axis]:
        return [axis for axis in axes if self.layout.tiles[axis] > 1]


class BlockModel(Model):
    def __init__(self, kernel: Kernel, target: Target, may_deepen: bool = False) -> None:
        """If it `may_deepen`, `metapipeline` will still add slots where there is room."""
        super().__init__(kernel, target)
        self._may_deepen = may_deepen
        self._readers = 1 + any(map(_has_products_in_turn, kernel.controllers[1:]))
        mixed = (loop for loop in kernel.controllers[1:] if any(each.engine is Engine.VECTOR for each in loop.stages))
        self._mixed_loops = [
            loops for loop in mixed for loops in self._loops if loops[-len(loop.ranges) :] == loop.ranges
        ]
        assert target.timings and target.ordering
        self._timings, self._cache_bytes = target.timings, target.ordering.cache_bytes // 2  # each half has a copy
        self._coarsening, buffers = kernel.grid.coarsening, kernel.buffers
        self._runs, self._counted, self._rows = Runs(kernel), set[Expr](), Rows(kernel, target)
        self._is_narrow = all(each.dtype.is_narrow for each in kernel.writes)
        self._is_rough = may_use_rough_functions(kernel)
        self._accesses = list(accesses_of(kernel, self._runs, target))
        self._instructions = defaultdict[tuple[tuple[Axis, ...], _Loops], float](float)
        self._idle_code = defaultdict[tuple[Axis, ...], float](float)
        self._products: list[tuple[Dot, _Loops]] = []
        self._meetings: list[_Meeting] = []
        self._merges: list[_Merge] = []
        stored = {each.value for each in kernel.top.stores}
        self._kept = {buffer.ref for buffer in buffers.values() if buffer.space == target.local.name} - stored
        self._known: dict[frozenset[tuple[Axis, int]], float] = {}
        self._held: list[list[Expr]] = []
        self._read_by_threads: list[tuple[Ref, ...]] = []
        for access in self._accesses:
            self._add_addressing(access.place, access.loops)
        for stage, around in kernel.walk():
            if isinstance(stage, Stage) and stage.engine is not Engine.COPY:
                self._add_arithmetic(stage, tuple(each for loop in around[1:] for each in loop.ranges), stored)
                self._add_held(stage, states=[ref for loop in around[1:] for ref in loop.produces])
        sweeps = [child for child in kernel.top.body if isinstance(child, Controller)]
        self._sweep = sweeps[0] if len(sweeps) == 1 and sweeps[0].states and len(sweeps[0].ranges) == 1 else None
        self._room_for_parts = room_for_parts(kernel)
        self._shapes = {axes_of(ref.indices) for ref in buffers}

    def _add_addressing(self, place: Read, loops: _Loops) -> None:
        """The compiler computes a position once, outside the loops that it does not vary with, and once for a run."""
        longest = self._target.staging.row_alignment_bytes // place.tensor.dtype.size_bytes
        run = math.gcd(self._runs.contiguous(place, place.free[-1]), longest) if place.free else 1
        for node in postorder(place.args, skip=lambda node: node in self._counted or not node.args):
            self._counted.add(node)
            own = loops if any(each.index in node.free for each in loops) else ()
            self._instructions[axes_of(node.free), own] += addressing(node) / run

    def _add_arithmetic(self, stage: Stage, loops: _Loops, stored: set[Expr]) -> None:
        nodes, unmasked = list(postorder(stage.values)), unmasked_nodes(stage.values)
        for indices, count in instructions(unmasked, self._is_narrow, self._is_rough).items():
            self._instructions[axes_of(indices), loops] += count
        for node in filter(idle_instructions, nodes):
            self._idle_code[axes_of(node.free)] += idle_instructions(node)
        self._merges += [_Merge.of(node, loops, self._is_narrow) for node in unmasked if isinstance(node, Reduce)]
        self._products += [(node, loops) for node in nodes if isinstance(node, Dot)]
        self._meetings += [_Meeting.of(node, loops) for node in nodes if isinstance(node, Reduce)]
        for ref in stage.produces:
            self._instructions[axes_of(ref.indices), loops] += narrowing(ref.stored)
            if ref not in self._kept and ref not in stored:  # an operand, which threads write to the staging memory
                self._instructions[axes_of(ref.indices), loops] += 2
                self._meetings += [_Meeting((), (), loops)] * 2
        if stage.engine is Engine.VECTOR:
            for ref in stage.consumes:
                self._instructions[axes_of(ref.indices), loops] += ref.stored.is_narrow

    def _add_held(self, stage: Stage, states: list[Ref]) -> None:
        """The `states` of the loops around it stay in the registers throughout."""
        assigned = (each.target for each in stage.statements if isinstance(each, Assign))
        own: list[Expr] = [ref for ref in (*stage.consumes, *assigned) if ref in self._kept]
        between = held_values(stage.statements) if stage.engine is Engine.VECTOR else []
        self._held += [[*each, *states] for each in (own, *between)]
        self._read_by_threads.append(tuple(ref for ref in stage.consumes if ref not in self._kept))

    def best_split(self, tiles: Tiles) -> tuple[float, int]:
        """The time with the kernel's one sweep dealt out to the best number of parts, their merging included."""
        cells, units = all_trips(self._grid, tiles), self._target.parallel_units
        if self._sweep is None or not cells:
            return math.inf, 1
        cut = {each.index for each in self._grid if each.index.axis.size > tiles[each.index.axis]}
        states = (math.prod(tiles[index.axis] for index in {*ref.indices, *cut}) for ref in self._sweep.produces)
        part_bytes = 4 * sum(states) * cells
        per_part = 2 * part_bytes / self._target.dram_bytes_per_second
        fixed = self._target.launch_seconds + self._timings.start_seconds
        most = min(all_trips(self._sweep.ranges, tiles), self._room_for_parts // part_bytes)
        counts = {min(units * depth // cells, most) for depth in (1, 2, 3, 4, 8, 16)}
        times = ((self._seconds(tiles, count) + count * per_part + fixed, count) for count in counts if count > 1)
        # The tensor cores share the card's power, so idle units lose less than it seems: a second wave must gain more.
        doubt = MODEL_ERROR if any(dot.is_matrix for dot, _ in self._products) else 1
        return min(
            times,
            key=lambda each: (each[0] * (doubt if each[1] * cells > units else 1), each[1]),
            default=(math.inf, 1),
        )

    def seconds(self, tiles: Tiles, link_bytes: int = 0) -> float:
        if (key := frozenset(tiles.items())) not in self._known:
            self._known[key] = self._seconds(tiles, parts=1)
        return self._known[key]

    def seconds_with(self, timings: Timings, tiles: Tiles) -> float:
        """The prediction under other constants, which is how those are fitted."""
        other = copy.copy(self)
        other._timings = timings
        return other._seconds(tiles, parts=1)

    def _seconds(self, tiles: Tiles, parts: int) -> float:
        timings, units = self._timings, self._target.parallel_units

        @functools.cache
        def trips(loops: _Loops) -> float:
            """In the block that has the most. Only an outermost loop is dealt out."""
            count, outer = self._trips(loops, tiles), self._trips(loops[:1], tiles)
            dealt = math.prod(each.part.axis.size for each in loops if each.part) * parts
            return math.ceil(outer / dealt) * count / outer if loops and count and dealt > 1 else count

        block, cells = self._block(tiles, trips), all_trips(self._grid, tiles) * parts
        cluster, most = block.layout.cluster, min(_UNIT_REGISTERS // block.layout.warpgroups, _THREAD_REGISTERS)
        each_unit, (needed, taken) = math.ceil(cells * cluster / units), self._registers(tiles, block)
        together = max(min(self._room(tiles, block, min(taken, most)), each_unit), 1)
        times = self._times(block, together, needed / most, taken / most)

        engines = each_unit * self._busy_seconds(times) * (together > 1)
        paths = math.ceil(each_unit / together) * self._path_seconds(block, times, together)
        running = together * units // cluster
        dram = dram_bytes(self._accesses, self._grid, tiles, trips, cells, running, self._cache_bytes)
        padding = cells * block.traffic.padding_bytes / timings.padding_bytes_per_second
        memories = max(dram / self._target.dram_bytes_per_second + padding, cells * block.traffic.merging_seconds)
        on_units = norm(1 + timings.queueing * together, engines, paths)
        return timings.start_seconds + norm(timings.saturation, on_units, memories)

    def _times(self, block: _Block, together: int, needed: float, taken: float) -> _Times:
        """The registers that a thread has `needed` and `taken` are shares of those that it may have."""
        timings, units, cluster = self._timings, self._target.parallel_units, block.layout.cluster
        vector = block.instructions * units / timings.instructions_per_second / cluster
        vector *= timings.shared_slowdown if block.flops else 1
        vector *= 1 + timings.spill_slowdown * max(needed - 1, 0)
        vector *= math.sqrt(norm(_SHARPNESS, block.code / timings.cached_instructions, 1))
        return _Times(
            matrix=block.flops * units / timings.matrix_flops_per_second,
            vector=vector,
            crossing=block.crossing * max(taken, 1) ** 2,  # its barriers pin whole tiles in the registers
            issuing=block.traffic.issuing_seconds / cluster,
            moving=block.traffic.moving_seconds(together) / cluster,
            copying=block.traffic.copying_seconds / cluster,
        )

    def _busy_seconds(self, times: _Times) -> float:
        """For which a block keeps its unit's engines from the other blocks."""
        timings = self._timings
        computing = norm(timings.overlap, times.matrix, times.vector) * (
            timings.crowded_slowdown if times.matrix else 1
        )
        busy = norm(timings.sharing, computing, times.moving + times.copying, times.issuing, times.crossing)
        return max(busy, timings.dispatch_seconds)

    def _path_seconds(self, block: _Block, times: _Times, together: int) -> float:
        """From a block's start to its end, waits included."""
        timings, warpgroups = self._timings, block.layout.warpgroups
        own = max(map(block.elements, self._shapes), default=1) / block.layout.threads  # they hide each other's latency
        slowdown = (timings.lone_slowdown if warpgroups == 1 else 1) + timings.chain_slowdown / max(own, 1)
        is_overlapped = not block.prepares and (warpgroups > 1 or self._readers > 1)
        overlap = timings.pipelined_overlap if self._readers > 1 else timings.overlap
        overlap *= timings.third_overlap if warpgroups > 2 and self._mixed_loops else 1
        computing = norm(overlap if is_overlapped else 1, times.matrix, times.vector * slowdown)
        path = norm(timings.loading_overlap, computing, max(times.issuing, times.moving))
        path += times.crossing + block.waits + timings.block_seconds
        if not block.fed_trips:
            return norm(_SHARPNESS if block.slots > 1 else timings.loading_overlap, path, times.copying)
        # A slot is asked for, filled and used in turn, and all the slots go round together.
        slots = self._slots(block.layout.tiles) if self._may_deepen and together == 1 else block.slots
        round_trips = (block.fed_trips * timings.bulk_seconds + times.copying + path) / (slots * self._readers)
        return norm(_SHARPNESS, path, times.copying, round_trips)

    def _block(self, tiles: Tiles, trips: Trips) -> _Block:
        matrices = self._rows.products(lambda index: tiles[index.axis])
        vectors = [(dot, loops) for dot, loops in self._products if dot not in matrices]
        meetings = self._meetings + [_Meeting.of(dot, loops) for dot, loops in vectors]
        layout = self._layout(tiles, meetings, has_products=bool(matrices))
        block = _Block(layout, Traffic(layout, self._timings, self._cache_bytes), trips)
        self._count_instructions(block, vectors)
        for dot, loops in (each for each in self._products if each[0] in matrices):
            block.flops += self._flops(block, dot) * trips(loops)
        for each in meetings:
            self._add_meeting(block, each)
        self._add_accesses(block, operands={arg for dot in matrices for arg in dot.args})
        return block

    def _layout(self, tiles: Tiles, meetings: list[_Meeting], has_products: bool) -> Layout:
        def size(axes: tuple[Axis, ...]) -> int:
            return math.prod(tiles[axis] for axis in axes)

        if not (rows := self._rows.chosen(lambda index: tiles[index.axis])):
            return of_lanes(tiles, max(map(size, self._shapes), default=1), self._accesses, self._target)
        is_divided = all(rows.axis not in over and size(kept) > 1 for over, kept, _ in meetings if size(over) > 1)
        overhangs = has_products or any(each.is_staged and len(each.sides(tiles)) > 1 for each in self._accesses)
        return of_two_sides(tiles, rows.axis, is_divided, overhangs, self._target)

    def _done(self, block: _Block, axes: tuple[Axis, ...], loops: _Loops) -> float:
        """For how many elements, over all trips. A coarse block does once what all its cells have in common."""
        cut = (each.index.axis for each in self._grid if each.index.axis.size > block.layout.tiles[each.index.axis])
        is_common = not loops and set(axes).isdisjoint(cut)
        return block.elements(axes) * block.trips(loops) / (self._coarsening if is_common else 1)

    def _count_instructions(self, block: _Block, vector_products: list[tuple[Dot, _Loops]]) -> None:
        layout, timings = block.layout, self._timings
        block.instructions = timings.block_instructions * layout.threads
        code = sum(count * block.elements(axes) for axes, count in self._idle_code.items())
        for (axes, loops), count in self._instructions.items():
            block.instructions += count * self._done(block, axes, loops)
            code += count * block.elements(axes)
        sums = [
            _Merge(2, axes_of(free_in([*dot.args, *dot.over])), axes_of(dot.free), loops, is_own=False)
            for dot, loops in vector_products
        ]
        for each in sums:  # the first term is a product too
            block.instructions += each.instructions * self._done(block, each.results, each.loops)
        for count, terms, results, loops, is_own in (*self._merges, *sums):
            steps = max(block.elements(terms) - block.elements(results), 0)  # a vector's copies may outnumber them
            code += count * steps
            block.instructions += count * steps * block.trips(loops)
            if set(block.wide(terms)) - set(results):  # then each thread merges its result with the others'
                lanes = _LANES_IN_A_ROW * layout.extents[layout.rows] * (layout.rows in results) if layout.rows else 0
                across = lanes * (timings.row_shuffle_instructions + is_own * _ROW_STEPS * count)
                among = layout.threads * (timings.shuffle_instructions + is_own * _TREE_STEPS * count)
                block.instructions += (across if layout.rows else among) * block.trips(loops)
        block.code = code / layout.threads

    def _flops(self, block: _Block, dot: Dot) -> float:
        """Of one trip, with what a poor shape costs as so many more."""
        layout, axes = block.layout, axes_of(free_in([*dot.args, *dot.over]))
        columns = math.prod(layout.tiles[index.axis] for index in dot.free if index.axis != layout.rows)
        widest = self._target.rule(Role.COLUMNS).most
        reloads = _RELOAD_COLUMNS * (1 / max(columns, _FULL_WIDTH) - 1 / widest) * (self._readers == 1)
        slowdown = max(1 + reloads, (1 + _FULL_WIDTH / max(columns, 8)) / 2)
        extents = [layout.extents[axis] for axis in block.wide(axes)]
        has_slabs = any(each > _FULL_WIDTH and each % _FULL_WIDTH for each in extents)
        return 2 * math.prod(extents) * slowdown * (self._timings.slab_slowdown if has_slabs else 1)

    def _add_meeting(self, block: _Block, meeting: _Meeting) -> None:
        timings, layout, times = self._timings, block.layout, block.trips(meeting.loops)
        over, kept = block.wide(meeting.over), block.wide(meeting.kept)
        if not meeting.over:
            block.prepares = True
            block.waits += times * timings.handover_seconds
        elif over and layout.rows is None:
            block.waits += times * (timings.cluster_seconds if layout.cluster > 1 else timings.meeting_seconds)
        elif layout.rows in over or (over and kept and layout.rows not in kept):  # that has rows of its own
            columns = math.prod(layout.tiles[axis] for axis in kept)
            block.crossing += times * timings.across_rows_seconds * max(columns, PATCH) / _FULL_WIDTH
        else:
            return
        block.barriers.add(meeting.loops)

    def _add_accesses(self, block: _Block, operands: set[Expr]) -> None:
        timings, layout, waits = self._timings, block.layout, dict[_Loops, float]()
        for access in self._accesses:
            times, axes = block.trips(access.loops), axes_of(access.place.free)
            block.traffic.add(access, block.trips)
            if not (is_bulk := access.is_bulk(layout.tiles, layout.rows)):
                is_column = layout.rows and layout.rows not in axes and len(block.wide(axes)) == 1 and not block.flops
                each = moving_instructions(access, layout, timings) * (_COPIES_OF_A_COLUMN if is_column else 1)
                block.instructions += each * self._done(block, axes, access.loops)
                block.prepares |= access.buffer.ref in operands and layout.rows not in axes
            block.has_loader |= (is_fed := is_bulk and access.is_ahead)
            if not access.is_store:
                if is_fed and (access.loops or not block.fed_trips):
                    block.slots, block.fed_trips = access.buffer.slots, times * bool(access.loops)
                is_hidden = is_fed and (access.loops or access.buffer.slots > 1)
                is_cached = access.place.tensor.size_bytes <= self._cache_bytes
                wait = 0 if is_hidden else timings.cached_load_seconds if is_cached else timings.load_seconds
                wait += timings.load_seconds * (access.awaits_positions and not is_hidden)
                waits[access.loops] = max(waits.get(access.loops, 0), wait * times)
        for loops, wait in waits.items():  # with no barrier in it, a loop is unrolled, and its trips' loads overlap
            block.waits += wait * (timings.unrolled_share if loops and loops not in block.barriers else 1)
        block.waits += timings.trip_seconds * sum(map(block.trips, self._mixed_loops)) * block.has_loader

    def _registers(self, tiles: Tiles, block: _Block) -> tuple[float, float]:
        """That a thread needs, and that the compiler takes if it may. Only a loaded tile stays narrow."""

        def words(values: Iterable[Expr]) -> float:
            sizes = (
                (each, each.stored.size_bytes / 4 if isinstance(each, Ref) else 1) for each in dict.fromkeys(values)
            )
            return sum(
                size * math.prod(tiles[index.axis] for index in each.free)
                for each, size in sizes
                if not isinstance(each, Ref) or each in self._kept
            )

        # Given the room, threads fetch the whole of a staged tile, and compute a tile as large, before they go on.
        fetched = (
            sum(math.prod(tiles[index.axis] for index in ref.indices) * ref.stored.size_bytes / 4 for ref in each)
            for each in (() if block.flops else self._read_by_threads)
        )
        least, pipelined = (
            _SPARE_REGISTERS + each / block.layout.threads
            for each in (max(map(words, self._held), default=0), words(self._kept))
        )
        if self._readers > 1 and pipelined <= _THREAD_REGISTERS and block.layout.warpgroups == 1:
            return pipelined, pipelined
        return least, least + 2 * max(fetched, default=0) / block.layout.threads

    def _slots(self, tiles: Tiles) -> int:
        """As many as have room."""
        swept = self._staged_bytes((each for each in self._accesses if each.loops), tiles, slots=1)
        rest = self._staged_bytes((each for each in self._accesses if not each.loops), tiles, slots=1)
        slots = (self._target.staging.capacity_bytes - rest) // max(swept, 1)
        return min(max(slots, 1), 2 + self._target.spare_slots)

    def _staged_bytes(self, accesses: Iterable[Access], tiles: Tiles, slots: int | None = None) -> int:
        staged = (each.buffer for each in accesses if each.is_staged)
        return sum(
            (slots or each.slots)
            * each.ref.stored.size_bytes
            * math.prod(tiles[index.axis] for index in each.ref.indices)
            for each in staged
        )

    def _room(self, tiles: Tiles, block: _Block, registers: float) -> int:
        """How many blocks a unit holds."""
        if block.has_loader and block.layout.warpgroups > 1:
            return 1
        warpgroups, shared = (
            block.layout.warpgroups + block.has_loader,
            max(self._staged_bytes(self._accesses, tiles), 1),
        )
        most_warpgroups = min(_MOST_WARPGROUPS, _UNIT_REGISTERS / registers)
        return int(min(most_warpgroups / warpgroups, self._target.staging.capacity_bytes / shared))


def _has_products_in_turn(loop: Controller) -> bool:
    """Two with no operand in common, so that one's slots can be filled while the other works."""
    operands = [set(each.consumes) for each in loop.body if isinstance(each, Stage) and each.engine is Engine.MATRIX]
    return len(operands) > 1 and operands[0].isdisjoint(operands[-1])


def norm(order: float, *seconds: float) -> float:
    """Of order 1 that is their sum, and of a high one the longest."""
    longest = max(seconds) or 1
    return float(longest * sum((each / longest) ** order for each in seconds) ** (1 / order))
