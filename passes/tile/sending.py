"""Makes a collective a stage, on a target whose links are one more engine.

before:  kernel part:  ...;  store part = tile         collective total = all_reduce(part)
after:   kernel part:  ...;  send total = all_reduce(tile)

Each tile then crosses the links while the next is computed. If no kernel of the region stores the source, or the user
wants no overlap, a kernel of its own loads the source and sends it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ...ir.expr import Read, indices_of
from ...ir.graph import Definition, Nest
from ...ir.mesh import Collective
from ...ir.schedule import Controller, Engine, Kernel, Send, Stage, Store
from ...ir.types import Names, Tensor


def relay(collective: Collective, name: str) -> Nest:
    """A plain copy of the source, for `sending` to turn into the collective."""
    indices = indices_of(collective.source.axes)
    copy = dataclasses.replace(collective.source, name=collective.tensor.name)
    return Nest(name, (Definition(copy, indices, Read(collective.source, indices), collective.span),))


def can_send(kernel: Kernel, tensor: Tensor) -> bool:
    return [type(store) for store in kernel.top.stores if store.tensor == tensor] == [Store]


def sending(kernel: Kernel, tensor: Tensor, collective: Collective, keep_store: bool) -> Kernel:
    """The kernel with each tile that it stores of the tensor given to the collective."""
    name = Names(tuple(stage.name for stage in kernel.stages)).fresh(
        f"{collective.kind.value}_{collective.tensor.name}"
    )

    def stages(child: Stage | Controller) -> Iterator[Stage | Controller]:
        match child:
            case Stage(statements=(Store() as store,)) if store.tensor == tensor:
                yield from [child] if keep_store else []
                send = Send(collective.tensor, store.indices, store.value, collective.side, collective.reason)
                yield Stage(name, Engine.LINK, child.worker, (send,), span=collective.span)
            case _:
                yield child

    return kernel.rebuilt(
        lambda loop: dataclasses.replace(loop, body=tuple(each for child in loop.body for each in stages(child)))
    )
