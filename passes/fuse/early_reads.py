"""Moves the last small reads of a tensor ahead of the scatter that could otherwise update it in place.

before:  b = scatter(a);  t = total + a[i]
after:   old = a[i];  b = scatter(a);  t = total + old
A slice launches nothing, so it is read where its value is used, which may be long after the line that wrote it.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from ...ir.expr import Expr, Read, positions_in
from ...ir.graph import Definition, Nest
from ...ir.program import Step
from ...ir.types import Names, Tensor
from ...ir.walk import reads_in, replace

_LARGEST_SHARE = 0.25  # of the tensor: reading more of it early saves little over copying it


def with_early_reads(steps: list[Step], kept: Collection[Tensor], names: Names) -> list[Step]:
    """Nothing may overwrite the `kept` tensors."""
    steps, place = list(steps), 0
    while place < len(steps):
        step = steps[place]
        if isinstance(step, Nest) and step.base and step.base not in kept:
            early: dict[Expr, Expr] = {}
            for read in _late_reads(step, step.base, steps[place + 1 :]):
                tensor = Tensor(names.fresh(f"{step.base.name}_old"), step.base.dtype, tuple(i.axis for i in read.free))
                early[read] = Read(tensor, read.free)
                steps.insert(place, Nest(tensor.name, (Definition(tensor, read.free, read, step.span),)))
                place += 1
            for later, each in enumerate(steps[place:] if early else (), place):
                steps[later] = (
                    each.with_expressions(replace(each.expressions, early)) if isinstance(each, Nest) else each
                )
        place += 1
    return steps


def _late_reads(scatter: Nest, base: Tensor, after: list[Step]) -> list[Read]:
    """The reads of the base by the scatter's updates and by later steps, if all of them can go first."""
    readers = [step for step in after if base in step.reads]
    if not all(isinstance(step, Nest) for step in readers):
        return []
    exprs = [
        *scatter.expressions[len(scatter.definitions) :],
        *(e for step in readers if isinstance(step, Nest) for e in step.expressions),
    ]
    reads = [read for read in reads_in(exprs) if read.tensor == base]
    if not reads or sum(positions_in(read.free) for read in reads) > _LARGEST_SHARE * math.prod(base.shape):
        return []
    unmade = {each.tensor for step in (scatter, *after) if isinstance(step, Nest) for each in step.definitions}
    unmade.update(tensor for step in after for tensor in step.writes)
    addresses = reads_in(position for read in reads for position in read.args)
    return reads if all(read.tensor not in unmade and read.tensor != base for read in addresses) else []
