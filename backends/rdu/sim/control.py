"""Tokens and credits: all that one stage knows of another."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeAlias

import simpy

from ....ir.fabric.links import Link, name_of
from .critical_path import Path

Process: TypeAlias = Generator[simpy.Event, Any, None]
Traced: TypeAlias = Generator[simpy.Event, Any, Path]  # ends with the critical path to its end


class Counter:
    """Tokens or credits on their way to one waiter. Taking one that is there makes no event, which halves the run."""

    def __init__(self, clock: simpy.Environment, link: Link, has_credits: bool) -> None:
        self._clock = clock
        self._link = link
        self._has_credits = has_credits
        self._count = link.slots if has_credits else 0
        self._arrival: simpy.Event | None = None

    @property
    def complaint(self) -> str | None:
        """Who waits for it, if anyone does."""
        if self._arrival is None:
            return None
        producer, consumer, buffer = name_of(self._link.producer), name_of(self._link.consumer), self._link.ref.name
        if self._has_credits:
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
