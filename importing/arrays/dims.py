"""Axes that have no names yet: a union-find in which an axis can also turn out to be a product of others.

After `x.reshape(8, 64)`, whatever made the 512 elements of `x` may as well have made 8 by 64, and the reshape is gone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

_scopes = itertools.count()


class Dim:
    """It stands for its `factors`, in row-major order. One of size 1 has none, unless it `is_whole`."""

    def __init__(self, size: int, is_whole: bool = False) -> None:
        self.size = int(size)
        self.is_whole = is_whole  # it must stay one axis, as that of a parameter or of a position must
        self.is_picked = False  # something reads it at chosen positions
        self.is_stacked = False  # each position of it holds an array of its own
        self._parts: tuple[Dim, ...] | None = () if size == 1 and not is_whole else None
        self._scopes: set[int] = set()

    @property
    def factors(self) -> tuple[Dim, ...]:
        found, waiting = [], [self]
        while waiting:
            dim = waiting.pop()
            if dim._parts is None:
                found.append(dim)
            else:
                waiting += reversed(dim._parts)
        if self._parts:
            self._parts = tuple(found)  # the next search is shorter
        return tuple(found)

    def join(self, other: Dim) -> bool:
        """Makes two factors one axis, unless some operation has both."""
        if self is not other and self.size == other.size and self._scopes.isdisjoint(other._scopes):
            gone, kept = sorted((self, other), key=lambda each: len(each._scopes))
            gone._parts = (kept,)
            kept._scopes |= gone._scopes
        return self.factors == other.factors

    def _split(self, outer_size: int) -> None:
        self._parts = Dim(outer_size), Dim(self.size // outer_size)
        for part in self._parts:
            part._scopes = set(self._scopes)


def keep_apart(dims: Sequence[Dim]) -> None:
    """The axes of one operation must differ: the scores of self-attention have the same tokens twice."""
    scope = next(_scopes)
    for dim in dims:
        dim._scopes.add(scope)


def factors_of(dims: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(factor for dim in dims for factor in dim.factors)


def refine(ours: Sequence[Dim], theirs: Sequence[Dim]) -> None:
    """Splits factors until both sides have the same sizes, as far as those divide each other."""
    place = 0
    while place < min(len(left := factors_of(ours)), len(right := factors_of(theirs))):
        small, large = sorted((left[place], right[place]), key=lambda each: each.size)
        if large.size % small.size:
            return
        if large.size == small.size:
            place += 1
        else:
            large._split(small.size)


def unify(ours: Sequence[Dim], theirs: Sequence[Dim]) -> None:
    """Joins the factors that correspond one to one."""
    for left, right in matched(factors_of(ours), factors_of(theirs)):
        if len(left) == len(right) == 1:
            left[0].factors[0].join(right[0].factors[0])


def matched(ours: Sequence[Dim], theirs: Sequence[Dim]) -> Iterator[tuple[tuple[Dim, ...], tuple[Dim, ...]]]:
    """Cuts two shapes of one size into the shortest runs that hold the same elements: (2, 3 | 4) and (6 | 2, 2)."""
    left, right = list(ours), list(theirs)
    while left and right:
        runs = [left.pop(0)], [right.pop(0)]
        while (sizes := [math.prod(each.size for each in run) for run in runs])[0] != sizes[1]:
            shorter = sizes[0] > sizes[1]
            runs[shorter].append((left, right)[shorter].pop(0))
        yield tuple(runs[0]), tuple(runs[1])
    if left or right:
        yield tuple(left), tuple(right)
