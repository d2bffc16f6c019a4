"""Activity analysis: which values vary with the inputs that are differentiated."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...ir.expr import Apply, Expr, Read
from ...ir.graph import Nest
from ...ir.program import Loop, Step
from ...ir.types import Tensor
from ...ir.walk import postorder
from .derivatives import FLAT


def active_nodes(roots: Iterable[Expr], active: Collection[Tensor]) -> set[Expr]:
    found = set[Expr]()
    for node in postorder(roots, skip=is_flat):
        if node.tensor in active if isinstance(node, Read) else not found.isdisjoint(node.args):
            found.add(node)
    return found


def is_flat(node: Expr) -> bool:
    return not node.dtype.is_float or (isinstance(node, Apply) and node.op in FLAT)


def activate(steps: Iterable[Step], active: set[Tensor]) -> None:
    """Adds what these steps make of the `active` tensors."""
    for step in steps:
        if isinstance(step, Nest):
            for each in step.definitions:
                updates = [step.scatter.value] if step.scatter and each.stored else []
                active.update([each.tensor] if active_nodes([each.body, *updates], active) else [])
        elif isinstance(step, Loop):
            activate(step.body, active)
            while more := {each.tensor for each in step.carried if active & {each.initial, each.next}} - active:
                active |= more
                activate(step.body, active)
        elif not active.isdisjoint(step.reads):
            active.update(step.writes)
