"""Chooses the tiles of one nest, and builds its kernel for them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...ir.analysis.products import is_decoded
from ...ir.analysis.transfers import WARP
from ...ir.decisions import Decision
from ...ir.expr import Dot, Expr, Index, Ref
from ...ir.options import Options
from ...ir.schedule import Kernel
from ...ir.target import Role, Target
from ...ir.types import Axis, DType
from ...ir.verify.rounding import LONGEST_REPEATED_SUM, REPEATED_TILE
from ..cost import MODEL_ERROR, model_for
from ..cost.block_time import BlockModel
from ..cost.kernel_time import Model, Tiles
from ..metapipeline.workers import buffered, overlapped
from .carries import uncut_axes
from .compensation import Lengths
from .inlining import Formulas
from .loops import LoopBuilder
from .masks.skipping import ListFor, idle_masks, skip_tiles
from .quantised import stays_eight_bit
from .roles import Roles
from .search import Allowed, Choice, candidates, descend
from .search.refinement import refined
from .siblings.partials import PartialLoopBuilder, partials_in
from .siblings.riders import RiderLoopBuilder, riders_in
from .stages import StageCutter


@dataclass(frozen=True, eq=False)
class _Draft:
    """A kernel's structure, which depends only on which axes are whole, and which sweeps are long."""

    kernel: Kernel
    remarks: list[Decision]


class Sizer:
    """`taken` holds the names that another part of the same kernel has, and `link_bytes` is what it will send."""

    def __init__(
        self,
        formulas: Formulas,
        roles: Roles,
        target: Target,
        options: Options,
        taken: tuple[str, ...],
        link_bytes: int = 0,
    ) -> None:
        self._link_bytes = link_bytes
        self.formulas = formulas
        self._target = target
        self._options = options
        self._taken = taken
        self._partials = partials_in(formulas.nest)
        self._roles = roles
        self._has_products = any(Role.DEPTH in each for each in self._roles.values())
        self._products = sum(isinstance(each, Dot) for each in formulas.reductions)
        self._models: dict[int | None, dict[_Draft, Model]] = {}
        self._drafts: dict[tuple[frozenset[Axis], Lengths], _Draft] = {}

        # An axis that only the results have is a loop at any tile size; for the others, being whole removes loops.
        self._reduced = reduced = {index.axis for index in formulas.combined}
        self._uncut = uncut_axes([each.body for each in formulas.results])
        in_all_results = set.intersection(*({index.axis for index in result.indices} for result in formulas.results))
        self._removable = [axis for axis in formulas.axes if axis in reduced or axis not in in_all_results]

    def choose(self, target: Target, is_split: bool = False) -> Choice:
        """Leaves room for the slots that `metapipeline` will want. Failing that, the target's rules give way."""
        slots = self._options.buffers if self._options.pipeline else 1
        attempts = [(target, slots, True), *([] if slots else [(target, 1, True)]), (target, slots or 1, False)]
        if self._options.tile and (share := target.local.share_beside_given_tiles):
            roomy = dataclasses.replace(target.local, planned_share=share)
            attempts.insert(1, (dataclasses.replace(target, local=roomy, staging=roomy), slots, True))
        for attempt in attempts:
            if (choice := self._search(*attempt, is_split)).fits:
                break
        has_turns = target.timings and target.has_free_engines and self._products > 1
        if has_turns and slots is None and choice.fits and not is_split:
            # The operands of two products overlap with one slot each, which leaves room for larger tiles.
            larger = self._search(target, 1, True, is_split)
            choice = larger if larger.fits and MODEL_ERROR * larger.seconds < choice.seconds else choice
        if target.chip and choice.fits and not self._link_bytes:
            return refined(
                choice, self._removable, lambda tiles: overlapped(self.kernel(tiles), target, attempt[1]), target
            )
        return choice

    @property
    def is_two_sided(self) -> bool:
        return any(Role.ROWS in each for each in self._roles.values())

    @property
    def layout(self) -> str:
        sides = (f"'{axis.name}' as {role.value}" for role in Role for axis in self._roles if role in self._roles[axis])
        shape = " and ".join(each for each in sides if not each.endswith(Role.BATCH.value)) or "one element"
        unrolled = " and ".join(f"'{axis.name}'" for axis in self.formulas.unrolled_axes)
        return f"{shape}, with {unrolled} unrolled" if unrolled else shape

    def kernel(self, tiles: Tiles) -> Kernel:
        return self._draft(tiles, Lengths.of(self.formulas, tiles)).kernel.with_tiles(tiles)

    def remarks(self, tiles: Tiles) -> list[Decision]:
        return self._draft(tiles, Lengths()).remarks

    def seconds(self, choice: Choice) -> float:
        if self._target.timings:
            return choice.seconds
        return Model(self._draft(choice.tiles, Lengths()).kernel, self._target).seconds(choice.tiles)

    def builder(self, tiles: Tiles, also_whole: Iterable[Axis] = ()) -> LoopBuilder:
        whole = self._whole(tiles).union(also_whole)
        lengths = Lengths.of(self.formulas, tiles)
        return LoopBuilder(self.formulas, whole, self._taken, lengths, self._is_split, self._formats)

    def with_lists(self, tiles: Tiles, list_for: ListFor) -> Kernel:
        loops = self._all_loops(tiles, Lengths.of(self.formulas, tiles))
        return skip_tiles(self._unskipped(loops).with_tiles(tiles), self._target, loops, list_for)

    def idle_masks(self, tiles: Tiles) -> list[tuple[Index, Expr, str]]:
        loops = self._all_loops(tiles, Lengths.of(self.formulas, tiles))
        return idle_masks(self._unskipped(loops).with_tiles(tiles), self._target, loops)

    def staged(self, loops: LoopBuilder) -> Kernel:
        """The kernel for some loops, with tiles of 1."""
        return skip_tiles(self._unskipped(loops), self._target, loops)

    def _unskipped(self, loops: LoopBuilder) -> Kernel:
        nest = self.formulas.nest
        grid = StageCutter(loops, self._target, self._is_staged, self._has_products).controller(loops.grid)
        spans = tuple(each.span for each in nest.definitions if each.span)
        bases = {each.tensor: each.base for each in self._partials}
        return Kernel(nest.name, grid, spans, overwrites=nest.overwrites, accumulates=bases)

    def _all_loops(self, tiles: Tiles, lengths: Lengths) -> LoopBuilder:
        plain = RiderLoopBuilder if riders_in(self.formulas.nest) else LoopBuilder
        builder = PartialLoopBuilder if self._partials else plain
        loops = builder(self.formulas, self._whole(tiles), self._taken, lengths, self._is_split, self._formats)
        loops.all_results()
        return loops

    def _search(self, target: Target, slots: int | None, keep_rules: bool, is_split: bool) -> Choice:
        """Few choices have long sweeps, so their residues are counted only if they would spoil the best choice."""
        models = self._models.setdefault(slots, {}) if target is self._target else {}

        def model(tiles: Tiles, with_residues: bool = True) -> Model:
            draft = self._draft(tiles, Lengths.of(self.formulas, tiles) if with_residues else Lengths())
            if draft not in models:
                models[draft] = model_for(buffered(draft.kernel, target, slots), target, may_deepen=slots is None)
            return models[draft]

        def cost(tiles: Tiles, with_residues: bool = True) -> tuple[int, float]:
            found = model(tiles, with_residues)
            if (lacking := found.overflow_bytes(tiles)) and target.timings:
                return lacking, 0.0
            seconds = found.best_split(tiles)[0] if is_split and isinstance(found, BlockModel) else math.inf
            return lacking, min(seconds, found.seconds(tiles, self._link_bytes))

        allowed = {axis: self._allowed(axis, target if keep_rules else None) for axis in self.formulas.axes}
        sizes = {axis: each.sizes for axis, each in allowed.items()}
        tiles = descend(sizes, functools.partial(cost, with_residues=False))
        lacking, seconds = cost(tiles, with_residues=False)
        if cost(tiles) > (lacking, MODEL_ERROR * seconds if target.timings else math.inf):
            tiles = descend(sizes, cost)
        return Choice(tiles, allowed, model, self._link_bytes)

    def _allowed(self, axis: Axis, ruler: Target | None) -> Allowed:
        if axis in self._uncut:
            return Allowed([axis.size], "a scan needs all of it at once")
        if axis.name in self._options.tile:
            return Allowed([max(min(self._options.tile[axis.name], axis.size), 1)], "set by the tile option")
        if axis in self.formulas.strict_axes:
            size = axis.size if axis.size <= LONGEST_REPEATED_SUM else REPEATED_TILE
            return Allowed([size], "its sums must be the same wherever they are computed")
        rules = {role: ruler.rule(role) for role in Role if ruler and role in self._roles[axis]}
        return candidates(axis, rules, axis in self._reduced)

    def _whole(self, tiles: Tiles) -> frozenset[Axis]:
        return frozenset(axis for axis in self._removable if tiles[axis] == axis.size)

    def _draft(self, tiles: Tiles, lengths: Lengths) -> _Draft:
        if (key := (self._whole(tiles), lengths)) not in self._drafts:
            loops = self._all_loops(tiles, lengths)
            self._drafts[key] = _Draft(self.staged(loops), loops.remarks)
        return self._drafts[key]

    def _is_staged(self, ref: Ref, is_loaded: bool, is_stored: bool) -> bool:
        """A matrix that is loaded or stored, or a computed operand without the rows, which all the units need."""
        if self._target.limits and ref.stored in self._target.limits.unstaged_types:
            return False
        roles = [self._roles.get(index.axis, {Role.BATCH}) for index in ref.indices]
        if len(sides := [each for each in roles if Role.BATCH not in each]) < 2:
            # Beside two products, no registers are left in which a sweep's vectors could wait for their turn.
            is_swept = sides == [{Role.COLUMNS, Role.DEPTH}] and is_loaded and ref.stored is DType.F32
            return is_swept and self._products > 1 and self._target.timings is not None and self._is_aligned(ref)
        if self._partials and is_stored:  # the staging memory is kept for the sums that leave on every trip
            return not any(Role.ROWS in each for each in roles)
        if self._has_products:
            if is_stored and self._products > 1 and not self._target.has_free_engines:
                return False  # threads make the stores anyway, and the operands need the room
            return is_loaded or is_stored or (ref.stored.is_narrow and not any(Role.ROWS in each for each in roles))
        if self._target.timings is None or (is_stored and self.formulas.nest.scatter):
            return False
        if is_loaded and Role.ROWS in roles[-1] and ref.indices[-1].axis not in self._reduced and self._reduced:
            return False  # threads load it turned, so that each reduces a few columns on its own
        return (is_loaded or is_stored) if self._is_aligned(ref) else is_stored and ref.indices[-1].axis.size >= WARP

    def _is_aligned(self, ref: Ref) -> bool:
        return ref.indices[-1].axis.size * ref.stored.size_bytes % self._target.staging.row_alignment_bytes == 0

    def _is_for_the_matrix_engine(self, dot: Dot) -> bool:
        axes = (index.axis for index in (*dot.free, *dot.over))
        return sum(Role.BATCH not in self._roles.get(axis, {Role.BATCH}) for axis in axes) > 2

    def _is_split(self, dot: Dot) -> bool:
        limits, is_matrix = self._target.limits, self._is_for_the_matrix_engine(dot)
        return is_matrix and dot.precision is DType.F32 and limits is not None and DType.F32 not in limits.product_types

    def _formats(self, dot: Dot) -> list[DType]:
        """A sum that must be the same everywhere keeps to its precision."""
        if self.formulas.strict_axes.isdisjoint(index.axis for index in dot.over):
            if stays_eight_bit(dot, self._target, self._options.tile):
                return dot.formats
            if self._target.timings and any(map(is_decoded, dot.args)) and not self._is_for_the_matrix_engine(dot):
                return [dot.dtype] * 2  # rounding would only take more instructions
        return [dot.precision] * 2
