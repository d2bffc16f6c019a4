"""What `tile` would make of a nest, for a pass that comes before it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...ir.expr import Dot, Index
from ...ir.graph import Nest
from ...ir.options import Options
from ...ir.target import Target
from ...ir.types import Axis, Names
from .formulas import Formulas
from .model import Tiles
from .sizer import Sizer
from .splitting import split_sweep


@dataclass(frozen=True, order=True)
class Estimate:
    """The lesser of two is the better."""

    falls_back: bool
    seconds: float  # launches included

    def __add__(self, other: Estimate) -> Estimate:
        return Estimate(self.falls_back or other.falls_back, self.seconds + other.seconds)

    def beats(self, other: Estimate, gain: float) -> bool:
        """By not falling back, or else by being so many times faster."""
        return Estimate(self.falls_back, gain * self.seconds) < other


def estimate(nest: Nest, target: Target) -> Estimate:
    """With default options, so that trying other tiles or buffers does not change what is fused."""
    merged_axis = functools.cache(lambda axes: Axis("_".join(a.name for a in axes), math.prod(a.size for a in axes)))
    formulas = Formulas(nest, Names(), merged_axis)
    sizer = Sizer(formulas, target, Options(), ())
    tiles = sizer.choose(target)
    split = split_sweep(sizer, tiles, target, Names(), Names())
    seconds = split.seconds if split else sizer.seconds(tiles)
    return Estimate(target.shares_rows and not _share_rows(formulas, tiles), seconds + target.launch_seconds)


def _share_rows(formulas: Formulas, tiles: Tiles) -> bool:
    """Whether each product is of matrices or vectors, and all the matrices that they make have a side in common."""

    def sides(indices: Iterable[Index]) -> set[Index]:
        return {index for index in indices if tiles[index.axis] > 1}

    made = []
    for dot in (node for node in formulas.reductions if isinstance(node, Dot)):
        terms = sides((*dot.free, *dot.over))  # up to two sides, they are held as a tile and then summed
        if len(terms) > 2 and any(len(sides(each.free)) != 2 for each in (dot, *dot.args)):
            return False
        made.append(sides(dot.free) if len(terms) > 2 else terms)
    matrices = [tile for tile in made if len(tile) == 2]
    return not matrices or bool(set.intersection(*matrices))
