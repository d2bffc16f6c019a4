"""Which children of a controller hand tiles to which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ..expr import Ref
from ..schedule import Control, Controller, Kernel, Stage

Child: TypeAlias = Stage | Controller


@dataclass(frozen=True)
class Link:
    """A buffer between two children of a controller. Its producer starts with a credit for each slot."""

    ref: Ref
    producer: Child
    consumer: Child
    slots: int


def links_of(controller: Controller) -> list[Link]:
    """An inner loop's final states are buffers too."""
    states = (state for child in controller.body if isinstance(child, Controller) for state in child.states)
    slots = {buffer.ref: buffer.slots for buffer in (*controller.buffers, *states)}
    producers = {ref: child for child in controller.body for ref in child.produces}
    return [
        Link(ref, producers[ref], child, slots.get(ref, 1))
        for child in controller.body
        for ref in child.consumes
        if producers.get(ref, child) is not child
    ]


def runs_in_turn(controller: Controller) -> bool:
    return controller.control is Control.SEQUENTIAL or len({stage.worker for stage in controller.stages}) == 1


def inner_pipelines(top: Controller) -> list[Controller]:
    """The loops directly in a pipelined outer one that are pipelines too."""
    loops = (each for each in top.body if isinstance(each, Controller))
    return [] if runs_in_turn(top) else [each for each in loops if not runs_in_turn(each)]


def streaming_loops(kernel: Kernel) -> list[Controller]:
    """In a `persistent` grid, an inner pipeline does not drain from one cell to the next."""
    return inner_pipelines(kernel.top) if kernel.grid.is_persistent else []


def name_of(node: Child) -> str:
    if isinstance(node, Stage):
        return node.name
    ranges = [each for each in node.ranges if each.trips != 1] or node.ranges[-1:]
    return ", ".join(f"{each.index} by {each.tile}" for each in ranges) or "once"
