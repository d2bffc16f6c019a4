"""Turns each nest into a kernel: loops over tiles that fit on chip, with their bodies cut into stages.

before:  nest:    local peak[r] = reduce max(x[r, c] over c);  out[r] = reduce add(exp(x[r, c] - peak[r]) over c)
after:   kernel:  parallel r by 8:  sequential c by 1024:  load a tile of x;  move peak and repair the sum

An axis that fits in one tile needs no loop, and its reductions stay exactly as they were written. Only when an axis
is cut does `algebra` derive a fold for it, which is why the choice of tiles and the folds are made together.

Tiles are chosen in `sizer.py`, by the search in `search/` over the model in `cost/`.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from ...ir.analysis.capacity import require_fit
from ...ir.analysis.limits import is_atomic
from ...ir.decisions import Decision, Topic, goes_off_chip, on_kernel, times_as_long
from ...ir.graph import Nest
from ...ir.mesh import Collective, Piece
from ...ir.options import Options
from ...ir.program import Program, Step, all_steps, map_regions
from ...ir.schedule import Grid, Kernel
from ...ir.target import Role, Target
from ...ir.types import LARGEST_SIZE, Axis, Names, Tensor
from ..cost import tiles_in
from ..structure.top_k import with_selection
from ..tape import Tape
from .estimates import Estimate, Tiled, cheapest_layout
from .grid import with_ordered_grids
from .inlining import Formulas
from .masks.listing import SKIPPED_SHARE, Listing, aligned_tiles, data_masks, on_idle_masks
from .packing import Packing, cheapest_packing
from .scatters import counted_if_faster, in_any_order, tile_scatter
from .sending import can_send, relay, sending
from .siblings.choice import with_siblings_merged
from .siblings.column_sums import with_column_sums_taken
from .split_reduction import split_sweep


def tile(program: Program, target: Target, options: Options) -> Program:
    tiling = _Tiling(program, target, options)
    body = map_regions(program.body, program.outputs, tiling.region)
    used = {axis for step in all_steps(body) for tensor in step.writes for axis in tensor.axes}
    used.update(axis for step in all_steps(body) if isinstance(step, Kernel) for axis in tiles_in(step))
    program = dataclasses.replace(
        program, axes=(*program.axes, *filter(used.__contains__, tiling.axes)), target=target.name
    )
    return with_ordered_grids(program.with_body(body, tiling.decisions), target)


class _Tiling:
    def __init__(self, program: Program, target: Target, options: Options) -> None:
        self.axes: list[Axis] = []  # new ones, some of them only for trials
        self.decisions: list[Decision] = []
        self._target = target
        pieces = (axis for axis in program.axes if isinstance(axis, Piece) and axis.whole.name in options.tile)
        tiles = {piece.name: options.tile[piece.whole.name] for piece in pieces}
        self._options = dataclasses.replace(options, tile={**tiles, **options.tile})
        self._names = program.unused_names()
        launches = (step.name for step in all_steps(program.body) if isinstance(step, Nest | Kernel))
        self._other_names = Names((*(axis.name for axis in program.axes), *launches))
        self._steps: list[Step] = []
        self._may_overlap = options.overlap and options.fuse
        self._may_merge = program.is_gradient and options.fuse and target.timings is not None
        self._collectives: list[Collective] = []  # of the region, that may become stages of its kernels
        self._merged: dict[tuple[Axis, ...], Axis] = {}

    def region(self, steps: list[Step], results: set[Tensor]) -> list[Step]:
        self._steps = []
        if self._may_merge:
            steps, decisions = with_siblings_merged(steps, self._target, self._names, self._other_names, self._fits)
            self.decisions += decisions
        if self._options.fuse and self._target.timings and not (self._options.tile or self._options.buffers):
            steps, decisions = with_column_sums_taken(steps, results, self._target, self._tape())
            self.decisions += decisions
        readers = Counter([*results, *(tensor for step in steps for tensor in step.reads)])
        self._collectives = [step for step in steps if isinstance(step, Collective) and self._may_overlap]
        for step in steps:
            if isinstance(step, Collective) and self._target.link_bytes_per_second:
                readers[step.source] -= 1
                self._send(step, is_read_again=readers[step.source] > 0)
                continue
            if isinstance(step, Nest) and step.ranks:
                self._add_ranked(step)
            elif isinstance(step, Nest) and is_atomic(step, self._target):
                self._add_atomic(step)
            elif isinstance(step, Nest):
                self._add(step)
            else:
                self._steps.append(step)
        return self._steps

    def _tape(self) -> Tape:
        return Tape(self._names, self.axes, axis_names=self._other_names)

    def _fits(self, nest: Nest) -> bool:
        is_free = not (self._options.tile or self._options.buffers)
        return is_free or not self._cheapest(nest, {}, (), is_alone=True).estimate.falls_back

    def _send(self, collective: Collective, is_read_again: bool) -> None:
        for place, step in enumerate(self._steps if self._may_overlap else ()):
            if isinstance(step, Kernel) and can_send(step, collective.source):
                is_read = is_read_again or any(collective.source in each.reads for each in self._steps)
                self._steps[place] = sending(step, collective.source, collective, keep_store=is_read)
                return
        nest = relay(collective, self._other_names.fresh(f"{collective.kind.value}_{collective.tensor.name}"))
        kernel = sending(self._kernel(nest, {}, ()), nest.writes[0], collective, keep_store=False)
        self._steps.append(kernel)

    def _cheapest(self, nest: Nest, fixed: Mapping[str, int], taken: tuple[str, ...], is_alone: bool) -> Tiled:
        formulas = Formulas(nest, self._names, self._merged_axis, self._target)
        options = dataclasses.replace(self._options, tile={**self._options.tile, **fixed})
        link_bytes = sum(each.link_bytes for each in self._collectives if each.source in nest.writes)
        return cheapest_layout(formulas, self._target, options, is_alone, taken, link_bytes)

    def _record(self, tiled: Tiled) -> None:
        """Adds the views that its kernel reads, and why it has its layout."""
        self._steps += tiled.sizer.formulas.views
        if tiled.others and not tiled.estimate.falls_back:
            rejected = tuple((each.sizer.layout, _against(each.estimate, tiled.estimate)) for each in tiled.others)
            choice, reason = f"its tiles have {tiled.sizer.layout}", "no other layout is clearly faster"
            name = tiled.sizer.formulas.nest.name
            self.decisions.append(Decision(choice, reason, None, Topic.ORDER, None, name, rejected, is_remark=False))

    def _merged_axis(self, parts: tuple[Axis, ...]) -> Axis | None:
        """Where a tile can have any number of sides, nothing is gained. An axis that the user has tiled stays."""
        if self._target.rule(Role.BATCH).most > 1 or any(axis.name in self._options.tile for axis in parts):
            return None
        if parts not in self._merged and (size := math.prod(axis.size for axis in parts)) <= LARGEST_SIZE:
            self._merged[parts] = Axis(self._other_names.fresh("_".join(axis.name for axis in parts)), size)
            self.axes.append(self._merged[parts])
        return self._merged.get(parts)

    def _kernel(self, nest: Nest, fixed: Mapping[str, int], taken: tuple[str, ...]) -> Kernel:
        return self._finished(self._cheapest(nest, fixed, taken, is_alone=False))

    def _finished(self, tiled: Tiled) -> Kernel:
        self._record(tiled)
        sizer, choice = tiled.sizer, tiled.choice
        kernel = sizer.kernel(choice.tiles)
        require_fit(kernel, self._target)
        self.decisions += (*sizer.remarks(choice.tiles), *choice.decisions(sizer.formulas.nest))
        return kernel

    def _add(self, nest: Nest) -> None:
        if nest.scatter:
            self._steps.append(tile_scatter(nest, self._target, self._kernel))
        elif self._target.timings and self._options.fuse:
            self._add_packed(nest)
        else:
            self._add_plain(self._cheapest(nest, {}, (), is_alone=True))

    def _add_ranked(self, nest: Nest) -> None:
        tape = self._tape()
        self.decisions.append(with_selection(nest, tape, self._target))
        *helpers, last = (each for each in tape.steps if isinstance(each, Nest))
        self._add_helpers(helpers, f"it is a step in finding '{nest.writes[0].name}'")
        self._add_unlisted(last)

    def _add_plain(self, tiled: Tiled) -> None:
        if fixed := {axis: tile for axis, tile in aligned_tiles(tiled).items() if axis not in self._options.tile}:
            aligned = self._cheapest(tiled.sizer.formulas.nest, fixed, (), is_alone=True)
            tiled = aligned if aligned.estimate.beats(tiled.estimate, SKIPPED_SHARE) else tiled
        kernel = self._split_if_it_pays(tiled, self._listed)
        self._steps += [kernel, *tiled.sizer.formulas.result_views]

    def _listed(self, tiled: Tiled) -> Kernel:
        """With lists of its tiles, if they pay. The kernels that make those are added to the steps."""
        kernel, limits = self._finished(tiled), self._target.limits
        if not any(each.states for each in kernel.controllers):
            return kernel
        self.decisions += on_idle_masks(tiled)
        if not data_masks(tiled) or (limits and not limits.gathers):
            return kernel
        tape, tiles = self._tape(), self._options.tile
        listing = Listing(tiled, tape, self._target, is_forced=any(each.name in tiles for each in tiled.choice.tiles))
        kernel = listing.kernel()
        self._add_helpers(tape.steps, f"it is a step in listing the tiles of '{kernel.name}'")
        self.decisions += listing.decisions
        return kernel

    def _add_helpers(self, steps: Iterable[Step], reason: str) -> None:
        for nest in (each for each in steps if isinstance(each, Nest)):
            self._add_helper(nest)
            self.decisions += (goes_off_chip(each.name, reason, nest.span, is_remark=False) for each in nest.writes)

    def _add_atomic(self, scatter: Nest) -> None:
        *before, last = in_any_order(scatter, self._names, self._other_names)
        if self._options.fuse:
            counted, decisions = counted_if_faster(last, self._target, self._names, self._other_names)
            *before, last = *before, *counted
            self.decisions += decisions
        for nest in (*before, last):
            self._add(nest)
        reason = f"the scatter into '{last.writes[0].name}' needs it to run in parallel"
        self.decisions += (goes_off_chip(each.writes[0].name, reason, last.span, is_remark=False) for each in before)

    def _add_packed(self, nest: Nest) -> None:
        """With the kernels that pack its operands and trim its results, or else as a call of the library."""
        tiled = self._cheapest(nest, {}, (), is_alone=True)
        plain = Packing({}, nest, [], tiled.estimate)
        packing = cheapest_packing(plain, self._target, self._names, self._merged_axis, self._options.tile)
        if self._add_if_the_library_is_faster(tiled, packing.estimate):
            return
        otherwise = f"which would otherwise take {times_as_long(plain.estimate.seconds, packing.estimate.seconds)}"
        for tensor, pack in packing.packs.items():
            self._add_helper(pack.nest)
            self._steps += pack.views
            reason, first = f"it is '{tensor.name}' packed for a product, {otherwise}", pack.nest.writes[0]
            self.decisions += (
                goes_off_chip(each.name, reason, pack.nest.span or nest.span, is_remark=each is first)
                for each in pack.nest.writes
            )
        main = tiled if packing is plain else self._cheapest(packing.nest, {}, (), is_alone=True)
        if main is tiled or not self._add_if_the_library_is_faster(main, main.estimate):
            self._add_plain(main)
        for trim in packing.trims:
            self._add_helper(trim)
            reason = f"'{trim.writes[0].name}' comes from it, and its shape suits a product, {otherwise}"
            made = (each for each in trim.reads if each in packing.nest.writes)
            self.decisions += (goes_off_chip(each.name, reason, trim.span) for each in made)

    def _add_helper(self, nest: Nest) -> None:
        named = dataclasses.replace(nest, name=self._other_names.fresh(nest.name))
        (self._add_ranked if named.ranks else self._add_unlisted)(named)

    def _add_unlisted(self, nest: Nest) -> None:
        """A kernel that serves another gets no list, which would need such kernels of its own."""
        tiled = self._cheapest(nest, {}, (), is_alone=True)
        kernel = self._split_if_it_pays(tiled, self._finished)
        self._steps += [kernel, *tiled.sizer.formulas.result_views]

    def _split_if_it_pays(self, tiled: Tiled, unsplit: Callable[[Tiled], Kernel]) -> Kernel:
        """If the sweep is split, the first kernel is added to the steps, and the one that merges is returned."""
        split = tiled.may_split and split_sweep(tiled.sizer, tiled.choice, self._target, self._names, self._other_names)
        if not split or not (merging := self._cheapest(split.merging, {}, (), is_alone=False)).choice.fits:
            return unsplit(tiled)
        self._record(tiled)
        self.axes.append(split.part.axis)
        self._steps.append(split.first)
        self.decisions += split.decisions
        return self._finished(merging)

    def _add_if_the_library_is_faster(self, tiled: Tiled, generated: Estimate) -> bool:
        """Not if the user has asked for anything of the schedule, which the library would not follow."""
        options, formulas = self._options, tiled.sizer.formulas
        if options.tile or options.buffers or not options.pipeline or generated.falls_back:
            return False
        if (theirs := tiled.library_seconds) is None or generated.seconds <= theirs:
            return False
        reason = f"generated, it would take {times_as_long(generated.seconds, theirs)}"
        self.decisions.append(on_kernel(formulas.nest.name, "goes to XLA's library", reason, formulas.nest.span))
        kernel = dataclasses.replace(self._finished(tiled), grid=Grid(is_library=True))
        self._steps += [kernel, *formulas.result_views]
        return True


def _against(other: Estimate, chosen: Estimate) -> str:
    if other.falls_back:
        return "it would fall back"
    margin = ", a gain within the model's error" if other.seconds < chosen.seconds else ""
    return f"it would take {times_as_long(other.seconds, chosen.seconds)}{margin}"
