"""Finds the kernels in which a narrow type hides the last bits of `tanh` and `erf`."""

from __future__ import annotations

from ..expr import Apply, Expr
from ..schedule import Assign, Kernel
from ..walk import postorder


def has_rough_functions(kernel: Kernel) -> bool:
    """So it is if all its results are narrow, or if each such value goes straight into a narrow buffer.

    But another kernel must get the same bits from a `tanh` that is marked, whatever its own results are.
    """
    statements = [each for stage in kernel.stages for each in stage.statements]
    nodes = list(postorder(each.value for each in statements))
    if any(_is_one_of(node, "strict") and _is_one_of(node.args[0], "tanh") for node in nodes):
        return False
    wide = [each.value for each in statements if not (isinstance(each, Assign) and each.target.stored.is_narrow)]
    is_seen = any(_is_one_of(each, "tanh", "erf") for each in (*wide, *(arg for node in nodes for arg in node.args)))
    return not is_seen or all(tensor.dtype.is_narrow for tensor in kernel.writes)


def _is_one_of(node: Expr, *ops: str) -> bool:
    return isinstance(node, Apply) and node.op in ops
