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
from ...ir.program import Step, View, is_plain_nest
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.walk import reads_in, rewrite
from ..cost import MODEL_ERROR
from ..tile.estimates import NOTHING, Estimate, estimate

_Order = tuple[int, ...]  # for each axis, its place in the value as written


def transposed(steps: list[Step], results: Collection[Tensor], target: Target) -> tuple[list[Step], list[Decision]]:
    """Only what plain nests alone write and read is ours to lay out."""
    nests, decisions = list(filter(is_plain_nest, steps)), []
    stored = {each.tensor: each for nest in nests for each in nest.definitions if each.stored}

    def cost(some: Iterable[Step]) -> Estimate:
        estimates = (estimate(each, target) for each in some if isinstance(each, Nest))
        return sum(estimates, start=NOTHING)

    for tensor, order in dict(_wanted_orders(nests)).items() if target.timings else ():
        users = [step for step in steps if tensor in (*step.reads, *step.writes)]
        if tensor in results or tensor not in stored or not all(map(is_plain_nest, users)):
            continue
        turned = {nest: _turned(nest, tensor, order) for nest in filter(is_plain_nest, users)}
        if (after := cost(turned.values())).beats(before := cost(users), MODEL_ERROR):
            steps = [turned.get(step, step) if isinstance(step, Nest) else step for step in steps]
            choice = f"'{tensor.name}' is stored as [{', '.join(tensor.axes[place].name for place in order)}]"
            outcome = "fall back" if before.falls_back else f"take {times_as_long(before.seconds, after.seconds)}"
            decisions.append(Decision(choice, f"as written, its kernels would {outcome}", stored[tensor].span))
    return steps, decisions


def _wanted_orders(nests: Collection[Nest]) -> Iterator[tuple[Tensor, _Order]]:
    """Where an elementwise pattern and its operand differ in their orders, either might take the other's."""
    for reader in (each for nest in nests for each in nest.definitions):
        for read in reads_in([reader.body]):
            places = [reader.indices.index(each) for each in read.args if each in reader.indices]
            is_plain = len(set(places)) == len(set(read.tensor.axes)) == len(read.args)
            if is_plain and places != sorted(places):
                yield read.tensor, tuple(sorted(range(len(places)), key=places.__getitem__))
                if len(places) == len(reader.indices):
                    yield reader.tensor, tuple(places)


def _turned(nest: Nest, tensor: Tensor, order: _Order) -> Step:
    """A nest that only turned the value has nothing left to do, and becomes a view."""
    new = dataclasses.replace(tensor, axes=tuple(tensor.axes[place] for place in order))

    def read(node: Expr) -> Expr:
        is_ours = isinstance(node, Read) and node.tensor == tensor
        return Read(new, tuple(node.args[place] for place in order)) if is_ours else node

    def defined(old: Definition) -> Definition:
        return dataclasses.replace(old, tensor=new, indices=tuple(old.indices[place] for place in order))

    nest = nest.with_expressions(rewrite(nest.expressions, read))
    first, *rest = (defined(each) if each.tensor == tensor else each for each in nest.definitions)
    is_alike = not rest and (first.tensor.axes, first.tensor.dtype) == (new.axes, new.dtype)
    is_copy = is_alike and first.body is Read(new, first.indices)
    return View(first.tensor, new, first.span) if is_copy else Nest(nest.name, (first, *rest))
