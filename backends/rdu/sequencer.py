"""Simulates one call of a spatial kernel: starts each run of each nest, and tells it whom to wait for.

A nest starts as soon as its own last run has ended, whatever the nests before it are doing. Only its copies wait, at
*gates*: so its weights fill their slots while its other operand is still being made.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import simpy

from ...ir.program import Loop, SpatialKernel, Step, View, all_steps
from ...ir.schedule import Kernel
from ...ir.types import Tensor
from ..evaluator import Array
from ..reference.tiles import fresh_arrays
from .control import Process
from .mapping import Configuration
from .needs import deciding
from .sampling import AGREEMENT
from .sharing import slots_of
from .simulation import Counted, Gates, Machine, NestOnChip, Setting, Tally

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


def simulate_together(configuration: Configuration, setting: Setting, may_skip: bool) -> Tally:
    """Adds what the kernel writes to the setting's tensors. With `may_skip`, trips that are alike are not all run."""
    return _Sequencer(configuration, setting, may_skip).call()


class _Sequencer:
    def __init__(self, configuration: Configuration, setting: Setting, may_skip: bool) -> None:
        assert isinstance(configuration.launch, SpatialKernel)
        self._kernel = configuration.launch
        self._machine = Machine(setting)
        self._clock, self._tensors = self._machine.clock, setting.tensors
        self._may_skip = may_skip
        self._nests = {nest: NestOnChip(mapped, self._machine) for nest, mapped in configuration.nests.items()}
        self._values: collections.defaultdict[Tensor, _Value] = collections.defaultdict(_Value)
        self._slots = {
            tensor: collections.deque[_Value](maxlen=count) for tensor, count in slots_of(self._kernel).items()
        }
        self._latest: dict[Kernel | None, simpy.Event] = {}  # the last run of each nest, and of any
        self._accounts = [_Account()]  # of the call, and of the present trip of each loop around

    def call(self) -> Tally:
        def everything() -> Counted:
            yield from self._steps(self._kernel.body)
            yield self._clock.all_of(self._latest.values())
            return self._accounts[0].tally

        tally = self._machine.finish(everything(), self._kernel)
        tally["cycles",] = int(self._clock.now) + tally["skipped_cycles",]
        return tally

    def _steps(self, body: Iterable[Step]) -> Process:
        for step in body:
            if isinstance(step, Kernel):
                self._start(step)
            elif isinstance(step, View):
                self._pass_on({step.tensor: step.source})
            elif isinstance(step, Loop):
                yield from self._loop(step)

    def _pass_on(self, sources: dict[Tensor, Tensor]) -> None:
        arrays = {tensor: self._tensors[source] for tensor, source in sources.items()}
        self._tensors.update(
            {each: None if array is None else array.reshape(each.shape) for each, array in arrays.items()}
        )
        self._values.update({tensor: self._values[source] for tensor, source in sources.items()})

    def _start(self, nest: Kernel) -> None:
        gates = {tensor: self._values[tensor].writers for tensor in nest.loads}
        for tensor in nest.writes:
            slots = self._slots[tensor]
            old = [self._values[nest.overwrites]] if nest.overwrites else list(slots)[: len(slots) == slots.maxlen]
            gates[tensor] = [run for value in old for run in (*value.writers, *value.readers)]
        wanted = self._machine.setting.needs.tensors.intersection(nest.writes)
        self._tensors.update(dict.fromkeys(nest.writes) | fresh_arrays(nest, self._tensors, wanted))
        arrays = {tensor: self._tensors[tensor] for tensor in (*nest.loads, *nest.writes)}
        before = self._latest.get(nest if self._kernel.is_overlapped else None)
        run = self._clock.process(self._run(nest, arrays, gates, before, list(self._accounts)))

        self._latest[nest] = self._latest[None] = run
        for account in self._accounts[1:]:
            account.runs.append(run)
        for value in (self._values[tensor] for tensor in nest.loads):
            value.readers = [*(each for each in value.readers if not each.processed), run]
        for tensor in nest.writes:
            self._values[tensor] = _Value(writers=[run])
            self._slots[tensor].append(self._values[tensor])

    def _run(
        self,
        nest: Kernel,
        arrays: dict[Tensor, Array],
        gates: Gates,
        before: simpy.Event | None,
        accounts: list[_Account],
    ) -> Process:
        if before:
            yield before
        tally = yield from self._nests[nest].run(arrays, gates)
        for account in accounts:
            account.tally.update(tally)
        # Even if it skipped every tile, it ends after the runs that it follows.
        yield self._clock.all_of(event for events in gates.values() for event in events)

    def _loop(self, loop: Loop) -> Process:
        self._pass_on({carry.tensor: carry.initial for carry in loop.carried})
        may_skip, under_way = self._has_alike_trips(loop), collections.deque[_Account]()
        ended, period_cycles = None, 0
        for trip in range(loop.over.size) if loop.over else itertools.count():
            if len(under_way) == _TRIPS_AHEAD:
                oldest = under_way.popleft()
                yield self._clock.all_of(oldest.runs)
                cycles = 0 if ended is None else int(self._clock.now - ended)
                if loop.over and may_skip and cycles and abs(cycles - period_cycles) <= AGREEMENT * cycles:
                    self._repeat(
                        oldest.tally + collections.Counter({("skipped_cycles",): cycles}), loop.over.size - trip
                    )
                    return
                ended, period_cycles = self._clock.now, cycles
            if loop.over:
                self._tensors[loop.control] = np.asarray(trip, np.int32)
            else:  # nothing of a trip starts until its condition is known
                yield self._clock.all_of(self._values[loop.control].writers)
                if not self._tensors[loop.control]:
                    return
            self._accounts.append(_Account())
            for account in self._accounts:
                account.tally[loop, "trips"] += 1
            yield from self._steps(loop.body)
            under_way.append(self._accounts.pop())
            self._pass_on({carry.tensor: carry.next for carry in loop.carried})

    def _has_alike_trips(self, loop: Loop) -> bool:
        """Whether no value that the loop makes is wanted, and no trip's time depends on which trip it is."""
        setting = self._machine.setting
        made = {tensor for step in all_steps([loop]) for tensor in step.writes}
        is_wanted = not made.isdisjoint(setting.needs.tensors)
        return self._may_skip and not is_wanted and loop.control not in deciding([loop], setting.chip.dram.burst_bytes)

    def _repeat(self, tally: Tally, times: int) -> None:
        for account in self._accounts:
            account.tally.update({key: count * times for key, count in tally.items()})
