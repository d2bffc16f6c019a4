"""Tokens and credits: all that one stage knows of another."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import simpy

from ....ir.expr import Ref
from ....ir.schedule import Controller, Stage

Process: TypeAlias = Generator[simpy.Event, Any, None]
Child: TypeAlias = Stage | Controller


def name_of(node: Child) -> str:
    if isinstance(node, Stage):
        return node.name
    ranges = [each for each in node.ranges if each.trips != 1] or node.ranges[-1:]
    return ", ".join(f"{each.index} by {each.tile}" for each in ranges) or "once"


class Counter:
    """Tokens or credits on their way to one waiter. Taking one that is there makes no event, which halves the run."""

    def __init__(self, clock: simpy.Environment, count: int, waiting_for: str) -> None:
        self._clock = clock
        self._count = count
        self._arrival: simpy.Event | None = None
        self.waiting_for = waiting_for

    @property
    def is_awaited(self) -> bool:
        return self._arrival is not None

    def give(self) -> None:
        self._count += 1
        if self._arrival is not None:
            self._arrival.succeed()
            self._arrival = None

    def take(self) -> Process:
        if not self._count:
            self._arrival = self._clock.event()
            yield self._arrival
        self._count -= 1


@dataclass(frozen=True)
class Link:
    """A buffer between two children of a controller. Its producer starts with a credit for each slot."""

    ref: Ref
    producer: Child
    consumer: Child
    slots: int

    def counters(self, clock: simpy.Environment) -> tuple[Counter, Counter]:
        """Its tokens and its credits."""
        producer, consumer, buffer = (
            f"'{name}'" for name in (name_of(self.producer), name_of(self.consumer), self.ref.name)
        )
        tokens = Counter(clock, 0, f"{consumer} waits for {producer} to fill {buffer}")
        return tokens, Counter(clock, self.slots, f"{producer} waits for {consumer} to free a slot of {buffer}")


def links_of(controller: Controller) -> list[Link]:
    """An inner loop's final states are a buffer of one slot."""
    slots = {buffer.ref: buffer.slots for buffer in controller.buffers}
    producers = {ref: child for child in controller.body for ref in child.produces}
    return [
        Link(ref, producers[ref], child, slots.get(ref, 1))
        for child in controller.body
        for ref in child.consumes
        if producers.get(ref, child) is not child
    ]


def take_all(counters: Iterable[Counter]) -> Process:
    for counter in counters:
        yield from counter.take()
