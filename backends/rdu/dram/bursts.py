"""From a transfer to the bursts that it needs. A burst's number is its address over `burst_bytes`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....ir.chip import Dram

Integers = NDArray[np.int64]


class Block(NamedTuple):
    """A strided tile of an off-chip array. `start` and `strides` are in bytes, of which an element may be half."""

    start: float
    shape: tuple[int, ...]
    strides: tuple[float, ...]
    element_bytes: float


class Spans(NamedTuple):
    """Stretches of consecutive numbers, in the order that they are requested."""

    firsts: Integers
    counts: Integers

    def each(self) -> Integers:
        ends = self.counts.cumsum()
        numbers: Integers = (self.firsts + self.counts - ends).repeat(self.counts) + np.arange(self.counts.sum())
        return numbers


def bursts_of(where: Block | Integers, dram: Dram) -> Spans:
    """The bursts of a tile, or of a gather's byte addresses."""
    if isinstance(where, Block):
        return _walk(where, dram.burst_bytes)
    bursts = _coalesce(np.asarray(where, np.int64).ravel() // dram.burst_bytes, dram.coalescing_window)
    return Spans(bursts, np.ones_like(bursts))


def pieces_of(bursts: Spans, size: int, cuts: Integers) -> tuple[Integers, Integers]:
    """Groups neighbours that lie within one aligned piece of `size` bursts, and starts a group at each of `cuts` too.

    Returns each group's piece, and the place of its first burst among all the requests.
    """
    lowest = bursts.firsts // size
    crossed = (bursts.firsts + bursts.counts - 1) // size + 1 - lowest
    piece, before = Spans(lowest, crossed).each(), bursts.counts.cumsum() - bursts.counts
    place = np.maximum(piece * size - bursts.firsts.repeat(crossed), 0) + before.repeat(crossed)
    kept = starts_of_groups(piece)
    piece, place = piece[kept], place[kept]
    home = place.searchsorted(cuts, "right") - 1
    if len(inside := (place[home] != cuts).nonzero()[0]):
        after = home[inside] + 1
        return np.insert(piece, after, piece[after - 1]), np.insert(place, after, cuts[inside])
    return piece, place


def starts_of_groups(values: Integers) -> Integers:
    """Where each stretch of equal values begins."""
    is_start = np.empty(len(values), bool)
    is_start[:1] = True
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start.nonzero()[0]


def _walk(block: Block, burst_bytes: int) -> Spans:
    """An address generator goes upwards through memory, smallest stride innermost, whatever the order of the axes."""
    if 0 in block.shape:
        return Spans(np.empty(0, np.int64), np.empty(0, np.int64))
    axes = [(int(8 * stride), size) for stride, size in zip(block.strides, block.shape, strict=True)]  # in bits
    lowest = int(8 * block.start) + sum(stride * (size - 1) for stride, size in axes if stride < 0)
    segment_bits, burst_bits = int(8 * block.element_bytes), 8 * burst_bytes
    offsets = np.zeros(1, np.int64)
    for stride, size in sorted((abs(stride), size) for stride, size in axes if size > 1):
        if stride - segment_bits < burst_bits:  # no burst fits in the gaps, so the axis only lengthens the segment
            segment_bits += stride * (size - 1)
        else:
            offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    firsts = (offsets + lowest) // burst_bits
    return Spans(firsts, (offsets + (lowest + segment_bits - 1)) // burst_bits + 1 - firsts)


def _coalesce(bursts: Integers, window: int) -> Integers:
    """Neighbours in one burst become one request. Then, of each `window` requests, only a burst's first is kept."""
    bursts = bursts[starts_of_groups(bursts)]
    order = np.argsort(bursts, kind="stable")
    windows = order // window
    is_repeat = np.zeros(len(bursts), bool)
    is_repeat[order[1:]] = (np.diff(bursts[order]) == 0) & (np.diff(windows) == 0)
    return bursts[~is_repeat]
