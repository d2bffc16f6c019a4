"""Sliding windows, for convolutions and pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .graph import Array, constant
from .indexing import spread
from .reductions import contract, first_extreme, identity, reduce
from .scalars import affine
from .views import iota, placed, reshape, respaced


@dataclass(frozen=True)
class Window:
    """How it slides along one axis."""

    size: int
    count: int  # of its positions
    stride: int = 1
    padding: int = 0  # before the first element
    dilation: int = 1  # of the window
    spacing: int = 1  # of the elements, as in a transposed convolution

    def tiles(self, length: int) -> bool:
        is_dense = self.dilation == self.spacing == 1 and not self.padding
        return is_dense and self.stride == self.size and self.size * self.count == length


def windows(x: Array, slides: Mapping[int, Window], fill: Array) -> Array:
    """Each axis that is slid along counts the windows, and a new axis at the end goes through one of them."""
    counts = [slides[axis].count if axis in slides else size for axis, size in enumerate(x.shape)]
    shape, inner = (*counts, *(each.size for each in slides.values())), dict(zip(slides, itertools.count(x.rank)))
    if all(window.tiles(x.shape[axis]) for axis, window in slides.items()):
        places = [place for axis in range(x.rank) for place in (axis, inner.get(axis)) if place is not None]
        cut = reshape(x, [shape[place] for place in places])
        for dim, place in zip(cut.dims, places, strict=True):
            dim.is_picked |= place >= x.rank  # what made `x` has no use for the windows' axes
        return placed(cut, shape, places)
    positions = {}
    for axis, window in slides.items():
        offset = affine(iota(shape, inner[axis]), window.dilation, -window.padding)
        positions[axis] = affine(iota(shape, axis), window.stride, offset), window.spacing
    return spread(x, positions, fill, shape)


def pool(op: str, x: Array, slides: Mapping[int, Window]) -> Array:
    """Each window by "add", "max" or "min"."""
    patches = windows(x, slides, constant(identity(op, x.dtype), x.dtype))
    if op == "add":
        return reduce(op, patches, range(x.rank, patches.rank))
    flat = respaced(patches, x.rank, math.prod(patches.shape[x.rank :]), count=len(slides))
    return first_extreme(op, flat, x.rank)[0]


def convolve(x: Array, kernel: Array, slides: Sequence[Window], groups: int) -> Array:
    """From [batch, channel, *space] and [feature, channel of a group, *window] to [batch, feature, *space]."""
    patches = windows(x, dict(enumerate(slides, 2)), constant(0, x.dtype))
    patches, kernel = (
        respaced(patches, 1, groups, kernel.shape[1]),
        respaced(kernel, 0, groups, kernel.shape[0] // groups),
    )
    space, window = ([(kind, axis) for axis in range(len(slides))] for kind in ("space", "window"))
    labels = ["batch", "group", "channel", *space, *window], ["group", "feature", "channel", *window]
    product = contract(patches, labels[0], kernel, labels[1], ["batch", "group", "feature", *space])
    return respaced(product, 1, groups * kernel.shape[1], count=2)
