"""Sums that cross blocks: each cell of a grid sums its own tile, and adds the result to an array that they all share.

A product over the rows of a kernel's tiles is the special case. Its result lacks those rows, so the workers that share
them must first exchange their operands, and then they divide another side between them.
"""

from __future__ import annotations

from ..expr import Dot, Expr, Index, Reduce
from ..schedule import Kernel


def summed_indices(value: Expr) -> tuple[Index, ...]:
    """Those along which the values for several tiles add up to the value for them all."""
    is_sum = isinstance(value, Reduce) and value.combiner.is_builtin and value.combiner.name == "add"
    return value.over if isinstance(value, Dot | Reduce) and (is_sum or isinstance(value, Dot)) else ()


def crossing_products(kernel: Kernel) -> dict[Expr, Dot]:
    """By the buffers that they fill."""
    assigned = kernel.assignments if kernel.accumulates else {}
    addends = (store.value for store in kernel.top.stores if store.tensor in kernel.accumulates)
    return {ref: dot for ref in addends if isinstance(dot := assigned.get(ref), Dot)}
