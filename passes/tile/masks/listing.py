"""Decides whether a sweep under a mask from data gets a list of its tiles, and gives it one.

How many tiles the data will shut out is not known. The model takes it to be half, so a list must take less time to make
than half of its kernel.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from ....ir.decisions import Decision, on_order, times_as_long
from ....ir.expr import Apply, Expr, Index, Read, is_in_range, is_one_of, positions_in
from ....ir.graph import Nest
from ....ir.ops import COMPARISONS
from ....ir.schedule import Control, Grid, Kernel, Range, TileList
from ....ir.target import Target
from ....ir.text.printer import format_expr
from ....ir.types import DType, Names
from ....ir.walk import postorder, reads_in
from ...cost import MODEL_ERROR, predicted_seconds
from ...structure.summaries import block_length
from ...structure.tile_lists import TileLister
from ...structure.top_k import with_selection
from ...tape import Tape
from ..estimates import NOTHING, Estimate, Tiled, estimate
from .skipping import conditions_in, is_listable

SKIPPED_SHARE = 0.5


def data_masks(tiled: Tiled) -> list[Expr]:
    """The nest's conditions that a list might serve. A gather's test of its range is expected to hold."""
    nodes = tiled.sizer.formulas.nodes
    gathered = (
        pair for each in nodes if isinstance(each, Read) for pair in zip(each.args, each.tensor.shape, strict=True)
    )
    guards = {each for position, size in gathered if reads_in([position]) for each in is_in_range(position, size).args}
    parts = postorder(conditions_in(nodes), skip=lambda node: node.dtype is not DType.BOOL)
    tests = (each for each in parts if not is_one_of(each, "and", "or", "not"))
    return [each for each in tests if each not in guards and reads_in([each]) and is_listable(each)]


def on_idle_masks(tiled: Tiled) -> Iterator[Decision]:
    formulas = tiled.sizer.formulas
    for index, mask, reason in tiled.sizer.idle_masks(tiled.choice.tiles) if conditions_in(formulas.nodes) else ():
        yield _not_skipped(formulas.nest, index, mask, reason)


def _not_skipped(nest: Nest, index: Index, mask: Expr, reason: str) -> Decision:
    return on_order(nest.name, f"tiles of '{index}' are not skipped by {format_expr(mask, {})}", reason)


def aligned_tiles(tiled: Tiled) -> dict[str, int]:
    """A tile that straddles the blocks of a mask would run if either did. These tiles do not."""
    found = {}
    for read in (each for each in reads_in(data_masks(tiled)) if len(each.free) > 1):
        for index in read.free:
            length, tile = block_length(read, index), tiled.choice.tiles.get(index.axis, 1)
            if length > 1 and length % tile:
                found[index.axis.name] = next(each for each in range(min(tile, length), 0, -1) if length % each == 0)
    return found


class Listing:
    """The nests that make the lists are left on the `tape`."""

    def __init__(self, tiled: Tiled, tape: Tape, target: Target, is_forced: bool) -> None:
        self.decisions: list[Decision] = []
        self._tiled, self._tape, self._target, self._is_forced = tiled, tape, target, is_forced
        self._nest = tiled.sizer.formulas.nest

    def kernel(self) -> Kernel:
        kernel = self._tiled.sizer.with_lists(self._tiled.choice.tiles, self._list_for)
        return self._balanced(kernel) if kernel.lists and self._target.ordering else kernel

    def _list_for(self, mask: Expr, cut: Range, outer: Sequence[Range], least: int) -> TileList | None:
        def make(lister: TileLister) -> TileList:
            return lister.of_sweep(mask, cut, outer, least)

        nest, text, ours = self._nest, format_expr(mask, {}), self._tiled.estimate.seconds
        cost = self._on_trial(make)
        share = f"{cost.seconds / ours:.0%} of the kernel's time"
        if not (self._is_forced and _is_compact(mask)) and (
            cost.falls_back or MODEL_ERROR * cost.seconds > SKIPPED_SHARE * ours
        ):
            reason = f"listing them would take {share}" if not cost.falls_back else "listing them would fall back"
            self.decisions.append(_not_skipped(nest, cut.index, mask, reason))
            return None
        choice = f"kernel '{nest.name}' takes only the tiles of '{cut.index}' in which {text} may hold"
        self.decisions.append(Decision(choice, f"listing them takes {share}", nest.span, kernel=nest.name))
        return make(TileLister(self._tape, nest.name, nest.span))

    def _balanced(self, kernel: Kernel) -> Kernel:
        """Blocks start in order, so a long one that comes last would be left to run alone."""
        top, sweep, units = kernel.top, kernel.lists[0], self._target.parallel_units
        if top.control is not Control.PARALLEL or top.trips <= units:
            return kernel
        *others, last = (each for each in top.ranges if each.trips > 1)
        if last.index not in sweep.per:
            return kernel

        def make(lister: TileLister) -> TileList:
            return lister.longest_first(sweep, last.index)

        height = min(self._band(kernel, last.index), others[-1].trips) if others else 1
        # Unsorted, a whole sweep may start last. Sorted, it has the rest of its band to run beside.
        longest = predicted_seconds(kernel, self._target) * units / top.trips
        gain = SKIPPED_SHARE * longest * min(SKIPPED_SHARE * height * last.trips / units, 1)
        if (cost := self._on_trial(make)).falls_back or cost.seconds > gain:
            rejected = "the longest first", f"sorting them would take {times_as_long(cost.seconds, gain)} as it saves"
            self.decisions.append(
                on_order(kernel.name, "tiles start in order", "the hardware evens them out", rejected)
            )
            return kernel
        listed = dataclasses.replace(last, listed=make(TileLister(self._tape, kernel.name, kernel.span)))
        top = dataclasses.replace(top, ranges=tuple(listed if each is last else each for each in top.ranges))
        choice = f"the tiles of '{last.index}' that have the most work start first"
        self.decisions.append(on_order(kernel.name, choice, "the short ones then fill the gaps at the end"))
        return dataclasses.replace(kernel, top=top, grid=Grid(swizzle=height))

    def _band(self, kernel: Kernel, index: Index) -> int:
        """How many rows of the grid have room for their operands in the half of the cache that a unit is near."""
        assert self._target.ordering
        rows = kernel.top.trips // next(each.trips for each in kernel.top.ranges if each.index is index)
        return max(self._target.ordering.cache_bytes // 2 * rows // sum(each.size_bytes for each in kernel.loads), 1)

    def _on_trial(self, make: Callable[[TileLister], TileList]) -> Estimate:
        taken = tuple(each.name for step in (self._nest, *self._tape.steps) for each in (*step.reads, *step.writes))
        trial = Tape(Names(taken), [*self._tiled.sizer.formulas.axes, *self._tape.axes])
        make(TileLister(trial, "trial", None))
        return sum((estimate(each, self._target) for each in _expanded(trial, self._target)), start=NOTHING)


def _is_compact(mask: Expr) -> bool:
    """Whether some data speaks for more pairs than it has elements, as ids do. Flags for each key or pair do not."""
    tests = (each for each in postorder([mask]) if isinstance(each, Apply) and each.op in COMPARISONS)
    sizes = ((positions_in(each.free), [math.prod(read.tensor.shape) for read in reads_in([each])]) for each in tests)
    return any(elements and max(elements) < pairs for pairs, elements in sizes)


def _expanded(tape: Tape, target: Target) -> Iterator[Nest]:
    for nest in (each for each in tape.steps if isinstance(each, Nest)):
        inner = tape.inner()
        if nest.ranks:
            with_selection(nest, inner, target)
        yield from (each for each in inner.steps or [nest] if isinstance(each, Nest))
