"""Tokens and credits: all that one stage knows of another."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import simpy

from ....ir.fabric.links import Child, Link, name_of
from .critical_path import Path, latest

Process: TypeAlias = Generator[simpy.Event, Any, None]
Traced: TypeAlias = Generator[simpy.Event, Any, Path]  # ends with the critical path to its end


class Counter:
    """Tokens or credits on their way to one waiter. Taking one that is there makes no event, which halves the run."""

    def __init__(self, clock: simpy.Environment, link: Link, has_credits: bool) -> None:
        self._clock = clock
        self.link = link
        self.has_credits = has_credits
        self._count = link.slots if has_credits else 0
        self._arrival: simpy.Event | None = None

    @property
    def complaint(self) -> str | None:
        """Who waits for it, if anyone does."""
        if self._arrival is None:
            return None
        producer, consumer, buffer = name_of(self.link.producer), name_of(self.link.consumer), self.link.ref.name
        if self.has_credits:
            return f"'{producer}' waits for '{consumer}' to free a slot of '{buffer}'"
        return f"'{consumer}' waits for '{producer}' to fill '{buffer}'"

    def give(self, path: Path) -> None:
        self._count += 1
        if self._arrival is not None:
            self._arrival.succeed(path)
            self._arrival = None

    def take(self) -> simpy.Event | None:
        """If there is none, the event to wait for, whose value is the giver's path."""
        self._count -= 1
        if self._count < 0:
            self._arrival = self._clock.event()
        return self._arrival


class Ports(NamedTuple):
    """The counters of one child of a controller."""

    tokens_in: list[Counter]
    credits_in: list[Counter]
    tokens_out: list[Counter]
    credits_out: list[Counter]

    def pass_on(self, with_credits: Path, with_tokens: Path) -> None:
        for each in self.credits_out:
            each.give(with_credits)
        for each in self.tokens_out:
            each.give(with_tokens)


def wired(
    clock: simpy.Environment, children: Iterable[Child], links: Sequence[Link]
) -> tuple[dict[Child, Ports], list[Counter]]:
    ports, counters = {child: Ports([], [], [], []) for child in children}, list[Counter]()
    for link in links:
        counters += (
            tokens := Counter(clock, link, has_credits=False),
            credits := Counter(clock, link, has_credits=True),
        )
        ports[link.producer].tokens_out.append(tokens)
        ports[link.consumer].tokens_in.append(tokens)
        ports[link.consumer].credits_out.append(credits)
        ports[link.producer].credits_in.append(credits)
    return ports, counters


def taken(counters: Iterable[Counter], path: Path) -> Traced:
    for counter in counters:
        if arrival := counter.take():
            path = latest([path, (yield arrival)])
    return path
