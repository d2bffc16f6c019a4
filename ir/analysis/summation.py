"""How many terms an f32 sum may take in one after another. Each addition rounds, and equal terms all round one way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from ..expr import Apply, Const, Expr, Index
from ..schedule import Combine, Kernel, Store
from ..types import DType
from ..walk import postorder
from .positions import Runs

_Digit = tuple[int, int]  # its stride and its radix

# A sum that rounds up or down at random, with no bias, errs by about sqrt(n) / 2**25 of its size.
MOST_DITHERED_TERMS = 2**20
FEW_TERMS = 128  # by an estimate, which is then all but never a quarter of the truth


def most_plain_terms(is_narrow: bool) -> int:
    """So many roundings of 2**-24 stay under a sixth of the error that results may have: 2e-4, or 3e-2 if narrow."""
    return 2**16 if is_narrow else 2**9


def terms_of(store: Store, kernel: Kernel | None = None) -> int:
    """How many floats a scatter may add to one element. Its kernel has the formulas of its positions."""
    if not (isinstance(store, Combine) and store.op == "add" and store.tensor.dtype is DType.F32):
        return 0
    return most_meeting(store, kernel)


def estimated_terms(store: Combine, kernel: Kernel) -> Expr | None:
    """About how many terms go where each of its own does, if a position says so."""
    positions = (kernel.assignments.get(each) for each in store.positions)
    return next((each.args[1] for each in positions if isinstance(each, Apply) and each.op == "among"), None)


def most_meeting(store: Combine, kernel: Kernel | None = None) -> int:
    """How many of a scatter's updates may go to one element."""
    positions = list(map(Runs(kernel).written_out, store.positions)) if kernel else store.positions
    digits = _told_by(positions, store.indices)
    ranges = kernel.top.ranges if kernel and store.tensor in kernel.accumulates else ()
    cells = math.prod(each.trips for each in ranges if each.index not in store.indices)
    return cells * math.prod(_meeting(index, digits[index]) for index in store.indices)


def _told_by(positions: Iterable[Expr], indices: Sequence[Index]) -> dict[Index, list[_Digit]]:
    """The digits of each index that a place tells: those that are a position, or an offset from one, as in `at[n] + d`.

    What an offset is added to must be known without it, so its other indices do not count as offsets in their turn.
    """
    told: dict[Index, list[_Digit]] = {index: [] for index in indices}
    offsets: list[tuple[_Digit, Index, Expr]] = []
    for position, index in itertools.product(positions, indices):
        told[index] += filter(None, [_digit(index, position)])
        terms = position.args if isinstance(position, Apply) and position.op in ("add", "sub") else ()
        for offset, rest in itertools.permutations(terms, 2):
            if (digit := _digit(index, offset)) and _is_blind_below(rest, index, math.prod(digit)):
                offsets.append((digit, index, rest))
    found, assumed = set[Index](), set[Index]()
    for digit, index, rest in sorted(offsets, key=lambda each: -each[0][1]):
        if index not in assumed and found.isdisjoint(others := set(rest.free) - {index}):
            told[index].append(digit)
            found, assumed = found | {index}, assumed | others
    return told


def _is_blind_below(value: Expr, index: Index, stride: int) -> bool:
    """Whether it varies only with `index // stride`."""

    def is_blind(node: Expr) -> bool:
        return index not in node.free or (_digit(index, node) or (-1,))[0] % stride == 0

    return all(node.args for node in postorder([value], skip=is_blind))


def _meeting(index: Index, digits: Iterable[_Digit]) -> int:
    """How many of the index's values can share one place. Each digit that the place tells leaves fewer."""
    top = told_apart = 1
    for stride, radix in sorted(digits, key=lambda digit: (digit[0], -digit[1])):
        if stride % top == 0:
            top, told_apart = stride * radix, told_apart * radix
    return -(-index.axis.size // top) * top // told_apart


def _digit(index: Index, position: Expr) -> _Digit | None:
    """If the position is `index // stride % radix`."""
    match position:
        case Apply("floordiv" | "mod" as op, (inner, Const(int(by)))) if by > 0 and (digit := _digit(index, inner)):
            stride, radix = digit
            if radix % by == 0 or stride * radix >= index.axis.size:
                return (stride * by, -(-radix // by)) if op == "floordiv" else (stride, min(by, radix))
    return (1, max(index.axis.size, 1)) if position is index else None


def is_long_sum(store: Store, kernel: Kernel | None = None, is_narrow: bool = False) -> bool:
    return terms_of(store, kernel) > most_plain_terms(is_narrow)
