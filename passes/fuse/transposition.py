"""Transposition: stores a value with its axes in its readers' order, where the model says that pays.

before:  nest y:  y[m, p] = dot(x[q, m], w[q, p] over q)        nest out:  out[p, m] = x[p, m] + y[m, p]
after:   nest y:  y[p, m] = dot(x[q, m], w[q, p] over q)        nest out:  out[p, m] = x[p, m] + y[p, m]

Somebody has to turn the value. A kernel of two-sided tiles does so on its way out, and a kernel of rows cannot.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator

from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Expr, Read
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.walk import reads_in, rewrite
from ..cost import MODEL_ERROR
from ..tile.estimates import Estimate, estimate

_Order = tuple[int, ...]  # for each axis, its place in the value as written


def transposed(steps: list[Step], results: Collection[Tensor], target: Target) -> tuple[list[Step], list[Decision]]:
    """Only what plain nests alone write and read is ours to lay out."""
    fixed = {*results, *(each for step in steps if not is_plain_nest(step) for each in (*step.reads, *step.writes))}
    nests, decisions = {step: step for step in filter(is_plain_nest, steps)}, []
    stored = {each.tensor: each for nest in nests for each in nest.definitions if each.stored}

    def cost(some: Iterable[Nest]) -> Estimate:
        return sum((estimate(each, target) for each in some), start=Estimate(falls_back=False, seconds=0))

    for tensor, order in dict(_wanted_orders(nests)).items() if target.timings else ():
        if tensor in fixed or tensor not in stored:
            continue
        users = {step: nest for step, nest in nests.items() if tensor in (*nest.reads, *nest.writes)}
        turned = {step: _turned(nest, tensor, order) for step, nest in users.items()}
        if (after := cost(turned.values())).beats(before := cost(users.values()), MODEL_ERROR):
            nests |= turned
            choice = f"'{tensor.name}' is stored as [{', '.join(tensor.axes[place].name for place in order)}]"
            outcome = "fall back" if before.falls_back else f"take {times_as_long(before.seconds, after.seconds)}"
            decisions.append(
                Decision(choice, f"in the order written, its kernels would {outcome}", stored[tensor].span)
            )
    return [nests.get(step, step) if isinstance(step, Nest) else step for step in steps], decisions


def _wanted_orders(nests: Collection[Nest]) -> Iterator[tuple[Tensor, _Order]]:
    """Of the values that an elementwise pattern reads across their rows, and that no nest has a copy of."""
    definitions = [each for nest in nests for each in nest.definitions]
    local = {each.tensor for each in definitions if not each.stored}
    for reader in definitions:
        for read in (each for each in reads_in([reader.body]) if each.tensor not in local):
            places = [reader.indices.index(each) for each in read.args if each in reader.indices]
            is_plain = len(set(places)) == len(set(read.tensor.axes)) == len(read.args)
            if is_plain and places and places[-1] < max(places):
                yield read.tensor, tuple(sorted(range(len(places)), key=places.__getitem__))


def _turned(nest: Nest, tensor: Tensor, order: _Order) -> Nest:
    new = dataclasses.replace(tensor, axes=tuple(tensor.axes[place] for place in order))

    def read(node: Expr) -> Expr:
        is_ours = isinstance(node, Read) and node.tensor == tensor
        return Read(new, tuple(node.args[place] for place in order)) if is_ours else node

    def defined(old: Definition) -> Definition:
        return dataclasses.replace(old, tensor=new, indices=tuple(old.indices[place] for place in order))

    nest = nest.with_expressions(rewrite(nest.expressions, read))
    return Nest(nest.name, tuple(defined(each) if each.tensor == tensor else each for each in nest.definitions))
