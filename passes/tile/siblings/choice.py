"""Chooses which siblings to merge, and which side of their table the blocks own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from ....ir.decisions import Decision, goes_off_chip, on_order, times_as_long
from ....ir.expr import Dot, Index
from ....ir.graph import Definition, Nest
from ....ir.program import Step, View, is_plain_nest
from ....ir.target import Target
from ....ir.types import Names, Tensor
from ...cost import MODEL_ERROR
from ..estimates import Estimate, estimate
from ..packing import packed_estimate
from .merging import Merger, merged
from .partials import partials_in


def with_siblings_merged(
    steps: Sequence[Step], target: Target, names: Names, nest_names: Names, fits: Callable[[Nest], bool]
) -> tuple[list[Step], list[Decision]]:
    """A merged nest must be one that `fits` with the user's options."""

    @functools.cache
    def cost(nest: Nest) -> Estimate:
        return packed_estimate(nest, estimate(nest, target), target)

    def total(nests: Sequence[Nest]) -> Estimate:
        return sum(map(cost, nests), start=Estimate(False, 0))

    def loss(merger: Merger) -> tuple[bool, float]:
        return total(merger.nests).falls_back, total(merger.nests).seconds - total(merger.siblings).seconds

    steps, decisions = list(steps), list[Decision]()
    tables = {
        each.tensor: each for step in steps if is_plain_nest(step) for each in step.definitions if _is_table(each)
    }
    for table in tables.values():
        if not (best := min(_mergers(table, _siblings(table, steps)), key=loss, default=None)):
            continue
        together, apart = total(best.nests), total(best.siblings)
        if not (together.beats(apart, MODEL_ERROR) and fits(best.main)):
            why = f"it would take {times_as_long(together.seconds, apart.seconds)}"
            rejected = "one kernel for them all", "it would fall back" if together.falls_back else why
            choice = f"it computes '{table.tensor.name}' again"
            decisions.append(on_order(best.siblings[-1].name, choice, "sharing it is not clearly faster", rejected))
            continue
        best = merged(best.siblings, table.tensor, best.grid, names, nest_names) or best
        place = steps.index(best.siblings[-1])
        steps = [*(each for each in steps[:place] if each not in best.siblings), *best.nests, *steps[place + 1 :]]
        decisions += _decisions(best, table, times_as_long(apart.seconds, together.seconds))
    return steps, decisions


def _is_table(definition: Definition) -> bool:
    return not definition.stored and bool(_sides(definition))


def _sides(table: Definition) -> list[Index]:
    """If it is a product of matrices: the longest index that each operand has to itself."""
    dot = next((each for each in (table.body, *table.body.args[:1]) if isinstance(each, Dot) and each.is_matrix), None)
    owns = [[index for index in table.indices if index not in other.free] for other in (dot.args if dot else ())]
    return [max(each, key=lambda index: index.axis.size) for each in owns] if all(owns) else []


def _siblings(table: Definition, steps: Sequence[Step]) -> list[Nest]:
    """The nests that compute it, from the last back, as far as they can wait until the last one's turn."""
    found, wanted = list[Nest](), set[Tensor]()
    for step in reversed(steps):
        has_it = is_plain_nest(step) and any(each.tensor == table.tensor for each in step.definitions)
        if has_it and isinstance(step, Nest) and wanted.isdisjoint(step.writes) and not partials_in(step):
            found.insert(0, step)
        elif found and not (is_plain_nest(step) or isinstance(step, View)):
            break
        wanted.update(step.reads if found else ())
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


def _decisions(merger: Merger, table: Definition, otherwise: str) -> Iterator[Decision]:
    reason = f"kernels that each compute '{table.tensor.name}' would take {otherwise}"
    yield on_order(merger.main.name, f"it does the work of {len(merger.siblings)} nests", reason)
    for each in merger.partials:
        yield goes_off_chip(each.base.name, f"'{each.tensor.name}' starts from it", each.span, is_remark=False)
        yield goes_off_chip(each.tensor.name, f"blocks add to it in any order, since {reason}", each.span)
