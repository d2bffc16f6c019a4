"""Tries a corner of a tile, to see which sectors and lines of the cache its threads touch.

An index map may be any arithmetic, so it is evaluated and not analysed. Positions that come from data are taken to be
random, and to be equal wherever they come from the same elements.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.expr import Apply, Const, Expr, Index, Read, Ref
from ...ir.ops import OPS
from ...ir.schedule import Kernel
from ...ir.types import LARGEST_SIZE
from ...ir.walk import postorder

Array = Any
_mixed = OPS["mix"].meaning


class Addresses:
    def __init__(self, kernel: Kernel) -> None:
        self._assigned = kernel.assignments

    def of(self, place: Read, points: Mapping[Index, Array]) -> Array:
        """In bytes. The points broadcast against each other, and any other index is in the middle of its axis."""
        offsets = np.zeros(np.broadcast_shapes(*map(np.shape, points.values())), np.int64)
        with np.errstate(all="ignore"):
            for position, size in zip(place.args, place.tensor.shape, strict=True):
                most = min(max(size, 1), LARGEST_SIZE)
                offsets = offsets * size + np.clip(self._value(position, points, most, {}), 0, most - 1)
        return offsets * place.tensor.dtype.size_bytes

    def _value(self, position: Expr, points: Mapping[Index, Array], size: int, known: dict[Expr, Array]) -> Array:
        """Data stands for a position below `size`."""
        for node in postorder([position], skip=known.__contains__):
            args = [known[each] for each in node.args]
            match node:
                case Const(value) if not node.dtype.is_float:
                    known[node] = np.array([value], node.dtype.numpy)
                case Ref() if node in self._assigned:
                    known[node] = np.zeros(1, node.dtype.numpy)  # a value may lead back to itself, through a loop
                    known[node] = self._value(self._assigned[node], points, size, known)
                case Apply(op) if not any(each.dtype.is_float for each in (node, *node.args)):
                    known[node] = OPS[op].meaning(*args)
                case Index():
                    known[node] = points.get(node, from_the_middle(node, 1))
                case _:
                    sources = args or [points.get(each, 0) for each in node.free]
                    known[node] = _random(sources, len(known)) % size
        return known[position]


def from_the_middle(index: Index, length: int) -> Array:
    """So many positions, as a tile of that length would have them. An axis that is merged on trial may outgrow i32."""
    return min(index.axis.size, LARGEST_SIZE) // (2 * length) * length + np.arange(length, dtype=np.int32)


def _random(sources: Sequence[Array], seed: int) -> Array:
    bits = np.array([seed], np.int32)
    for each in sources:
        bits = _mixed(_mixed(bits) ^ np.asarray(each, np.int32))
    return bits


def distinct(numbers: Array, patch: Sequence[int]) -> int:
    """How many different ones each patch of that shape has, summed over the patches. Those at the edges are short."""
    spare = [(0, -size % side) for size, side in zip(numbers.shape, patch, strict=True)]
    whole = np.pad(numbers, spare, mode="edge") if any(after for _, after in spare) else numbers
    cut = whole.reshape([each for size, side in zip(whole.shape, patch, strict=True) for each in (size // side, side)])
    rows = np.sort(cut.transpose(*range(0, cut.ndim, 2), *range(1, cut.ndim, 2)).reshape(-1, math.prod(patch)))
    return len(rows) + int(np.count_nonzero(np.diff(rows)))
