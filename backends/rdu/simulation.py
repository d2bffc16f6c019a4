"""Simulates one run of a nest, event by event.

Every child of a controller is a process. It waits for a token from each producer and a credit for each buffer that it
fills, fires, and passes tokens and credits on. A child that is a controller fires by running all its own iterations,
so pipelines nest. A firing takes its work plus its latency, and the values are computed as it ends, from whatever the
slots hold then.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import simpy

from ...ir.cost import stage_work
from ...ir.errors import Error
from ...ir.expr import Ref
from ...ir.program import Launch
from ...ir.schedule import Combine, Controller, Engine, Stage, Store
from ...ir.types import Tensor
from ..evaluator import Array, Tile
from ..reference.tiles import Point, poisoned, window_at
from .addresses import touched
from .allocate import runs_in_turn
from .bursts import Block
from .chip import Chip
from .control import Child, Counter, Process, links_of, take_all
from .dram import Memory
from .engines import places_of
from .mapping import Mapped
from .needs import Needs

# What is counted: ("cycles",), ("bursts",), (stage, "busy") and so on. Every count grows in step with the iterations.
Tally = collections.Counter[tuple[object, ...]]
Counted = Generator[simpy.Event, Any, Tally]
Gates = Mapping[Tensor, Sequence[simpy.Event]]  # what other nests must have done before a copy may touch each tensor
Watcher = Callable[[Stage, int, int, int], None]  # is told a firing's stage, copy, start and cycles


@dataclass
class Setting:
    """What a simulation works on, and who watches it."""

    chip: Chip
    tensors: dict[Tensor, Array]
    bases: Mapping[Tensor, int]
    needs: Needs
    resident: Collection[Tensor]
    on_firing: list[Watcher] = field(default_factory=list)


def simulate(mapped: Mapped, setting: Setting, cells: Sequence[int] | None = None) -> Tally:
    """Runs the given iterations of the outermost controller, or all of them, on a chip that holds nothing else."""
    machine = Machine(setting)
    tally = machine.finish(NestOnChip(mapped, machine).run(setting.tensors, {}, cells), mapped.kernel)
    tally["cycles",] = int(machine.clock.now)
    return tally


class Machine:
    """What everything on the chip shares: the clock, the DRAM and the coalescing units."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.clock = simpy.Environment()
        self.memory = Memory(setting.chip)
        self.coalescing_units = simpy.Resource(self.clock)  # they work on one batch together
        self.counters: dict[Counter, None] = {}  # those of the controllers that are running

    def finish(self, work: Counted, kernel: Launch) -> Tally:
        process = self.clock.process(work)
        self.clock.run()
        if not process.triggered:
            waits = "; ".join(dict.fromkeys(each.waiting_for for each in self.counters if each.is_awaited))
            raise Error(f"kernel '{kernel.name}' is deadlocked at cycle {self.clock.now:,}: {waits}", kernel.span)
        return cast(Tally, process.value)


class NestOnChip:
    """What the copies of a nest's pipeline share. It does one run at a time."""

    def __init__(self, mapped: Mapped, machine: Machine) -> None:
        self.mapped = mapped
        self.machine = machine
        self.tally: Tally = collections.Counter()
        self.gates: Gates = {}
        kernel, setting = mapped.kernel, machine.setting
        self.links = {controller: links_of(controller) for controller in kernel.controllers}
        self.in_turn = {controller for controller in kernel.controllers if runs_in_turn(controller)}
        self.work = {stage: stage_work(stage, resident=setting.resident) for stage in kernel.stages}
        self.places = {stage: places_of(stage) for stage in kernel.stages}
        statements = (each for stage in kernel.stages for each in setting.needs.statements[stage])
        self.computed = {each.target for each in statements if not isinstance(each, Store)}

    def run(self, tensors: Mapping[Tensor, Array], gates: Gates, cells: Sequence[int] | None = None) -> Counted:
        self.tally, self.gates = collections.Counter(), gates
        top, copies, clock = self.mapped.kernel.top, self.mapped.copies, self.machine.clock
        start = Point(tensors, {}, {})
        if cells is None and copies > 1:
            cells = range(top.trips)
        shares = (None if cells is None else cells[copy::copies] for copy in range(copies))
        yield clock.all_of(
            [clock.process(_Pipeline(self, copy).timed(top, start, own)) for copy, own in enumerate(shares)]
        )
        return self.tally


class _Frame:
    """One run of a controller: its iterations, its states, and the slots of its buffers."""

    def __init__(self, controller: Controller, outside: Point, computed: set[Ref], cells: Sequence[int] | None) -> None:
        self._controller = controller
        self._outside = outside
        self._cells = cells
        self._numbers = [outside.tile_numbers(each) for each in controller.ranges]
        self.trips = math.prod(len(visited) for visited, _ in self._numbers) if cells is None else len(cells)
        self.states = outside.initial(each for each in controller.states if each.ref in computed)
        self.visible = self.states
        inner_states = (state for child in controller.body if isinstance(child, Controller) for state in child.states)
        self._buffers = [each for each in (*controller.buffers, *inner_states) if each.ref in computed]
        self._slots: dict[tuple[Ref, int], Tile] = {}

    def iterations(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Each trip, and its tile along each range."""
        if self._cells is None:
            return enumerate(itertools.product(*(visited for visited, _ in self._numbers)))
        return enumerate(map(self._tiles_of_cell, self._cells))

    def point(self, trip: int, tiles: tuple[int, ...]) -> Point:
        outside = self._outside
        windows = {each.index: window_at(each, tile) for each, tile in zip(self._controller.ranges, tiles, strict=True)}
        refs = {**outside.refs, **self.visible}
        here = Point(outside.tensors, {**outside.windows, **windows}, refs)
        for buffer in self._buffers:
            slot = buffer.ref, trip % buffer.slots
            if slot not in self._slots:
                dims = here.dims(buffer.ref.indices)
                self._slots[slot] = Tile(dims, poisoned(here.shape(dims), buffer.ref.stored))
            refs[buffer.ref] = self._slots[slot]
        return here

    def _tiles_of_cell(self, cell: int) -> tuple[int, ...]:
        tiles = []
        for each in reversed(self._controller.ranges):
            cell, tile = divmod(cell, each.trips)
            tiles.append(tile)
        return tuple(reversed(tiles))


class _Pipeline:
    """One copy of the kernel's stages."""

    def __init__(self, nest: NestOnChip, copy: int) -> None:
        self._nest = nest
        self._machine = nest.machine
        self._clock = nest.machine.clock
        self._copy = copy
        sharing = collections.Counter(stage.worker for stage in nest.mapped.kernel.stages)
        self._workers = {worker: simpy.Resource(self._clock) for worker, stages in sharing.items() if stages > 1}

    def timed(self, controller: Controller, outside: Point, cells: Sequence[int] | None = None) -> Process:
        start, frame = self._clock.now, _Frame(controller, outside, self._nest.computed, cells)
        if controller in self._nest.in_turn:
            for iteration in frame.iterations():
                frame.visible = dict(frame.states)  # an update shows only in the next iteration
                for child in controller.body:
                    yield from self._fire(child, frame, *iteration)
        else:
            yield from self._overlapped(controller, frame)
        for ref, final in frame.states.items():
            if ref in outside.refs:
                outside.refs[ref].array[...] = final.array
        self._nest.tally.update(
            {(controller, "busy"): int(self._clock.now - start), (controller, "firings"): frame.trips}
        )

    def _overlapped(self, controller: Controller, frame: _Frame) -> Process:
        links = {link: link.counters(self._clock) for link in self._nest.links[controller]}
        counters = [counter for pair in links.values() for counter in pair]
        self._machine.counters.update(dict.fromkeys(counters))
        processes = []
        for child in controller.body:
            inputs = [pair for link, pair in links.items() if link.consumer is child]
            outputs = [pair for link, pair in links.items() if link.producer is child]
            processes.append(self._clock.process(self._drive(child, frame, inputs, outputs)))
        yield self._clock.all_of(processes)
        for counter in counters:
            del self._machine.counters[counter]

    def _drive(
        self, child: Child, frame: _Frame, inputs: list[tuple[Counter, Counter]], outputs: list[tuple[Counter, Counter]]
    ) -> Process:
        for iteration in frame.iterations():
            yield from self._wait(child, "starved", (tokens for tokens, _ in inputs))
            yield from self._wait(child, "blocked", (credits for _, credits in outputs))
            yield from self._fire(child, frame, *iteration)
            for _, credits in inputs:
                credits.give()
            for tokens, _ in outputs:
                tokens.give()

    def _wait(self, child: Child, state: str, counters: Iterable[Counter]) -> Process:
        start = self._clock.now
        yield from take_all(counters)
        self._nest.tally[child, state] += int(self._clock.now - start)

    def _fire(self, child: Child, frame: _Frame, trip: int, tiles: tuple[int, ...]) -> Process:
        if isinstance(child, Controller):
            yield from self.timed(child, frame.point(trip, tiles))
            return
        if self._nest.gates:
            yield from self._pass_gates(child)
        if (worker := self._workers.get(child.worker)) is None:
            yield from self._stage(child, frame, frame.point(trip, tiles))
        else:
            with worker.request() as turn:
                yield turn
                yield from self._stage(child, frame, frame.point(trip, tiles))

    def _pass_gates(self, stage: Stage) -> Process:
        """A load waits for the nest that makes its tensor, and a store for those that still read the one before."""
        start, gates = self._clock.now, self._nest.gates
        for event in (event for place in self._nest.places[stage] for event in gates.get(place.tensor, ())):
            if not event.processed:
                yield event
        self._nest.tally[stage, "starved" if stage.produces else "blocked"] += int(self._clock.now - start)

    def _stage(self, stage: Stage, frame: _Frame, here: Point) -> Process:
        nest, setting, start = self._nest, self._machine.setting, int(self._clock.now)
        allocation = nest.mapped.allocation
        work_cycles = allocation.work_cycles(stage, here.count)
        if stage.engine is Engine.COPY:
            yield from self._transfer(stage, here, work_cycles)
        remaining = max(start + work_cycles - int(self._clock.now), 0)
        yield self._clock.timeout(remaining + nest.mapped.latency_cycles[stage, self._copy])
        if statements := setting.needs.statements[stage]:
            frame.states.update(here.execute(statements))

        cycles, effort = int(self._clock.now) - start, here.effort(nest.work[stage])
        nest.tally.update(
            {
                (stage, "firings"): 1,
                (stage, "busy"): cycles,
                (stage, "work"): work_cycles,
                (stage, "steps"): allocation.models[stage].steps(allocation.widths[stage], here.count),
                ("flops",): effort[Engine.MATRIX] + effort[Engine.VECTOR],
            }
        )
        for watcher in setting.on_firing:
            watcher(stage, self._copy, start, cycles)

    def _transfer(self, stage: Stage, here: Point, work_cycles: int) -> Process:
        """Sends the tile's bursts to the DRAM in batches: a few at a time, and no faster than its ports move them."""
        nest, machine, clock = self._nest, self._machine, self._clock
        memory, dram = machine.memory, machine.setting.chip.dram
        batches = []
        for statement, place in zip(stage.statements, nest.places[stage], strict=True):
            if place.tensor in machine.setting.resident:
                continue
            where = touched(place, machine.setting.bases[place.tensor], here)
            is_write, is_sparse = isinstance(statement, Store), not isinstance(where, Block)
            directions = (False, True) if isinstance(statement, Combine) and statement.op != "replace" else (is_write,)
            batches += [(batch, each, is_sparse) for batch in memory.batches(where) for each in directions]
        start, sent, total = int(clock.now), 0, sum(batch.bursts for batch, _, _ in batches)
        ends: list[int] = []
        for batch, is_write, is_sparse in batches:
            has_room = ends[-Memory.BATCHES_IN_FLIGHT] if len(ends) >= Memory.BATCHES_IN_FLIGHT else 0
            ready = max(has_room, start + work_cycles * sent // max(total, 1))
            if ready > clock.now:
                yield clock.timeout(ready - clock.now)
            if is_sparse:  # each coalescing unit sends on one burst in a cycle
                cycles = math.ceil(batch.bursts / dram.coalescing_units)
                nest.tally["coalescing",] += cycles
                with machine.coalescing_units.request() as turn:
                    yield turn
                    yield clock.timeout(cycles)
            row_hits = memory.row_hits
            ends.append(memory.serve(batch, is_write, int(clock.now)))
            nest.tally.update({("bursts",): batch.bursts, ("row_hits",): memory.row_hits - row_hits})
            sent += batch.bursts
        yield clock.timeout(max([*ends, clock.now]) - clock.now)
        # Many addresses of a gather can fall in one burst, which then moves once.
        wanted_bytes = here.effort(nest.work[stage])[Engine.COPY]
        nest.tally["dram_bytes",] += min(wanted_bytes, total * dram.burst_bytes)
