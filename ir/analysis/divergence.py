"""Finds the tensors that differ from one device to the next, though their types say that they do not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..expr import Expr, Read, Ref
from ..graph import Nest
from ..mesh import Collective, Piece, Side
from ..program import Loop, Program, View, all_steps
from ..schedule import Kernel, Send, Store
from ..types import Tensor
from ..walk import postorder, reads_in

# A tensor, those that it is made of, and the side along which a collective makes it agree.
_Flow = tuple[Tensor, Iterable[Tensor], Side | None]


def divergence(program: Program) -> dict[Tensor, set[Side]]:
    """The sides along which each tensor varies without having a piece. A partial sum does, until its collective."""
    flows = [(tensor, list(sources), agreed) for tensor, sources, agreed in _flows(program)]
    varying = defaultdict[Tensor, set[Side]](set, {side.rank: {side} for side in program.mesh})
    is_growing = True
    while is_growing:  # what a loop carries can lead back to an earlier step
        is_growing = False
        for tensor, sources, agreed in flows:
            sides = {side for source in sources for side in varying[source] | _cut_along(source)}
            sides -= {agreed, *_cut_along(tensor), *varying[tensor]}
            varying[tensor] |= sides
            is_growing |= bool(sides)
    return varying


def _cut_along(tensor: Tensor) -> set[Side]:
    return {axis.side for axis in tensor.axes if isinstance(axis, Piece)}


def _flows(program: Program) -> Iterator[_Flow]:
    for step in all_steps(program.body):
        match step:
            case Nest():
                yield from ((each.tensor, each.reads, None) for each in step.definitions)
                updates = reads_in(step.expressions[len(step.definitions) :])
                yield step.writes[0], (read.tensor for read in updates), None
            case Kernel():
                for store in step.top.stores:
                    sources = [*_loads_behind(store, step), *filter(None, [step.in_place.get(store.tensor)])]
                    yield store.tensor, sources, store.side if isinstance(store, Send) else None
            case Collective():
                yield step.tensor, step.reads, step.side
            case View():
                yield step.tensor, step.reads, None
            case Loop():
                yield from ((carry.tensor, (carry.initial, carry.next), None) for carry in step.carried)


def _loads_behind(store: Store, kernel: Kernel) -> Iterator[Tensor]:
    statements = (each for stage in kernel.stages for each in stage.statements)
    values: dict[Expr, Expr] = {each.target: each.value for each in statements if not isinstance(each, Store)}
    pending = [store.value, *store.place.args]
    while pending:
        for node in postorder([pending.pop()]):
            if isinstance(node, Read):
                yield node.tensor
            elif isinstance(node, Ref) and node in values:
                pending.append(values.pop(node))
