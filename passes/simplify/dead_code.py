"""Drops the steps, definitions and carried values that no result needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ...ir.graph import Definition, Nest
from ...ir.program import Loop, Step
from ...ir.types import Tensor
from ...ir.walk import reads_in


def live_steps(body: Iterable[Step], wanted: set[Tensor]) -> list[Step]:
    """The steps that the `wanted` tensors need. What these read is added to `wanted`."""
    live: list[Step] = []
    for step in reversed(list(body)):
        if wanted.isdisjoint(step.writes):
            continue
        if isinstance(step, Nest):
            step = _live_definitions(step, wanted)
        elif isinstance(step, Loop):
            step = _live_carries(step, wanted)
        wanted.update(step.reads)
        live.append(step)
    return live[::-1]


def _live_definitions(nest: Nest, wanted: set[Tensor]) -> Nest:
    """A value that only its own nest reads need not be stored."""
    live: list[Definition] = []
    read = {each.tensor for each in reads_in(nest.expressions[len(nest.definitions) :])}  # by its scatter
    for definition in reversed(nest.definitions):
        if definition.tensor in wanted or definition.tensor in read:
            live.append(dataclasses.replace(definition, stored=definition.stored and definition.tensor in wanted))
            read.update(definition.reads)
    return dataclasses.replace(nest, definitions=tuple(live[::-1]))


def _live_carries(loop: Loop, wanted: set[Tensor]) -> Loop:
    """A carried value is live if it is wanted afterwards, or if the next value of a live one needs it."""
    needed = {loop.control, *(tensor for tensor in loop.writes if tensor in wanted)}
    while True:
        carried = tuple(carry for carry in loop.carried if carry.tensor in needed)
        read = {carry.next for carry in carried}
        body = live_steps(loop.body, read)
        if needed.issuperset(read.intersection(loop.writes)):
            return dataclasses.replace(loop, carried=carried, body=tuple(body))
        needed |= read
