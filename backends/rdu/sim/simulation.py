"""Simulates one run of a nest, event by event.

Every child of a controller is a process. It waits for a token from each producer and a credit for each buffer that it
fills, fires, and passes tokens and credits on. A child that is a controller fires by running all its own iterations,
so pipelines nest. A firing takes its work plus its latency, and the values are computed as it ends, from whatever the
slots hold then.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, cast

import simpy

from ....ir.analysis.counts import received_bytes
from ....ir.fabric.links import Child, links_of, runs_in_turn, streaming_loops
from ....ir.schedule import Controller, Engine, Stage, Store
from ....ir.types import Tensor
from ...evaluator import Array
from ...reference.tiles import Point
from ..mapping import Mapped
from .control import Counter, Ports, Traced, taken, wired
from .critical_path import START, Cause, Path, as_filling, extended, joined, latest
from .firing import Firings, on_links
from .frame import Frame
from .machine import Counted, Machine, Setting, Tally

Gates = Mapping[Tensor, Sequence[simpy.Event]]  # what other nests must have done before a copy may touch each tensor

_COMPUTING = (Engine.MATRIX, Engine.VECTOR)
_NOTHING = contextlib.nullcontext()


def simulate(mapped: Mapped, setting: Setting, cells: Sequence[int] | None = None) -> Tally:
    """Runs the given iterations of the outermost controller, or all of them, on a chip that holds nothing else."""
    machine = Machine(setting, simpy.Environment())

    def call() -> Counted:
        tally, path = yield from NestOnChip(mapped, machine).run(setting.tensors, {}, START, cells)
        tally.update({("cycles",): int(machine.clock.now), **counted(path)})
        return tally

    return machine.finish(call(), mapped.kernel)


def counted(path: Path) -> dict[tuple[object, ...], int]:
    return {("path", cause): path[cause] for cause in Cause}


def path_of(event: simpy.Event) -> Path:
    return cast(Path, event.value)


class NestOnChip:
    """What the copies of a nest's pipeline share. It does one run at a time."""

    def __init__(self, mapped: Mapped, machine: Machine) -> None:
        self.mapped = mapped
        self.machine = machine
        self.tally: Tally = collections.Counter()
        self.gates: Gates = {}
        kernel, setting = mapped.kernel, machine.setting
        self.links = {each: links_of(each) for each in kernel.controllers if not runs_in_turn(each)}
        self.streaming = streaming_loops(kernel)
        stages = ((node, around) for node, around in kernel.walk() if isinstance(node, Stage))
        self.firings = {stage: Firings(stage, around, mapped, machine) for stage, around in stages}
        sharing = collections.Counter(stage.worker for stage in self.firings)
        self.shared_workers = [worker for worker, stages in sharing.items() if stages > 1]
        self.can_hide_links = setting.has_links and not kernel.only_relays
        statements = (each for firings in self.firings.values() for each in firings.statements)
        self.computed = {each.target for each in statements if not isinstance(each, Store)}
        self._sends = kernel.sends

    def run(
        self, tensors: Mapping[Tensor, Array], gates: Gates, path: Path, cells: Sequence[int] | None = None
    ) -> Generator[simpy.Event, Any, tuple[Tally, Path]]:
        self.tally, self.gates = collections.Counter(), gates
        mapped, machine, top, clock = self.mapped, self.machine, self.mapped.kernel.top, self.machine.clock
        for firings in self.firings.values():
            firings.restart()
        hands = [cells] if mapped.copies == 1 else mapped.cells.dealt(mapped.copies, cells)
        outside, start = Point(tensors, {}, {}), int(clock.now)
        copies = [clock.process(_Pipeline(self, copy).timed(top, outside, path, own)) for copy, own in enumerate(hands)]
        yield clock.all_of(copies)
        for copy, end in enumerate(sum(path_of(each)) for each in copies):
            self.tally[top, "copy", copy] = end - start
            for watcher in machine.setting.on_firing if end < clock.now else ():
                watcher(top, copy, end, int(clock.now) - end)
        path = joined([*map(path_of, copies)])
        if self._sends:
            waits = (on_links(each, machine.links.arrive(each.collective.hops), self.tally) for each in self._sends)
            yield clock.all_of([*map(clock.process, waits)])
            self.tally["dram_bits",] += 8 * received_bytes(mapped.kernel, machine.setting.resident)
        return self.tally, extended(path, Cause.LINKS, int(clock.now) - sum(path))


class _Worker:
    """One that several stages share, and so must take in turn."""

    def __init__(self, clock: simpy.Environment) -> None:
        self.turns = simpy.Resource(clock)
        self.path = START  # to the end of its last firing


class _Pipeline:
    """One copy of the kernel's stages."""

    def __init__(self, nest: NestOnChip, copy: int) -> None:
        self._nest = nest
        self._machine = nest.machine
        self._clock = nest.machine.clock
        self._copy = copy
        self._workers = {worker: _Worker(self._clock) for worker in nest.shared_workers}

    def timed(self, controller: Controller, outside: Point, path: Path, cells: Sequence[int] | None = None) -> Traced:
        start, frame = self._clock.now, Frame(controller, outside, self._nest.computed, cells)
        if controller in self._nest.links:
            path = yield from self._overlapped(controller, frame, path)
        else:
            for trip, tiles in frame.iterations():
                frame.visible = dict(frame.states)  # an update shows only in the next iteration
                for child in controller.body:
                    path = yield from self._pass_gates(child, path)
                    path = yield from self._fire(child, frame, trip, tiles, path)
        frame.hand_over()
        self._nest.tally[controller, "busy"] += int(self._clock.now - start)
        self._nest.tally[controller, "firings"] += frame.trips
        return path

    def _overlapped(self, controller: Controller, frame: Frame, path: Path) -> Traced:
        with self._wired(controller) as ports:
            drivers = (self._stream if child in self._nest.streaming else self._drive for child in controller.body)
            pairs = zip(drivers, controller.body, strict=True)
            processes = [self._clock.process(drive(child, frame, ports[child], path)) for drive, child in pairs]
            yield self._clock.all_of(processes)
        return latest(map(path_of, processes))

    @contextlib.contextmanager
    def _wired(self, controller: Controller) -> Iterator[dict[Child, Ports]]:
        ports, counters = wired(self._clock, controller.body, self._nest.links[controller])
        self._machine.counters.update(dict.fromkeys(counters))
        yield ports
        for counter in counters:
            del self._machine.counters[counter]

    def _drive(
        self, child: Child, frame: Frame, ports: Ports, path: Path, fills: bool = True, drains: bool = True
    ) -> Traced:
        """A first tile that goes on by a token fills the pipeline, and a last one that came by a token drains it."""
        clock, tally = self._clock, self._nest.tally
        awaited = [*ports.tokens_in, *ports.credits_in]
        is_free = isinstance(child, Stage) and child.worker not in self._workers
        overlaps = is_free and (frame.trips > 1 or not (fills and drains))
        first, last = 0 if overlaps and fills else None, frame.trips - 1 if overlaps and drains else None
        for trip, tiles in frame.iterations():
            last_wait = None
            for counter in awaited:
                if arrival := counter.take():
                    start, theirs = clock.now, (yield arrival)
                    if clock.now > start:
                        path, last_wait = theirs, "blocked" if counter.has_credits else "starved"
                        tally[child, last_wait] += int(clock.now - start)
            before = (yield from self._pass_gates(child, path)) if self._nest.gates else path
            path = yield from self._fire(child, frame, trip, tiles, before)
            if trip == last and last_wait == "starved":
                path = as_filling(before, path)
            ports.pass_on(path, as_filling(before, path) if trip == first else path)
        return path

    def _stream(self, loop: Child, frame: Frame, ports: Ports, path: Path) -> Traced:
        """An inner loop that does not drain: each of its stages goes on into the next run as it ends this one."""
        assert isinstance(loop, Controller)
        clock, tally = self._clock, self._nest.tally
        ended: simpy.Event = clock.timeout(0, path)
        stages = dict.fromkeys(loop.body, ended)
        updaters = {ref: child for child in loop.body for ref in child.produces}

        def credits_of(child: Child | None) -> list[Counter]:
            """A stage must not start its state afresh until the final one has been read."""
            return [each for each in ports.credits_in if updaters.get(each.link.ref) is child]

        def stage_run(child: Child, inner: Frame, earlier: simpy.Event, path: Path, trip: int) -> Traced:
            free = yield earlier
            tally[child, "starved"] += max(sum(path) - sum(free), 0)
            path, start = latest([path, free]), clock.now
            path = yield from taken(credits_of(child), path)
            tally[child, "blocked"] += int(clock.now - start)
            return (yield from self._drive(child, inner, own[child], path, trip == 0, trip == frame.trips - 1))

        def end_of_run(inner: Frame, processes: list[simpy.Event], earlier: simpy.Event, start: int) -> Traced:
            free = sum(before := (yield earlier))
            yield clock.all_of(processes)
            path = yield from taken(credits_of(None), latest([before, *map(path_of, processes)]))
            inner.hand_over()
            ports.pass_on(path, path)
            tally[loop, "starved"] += max(start - free, 0)
            tally[loop, "busy"] += int(clock.now) - max(start, free)
            tally[loop, "firings"] += inner.trips
            return path

        with self._wired(loop) as own:
            for trip, tiles in frame.iterations():
                path = yield from taken(ports.tokens_in, path)
                inner = Frame(loop, frame.point(trip, tiles), self._nest.computed, None)
                stages = {each: clock.process(stage_run(each, inner, stages[each], path, trip)) for each in loop.body}
                ended = clock.process(end_of_run(inner, [*stages.values()], ended, int(clock.now)))
                path = latest((yield clock.any_of(stages.values())).values())
            return latest([path, (yield ended)])

    def _pass_gates(self, child: Child, path: Path) -> Traced:
        """A load waits for the nest that makes its tensor, and a store for those that still read the one before."""
        start, nest = self._clock.now, self._nest
        for place in nest.firings[child].places if isinstance(child, Stage) else ():
            for event in (each for each in nest.gates.get(place.tensor, ()) if not each.processed):
                path = latest([path, (yield event)])
        if self._clock.now > start:
            nest.tally[child, "starved" if child.produces else "blocked"] += int(self._clock.now - start)
        return path

    def _fire(self, child: Child, frame: Frame, trip: int, tiles: tuple[int, ...], path: Path) -> Traced:
        if isinstance(child, Controller):
            return self.timed(child, frame.point(trip, tiles), path)
        if child.worker in self._workers:
            return self._in_its_turn(child, frame, trip, tiles, path)
        return self._stage(child, frame, trip, tiles, path)

    def _in_its_turn(self, stage: Stage, frame: Frame, trip: int, tiles: tuple[int, ...], path: Path) -> Traced:
        worker = self._workers[stage.worker]
        with worker.turns.request() as turn:
            yield turn
            worker.path = yield from self._stage(stage, frame, trip, tiles, latest([path, worker.path]))
        return worker.path

    def _stage(self, stage: Stage, frame: Frame, trip: int, tiles: tuple[int, ...], path: Path) -> Traced:
        nest, clock, tally, firings = self._nest, self._clock, self._nest.tally, self._nest.firings[stage]
        start, here = int(clock.now), frame.point(trip, tiles) if firings.needs_point else None
        effort, latency = firings.effort(here), nest.mapped.latency_cycles[stage, self._copy]
        hides_links, spent = nest.can_hide_links and stage.engine is not Engine.LINK, [*path]
        with self._machine.links.other_work() if hides_links else _NOTHING:
            waits = (yield from firings.move(here, effort, tally)) if here and firings.moves else {}
            if (remaining := start + effort.work_cycles - int(clock.now)) > 0:  # then any wait was hidden
                computing = effort.steps if stage.engine in _COMPUTING else 0
                waits = {Cause.COMPUTE: computing, Cause.PORTS: effort.work_cycles - computing}
            yield clock.timeout(max(remaining, 0) + latency)
        if here and firings.statements:
            frame.states.update(here.execute(firings.statements))

        for cause, cycles in (*waits.items(), (Cause.LATENCY, latency)):
            spent[cause] += cycles
        cycles = int(clock.now) - start
        tally[stage, "firings"] += 1
        tally[stage, "busy"] += cycles
        tally[stage, "steps"] += effort.steps
        tally[stage, "work"] += effort.work_cycles
        tally["flops",] += effort.flops
        for watcher in self._machine.setting.on_firing:
            watcher(stage, self._copy, start, cycles)
        return tuple(spent)
