"""One socket's links, and how much of their time is hidden behind its other work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

import simpy

from ....ir.chip import Chip

Timed: TypeAlias = Generator[simpy.Event, Any, tuple[int, int]]  # gives the cycles taken, and those that were hidden


class Links:
    """Sockets run in step, so one receives as it sends. Messages leave in the order that they come."""

    def __init__(self, clock: simpy.Environment, chip: Chip) -> None:
        self._clock = clock
        self._bytes_a_cycle = chip.link.gigabytes_per_second / chip.clock_ghz
        self._latency_cycles = chip.link.latency_cycles
        self._port = simpy.Resource(clock)
        self._workers = 0  # the stages that are firing now, but for those of collectives
        self._worked_cycles = self._counted_until = 0

    def send(self, size_bytes: float) -> Timed:
        """Ends when the last byte has left. The next message need not wait for this one to arrive."""
        with self._port.request() as turn:
            yield turn
            return (yield from self._wait(math.ceil(size_bytes / self._bytes_a_cycle)))

    def arrive(self, hops: int) -> Timed:
        return self._wait(hops * self._latency_cycles)

    @contextlib.contextmanager
    def other_work(self) -> Iterator[None]:
        self._worked()
        self._workers += 1
        yield
        self._worked()
        self._workers -= 1

    def _wait(self, cycles: int) -> Timed:
        before = self._worked()
        yield self._clock.timeout(cycles)
        return cycles, self._worked() - before

    def _worked(self) -> int:
        """The cycles so far in which any other stage was firing."""
        now = int(self._clock.now)
        self._worked_cycles += now - self._counted_until if self._workers else 0
        self._counted_until = now
        return self._worked_cycles
