"""The ways to run one nest, and what each would cost. `tile` takes the cheapest, and `fuse` asks what that would be."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from ...ir.analysis.limits import beyond_limits, is_atomic
from ...ir.analysis.products import lone_product
from ...ir.expr import positions_in
from ...ir.graph import Nest
from ...ir.options import Options
from ...ir.target import Target
from ...ir.types import Axis, Names
from ..cost import MODEL_ERROR
from ..cost.library_time import library_seconds
from .inlining import Formulas
from .roles import Roles, layouts_of
from .search import Choice
from .siblings.partials import partials_in
from .siblings.riders import riders_in
from .sizer import Sizer
from .split_reduction import split_sweep
from .views import MergedAxis


@dataclass(frozen=True, order=True)
class Estimate:
    """The lesser of two is the better."""

    falls_back: bool
    seconds: float  # launches included

    def __add__(self, other: Estimate) -> Estimate:
        return Estimate(self.falls_back or other.falls_back, self.seconds + other.seconds)

    def beats(self, other: Estimate, gain: float = 1) -> bool:
        """By not falling back, or else by being so many times faster. The model cannot time a fall-back."""
        return not self.falls_back and (other.falls_back or gain * self.seconds < other.seconds)


NOTHING = Estimate(falls_back=False, seconds=0)


@dataclass(frozen=True)
class Tiled:
    """A nest in one layout, with the best tiles for that."""

    sizer: Sizer
    choice: Choice
    target: Target
    may_split: bool
    others: list[Tiled] = field(default_factory=list)  # the layouts that were turned down for it

    @functools.cached_property
    def estimate(self) -> Estimate:
        sizer, tiles, target = self.sizer, self.choice.tiles, self.target
        split = split_sweep(sizer, self.choice, target, Names(), Names()) if self.may_split else None
        kernel, seconds = (split.first, split.seconds) if split else (sizer.kernel(tiles), sizer.seconds(self.choice))
        falls_back = not self.choice.fits or beyond_limits(kernel, target) is not None
        found = Estimate(falls_back, seconds + target.launch_seconds)
        return found + estimate(split.merging, target, is_alone=False) if split and split.sweeps_again else found

    @property
    def library_seconds(self) -> float | None:
        """If it is a lone product, which the target's library could take instead."""
        limits, kernel = self.target.limits, self.sizer.kernel(self.choice.tiles)
        is_free = not (self.sizer.formulas.flat or self.sizer.formulas.strict_axes)  # to add its terms in any order
        product = limits and limits.has_library and is_free and lone_product(kernel)
        return library_seconds(product, self.target) + self.target.launch_seconds if product else None


def cheapest_layout(
    formulas: Formulas,
    target: Target,
    options: Options,
    is_alone: bool,
    taken: tuple[str, ...] = (),
    link_bytes: int = 0,
    may_unroll: bool = True,
) -> Tiled:
    """The usual layout, unless another beats it beyond the model's error and no tile is given.

    If the nest `is_alone` in its kernel, it may be flattened, and its sweep may be split. Each layout is also tried
    with the nest's short reductions written out.
    """

    if partials_in(formulas.nest) or riders_in(formulas.nest):  # its grid is settled
        is_alone = may_unroll = False

    def tiled(formulas: Formulas, roles: Roles) -> Tiled:
        sizer = Sizer(formulas, roles, target, options, taken, link_bytes)
        return Tiled(sizer, sizer.choose(target), target, may_split=is_alone and options.fuse and not formulas.scans)

    def layouts(formulas: Formulas) -> list[Tiled]:
        found = [tiled(formulas, roles) for roles in layouts_of(formulas, target)]
        may_flatten = is_atomic(formulas.nest, target) if formulas.nest.scatter else is_alone
        if may_flatten and _may_gain_by_flattening(found[0]):
            found += [tiled(flat, roles) for flat in formulas.flattenings() for roles in layouts_of(flat, target)]
        may_merge = is_alone and target.timings and not formulas.nest.scatter
        if may_merge and (merged := formulas.with_merged_sides(target.widest_tile)):
            found += [tiled(merged, roles) for roles in layouts_of(merged, target)[: 1 if merged.reductions else None]]
        if may_merge and (paged := formulas.with_merged_pages()):
            found.append(tiled(paged, layouts_of(paged, target)[0]))
        if may_merge and (deep := formulas.with_merged_depth()):
            found += [tiled(deep, roles) for roles in layouts_of(deep, target)]
        return found

    if any(axis.name in options.tile for axis in formulas.axes):
        return tiled(formulas, layouts_of(formulas, target)[0])
    found = layouts(formulas)
    if may_unroll and target.timings and (unrolled := formulas.unrolled()):
        found += layouts(unrolled)
    chosen = _best(found)
    chosen.others.extend(each for each in found if each is not chosen)
    return chosen


def _best(layouts: list[Tiled]) -> Tiled:
    """Flattened lanes are as plain as the usual layout."""
    usual, *others = layouts
    best = min(others, key=lambda each: each.estimate, default=None)
    is_plainer = best and best.sizer.formulas.flat and not best.sizer.is_two_sided
    return best if best and best.estimate.beats(usual.estimate, 1 if is_plainer else MODEL_ERROR) else usual


def _may_gain_by_flattening(usual: Tiled) -> bool:
    """Flattened, it would take an instruction for each term of a reduction, and move every result."""
    formulas, timings = usual.sizer.formulas, usual.target.timings
    if timings is None:
        return False
    terms = sum(positions_in((*each.free, *each.over)) for each in formulas.reductions)
    moving = sum(each.tensor.size_bytes for each in formulas.results) / usual.target.dram_bytes_per_second
    least = max(terms / timings.instructions_per_second, moving) + timings.start_seconds + usual.target.launch_seconds
    return Estimate(falls_back=False, seconds=least).beats(usual.estimate, MODEL_ERROR)


def estimate(nest: Nest, target: Target, is_alone: bool = True, may_unroll: bool = True) -> Estimate:
    """With default options, so that trying other tiles or buffers does not change what is fused."""
    formulas = Formulas(nest, Names(), trial_axes(), target)
    return cheapest_layout(formulas, target, Options(), is_alone, may_unroll=may_unroll).estimate


def least_estimate(nest: Nest, target: Target) -> Estimate:
    """Likewise, generated or by the library."""
    tiled = _on_trial(nest, target)
    return min(tiled.estimate, Estimate(tiled.estimate.falls_back, tiled.library_seconds or math.inf))


def library_estimate(nest: Nest, target: Target) -> Estimate:
    """Endless, if the library cannot take it."""
    tiled = _on_trial(nest, target)
    return Estimate(tiled.estimate.falls_back, tiled.library_seconds or math.inf)


def _on_trial(nest: Nest, target: Target) -> Tiled:
    return cheapest_layout(Formulas(nest, Names(), trial_axes(), target), target, Options(), is_alone=True)


def trial_axes() -> MergedAxis:
    return functools.cache(lambda axes: Axis("_".join(a.name for a in axes), math.prod(a.size for a in axes)))
