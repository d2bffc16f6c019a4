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

from ...ir.analysis.positions import Runs, row_shift
from ...ir.expr import Dot, Expr, Index, Read, Reduce, Ref, free_in
from ...ir.schedule import Assign, Buffer, Combine, Control, Controller, Engine, Kernel, Range, Stage, Store
from ...ir.target import Role, Target, Timings
from ...ir.types import Axis
from ...ir.walk import postorder, reads_in
from .instructions import addressing, held_values, instructions, narrowing
from .kernel_time import Model, Tiles, all_trips, axes_of, room_for_parts

_THREADS = 128  # of a warpgroup
_MOST_WARPGROUPS = 16  # on a unit
_UNIT_REGISTERS = 512  # for each thread of a warpgroup, between all of them
_THREAD_REGISTERS = 255
_SPARE_REGISTERS = 24  # for addresses and temporaries
_SECTOR_BYTES = 32
_LONGEST_RUN = 4  # of words that a thread moves in one access
_FULL_WIDTH = 64  # of a product; a narrower one waits for its operands to come from the staging memory
_SHARPNESS = 10  # the order of the norm of limits, which slow each other down only when they are close
_COPIES_OF_A_VECTOR = 8  # beside two-sided tiles, several threads each compute the same element of one

_Loops = tuple[Range, ...]


@dataclass(frozen=True)
class _Access:
    place: Read
    loops: _Loops
    buffer: Buffer
    is_store: bool
    is_ahead: bool
    is_scatter: bool
    is_computed: bool  # whether it has positions that come of arithmetic, and none that come from data

    @property
    def is_rigid(self) -> bool:
        """Threads transpose only 16-bit elements on their way out of the staging memory."""
        return not self.is_store and self.place.tensor.dtype.size_bytes != 2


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
    waits: float = 0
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
        self._accesses: list[_Access] = []
        self._instructions = defaultdict[tuple[tuple[Axis, ...], _Loops], float](float)
        self._products: list[tuple[Dot, _Loops]] = []
        self._meetings: list[tuple[tuple[Axis, ...], _Loops]] = []  # over these axes, or for an operand
        stored = {each.value for each in kernel.top.stores}
        self._kept = {buffer.ref for buffer in buffers.values() if buffer.space == target.local.name} - stored
        self._known: dict[frozenset[tuple[Axis, int]], float] = {}
        self._held: list[list[Expr]] = []
        for stage, around in ((node, around) for node, around in kernel.walk() if isinstance(node, Stage)):
            loops = tuple(each for loop in around[1:] for each in loop.ranges)
            if stage.engine is Engine.COPY:
                is_ahead = stage.worker == target.workers[Engine.COPY] and around[-1].control is not Control.SEQUENTIAL
                for each in stage.statements:
                    ref, place = (each.value, each.place) if isinstance(each, Store) else (each.target, each.value)
                    assert isinstance(ref, Ref) and isinstance(place, Read)
                    positions = [self._runs.written_out(arg) for arg in place.args]
                    is_computed = any(arg.args for arg in positions) and not reads_in(positions)
                    is_store, is_scatter = isinstance(each, Store), isinstance(each, Combine) and not each.is_slice
                    self._accesses.append(
                        _Access(place, loops, buffers[ref], is_store, is_ahead, is_scatter, is_computed)
                    )
                    self._add_addressing(place, loops)
            else:
                self._add_arithmetic(stage, loops, kernel, stored)
        sweeps = [child for child in kernel.top.body if isinstance(child, Controller)]
        self._sweep = sweeps[0] if len(sweeps) == 1 and sweeps[0].states and len(sweeps[0].ranges) == 1 else None
        self._room_for_parts = room_for_parts(kernel)
        self._wide = {axes_of(ref.indices) for ref in buffers}

    def _add_addressing(self, place: Read, loops: _Loops) -> None:
        """The compiler computes a position once, outside the loops that it does not vary with, and once for a run."""
        run = math.gcd(self._runs.contiguous(place, place.free[-1]), _LONGEST_RUN) if place.free else 1
        for node in postorder(place.args, skip=lambda node: node in self._addresses or not node.args):
            self._addresses.add(node)
            own = loops if any(each.index in node.free for each in loops) else ()
            self._instructions[axes_of(node.free), own] += addressing(node) / run

    def _add_arithmetic(self, stage: Stage, loops: _Loops, kernel: Kernel, stored: set[Expr]) -> None:
        is_narrow, nodes = all(each.dtype.is_narrow for each in kernel.writes), list(postorder(stage.values))
        for indices, count in instructions(stage.values, is_narrow).items():
            self._instructions[axes_of(indices), loops] += count
        self._products += [(node, loops) for node in nodes if isinstance(node, Dot)]
        self._meetings += [(axes_of(node.over), loops) for node in nodes if isinstance(node, Reduce)]
        for ref in stage.produces:
            self._instructions[axes_of(ref.indices), loops] += narrowing(ref.stored)
            if ref not in self._kept and ref not in stored:  # an operand, which threads write to the staging memory
                self._instructions[axes_of(ref.indices), loops] += 2
                self._meetings += [((), loops)] * 2
        if stage.engine is Engine.VECTOR:
            self._held += held_values(stage.statements)
            for ref in stage.consumes:
                self._instructions[axes_of(ref.indices), loops] += ref.stored.is_narrow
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
        counts = {min(units * depth // cells, most) for depth in (1, 2, 4, 8)}
        times = ((self._seconds(tiles, count) + count * merging + fixed, count) for count in counts if count > 1)
        return min(times, default=(math.inf, 1))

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
            count = self._trips(loops, tiles)
            dealt = math.prod(each.part.axis.size for each in loops if each.part) * parts
            return math.ceil(count / dealt) if loops and dealt > 1 else count

        block, cells = self._block(tiles, trips), all_trips(self._grid, tiles) * parts
        cluster = block.threads // (_THREADS * block.warpgroups)
        each_unit = math.ceil(cells * cluster / units)
        registers, most = self._registers(tiles, block), min(_UNIT_REGISTERS // block.warpgroups, _THREAD_REGISTERS)
        together = max(min(self._room(tiles, block, min(registers, most)), each_unit), 1)

        matrix = block.flops * units / timings.matrix_flops_per_second
        vector = block.instructions * units / timings.instructions_per_second / cluster
        vector *= timings.shared_slowdown if matrix else 1
        vector *= 1 + timings.spill_slowdown * max(registers / most - 1, 0)
        vector *= math.sqrt(max(block.code / timings.cached_instructions, 1))
        moving = block.moved_bytes / timings.unit_bytes_per_second / cluster
        busy = max(
            norm(timings.overlap, matrix, vector) * (timings.crowded_slowdown if matrix else 1),
            moving,
            timings.dispatch_seconds,
        )
        alone = vector * (timings.lone_slowdown if block.warpgroups == 1 else 1)
        is_overlapped = not block.prepares and (block.warpgroups > 1 or self._readers > 1)
        computing = norm(timings.overlap if is_overlapped else 1, matrix, alone)
        path = computing + block.waits + timings.block_seconds
        if block.fed_trips:  # a slot is asked for, filled and used in turn, and all the slots go round together
            slots = self._slots(tiles) if self._may_deepen and together == 1 else block.slots
            round_trips = (block.fed_trips * timings.bulk_seconds + moving + path) / (slots * self._readers)
            path = norm(_SHARPNESS, path, moving, round_trips)
        else:
            path = norm(_SHARPNESS, path, moving) if block.slots > 1 else path + moving
        dram = self._dram_bytes(tiles, trips, cells, together * units // cluster) / self._target.dram_bytes_per_second
        limits = each_unit * busy * (together > 1), max(each_unit / together, 1) * path, dram
        return timings.start_seconds + norm(_SHARPNESS, *limits)

    def _block(self, tiles: Tiles, trips: Callable[[_Loops], float]) -> _Block:
        timings, rule = self._timings, self._target.rule(Role.ROWS)
        shapes = [[tiles[axis] for axis in axes if tiles[axis] > 1] for axes in self._wide]
        is_two_sided = any(len(sides) > 1 for sides in shapes)
        rows = self._rows(tiles) if is_two_sided else None
        groups = -(-tiles[rows] // rule.multiple) if rows else 1
        is_divided = rows and all(rows not in axes for axes, _ in self._meetings)
        warpgroups = next(count for count in (3, 2, 1) if groups % count == 0) if is_divided else 1
        cluster = 1 if is_two_sided else self._target.local.units_for(max(map(math.prod, shapes), default=1))
        block = _Block(warpgroups, _THREADS * warpgroups * cluster, is_two_sided)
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
        meetings = list(self._meetings)
        for dot, loops in self._products:
            axes = axes_of(free_in([*dot.args, *dot.over]))
            if sum(tiles[axis] > 1 for axis in axes) > 2:
                columns = math.prod(tiles[index.axis] for index in dot.free) / tiles[rows] if rows else _FULL_WIDTH
                block.flops += 2 * done(axes, loops) * max(1, (1 + _FULL_WIDTH / max(columns, 8)) / 2)
            else:
                block.instructions += 2 * done(axes, loops)
                meetings.append((axes_of(dot.over), loops))
        for axes, loops in meetings:
            block.prepares |= not axes
            if not axes or (any(tiles[axis] > 1 for axis in axes) and (rows is None or rows in axes)):
                each = timings.cluster_seconds if cluster > 1 else timings.meeting_seconds
                across = (
                    timings.across_rows_seconds * max(map(math.prod, shapes)) / tiles[rows] / 64 if axes and rows else 0
                )
                block.waits += trips(loops) * (across or each)

        waits: dict[_Loops, float] = {}
        for access in self._accesses:
            axes, (moved, run_bytes) = axes_of(access.place.free), self._moved(access, tiles)
            block.moved_bytes += moved * trips(access.loops)
            is_bulk = self._is_bulk(access, tiles, run_bytes) and not (access.is_rigid and axes[-1] == rows)
            if not is_bulk:
                run_bytes *= len(axes) < 2 or axes[-1] != rows
                each = access.place.tensor.dtype.size_bytes / run_bytes if run_bytes else timings.scattered_instructions
                is_matrix = sum(tiles[axis] > 1 for axis in axes) > 1
                block.instructions += (each + is_matrix * timings.unstaged_instructions) * done(axes, access.loops)
                block.waits += timings.load_seconds * trips(access.loops) * (is_matrix and not access.is_store)
            block.prepares |= (
                not is_bulk
                and any(access.buffer.ref in dot.args and rows not in axes for dot, _ in self._products)
                and bool(block.flops)
            )
            block.has_loader |= is_bulk and access.is_ahead
            if not access.is_store:
                is_fed = is_bulk and access.is_ahead
                if is_fed and (access.loops or not block.fed_trips):
                    block.slots, block.fed_trips = access.buffer.slots, trips(access.loops) * bool(access.loops)
                is_hidden = is_fed and (access.loops or access.buffer.slots > 1)
                waits[access.loops] = max(waits.get(access.loops, 0), 0 if is_hidden else trips(access.loops))
        block.waits += timings.load_seconds * sum(waits.values())
        block.waits += timings.trip_seconds * sum(map(trips, self._mixed_loops)) * block.has_loader
        return block

    def _rows(self, tiles: Tiles) -> Axis | None:
        """The side that most two-sided tiles have. Of two, one that is not reduced, and then the outer one."""
        reduced = {axis for axes, _ in self._meetings for axis in axes}
        reduced |= {index.axis for dot, _ in self._products for index in dot.over}

        def sides(indices: Iterable[Index]) -> list[Axis]:
            return [index.axis for index in indices if tiles[index.axis] > 1]

        results = [each for dot, _ in self._products if len(each := sides(dot.free)) > 1]
        pairs = results or [each for access in self._accesses if len(each := sides(access.place.free)) > 1]
        votes, most = Counter(axis for each in pairs for axis in each), self._target.rule(Role.ROWS).most
        rigid = (
            each for each in self._accesses if each.is_rigid and self._is_bulk(each, tiles, self._moved(each, tiles)[1])
        )
        across = set() if results else {each.place.free[-1].axis for each in rigid}
        return max(
            votes,
            key=lambda axis: (votes[axis], tiles[axis] <= most, axis not in across, axis not in reduced),
            default=None,
        )

    def _is_bulk(self, access: _Access, tiles: Tiles, run_bytes: int) -> bool:
        is_two_sided = sum(tiles[index.axis] > 1 for index in access.place.free) == 2
        is_aligned = run_bytes >= self._target.staging.row_alignment_bytes
        if not (access.buffer.space == self._target.staging.name and is_two_sided and is_aligned):
            return False
        sides = tuple(index for index in access.place.free if tiles[index.axis] > 1)
        return not access.is_scatter and row_shift(access.place, sides) is not None

    def _moved(self, access: _Access, tiles: Tiles) -> tuple[float, int]:
        """The bytes of a tile, in whole sectors; and how many of them one instruction can move, if it has runs."""
        place, size = access.place, access.place.tensor.dtype.size_bytes
        sides = [index for index in place.free if tiles[index.axis] > 1]
        if not sides:
            return _SECTOR_BYTES, size * (size > 2)
        varying = [number for number, each in enumerate(place.args) if not set(sides).isdisjoint(each.free)]
        *others, last = (place.args[number] for number in varying)
        along = max(sides, key=lambda index: (index in last.free, tiles[index.axis]))
        tile, elements = tiles[along.axis], math.prod(tiles[index.axis] for index in sides)
        row, equal = (min(self._runs.equal(each, along) or tile, tile) for each in (others, place.args))
        is_scattered = along not in last.free or reads_in([self._runs.written_out(last)])
        stride = _SECTOR_BYTES if is_scattered else size * math.prod(place.tensor.shape[varying[-1] + 1 :])
        sectors = math.ceil(row / equal * min(stride, _SECTOR_BYTES) / _SECTOR_BYTES)
        run = math.gcd(max(self._runs.contiguous(place, along), equal), tile)
        widest = math.gcd(run * size, self._target.staging.row_alignment_bytes)
        return elements / row * sectors * _SECTOR_BYTES, widest * (widest > size or size > 2)

    def _dram_bytes(self, tiles: Tiles, trips: Callable[[_Loops], float], cells: int, running: int) -> float:
        """A tile comes from the cache if its array fits there, or if a block that runs beside this one loads it."""
        total, seen = 0.0, set()
        for access in self._accesses:
            axes, tensor = axes_of(access.place.free), access.place.tensor
            own = math.prod(tiles[axis] for axis in axes) * tensor.dtype.size_bytes * trips(access.loops)
            sharers = all_trips((each for each in self._grid if each.index.axis not in axes), tiles)
            distinct = min(math.prod(axis.size for axis in axes) * tensor.dtype.size_bytes, tensor.size_bytes)
            if tensor in seen and min(own * running, distinct) <= self._cache_bytes:
                continue
            seen.add(tensor)
            once = min(distinct, own * cells)
            # Where arithmetic maps neighbours to one element, they read it at about the same time.
            is_local = sharers == 1 and access.is_computed
            total += (
                once
                if distinct <= self._cache_bytes or is_local
                else max(once, own * cells / max(min(sharers, running), 1))
            )
        return total

    def _registers(self, tiles: Tiles, block: _Block) -> float:
        """Of a thread. A loaded tile may stay narrow, but a value that waits for a reduction is in f32."""

        def words(values: Iterable[Expr]) -> float:
            sizes = (
                (each, each.stored.size_bytes / 4 if isinstance(each, Ref) else 1) for each in dict.fromkeys(values)
            )
            return sum(
                size * math.prod(tiles[index.axis] for index in each.free)
                for each, size in sizes
                if not isinstance(each, Ref) or each in self._kept
            )

        least, pipelined = (
            _SPARE_REGISTERS + each / block.threads
            for each in (max(map(words, self._held), default=0), words(self._kept))
        )
        return pipelined if self._readers > 1 and pipelined <= _THREAD_REGISTERS and block.warpgroups == 1 else least

    def _slots(self, tiles: Tiles) -> int:
        """As many as have room."""
        swept = self._staged_bytes((each for each in self._accesses if each.loops), tiles, slots=1)
        rest = self._staged_bytes((each for each in self._accesses if not each.loops), tiles, slots=1)
        slots = (self._target.staging.capacity_bytes - rest) // max(swept, 1)
        return min(max(slots, 1), 2 + self._target.spare_slots)

    def _staged_bytes(self, accesses: Iterable[_Access], tiles: Tiles, slots: int | None = None) -> int:
        staged = (each.buffer for each in accesses if each.buffer.space == self._target.staging.name)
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
