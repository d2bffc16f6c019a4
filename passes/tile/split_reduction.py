"""Splits a long sweep over idle units, at the price of a second kernel that merges the parts.

before:  parallel head:              sweep over kv;  finish
after:   parallel head, part:        sweep over one part of kv;  store the states
         parallel head:              merge the parts' states;  finish
Legal for any fold, by its merge. The states are stored as f32, whatever the result's type.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ...ir.analysis.capacity import overflow
from ...ir.decisions import Decision, Topic, goes_off_chip, times_as_long
from ...ir.expr import Dot, Expr, Index, Read, Reduce, Ref, positions_in
from ...ir.graph import Definition, Nest
from ...ir.schedule import Controller, Kernel, Store
from ...ir.target import Target
from ...ir.types import Axis, Names
from ...ir.walk import postorder, replace
from ..algebra.fold import Fold
from ..cost import MODEL_ERROR
from ..cost.block_time import BlockModel
from ..cost.kernel_time import room_for_parts
from .inlining import Formulas
from .search import Choice
from .sizer import Sizer

# Where a target has no `Timings`, the model knows little of what a split costs. So the kernel must be this many
# launches long, and get this many times faster.
_LAUNCHES_WORTH_SPLITTING = 12
_SPLIT_GAIN = 1.25
_LEAST_TRIPS_IN_A_PART = 4
_BLOCKS_THAT_FILL_A_UNIT = 8  # a limit on the search: a larger grid is not tried in parts


@dataclass(frozen=True)
class Split:
    part: Index
    first: Kernel
    merging: Nest
    decisions: list[Decision]
    seconds: float  # predicted, with what the second kernel adds to merge the parts

    @property
    def sweeps_again(self) -> bool:
        """Whether the second kernel has other reductions too."""
        nodes = postorder(self.merging.expressions)
        return any(isinstance(node, Reduce | Dot) and self.part not in node.over for node in nodes)


def split_sweep(sizer: Sizer, whole: Choice, target: Target, tensor_names: Names, other_names: Names) -> Split | None:
    """None unless the kernel's one loop is a fold over one index, and splitting it beats the `whole` kernel."""
    seconds, nest, tiles = sizer.seconds(whole), sizer.formulas.nest, whole.tiles
    cells = sizer.kernel(tiles).top.trips
    if target.timings:
        is_full = cells >= _BLOCKS_THAT_FILL_A_UNIT * target.parallel_units
        if is_full or seconds <= 2 * target.launch_seconds or not sizer.formulas.reductions:
            return None
    elif seconds < _LAUNCHES_WORTH_SPLITTING * target.launch_seconds or cells >= target.parallel_units:
        return None
    # With parts to fill the machine, the tiles need not be small for that.
    choice = sizer.choose(target if target.timings else dataclasses.replace(target, parallel_units=1), is_split=True)
    unsplit = sizer.kernel(roomy := choice.tiles)
    grid = unsplit.top
    sweeps = [child for child in grid.body if isinstance(child, Controller)]
    if len(sweeps) != 1 or not sweeps[0].states or len(sweeps[0].ranges) != 1 or not grid.trips:
        return None
    if (swept := sweeps[0].ranges[0]).index.axis in sizer.formulas.strict_axes:
        return None
    if isinstance(model := choice.model_for(roomy), BlockModel):
        split_seconds, count = model.best_split(roomy)
    else:
        count = min(
            target.parallel_units // grid.trips, swept.trips // _LEAST_TRIPS_IN_A_PART, _room(unsplit, sweeps[0])
        )
        split_seconds = sizer.seconds(choice) / max(count, 1) + 2 * target.launch_seconds
    # Idle units cost more on a card with faster memory, so then any gain will do.
    least_gain = _SPLIT_GAIN if not target.timings else 1 if cells < target.parallel_units else MODEL_ERROR
    if count < 2 or least_gain * split_seconds > seconds:
        return None

    # A state is stored along every index of the grid, so one that has a single tile is kept out of it.
    loops = sizer.builder(roomy, also_whole=[each.index.axis for each in grid.ranges if each.trips == 1])
    part = Index(Axis(other_names.fresh(f"{swept.index.axis.name}_part"), count), 0)
    fold, stores = loops.states_only(part, tensor_names)
    first = _dealt_out(sizer.staged(loops).with_tiles({**roomy, part.axis: 1}), part)
    if overflow(first, target):
        return None
    merging = Nest(other_names.fresh(f"{nest.name}_merge"), _merged(sizer.formulas, fold, part, stores))
    text = f"the sweep over '{swept.index}' is split into {count} parts, which a second kernel merges"
    reason = f"the other axes give work to only {grid.trips} of {target.parallel_units} units"
    if grid.trips >= target.parallel_units:
        reason = f"the other axes give only {grid.trips} tiles, too few to keep {target.parallel_units} units busy"
    unsplit_time = ("one kernel", f"it would take {times_as_long(seconds, split_seconds)}")
    decisions = [*loops.remarks, Decision(text, reason, nest.span, kernel=nest.name, rejected=(unsplit_time,))]
    held = "it holds the partial states of a split sweep"
    decisions += (goes_off_chip(each.name, held, nest.span, is_remark=False) for each in first.writes)
    alone = f"{part} = 1 of {count}", "each part of a split sweep runs on its own"
    decisions += (
        *choice.decisions(nest),
        Decision(*alone, None, Topic.TILE, part.axis.name, nest.name, is_remark=False),
    )
    return Split(part, first, merging, decisions, split_seconds)


def _room(kernel: Kernel, sweep: Controller) -> int:
    """How many parts may store their states."""
    cut = [each.index for each in kernel.top.ranges if each.trips > 1]
    part_bytes = sum(each.ref.stored.bytes_for(positions_in({*each.ref.indices, *cut})) for each in sweep.states)
    return room_for_parts(kernel) // max(part_bytes, 1)


def _dealt_out(kernel: Kernel, part: Index) -> Kernel:
    """The kernel with its sweep's tiles dealt out to the positions of `part`."""
    grid = kernel.top
    body = tuple(
        dataclasses.replace(child, ranges=(dataclasses.replace(child.ranges[0], part=part),))
        if isinstance(child, Controller)
        else child
        for child in grid.body
    )
    return dataclasses.replace(kernel, top=dataclasses.replace(grid, body=body))


def _merged(formulas: Formulas, fold: Fold, part: Index, stores: Mapping[Ref, Store]) -> tuple[Definition, ...]:
    """The nest's results, with the fold's reductions taken from the states that the parts have stored."""
    known: dict[Expr, Expr] = fold.merged(
        (part,), {state: Read(each.tensor, each.indices) for state, each in stores.items()}
    )
    for reduction, finish in fold.finish.items():
        known[reduction] = replace([finish], known)[finish]
    new = replace((result.body for result in formulas.results), known)
    return tuple(dataclasses.replace(result, body=new[result.body]) for result in formulas.results)
