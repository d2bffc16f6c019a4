"""Predicts the time of a kernel on a GPU, whose units each hold as many thread blocks as have room.

Three things can bound it: the memories that all units share; a unit's engines; and the length of one block's path,
with its waits, which only the other blocks on that unit can hide.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.analysis.positions import Runs
from ...ir.expr import Dot, Expr, Index, Read, Reduce, Ref, free_in
from ...ir.schedule import Assign, Controller, Engine, Kernel, Range, Stage
from ...ir.target import Role, Target, Timings
from ...ir.types import Axis
from ...ir.walk import postorder
from .accesses import LINE_BYTES, SECTOR_BYTES, THREADS, Access, accesses_of
from .instructions import addressing, held_values, instructions, merging, narrowing, unmasked_nodes
from .kernel_time import MODEL_ERROR, Model, Tiles, all_trips, axes_of, room_for_parts

_MOST_WARPGROUPS = 16  # on a unit
_UNIT_REGISTERS = 512  # for each thread of a warpgroup, between all of them
_THREAD_REGISTERS = 255
_SPARE_REGISTERS = 24  # for addresses and temporaries
_FULL_WIDTH = 64  # of a product; a narrower one waits for its operands to come from the staging memory
_RELOAD_COLUMNS = 8  # to read a left operand from there costs as much as so many more columns would
_NARROWEST_SIDE = 32  # to which a tile's columns are padded
_SHARPNESS = 10  # the order of the norm of limits, which slow each other down only when they are close
_COPIES_OF_A_VECTOR = 8  # beside two-sided tiles, several threads each compute the same element of one
_COPIES_OF_A_COLUMN = 32  # and so many load the same element of one that lies along the columns
_TREE_STEPS = 8  # of a user's combiner: five within a warp, and three for the four warps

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
    shared_steps: int  # that every thread takes besides, to merge its own result with the others'

    @staticmethod
    def of(node: Reduce, loops: _Loops, is_narrow: bool) -> _Merge:
        terms = axes_of(free_in([*node.args, *node.over]))
        shared_steps = 0 if node.combiner.is_predefined else _TREE_STEPS
        return _Merge(merging(node.combiner, is_narrow), terms, axes_of(node.free), loops, shared_steps)


@dataclass
class _Block:
    """What one block does. The times are those that it would take with a unit to itself."""

    warpgroups: int
    threads: int  # in its whole cluster
    is_two_sided: bool
    flops: float = 0
    instructions: float = 0
    code: float = 0  # its length: the work of a thread on a tile is unrolled
    moved_bytes: float = 0
    padding_bytes: float = 0
    requests: float = 0  # of its threads' stores
    combining: float = 0  # the time for its atomic updates, of the cache that all blocks share
    waits: float = 0
    crossing: float = 0  # to reduce across the rows of two-sided tiles, which other blocks cannot hide
    has_loader: bool = False
    fed_trips: float = 0  # of the loops whose tiles a loader brings
    slots: int = 1  # of those tiles
    prepares: bool = False  # an operand, for which all its warpgroups stop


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
        self._runs, self._addresses = Runs(kernel), set[Expr]()
        self._accesses = list(accesses_of(kernel, self._runs, target))
        self._instructions = defaultdict[tuple[tuple[Axis, ...], _Loops], float](float)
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
                self._add_arithmetic(stage, tuple(each for loop in around[1:] for each in loop.ranges), kernel, stored)
        sweeps = [child for child in kernel.top.body if isinstance(child, Controller)]
        self._sweep = sweeps[0] if len(sweeps) == 1 and sweeps[0].states and len(sweeps[0].ranges) == 1 else None
        self._room_for_parts = room_for_parts(kernel)
        self._wide = {axes_of(ref.indices) for ref in buffers}

    def _add_addressing(self, place: Read, loops: _Loops) -> None:
        """The compiler computes a position once, outside the loops that it does not vary with, and once for a run."""
        longest = self._target.staging.row_alignment_bytes // place.tensor.dtype.size_bytes
        run = math.gcd(self._runs.contiguous(place, place.free[-1]), longest) if place.free else 1
        for node in postorder(place.args, skip=lambda node: node in self._addresses or not node.args):
            self._addresses.add(node)
            own = loops if any(each.index in node.free for each in loops) else ()
            self._instructions[axes_of(node.free), own] += addressing(node) / run

    def _add_arithmetic(self, stage: Stage, loops: _Loops, kernel: Kernel, stored: set[Expr]) -> None:
        is_narrow, nodes = all(each.dtype.is_narrow for each in kernel.writes), list(postorder(stage.values))
        unmasked = unmasked_nodes(stage.values)
        for indices, count in instructions(unmasked, is_narrow).items():
            self._instructions[axes_of(indices), loops] += count
        self._merges += [_Merge.of(node, loops, is_narrow) for node in unmasked if isinstance(node, Reduce)]
        self._products += [(node, loops) for node in nodes if isinstance(node, Dot)]
        self._meetings += [_Meeting.of(node, loops) for node in nodes if isinstance(node, Reduce)]
        for ref in stage.produces:
            self._instructions[axes_of(ref.indices), loops] += narrowing(ref.stored)
            if ref not in self._kept and ref not in stored:  # an operand, which threads write to the staging memory
                self._instructions[axes_of(ref.indices), loops] += 2
                self._meetings += [_Meeting((), (), loops)] * 2
        if stage.engine is Engine.VECTOR:
            self._held += held_values(stage.statements)
            for ref in stage.consumes:
                self._instructions[axes_of(ref.indices), loops] += ref.stored.is_narrow
        self._read_by_threads.append(tuple(ref for ref in stage.consumes if ref not in self._kept))
        self._held.append(
            [
                ref
                for ref in (*stage.consumes, *(each.target for each in stage.statements if isinstance(each, Assign)))
                if ref in self._kept
            ]
        )

    def best_split(self, tiles: Tiles) -> tuple[float, int]:
        """The time with the kernel's one sweep dealt out to the best number of parts, their merging included."""
        cells, units = all_trips(self._grid, tiles), self._target.parallel_units
        if self._sweep is None or not cells:
            return math.inf, 1
        cut = {each.index for each in self._grid if each.index.axis.size > tiles[each.index.axis]}
        states = (math.prod(tiles[index.axis] for index in {*ref.indices, *cut}) for ref in self._sweep.produces)
        part_bytes = 4 * sum(states) * cells
        merging = 2 * part_bytes / self._target.dram_bytes_per_second
        fixed = self._target.launch_seconds + self._timings.start_seconds
        most = min(all_trips(self._sweep.ranges, tiles), self._room_for_parts // part_bytes)
        counts = {min(units * depth // cells, most) for depth in (1, 2, 3, 4, 8, 16)}
        times = ((self._seconds(tiles, count) + count * merging + fixed, count) for count in counts if count > 1)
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
        """For fitting those."""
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
        cluster = block.threads // (THREADS * block.warpgroups)
        each_unit = math.ceil(cells * cluster / units)
        (registers, taken), most = (
            self._registers(tiles, block),
            min(_UNIT_REGISTERS // block.warpgroups, _THREAD_REGISTERS),
        )
        together = max(min(self._room(tiles, block, min(taken, most)), each_unit), 1)

        matrix = block.flops * units / timings.matrix_flops_per_second
        vector = block.instructions * units / timings.instructions_per_second / cluster
        vector *= timings.shared_slowdown if matrix else 1
        vector *= 1 + timings.spill_slowdown * max(registers / most - 1, 0)
        vector *= math.sqrt(norm(2, block.code / timings.cached_instructions, 1))
        moving = block.moved_bytes / timings.unit_bytes_per_second / cluster
        storing = block.requests * timings.request_seconds / cluster
        busy = max(
            norm(timings.overlap, matrix, vector) * (timings.crowded_slowdown if matrix else 1),
            moving,
            storing,
            block.crossing,
            timings.dispatch_seconds,
        )
        alone = vector * (timings.lone_slowdown if block.warpgroups == 1 else 1)
        is_overlapped = not block.prepares and (block.warpgroups > 1 or self._readers > 1)
        overlap = timings.pipelined_overlap if self._readers > 1 else timings.overlap
        overlap *= timings.third_overlap if block.warpgroups > 2 and self._mixed_loops else 1
        computing = norm(overlap if is_overlapped else 1, matrix, alone)
        path = computing + storing + block.crossing + block.waits + timings.block_seconds
        if block.fed_trips:  # a slot is asked for, filled and used in turn, and all the slots go round together
            slots = self._slots(tiles) if self._may_deepen and together == 1 else block.slots
            round_trips = (block.fed_trips * timings.bulk_seconds + moving + path) / (slots * self._readers)
            path = norm(_SHARPNESS, path, moving, round_trips)
        else:
            path = norm(_SHARPNESS, path, moving) if block.slots > 1 else path + moving
        dram = self._dram_bytes(tiles, trips, cells, together * units // cluster) / self._target.dram_bytes_per_second
        memory = max(dram + cells * block.padding_bytes / timings.padding_bytes_per_second, cells * block.combining)
        queues = each_unit * busy * (together > 1), math.ceil(each_unit / together) * path
        return timings.start_seconds + norm(_SHARPNESS, norm(1 + timings.queueing * together, *queues), memory)

    def _block(self, tiles: Tiles, trips: Callable[[_Loops], float]) -> _Block:
        timings, rule = self._timings, self._target.rule(Role.ROWS)
        shapes = [[tiles[axis] for axis in axes if tiles[axis] > 1] for axes in self._wide]
        is_two_sided = any(len(sides) > 1 for sides in shapes)
        rows = self._rows(tiles) if is_two_sided else None
        groups = -(-tiles[rows] // rule.multiple) if rows else 1
        is_matrix = {
            dot: sum(tiles[index.axis] > 1 for index in (*dot.free, *dot.over)) > 2 for dot, _ in self._products
        }
        meetings = self._meetings + [_Meeting.of(dot, loops) for dot, loops in self._products if not is_matrix[dot]]
        is_divided = rows and all(rows not in each.over for each in meetings)
        warpgroups = next(count for count in (3, 2, 1) if groups % count == 0) if is_divided else 1
        cluster = 1 if is_two_sided else self._target.local.units_for(max(map(math.prod, shapes), default=1))
        block = _Block(warpgroups, THREADS * warpgroups * cluster, is_two_sided)
        varying = {each.index.axis for each in self._grid if each.index.axis.size > tiles[each.index.axis]}

        def done(axes: tuple[Axis, ...], loops: _Loops) -> float:
            """For how many elements, over all trips. Threads that have none are not free for other work."""
            sides = [groups * rule.multiple if axis == rows else tiles[axis] for axis in axes if tiles[axis] > 1]
            elements = math.prod(sides) * (_COPIES_OF_A_VECTOR if is_two_sided and len(sides) == 1 else 1)
            is_common = not loops and varying.isdisjoint(axes)
            return max(elements, block.threads) * trips(loops) / (self._coarsening if is_common else 1)

        block.instructions = timings.block_instructions * block.threads + sum(
            count * done(*key) for key, count in self._instructions.items()
        )
        block.code = sum(count * done(axes, ()) for (axes, _), count in self._instructions.items()) / block.threads
        for count, terms, results, loops, shared_steps in self._merges:
            steps = max(done(terms, loops) - done(results, loops), 0)  # a vector's copies may outnumber the terms
            is_shared = any(tiles[axis] > 1 for axis in terms if axis not in results)
            block.instructions += count * (steps + is_shared * shared_steps * block.threads * trips(loops))
            block.code += count * max(done(terms, ()) - done(results, ()), 0) / block.threads
        widest = self._target.rule(Role.COLUMNS).most
        for dot, loops in self._products:
            axes = axes_of(free_in([*dot.args, *dot.over]))
            if is_matrix[dot]:
                columns = math.prod(tiles[index.axis] for index in dot.free) / tiles[rows] if rows else _FULL_WIDTH
                reloads = _RELOAD_COLUMNS * (1 / max(columns, _FULL_WIDTH) - 1 / widest) * (self._readers == 1)
                block.flops += 2 * done(axes, loops) * max(1 + reloads, (1 + _FULL_WIDTH / max(columns, 8)) / 2)
            else:
                block.instructions += 2 * done(axes, loops)
        for over, kept, loops in meetings:
            block.prepares |= not over
            if rows in over:
                columns = math.prod(tiles[axis] for axis in kept)
                block.crossing += trips(loops) * timings.across_rows_seconds * max(columns, 8) / 64
            elif not over or (rows is None and any(tiles[axis] > 1 for axis in over)):
                block.waits += trips(loops) * (timings.cluster_seconds if cluster > 1 else timings.meeting_seconds)

        waits: dict[_Loops, float] = {}
        for access in self._accesses:
            times, axes = trips(access.loops), axes_of(access.place.free)
            is_bulk = self._add_traffic(block, access, tiles, rows, times)
            if not is_bulk:
                block.instructions += self._moving_instructions(access, tiles, rows, block) * done(axes, access.loops)
                is_right = any(access.buffer.ref in dot.args and is_matrix[dot] for dot in is_matrix)
                block.prepares |= is_right and rows not in axes
            block.has_loader |= (is_fed := is_bulk and access.is_ahead)
            if not access.is_store:
                if is_fed and (access.loops or not block.fed_trips):
                    block.slots, block.fed_trips = access.buffer.slots, times * bool(access.loops)
                is_hidden = is_fed and (access.loops or access.buffer.slots > 1)
                is_cached = access.place.tensor.size_bytes <= self._cache_bytes
                wait = 0 if is_hidden else timings.cached_load_seconds if is_cached else timings.load_seconds
                wait += timings.load_seconds * (access.awaits_positions and not is_hidden)
                waits[access.loops] = max(waits.get(access.loops, 0), wait * times)
        block.waits += sum(waits.values())
        block.waits += timings.trip_seconds * sum(map(trips, self._mixed_loops)) * block.has_loader
        return block

    def _add_traffic(self, block: _Block, access: Access, tiles: Tiles, rows: Axis | None, times: float) -> bool:
        """Returns whether the copy engine moves the tile."""
        timings, footprint, sides = self._timings, access.footprint(tiles), axes_of(access.sides(tiles))
        if footprint.is_bulk and not (access.is_rigid and sides[-1] == rows):
            multiples = (self._target.rule(Role.ROWS).multiple if axis == rows else _NARROWEST_SIDE for axis in sides)
            padded = math.prod(-(-tiles[axis] // each) * each for axis, each in zip(sides, multiples, strict=True))
            block.moved_bytes += footprint.sector_bytes * times
            block.padding_bytes += (
                footprint.useful_bytes * (padded / footprint.elements - 1) * times * (not access.is_store)
            )
            return True
        wasted = max(footprint.sector_bytes - footprint.useful_bytes, 0)
        share = timings.shared_sector_share if footprint.is_dense else timings.lone_sector_slowdown
        is_near = not access.is_store and access.place.tensor.size_bytes <= self._cache_bytes
        block.moved_bytes += (
            (footprint.useful_bytes + wasted * share) * times * (timings.missed_share if is_near else 1)
        )
        if access.is_store:
            block.requests += access.requests(tiles, rows, footprint) * times
        if access.is_store and access.combines:
            throughput = (footprint.sector_bytes + footprint.useful_bytes) / 2 / timings.atomic_bytes_per_second
            conflicts = (
                footprint.sector_bytes / SECTOR_BYTES / math.ceil(access.place.tensor.size_bytes / LINE_BYTES or 1)
            )
            block.combining += (throughput + conflicts * timings.conflict_seconds) * times
        return False

    def _moving_instructions(self, access: Access, tiles: Tiles, rows: Axis | None, block: _Block) -> float:
        """For each element that threads load or store."""
        sides, size = axes_of(access.sides(tiles)), access.place.tensor.dtype.size_bytes
        is_matrix, is_across = len(sides) > 1, len(sides) > 1 and sides[-1] == rows
        run_bytes = 0 if is_across else access.footprint(tiles, None if rows else block.threads).run_bytes
        each = size / run_bytes if run_bytes else self._timings.scattered_instructions
        if rows and len(sides) == 1 and rows not in sides and not block.flops:
            return each * _COPIES_OF_A_COLUMN / _COPIES_OF_A_VECTOR
        return each + is_matrix * self._timings.unstaged_instructions

    def _rows(self, tiles: Tiles) -> Axis | None:
        """The side that most two-sided tiles have. Of two, one that is not reduced, and then the outer one."""
        reduced = {axis for each in self._meetings for axis in each.over}
        reduced |= {index.axis for dot, _ in self._products for index in dot.over}

        def sides(indices: Iterable[Index]) -> list[Axis]:
            return [index.axis for index in indices if tiles[index.axis] > 1]

        results = [each for dot, _ in self._products if len(each := sides(dot.free)) > 1]
        pairs = results or [each for access in self._accesses if len(each := sides(access.place.free)) > 1]
        votes, most = Counter(axis for each in pairs for axis in each), self._target.rule(Role.ROWS).most
        rigid = (each for each in self._accesses if each.is_rigid and each.footprint(tiles).is_bulk)
        across = set() if results else {each.place.free[-1].axis for each in rigid}
        return max(
            votes,
            key=lambda axis: (votes[axis], tiles[axis] <= most, axis not in across, axis not in reduced),
            default=None,
        )

    def _dram_bytes(self, tiles: Tiles, trips: Callable[[_Loops], float], cells: int, running: int) -> float:
        """A tile comes from the cache if its array fits there, or if a block that runs beside this one loads it."""
        total, seen, owns = 0.0, set(), [each.tile_bytes(tiles) * trips(each.loops) for each in self._accesses]
        passing = {each.place.tensor: own for each, own in zip(self._accesses, owns, strict=True)}
        stays = sum(min(own * running, tensor.size_bytes) for tensor, own in passing.items()) <= self._cache_bytes
        for access, own in zip(self._accesses, owns, strict=True):
            axes, tensor = axes_of(access.place.free), access.place.tensor
            sharers = all_trips((each for each in self._grid if each.index.axis not in axes), tiles)
            distinct = min(math.prod(axis.size for axis in axes) * tensor.dtype.size_bytes, tensor.size_bytes)
            if tensor in seen and (stays or not access.loops or distinct <= self._cache_bytes):
                continue
            seen.add(tensor)
            once, every_time = min(distinct, own * cells), own * cells / max(min(sharers, running), 1)
            # Where arithmetic maps neighbours to one element, they read it at about the same time.
            is_cached = distinct <= self._cache_bytes or (sharers == 1 and access.is_computed)
            missed = 0 if is_cached else 1 - self._cache_bytes / distinct if access.is_indirect else 1
            total += (1 + access.combines) * max(once, missed * every_time)
        return total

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
            _SPARE_REGISTERS + each / block.threads
            for each in (max(map(words, self._held), default=0), words(self._kept))
        )
        if self._readers > 1 and pipelined <= _THREAD_REGISTERS and block.warpgroups == 1:
            return pipelined, pipelined
        return least, least + 2 * max(fetched, default=0) / block.threads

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
        if block.has_loader and block.warpgroups > 1:
            return 1
        warpgroups, shared = block.warpgroups + block.has_loader, max(self._staged_bytes(self._accesses, tiles), 1)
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
