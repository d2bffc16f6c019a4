"""What `tile` would make of a nest, for a pass that comes before it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from ...ir.analysis.limits import beyond_limits
from ...ir.graph import Nest
from ...ir.options import Options
from ...ir.target import Target
from ...ir.types import Axis, Names
from .inlining import Formulas
from .sizer import Sizer
from .split_reduction import split_sweep


@dataclass(frozen=True, order=True)
class Estimate:
    """The lesser of two is the better."""

    falls_back: bool
    seconds: float  # launches included

    def __add__(self, other: Estimate) -> Estimate:
        return Estimate(self.falls_back or other.falls_back, self.seconds + other.seconds)

    def beats(self, other: Estimate, gain: float) -> bool:
        """By not falling back, or else by being so many times faster. The model cannot time a fall-back."""
        return not self.falls_back and (other.falls_back or gain * self.seconds < other.seconds)


def estimate(nest: Nest, target: Target) -> Estimate:
    """With default options, so that trying other tiles or buffers does not change what is fused."""
    merged_axis = functools.cache(lambda axes: Axis("_".join(a.name for a in axes), math.prod(a.size for a in axes)))
    sizer = Sizer(Formulas(nest, Names(), merged_axis), target, Options(), ())
    tiles = sizer.choose(target).tiles
    split = split_sweep(sizer, tiles, target, Names(), Names())
    kernel, seconds = (split.first, split.seconds) if split else (sizer.kernel(tiles), sizer.seconds(tiles))
    return Estimate(beyond_limits(kernel, target) is not None, seconds + target.launch_seconds)
