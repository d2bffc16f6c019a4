"""What is known of integer arithmetic on positions: its range, and how it changes between neighbours."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..expr import Apply, Const, Expr, Index, Read, Ref, apply, free_in, is_one_of
from ..schedule import Kernel
from ..types import LARGEST_SIZE, DType
from ..walk import postorder, refs_in, replace

MONOTONIC: dict[str, Callable[[int, int], int]] = {  # in each operand, so that the extremes are at the corners
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
}
NIBBLES_IN_A_LOAD = 32  # the widest that a thread makes
_ROWS_IN_A_BLOCK = 8  # of the staging memory


def range_of(expr: Expr) -> tuple[int, int] | None:
    """The least and the greatest value of some arithmetic on positions, unless it could wrap."""
    ranges: dict[Expr, tuple[int, int]] = {}
    for node in postorder([expr]):
        match node:
            case Const(int(value)):
                ends = [value]
            case Index(axis) if axis.size:
                ends = [0, axis.size - 1]
            case Apply("mod", (dividend, Const(int(divisor)))) if divisor > 0:
                ends = [0, divisor - 1 if ranges[dividend][0] < 0 else min(ranges[dividend][1], divisor - 1)]
            case Apply(op, (left, right)) if op in MONOTONIC and (op != "floordiv" or ranges[right][0] > 0):
                ends = [MONOTONIC[op](one, other) for one in ranges[left] for other in ranges[right]]
            case _:
                return None
        if not -LARGEST_SIZE <= min(ends) <= max(ends) <= LARGEST_SIZE:
            return None
        ranges[node] = min(ends), max(ends)
    return ranges[expr]


def row_shift(place: Read, sides: tuple[Index, ...]) -> Expr | None:
    """If a tile is a block of its array, what is added to its rows: `dx` in `a[x + dx, c]`, and 0 in `a[x, c]`."""
    pairs = [
        (each, size) for each, size in zip(place.args, place.tensor.shape, strict=True) if set(sides) & set(each.free)
    ]
    if len(pairs) != len(sides) or any(
        each is not index or index.axis.size > size for index, (each, size) in zip(sides[1:], pairs[1:], strict=True)
    ):
        return None
    (rows, length), ends = pairs[0], range_of(pairs[0][0])
    if ends is None or not 0 <= ends[0] <= ends[1] < length:
        return None
    match rows:
        case Apply("add", (index, shift)) if index is sides[0] and set(sides).isdisjoint(shift.free):
            return shift
        case Apply("add", (shift, index)) if index is sides[0] and set(sides).isdisjoint(shift.free):
            return shift
    return Const(0) if rows is sides[0] else None


def page_length(place: Read, sides: tuple[Index, ...], runs: Runs) -> int | None:
    """Of the pages that a tile's rows lie in, if they do as in `a[or_zero(table[i // 16]), i % 16, c]`."""
    if not place.is_guarded or len(sides) != 2 or place.args[-1] is not sides[1]:
        return None
    for at, (position, length) in enumerate(zip(place.args, place.tensor.shape, strict=True)):
        others = [*place.args[:at], *place.args[at + 1 : -1]]
        is_slot = position is apply("mod", sides[0], Const(length)) and all(
            sides[1] not in each.free for each in others
        )
        if is_slot and length % _ROWS_IN_A_BLOCK == 0 == runs.equal(others, sides[0]) % length:
            return length
    return None


def stretch_of(place: Read) -> tuple[Index, int] | None:
    """The index along which neighbours share an element, and how many do: `j` and 8 in `w[i, (g * 64 + j) // 8]`.

    Words of i32 may be packed along any axis. With two such positions, as in a mask of blocks, it is a plain gather.
    """
    match [each for each in place.args if is_one_of(each, "floordiv")]:
        case [Apply(_, (Index() as along, Const(int(count)))) as position]:
            pass
        case [Apply(_, (Apply("add", (start, Index() as along)), Const(int(count)))) as position] if (
            along not in start.free
        ):
            pass
        case _:
            return None
    count = math.gcd(count & -count, along.axis.size)  # a power of two, so that a share of an element is exact
    is_packed = position is place.args[-1] or place.tensor.dtype is DType.I32
    is_alone = along not in free_in(each for each in place.args if each is not position)
    return (along, count) if count > 1 and is_packed and is_alone else None


def is_in_nibbles(place: Read, along: Index) -> bool:
    """Whether each position along the index has the next 4 bits of a row, as in `w[i, j // 8]` of i32."""
    dtype, count = place.tensor.dtype, place.tensor.dtype.bits // 4
    if not place.args or (dtype.computed is not DType.I32 and count > 1) or along.axis.size % NIBBLES_IN_A_LOAD:
        return False
    *others, last = place.args
    is_dense = last is (along if count == 1 else apply("floordiv", along, Const(count)))
    return is_dense and place.tensor.shape[-1] * count == along.axis.size and along not in free_in(others)


class _Lengths(NamedTuple):
    """Of aligned runs along an index. One of 0 has no end, which suits `math.gcd`."""

    equal: int
    consecutive: int = 1  # such a run starts at a multiple of its length


class Runs:
    """In `table[ids[i // 128], i % 128]`, each 128 neighbours along `i` have one id, and lie side by side."""

    def __init__(self, kernel: Kernel) -> None:
        self._assigned = kernel.assignments
        self._written_out: dict[Expr, Expr] = {}
        self._known: dict[tuple[Expr, Index], _Lengths] = {}

    def equal(self, values: Iterable[Expr], index: Index) -> int:
        """How many neighbours along the index share all these values."""
        return math.gcd(*(self._lengths(each, index).equal for each in values))

    def contiguous(self, place: Read, index: Index) -> int:
        """How many are also aligned neighbours in the array, and inside it."""
        *others, last = [each for each, size in zip(place.args, place.tensor.shape, strict=True) if size > 1] or [index]
        last, pitch = self.written_out(last), next((size for size in reversed(place.tensor.shape) if size > 1), 1)
        if (ends := range_of(last)) is None or not 0 <= ends[0] <= ends[1] < pitch:
            return 1
        return math.gcd(self._lengths(last, index).consecutive, self.equal(others, index), pitch)

    def written_out(self, position: Expr) -> Expr:
        """With the formula of each buffer in its place."""
        if isinstance(position, Index):
            return position
        if position not in self._written_out:
            refs = (ref for ref in refs_in([position]) if ref in self._assigned)
            formulas: dict[Expr, Expr] = {ref: self.written_out(self._assigned[ref]) for ref in refs}
            self._written_out[position] = replace([position], formulas)[position]
        return self._written_out[position]

    def _lengths(self, value: Expr, index: Index) -> _Lengths:
        for node in postorder([value], skip=lambda node: (node, index) in self._known):
            self._known[node, index] = self._of_node(node, index)
        return self._known[value, index]

    def _of_node(self, node: Expr, index: Index) -> _Lengths:
        if index not in node.free or node is index:
            return _Lengths(equal=1, consecutive=0) if node is index else _Lengths(equal=0)
        if isinstance(node, Ref):
            return self._lengths(self._assigned[node], index) if node in self._assigned else _Lengths(equal=1)
        args = [self._known[arg, index] for arg in node.args]
        equal = math.gcd(*(each.equal for each in args))
        match node:
            case Apply("floordiv", (_, Const(int(divisor)))) if divisor > 0:
                return _Lengths(max(equal, math.gcd(args[0].consecutive, divisor)))
            case Apply("mod", (_, Const(int(divisor)))) if divisor > 0:
                return _Lengths(equal, math.gcd(args[0].consecutive, divisor))
            case Apply("add", (left, right)):
                sums = ((args[0], args[1], right), (args[1], args[0], left))
                return _Lengths(equal, max(math.gcd(a.consecutive, b.equal, _factor(step)) for a, b, step in sums))
        return _Lengths(equal)


def _factor(value: Expr) -> int:
    """Something that it is always a multiple of."""
    match value:
        case Const(int(factor)) | Apply("mul", (_, Const(int(factor))) | (Const(int(factor)), _)):
            return abs(factor)
    return 1
