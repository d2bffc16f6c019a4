"""Chooses which siblings to merge, and which side of their table the blocks own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

from ....ir.analysis.dependences import around
from ....ir.decisions import Decision, goes_off_chip, on_order, times_as_long
from ....ir.expr import Dot, Index
from ....ir.graph import Definition, Nest
from ....ir.program import Step, is_plain_nest
from ....ir.target import Target
from ....ir.types import Names
from ....ir.walk import scans_in
from ...cost import MODEL_ERROR
from ..estimates import NOTHING, Estimate, estimate
from ..packing import packed_estimate
from ..packing.operands import without_dead
from .merging import Merger, cone, merged
from .partials import partials_in


def with_siblings_merged(
    steps: Sequence[Step], target: Target, names: Names, nest_names: Names, fits: Callable[[Nest], bool]
) -> tuple[list[Step], list[Decision]]:
    """A merged nest must be one that `fits` with the user's options."""

    @functools.cache
    def cost(nest: Nest) -> Estimate:
        return packed_estimate(nest, estimate(nest, target), target)

    def total(nests: Sequence[Nest]) -> Estimate:
        return sum(map(cost, nests), start=NOTHING)

    def loss(merger: Merger) -> tuple[bool, float]:
        return total(merger.nests).falls_back, total(merger.nests).seconds - total(merger.siblings).seconds

    steps, decisions = list(steps), list[Decision]()
    tables = {
        each.tensor: each for step in steps if is_plain_nest(step) for each in step.definitions if _is_table(each)
    }
    for table in tables.values():
        parted = [part for step in steps for part in _unpaired_first(step, table, nest_names)]
        mergers = (each for each in _mergers(table, _siblings(table, parted)) if around(parted, each.siblings))
        if not (best := min(mergers, key=loss, default=None)):
            if (users := [step for step in steps if _computes(step, table)])[1:]:
                decisions.append(_kept_apart(users[-1], table, "no grid and no order suit all that compute it"))
            continue
        after = [*(step for step in parted if step not in best.siblings), *best.nests]
        together, apart = total(_nests_only_in(after, steps)), total(_nests_only_in(steps, after))
        if not (together.beats(apart, MODEL_ERROR) and fits(best.main)):
            why = f"it would take {times_as_long(together.seconds, apart.seconds)}"
            rejected = "one kernel for them all", "it would fall back" if together.falls_back else why
            last = [step for step in steps if _computes(step, table)][-1]
            decisions.append(_kept_apart(last, table, "sharing it is not clearly faster", rejected))
            continue
        best = merged(best.siblings, table.tensor, best.grid, names, nest_names) or best
        steps = [*sides[0], *best.nests, *sides[1]] if (sides := around(parted, best.siblings)) else steps
        decisions += _decisions(best, table, times_as_long(apart.seconds, together.seconds))
    return steps, decisions


def _nests_only_in(ours: Sequence[Step], theirs: Sequence[Step]) -> list[Nest]:
    return [each for each in ours if isinstance(each, Nest) and each not in theirs]


def _is_table(definition: Definition) -> bool:
    return not definition.stored and bool(_sides(definition))


def _sides(table: Definition) -> list[Index]:
    """If it is a product of matrices: the longest index that each operand has to itself."""
    dot = next((each for each in (table.body, *table.body.args[:1]) if isinstance(each, Dot) and each.is_matrix), None)
    owns = [[index for index in table.indices if index not in other.free] for other in (dot.args if dot else ())]
    return [max(each, key=lambda index: index.axis.size) for each in owns] if all(owns) else []


def _computes(step: Step, table: Definition) -> TypeGuard[Nest]:
    return is_plain_nest(step) and not partials_in(step) and any(e.tensor == table.tensor for e in step.definitions)


def _unpaired_first(step: Step, table: Definition, nest_names: Names) -> Iterator[Step]:
    """What a sibling stores that does not come from the table gets a nest of its own, since another may read it."""
    if not _computes(step, table):
        yield step
        return
    paired = {table.tensor}
    for each in step.definitions:
        paired.update(() if paired.isdisjoint(each.reads) else [each.tensor])
    if not (others := [each for each in step.definitions if each.stored and each.tensor not in paired]):
        yield step
        return
    yield from (Nest(nest_names.fresh(each.tensor.name), cone(each, step.definitions)) for each in others)
    rest = dataclasses.replace(step, definitions=tuple(each for each in step.definitions if each not in others))
    yield from [without_dead(rest)] if rest.writes else []


def _siblings(table: Definition, steps: Sequence[Step]) -> list[Nest]:
    """The nests that compute it, from the last back, as far as they can run together and read nothing of each other."""
    found = list[Nest]()
    for step in (step for step in reversed(steps) if _computes(step, table) and not scans_in(step.expressions)):
        if all({*step.writes}.isdisjoint(each.reads) for each in found) and around(steps, [step, *found]):
            found.insert(0, step)
    return found


def _mergers(table: Definition, siblings: list[Nest]) -> Iterator[Merger]:
    """With either side as the rows: all siblings, those that need no crossing sum, or those and one more."""
    sides = _sides(table)

    def on_trial(group: Sequence[Nest], grid: tuple[Index, ...]) -> Merger | None:
        taken = (each.name for nest in group for each in (*nest.reads, *(one.tensor for one in nest.definitions)))
        return merged(group, table.tensor, grid, Names(tuple(taken)), Names())

    for rows in sides if siblings[1:] else ():
        grid = (*(index for index in table.indices if index not in sides), rows)
        alone = {each: found for each in siblings if (found := on_trial([each], grid))}
        plain = [each for each, found in alone.items() if not found.partials]
        groups = [alone, plain, *([*plain, each] for each in alone)]
        for group in dict.fromkeys(tuple(each for each in alone if each in group) for group in groups):
            yield from filter(None, [on_trial(group, grid)] if group[1:] else [])


def _kept_apart(nest: Nest, table: Definition, reason: str, *rejected: tuple[str, str]) -> Decision:
    return on_order(nest.name, f"it computes '{table.tensor.name}' again", reason, *rejected)


def _decisions(merger: Merger, table: Definition, otherwise: str) -> Iterator[Decision]:
    reason = f"kernels that each compute '{table.tensor.name}' would take {otherwise}"
    yield on_order(merger.main.name, f"it does the work of {len(merger.siblings)} nests", reason)
    for each in merger.partials:
        yield goes_off_chip(each.base.name, f"'{each.tensor.name}' starts from it", each.span, is_remark=False)
        yield goes_off_chip(each.tensor.name, f"blocks add to it in any order, since {reason}", each.span)
