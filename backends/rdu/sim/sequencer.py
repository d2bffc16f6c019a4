"""Simulates one call of a spatial kernel: starts each run of each nest, and tells it whom to wait for.

A nest starts as soon as its own last run has ended, whatever the nests before it are doing. Only its copies wait, at
*gates*: so its weights fill their slots while its other operand is still being made. Sockets move in
step: a run of a nest ends when it has ended on all of them.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import simpy

from ....ir.fabric.sharing import slots_of
from ....ir.program import Loop, SpatialKernel, Step, View, all_steps
from ....ir.schedule import Kernel
from ....ir.types import Tensor
from ...reference.devices import Devices, Tensors
from ...reference.regions import deliver, pass_on, set_counter
from ...reference.tiles import fresh_arrays
from ..mapping import Configuration
from .backward_slice import deciding
from .control import Process, Traced
from .critical_path import START, Path, latest
from .machine import Counted, Machine, Setting, Tally
from .sampling import Forecast
from .simulation import Gates, NestOnChip, counted, path_of

_TRIPS_AHEAD = 2  # a nest is at most one trip ahead of the last, so no more need be started


@dataclass
class _Value:
    """One array: the run that writes it, unless it was there before, and the runs that read it."""

    writers: Sequence[simpy.Event] = ()
    readers: list[simpy.Event] = field(default_factory=list)


@dataclass
class _Account:
    """The runs of some stretch of the kernel, and what they have counted so far."""

    runs: list[simpy.Event] = field(default_factory=list)
    tally: Tally = field(default_factory=collections.Counter)


def simulate_together(
    configuration: Configuration, devices: Devices, settings: Sequence[Setting], may_skip: bool
) -> Tally:
    """Adds what the kernel writes to each setting's tensors. With `may_skip`, trips that are alike are not all run."""
    return _Sequencer(configuration, devices, settings, may_skip).call()


class _Sequencer:
    def __init__(
        self, configuration: Configuration, devices: Devices, settings: Sequence[Setting], may_skip: bool
    ) -> None:
        assert isinstance(configuration.launch, SpatialKernel)
        self._kernel = configuration.launch
        self._devices = devices
        self._clock = simpy.Environment()
        self._machines = [Machine(setting, self._clock) for setting in settings]
        self._held, self._setting = [setting.tensors for setting in settings], settings[0]
        self._may_skip = may_skip
        self._nests = {
            nest: [NestOnChip(mapped, machine) for machine in self._machines]
            for nest, mapped in configuration.nests.items()
        }
        self._values: collections.defaultdict[Tensor, _Value] = collections.defaultdict(_Value)
        self._slots = {
            tensor: collections.deque[_Value](maxlen=count) for tensor, count in slots_of(self._kernel).items()
        }
        self._latest: dict[Kernel | None, simpy.Event] = {}  # the last run of each nest, and of any
        self._accounts = [_Account()]  # of the call, and of the present trip of each loop around
        self._path = START

    def call(self) -> Tally:
        def everything() -> Counted:
            yield from self._steps(self._kernel.body)
            yield from self._wait_for([*self._latest.values()])
            return self._accounts[0].tally

        tally = self._machines[0].finish(everything(), self._kernel)
        tally["cycles",] = int(self._clock.now) + tally["skipped_cycles",]
        tally.update(counted(self._path))
        return tally

    def _wait_for(self, runs: Sequence[simpy.Event]) -> Process:
        yield self._clock.all_of(runs)
        self._path = latest([self._path, *map(path_of, runs)])

    def _steps(self, body: Iterable[Step]) -> Process:
        for step in body:
            if isinstance(step, Kernel):
                self._start(step)
            elif isinstance(step, View):
                self._pass_on({step.tensor: step.source})
            elif isinstance(step, Loop):
                yield from self._loop(step)

    def _pass_on(self, sources: dict[Tensor, Tensor]) -> None:
        pass_on(self._held, sources)
        self._values.update({tensor: self._values[source] for tensor, source in sources.items()})

    def _start(self, nest: Kernel) -> None:
        gates = {tensor: self._values[tensor].writers for tensor in nest.loads}
        for tensor in nest.writes:
            gates[tensor] = [run for value in self._displaced(nest, tensor) for run in (*value.writers, *value.readers)]
        arrays = []  # as they are now: by the time that the run starts, a later trip may have others
        for tensors in self._held:
            fresh = dict.fromkeys(nest.writes) | fresh_arrays(
                nest, tensors, self._setting.needs.tensors.intersection(nest.writes)
            )
            tensors.update(fresh)
            arrays.append({tensor: tensors[tensor] for tensor in nest.loads} | fresh)
        before = self._latest.get(nest if self._kernel.is_overlapped else None)
        run = self._clock.process(self._run(nest, arrays, gates, before, list(self._accounts), self._path))

        self._latest[nest] = self._latest[None] = run
        for account in self._accounts[1:]:
            account.runs.append(run)
        for value in (self._values[tensor] for tensor in nest.loads):
            value.readers = [*(each for each in value.readers if not each.processed), run]
        for tensor in nest.writes:
            self._values[tensor] = _Value(writers=[run])
            self._slots[tensor].append(self._values[tensor])

    def _displaced(self, nest: Kernel, tensor: Tensor) -> list[_Value]:
        """The value whose memory a result takes: the one that it updates, or its own oldest once its slots are full."""
        if nest.overwrites:
            return [self._values[nest.overwrites]]
        slots = self._slots[tensor]
        return [slots[0]] if len(slots) == slots.maxlen else []

    def _run(
        self,
        nest: Kernel,
        arrays: list[Tensors],
        gates: Gates,
        before: simpy.Event | None,
        accounts: list[_Account],
        path: Path,
    ) -> Traced:
        if before:
            path = latest([path, (yield before)])
        for writer in (run for each in nest.lists for tensor in each.tensors for run in gates[tensor]):
            path = latest([path, (yield writer)])  # its counters cannot start without their lists
        sockets = zip(self._nests[nest], arrays, strict=True)
        runs = [self._clock.process(each.run(own, gates, path)) for each, own in sockets]
        yield self._clock.all_of(runs)
        deliver(self._devices, nest, arrays)
        tallies, paths = zip(*(cast(tuple[Tally, Path], run.value) for run in runs), strict=True)
        busiest = max(tallies, key=lambda tally: tally[nest.top, "busy"])
        for account in accounts:
            account.tally.update(busiest)
        # Even if it skipped every tile, it ends after the runs that it follows.
        yield self._clock.all_of(followed := [event for events in gates.values() for event in events])
        return latest([*paths, *map(path_of, followed)])

    def _loop(self, loop: Loop) -> Process:
        self._pass_on({carry.tensor: carry.initial for carry in loop.carried})
        forecast, under_way = Forecast() if self._has_alike_trips(loop) else None, collections.deque[_Account]()
        before = START  # the path to the end of the trip before the oldest
        for trip in loop.trips:
            if len(under_way) == _TRIPS_AHEAD:
                oldest = under_way.popleft()
                yield from self._wait_for(oldest.runs)
                oldest.tally.update(counted(self._path))
                oldest.tally.subtract(counted(before))
                before = self._path
                if (
                    loop.over
                    and forecast
                    and (rest := forecast.rest(oldest.tally, int(self._clock.now), loop.over.size - trip))
                ):
                    for account in self._accounts:
                        account.tally.update(rest)
                    return
            if loop.over:
                set_counter(self._held, loop, trip)
            else:  # nothing of a trip starts until its condition is known
                yield from self._wait_for(self._values[loop.control].writers)
                if not self._held[0][loop.control]:
                    return
            self._accounts.append(_Account())
            for account in self._accounts:
                account.tally[loop, "trips"] += 1
            yield from self._steps(loop.body)
            under_way.append(self._accounts.pop())
            self._pass_on({carry.tensor: carry.next for carry in loop.carried})

    def _has_alike_trips(self, loop: Loop) -> bool:
        """Whether no value that the loop makes is wanted, and no trip's time depends on which trip it is."""
        setting = self._setting
        made = {tensor for step in all_steps([loop]) for tensor in step.writes}
        is_wanted = not made.isdisjoint(setting.needs.tensors)
        return self._may_skip and not is_wanted and loop.control not in deciding([loop], setting.chip.dram.burst_bytes)
