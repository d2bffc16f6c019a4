"""Inverts the index map of a read, so that each element of the array can fetch the cotangents that are its own.

before:  y[t, tap] = x[t + tap]
after:   d_x[p] = sum(where(0 <= p - tap < size(t), d_y[p - tap, tap], 0) over tap)

A map with no inverse takes a scatter instead, which is a kernel of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...ir.expr import Apply, Const, Expr, Index, Read, apply, apply_all, indices_of, positions_in
from ...ir.packing import pack, packed_indices, strides_of
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType, Tensor
from ...ir.walk import Substitution, unused_indices
from ..simplify.reshaping import digit_of, digits_of
from ..tape import moved

_MOST_TERMS = 32  # of a position that is looked into


@dataclass
class Inverse:
    """For the element at `places`: where the read's indices were, if all the `tests` hold. The rest are summed over."""

    places: tuple[Index, ...]
    solved: dict[Index, Expr] = field(default_factory=dict)
    tests: list[Expr] = field(default_factory=list)

    def __call__(self, expr: Expr) -> Expr:
        return moved(expr, self.solved, self.solved.values())

    @property
    def is_hit(self) -> Expr:
        return apply_all("and", [Const(True), *self.tests])


def inverse_of(read: Read, arithmetic: Substitution) -> Inverse | None:
    """The `arithmetic` writes out the positions that come from indices alone."""
    inverse = Inverse(unused_indices(indices_of(read.tensor.axes), taken=read.free))
    open_ = dict(zip(inverse.places, (arithmetic(each, {}) for each in read.args), strict=True))
    for place, position in list(open_.items()):
        parts = packed_indices(position)
        if parts and positions_in(parts) == place.axis.size and inverse.solved.keys().isdisjoint(parts):
            inverse.solved |= zip(parts, digits_of(place, tuple(each.axis for each in parts)), strict=True)
            del open_[place]
    for index in (each for each in read.free if each not in inverse.solved):
        if places := _holding_digits(index, open_):
            inverse.solved[index] = pack(places)
            open_ = {place: position for place, position in open_.items() if place not in places}
    summed = set[Index]()
    for place, position in open_.items():
        unknown = [each for each in position.free if each not in inverse.solved]
        # In a loop, a scatter at the counter touches just that trip's slice.
        if not unknown and (position.free or isinstance(position, Const)):
            inverse.tests.append(apply("eq", place, inverse(position)))
        elif not _solve_shift(inverse, place, position, [each for each in unknown if each not in summed]):
            return None
        summed.update(unknown)
    return inverse


def index_arithmetic(steps: Iterable[Step]) -> Substitution:
    known: dict[Tensor, tuple[tuple[Index, ...], Expr]] = {}
    for each in (each for step in filter(is_plain_nest, steps) for each in step.definitions):
        if each.tensor.dtype is DType.I32 and not each.reduces and all(read in known for read in each.reads):
            known[each.tensor] = each.indices, each.body
    return Substitution(known)


def _holding_digits(index: Index, positions: dict[Index, Expr]) -> list[Index]:
    """The places that between them hold all the digits of an index, as after a `merge`; the highest first."""
    digits = {
        place: digit[1]
        for place, each in positions.items()
        if (digit := digit_of(each, place.axis)) and digit[0] is index
    }
    places = sorted(digits, key=lambda place: (-digits[place], -place.axis.size))
    is_complete = [digits[each] for each in places] == strides_of([each.axis for each in places])
    return places if is_complete and positions_in(places) == index.axis.size else []


def _solve_shift(inverse: Inverse, place: Index, position: Expr, unknown: Sequence[Index]) -> bool:
    """place = ±index + rest. The index must reach half of the places, or else most of the terms would be 0."""
    if len(terms := list(itertools.islice(_terms(position), _MOST_TERMS))) == _MOST_TERMS:
        return False
    lone = [
        (sign, each)
        for sign, each in terms
        if isinstance(each, Index) and each in unknown and sum(each in other.free for _, other in terms) == 1
    ]
    sign, index = max(lone, key=lambda term: term[1].axis.size, default=(1, None))
    if index is None or 2 * index.axis.size < place.axis.size:
        return False
    solution: Expr = place
    for own, each in (term for term in terms if term[1] is not index):
        solution = apply("sub" if own > 0 else "add", solution, inverse(each))
    inverse.solved[index] = solution = solution if sign > 0 else apply("neg", solution)
    inverse.tests += [apply("ge", solution, Const(0)), apply("lt", solution, Const(index.axis.size))]
    return True


def _terms(position: Expr) -> Iterator[tuple[int, Expr]]:
    pending = [(1, position)]
    while pending:
        match pending.pop():
            case sign, Apply("add" | "sub" as op, (left, right)):
                pending += [(sign, left), (sign if op == "add" else -sign, right)]
            case term:
                yield term
