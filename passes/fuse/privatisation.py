"""Privatisation: deals a scatter's updates out to several copies of its array, and then reduces the copies.

before:  nest y:         y = old;        scatter add y[at[n]] = x[n]
after:   nest y_copies:  y_copies = 0;   scatter add y_copies[n % 64, at[n]] = x[n]
         nest y:         y = old + sum(y_copies over copy)

Atomic updates of one element wait for each other, and an f32 can take only so many. Each copy meets just its share.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from ...ir.analysis.limits import is_atomic
from ...ir.analysis.summation import MOST_DITHERED_TERMS, terms_of
from ...ir.analysis.transfers import scatter_store
from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Apply, Const, Index, Read, apply, indices_of, positions_in, reduce
from ...ir.graph import Definition, Nest
from ...ir.program import Program, Step, is_plain_nest, map_regions
from ...ir.target import Target
from ...ir.types import Axis, DType, Names, Tensor
from ...ir.walk import Substitution
from ..cost import MODEL_ERROR
from ..simplify.dead_code import live_steps
from ..tile.estimates import Estimate, estimate
from ..tile.scatters import atomic_estimate

_STEP = 8  # from one number of copies that is tried to the next


def privatised(program: Program, target: Target) -> Program:
    names, nest_names = program.unused_names(), Names(tuple(nest.name for nest in program.nests))
    axis_names, axes, decisions = Names(tuple(axis.name for axis in program.axes)), list[Axis](), list[Decision]()

    def region(steps: list[Step], results: set[Tensor]) -> Iterator[Step]:
        for step in _with_offsets_shown(steps, results) if target.timings else steps:
            if not (isinstance(step, Nest) and (choice := _cheapest(step, target))):
                yield step
                continue
            count, decision = choice
            axes.append(Axis(axis_names.fresh("copy"), count))
            decisions.append(decision)
            copies, merging = _in_copies(step, axes[-1], names.fresh(f"{step.writes[0].name}_copies"), target)
            yield from (dataclasses.replace(copies, name=nest_names.fresh(f"{step.name}_copies")), merging)

    body = map_regions(program.body, program.outputs, lambda steps, results: list(region(steps, results)))
    return dataclasses.replace(program, axes=(*program.axes, *axes)).with_body(body, decisions)


def _with_offsets_shown(steps: list[Step], results: set[Tensor]) -> list[Step]:
    """Writes a position such as `corner[n] + d` into its scatter, where it shows that fewer terms can meet."""
    alone = (step.definitions[0] for step in steps if is_plain_nest(step) and len(step.definitions) == 1)
    sums = (each for each in alone if isinstance(each.body, Apply) and each.body.op in ("add", "sub"))
    inline = Substitution({each.tensor: (each.indices, each.body) for each in sums if each.tensor.dtype is DType.I32})

    def shown(step: Step) -> Step:
        if not (isinstance(step, Nest) and step.scatter):
            return step
        scatter = dataclasses.replace(step.scatter, positions=tuple(inline(p, {}) for p in step.scatter.positions))
        return min(step, dataclasses.replace(step, scatter=scatter), key=lambda each: terms_of(scatter_store(each)))

    new = list(map(shown, steps))
    return steps if new == steps else live_steps(new, set(results))


def _cheapest(nest: Nest, target: Target) -> tuple[int, Decision] | None:
    if not (counts := _counts(nest, target)):
        return None

    def cost(scatter: Nest, *others: Nest) -> Estimate:
        if not is_atomic(scatter, target):
            return Estimate(falls_back=True, seconds=0)
        return sum((estimate(each, target) for each in others), start=atomic_estimate(scatter, target))

    plain, best, costs = cost(nest), 1, dict[int, Estimate]()
    for count in counts:
        costs[count] = cost(*_in_copies(nest, Axis("#copy", count), "#copies", target))
        if costs[count].beats(costs.get(best, plain), MODEL_ERROR):
            best = count
        elif costs.get(best, plain).beats(costs[count], MODEL_ERROR) or costs[count].falls_back:
            break
    if best == 1:
        return None

    def against(other: Estimate) -> str:
        if other.falls_back:
            return "would take too many terms for f32"
        return f"would take {times_as_long(other.seconds, costs[best].seconds)}"

    name, rejected = nest.writes[0].name, [(f"{n} copies", f"they {against(costs[n])}") for n in costs if n != best]
    choice, reason = f"the scatter into '{name}' goes to {best} copies first", f"one array {against(plain)}"
    return best, Decision(choice, reason, nest.span, subject=name, rejected=tuple(rejected))


def _counts(nest: Nest, target: Target) -> list[int]:
    """From the fewest that keep the digits. They take no more room than the updates, and the array in float64."""
    scatter = nest.scatter
    if not (scatter and target.limits and target.timings and nest.writes[0].dtype in target.limits.atomic_types):
        return []
    if scatter.op == "replace" or not (dealt := _dealt_index(nest)) or not nest.writes[0].size_bytes:
        return []
    size, spare = dealt.axis.size, positions_in(scatter.indices) // positions_in(nest.definitions[-1].indices)
    terms = terms_of(scatter_store(nest))
    if terms <= MOST_DITHERED_TERMS:
        least, most = _STEP, min(spare, size)
    else:
        least, most = -(-size // max(MOST_DITHERED_TERMS * size // terms, 1)), min(spare + 2, size)
    return list(itertools.takewhile(lambda count: count <= most, (least * _STEP**n for n in itertools.count())))


def _dealt_index(nest: Nest) -> Index | None:
    assert nest.scatter
    looped = (index for index in nest.scatter.indices if index not in nest.scatter.positions)
    return max(looped, key=lambda index: index.axis.size, default=None)


def _in_copies(nest: Nest, axis: Axis, name: str, target: Target) -> tuple[Nest, Nest]:
    """Updates go round the copies if those fit the cache together, and otherwise fill one after another."""
    scatter, (*locals_, start), dealt = nest.scatter, nest.definitions, _dealt_index(nest)
    assert scatter and dealt and target.ordering
    copies, copy = Tensor(name, start.tensor.dtype, (axis, *start.tensor.axes)), Index(axis, 0)
    if copies.size_bytes <= target.ordering.cache_bytes // 2:
        position = apply("mod", dealt, Const(axis.size))
    else:
        position = apply("floordiv", dealt, Const(-(-dealt.axis.size // axis.size)))
    merged = reduce(scatter.op, (copy,), Read(copies, (copy, *start.indices)))
    empty = Definition(copies, indices_of(copies.axes), merged.combiner.identity[0], start.span)
    return (
        Nest(name, (*locals_, empty), dataclasses.replace(scatter, positions=(position, *scatter.positions))),
        Nest(nest.name, (*locals_, dataclasses.replace(start, body=apply(scatter.op, start.body, merged)))),
    )
