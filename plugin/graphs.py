"""Passes over the plain nests of a graph: those with no scatter, scan or `ranked`. All other steps stay as they are."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeGuard

from ..ir.expr import Expr, Read
from ..ir.graph import Definition, Nest
from ..ir.program import Program, Step, is_plain_nest, map_regions, map_steps
from ..ir.schedule import Kernel
from ..ir.types import Tensor
from ..ir.walk import Substitution, rewrite, scans_in


def regroup(program: Program, group: Callable[[list[Definition], set[Tensor]], Iterable[Nest]]) -> Program:
    """`group` makes new nests of the definitions in each run of plain ones, given what is needed after the run."""

    def regrouped(steps: list[Step], results: set[Tensor]) -> Iterator[Step]:
        readers = Counter([*results, *(tensor for step in steps for tensor in step.reads)])
        for is_plain, run in ((key, list(each)) for key, each in itertools.groupby(steps, key=_is_plain)):
            readers.subtract(tensor for step in run for tensor in step.reads)
            definitions = [each for nest in filter(_is_plain, run) for each in nest.definitions]
            needed = {each.tensor for each in definitions if readers[each.tensor]}
            yield from group(_without_copies(definitions, needed), needed) if is_plain else run

    return program.with_body(map_regions(program.body, program.outputs, regrouped))


def _without_copies(definitions: list[Definition], needed: set[Tensor]) -> list[Definition]:
    """The front end makes a result as a copy of some value. Here the result takes that value's place."""
    spare, results = {each.tensor for each in definitions} - needed, dict[Tensor, Tensor]()
    for each in definitions:
        match each.body:
            case Read(source, at) if each.tensor in needed and source in spare and at == each.indices:
                if (source.axes, source.dtype) == (each.tensor.axes, each.tensor.dtype):
                    results.setdefault(source, each.tensor)

    def moved(node: Expr) -> Expr:
        return Read(results.get(node.tensor, node.tensor), node.args) if isinstance(node, Read) else node

    copies, new = set(results.values()), rewrite((each.body for each in definitions), moved)
    kept = (each for each in definitions if each.tensor not in copies)
    return [
        dataclasses.replace(each, tensor=results.get(each.tensor, each.tensor), body=new[each.body], stored=True)
        for each in kept
    ]


def map_nests(program: Program, change: Callable[[Nest], Nest | Kernel | None]) -> Program:
    """Gives `change` each plain nest. It returns what takes its place, or None to keep it."""

    def changed(step: Step) -> Step:
        if not _is_plain(step) or (new := change(step)) is None:
            return step
        if isinstance(new, Kernel) and not new.spans:  # so that reports can point at the source
            return dataclasses.replace(new, spans=tuple(each.span for each in step.definitions if each.span))
        return new

    return program.with_body(map_steps(program.body, changed))


def inlined(nest: Nest) -> list[Definition]:
    """What the nest stores, each as one formula that reads only what other steps have made."""
    substitute = Substitution({each.tensor: (each.indices, each.body) for each in nest.definitions})
    return [dataclasses.replace(each, body=substitute(each.body, {})) for each in nest.definitions if each.stored]


def _is_plain(step: Step) -> TypeGuard[Nest]:
    return is_plain_nest(step) and not scans_in(step.expressions)
