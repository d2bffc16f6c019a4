"""Simulates one run of a nest, event by event.

Every child of a controller is a process. It waits for a token from each producer and a credit for each buffer that it
fills, fires, and passes tokens and credits on. A child that is a controller fires by running all its own iterations,
so pipelines nest. A firing takes its work plus its latency, and the values are computed as it ends, from whatever the
slots hold then.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import simpy

from ....ir.analysis.counts import received_bytes, stage_work
from ....ir.expr import Ref, positions_in
from ....ir.fabric.allocate import runs_in_turn
from ....ir.fabric.engines import places_of
from ....ir.schedule import Combine, Controller, Engine, Send, Stage, Store
from ....ir.types import Tensor
from ...evaluator import Array, Tile
from ...reference.tiles import Point, poisoned, window_at
from ..dram.bursts import Block
from ..mapping import Mapped
from .addresses import touched
from .control import Child, Counter, Process, links_of, take_all
from .links import Timed
from .machine import Counted, Machine, Setting, Tally

Gates = Mapping[Tensor, Sequence[simpy.Event]]  # what other nests must have done before a copy may touch each tensor


def simulate(mapped: Mapped, setting: Setting, cells: Sequence[int] | None = None) -> Tally:
    """Runs the given iterations of the outermost controller, or all of them, on a chip that holds nothing else."""
    machine = Machine(setting, simpy.Environment())
    tally = machine.finish(NestOnChip(mapped, machine).run(setting.tensors, {}, cells), mapped.kernel)
    tally["cycles",] = int(machine.clock.now)
    return tally


class NestOnChip:
    """What the copies of a nest's pipeline share. It does one run at a time."""

    def __init__(self, mapped: Mapped, machine: Machine) -> None:
        self.mapped = mapped
        self.machine = machine
        self.tally: Tally = collections.Counter()
        self.gates: Gates = {}
        self.received_bytes: collections.Counter[Tensor] = collections.Counter()
        kernel, setting = mapped.kernel, machine.setting
        self.links = {controller: links_of(controller) for controller in kernel.controllers}
        self.in_turn = {controller for controller in kernel.controllers if runs_in_turn(controller)}
        self.work = {stage: stage_work(stage, resident=setting.resident) for stage in kernel.stages}
        self.places = {stage: places_of(stage) for stage in kernel.stages}
        self.can_hide_links = setting.has_links and not kernel.only_relays
        statements = (each for stage in kernel.stages for each in setting.needs.statements[stage])
        self.computed = {each.target for each in statements if not isinstance(each, Store)}

    def run(self, tensors: Mapping[Tensor, Array], gates: Gates, cells: Sequence[int] | None = None) -> Counted:
        self.tally, self.gates, self.received_bytes = collections.Counter(), gates, collections.Counter()
        top, copies, clock = self.mapped.kernel.top, self.mapped.copies, self.machine.clock
        start = Point(tensors, {}, {})
        if cells is None and copies > 1:
            cells = range(top.trips)
        shares = (None if cells is None else cells[copy::copies] for copy in range(copies))
        yield clock.all_of(
            [clock.process(_Pipeline(self, copy).timed(top, start, own)) for copy, own in enumerate(shares)]
        )
        if sends := self.mapped.kernel.sends:
            arrivals = ((send, self.machine.links.arrive(send.collective.hops)) for send in sends)
            yield clock.all_of([clock.process(self.on_links(*each)) for each in arrivals])
            self.tally["dram_bytes",] += received_bytes(self.mapped.kernel, self.machine.setting.resident)
        return self.tally

    def on_links(self, send: Send, wait: Timed) -> Process:
        cycles, hidden_cycles = yield from wait
        self.tally.update({(send.tensor, "link"): cycles, (send.tensor, "hidden"): hidden_cycles})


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
        hides_links = nest.can_hide_links and stage.engine is not Engine.LINK
        with self._machine.links.other_work() if hides_links else contextlib.nullcontext():
            if stage.engine is Engine.COPY:
                yield from self._transfer(stage, here, work_cycles)
            elif stage.engine is Engine.LINK:
                yield from self._send(stage, here, work_cycles)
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
        nest, machine = self._nest, self._machine
        requests = []
        for statement, place in zip(stage.statements, nest.places[stage], strict=True):
            if place.tensor in machine.setting.resident:
                continue
            where = touched(place, machine.setting.bases[place.tensor], here)
            is_write, is_sparse = isinstance(statement, Store), not isinstance(where, Block)
            directions = (False, True) if isinstance(statement, Combine) and statement.op != "replace" else (is_write,)
            requests += [(batch, each, is_sparse) for batch in machine.memory.batches(where) for each in directions]
        yield from machine.serve(requests, work_cycles, nest.tally)
        # Many addresses of a gather can fall in one burst, which then moves once.
        moved_bytes = sum(batch.bursts for batch, _, _ in requests) * machine.setting.chip.dram.burst_bytes
        nest.tally["dram_bytes",] += min(here.effort(nest.work[stage])[Engine.COPY], moved_bytes)

    def _send(self, stage: Stage, here: Point, work_cycles: int) -> Process:
        """A tile is some share of its collective. That share of the bytes leaves, and that of the result comes in."""
        nest, machine = self._nest, self._machine
        processes = []
        for send in (each for each in stage.statements if isinstance(each, Send)):
            tensor = send.tensor
            share = math.prod(map(here.count, send.indices)) / max(positions_in(send.indices), 1)
            processes.append(nest.on_links(send, machine.links.send(share * send.collective.link_bytes)))
            if tensor not in machine.setting.resident:
                start, size = (
                    machine.setting.bases[tensor] + nest.received_bytes[tensor],
                    int(share * tensor.size_bytes),
                )
                nest.received_bytes[tensor] += size
                requests = [(batch, True, False) for batch in machine.memory.batches(Block(start, (size,), (1,), 1))]
                processes.append(machine.serve(requests, work_cycles, nest.tally))
        yield self._clock.all_of([self._clock.process(each) for each in processes])
