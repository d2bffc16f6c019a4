"""From a mask's own expression, whether it may hold in a tile, and whether it must.

mask:     doc[i] == doc[j]
summary:  low[J], high[J] = the extremes of doc over the tile J;    may[I, J] = any(low[J] <= doc[i] <= high[J] over i)

It is interval arithmetic over one side of the tile, and exact along the other; and then the other way round. So ids
may come in any order. What intervals cannot follow, such as a table of blocks, is evaluated for each pair that differs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...ir.analysis.positions import range_of
from ...ir.expr import Apply, Const, Expr, Index, Reduce, apply, apply_all, is_one_of, reduce
from ...ir.schedule import Range
from ...ir.types import DType
from ...ir.walk import postorder, replace
from ..tape import Tape, moved

Keep = Callable[[Sequence[Expr]], list[Expr]]  # stores some values in one nest, and reads them back


class _Ends(NamedTuple):
    """Of a condition, these say that it must hold, and that it may."""

    low: Expr
    high: Expr


class Summary:
    """`tiles` has an index for the tiles of each range. Each other index of the mask is whole in a tile."""

    def __init__(self, ranges: Sequence[Range], tiles: Mapping[Index, Index], tape: Tape, keep: Keep) -> None:
        self._ranges, self._tiles, self._keep = {each.index: each for each in ranges}, tiles, keep
        self._within = functools.cache(lambda index, size: Index(tape.axis(f"{index.axis.name}_in_tile", size), 0))

    def of(self, mask: Expr, swept: Index) -> _Ends:
        lone = [each for each in mask.free if each not in self._ranges and each.axis.size == 1]
        mask = moved(mask, lone, [Const(0)] * len(lone))
        sides = [each for each in mask.free if each is not swept and self._extent(each) > 1]
        hoisted = (each for each in postorder([mask]) if isinstance(each, Reduce) and set(each.free) <= set(mask.free))
        mask = replace([mask], {each: self._keep([each])[0] for each in hoisted})[mask]
        exact = {each: self._extremes([each], each.free)[0] for each in _irregular(mask, swept, sides)}
        one = self._reduced(self._ends(mask, [swept], exact), sides)
        other = self._reduced(self._ends(mask, sides, exact), [swept]) if sides else one
        if one.high is other.high:
            return one
        # It is stored, since a tile has no room for both sides beside the numbers of the tiles.
        return _Ends(one.low, apply("and", one.high, self._keep([self.by_tile(other.high)])[0]))

    def _ends(self, mask: Expr, side: Sequence[Index], exact: Mapping[Expr, _Ends]) -> _Ends:
        """Over one side of the tile, for each position along the other."""
        wide = {each for each in mask.free if self._extent(each) > 1}

        def is_leaf(node: Expr) -> bool:
            return node in exact or set(side).isdisjoint(node.free) or wide.intersection(node.free) <= set(side)

        inner = list(postorder([mask], skip=is_leaf))
        leaves = dict.fromkeys(each for each in (mask, *(arg for node in inner for arg in node.args)) if is_leaf(each))
        ours = [each for each in leaves if each not in exact and not set(side).isdisjoint(each.free)]
        ends = (
            {each: _Ends(each, each) for each in leaves}
            | dict(zip(ours, self._extremes(ours, side), strict=True))
            | {**exact}
        )
        for node in inner:
            assert isinstance(node, Apply)
            ends[node] = _through(node.op, *(ends[each] for each in node.args))
        return ends[mask]

    def _extremes(self, values: Sequence[Expr], side: Sequence[Index]) -> list[_Ends]:
        """Those that take a pass over data are stored."""
        found = [self._reduced(_Ends(each, each), side) for each in values]
        stored = [each for ends, value in zip(found, values, strict=True) if value not in side for each in ends]
        stored = [each for each in dict.fromkeys(stored) if any(isinstance(one, Reduce) for one in postorder([each]))]
        reads = dict(zip(stored, self._keep([self.by_tile(each) for each in stored]), strict=True))
        return [_Ends(*(reads.get(each, each) for each in ends)) for ends in found]

    def _reduced(self, ends: _Ends, side: Sequence[Index]) -> _Ends:
        return _Ends(self._extreme("min", ends.low, side), self._extreme("max", ends.high, side))

    def _extreme(self, op: str, value: Expr, side: Sequence[Index]) -> Expr:
        if value in side:
            assert isinstance(value, Index)
            return apply("add", self._start(value), Const((self._extent(value) - 1) * (op == "max")))
        within: list[Index] = []
        for index in (each for each in side if each in value.free):
            position, step = self._start(index), self._step(value, index)
            if step < self._extent(index):
                within.append(self._within(index, self._extent(index) // step))
                position = apply("add", position, within[-1] if step == 1 else apply("mul", within[-1], Const(step)))
            value = moved(value, [index], [position])
        if not within:
            return value
        total = reduce(op, tuple(within), apply("to_i32", value) if value.dtype is DType.BOOL else value)
        return apply("gt", total, Const(0)) if value.dtype is DType.BOOL else total

    def by_tile(self, value: Expr) -> Expr:
        """An index whose tiles have one position is the number of its tile."""
        single = [each for each in value.free if each in self._ranges and self._extent(each) == 1]
        return moved(value, single, map(self._tiles.__getitem__, single))

    def _extent(self, index: Index) -> int:
        return (
            self._ranges[index].extent
            if index in self._ranges
            else 1
            if index in self._tiles.values()
            else index.axis.size
        )

    def _start(self, index: Index) -> Expr:
        """A ragged tile counts as the full one that ends with its axis, since a back end may slide it there."""
        if index not in self._ranges:
            return Const(0)
        start = apply("mul", self._tiles[index], Const(self._extent(index)))
        return (
            apply("min", start, Const(index.axis.size - self._extent(index)))
            if self._ranges[index].is_ragged
            else start
        )

    def _step(self, value: Expr, index: Index) -> int:
        """How many neighbours in a tile are sure to have one value, as they are under `index // 128`."""
        return math.gcd(block_length(value, index), self._extent(index), index.axis.size)


def block_length(value: Expr, index: Index) -> int:
    users = [node for node in postorder([value]) if index in node.args] or [value]
    return math.gcd(*(_divisor(each) for each in users))


def _divisor(node: Expr) -> int:
    match node:
        case Apply("floordiv", (_, Const(int(divisor)))) if divisor > 0:
            return divisor
    return 1


def _irregular(mask: Expr, swept: Index, sides: Sequence[Index]) -> list[Expr]:
    """The conditions that vary along both sides, and that intervals cannot follow."""

    def is_one_sided(node: Expr) -> bool:
        return swept not in node.free or set(sides).isdisjoint(node.free)

    def is_followed(node: Expr) -> bool:
        """Only arithmetic on positions is known not to wrap."""
        inner = postorder([node], skip=is_one_sided)
        return node.dtype is DType.I32 and all(
            is_one_of(each, "add", "sub", "neg", "abs") and _is_small(each) for each in inner
        )

    logic = list(postorder([mask], skip=lambda node: is_one_sided(node) or not is_one_of(node, "and", "or", "not")))
    atoms = dict.fromkeys(each for each in (mask, *(arg for node in logic for arg in node.args)) if each not in logic)
    return [
        each
        for each in atoms
        if not (
            is_one_sided(each)
            or (is_one_of(each, "lt", "le", "gt", "ge", "eq", "ne") and all(map(is_followed, each.args)))
        )
    ]


def _is_small(node: Expr) -> bool:
    return _is_small(node.args[0]) if is_one_of(node, "neg", "abs") else range_of(node) is not None


def _through(op: str, left: _Ends, right: _Ends | None = None) -> _Ends:
    """The ends of an operation's result, from those of its operands."""
    if right is None:
        low, high = (apply("not" if op == "not" else "neg", each) for each in left[::-1])
        magnitudes = op == "abs" and _Ends(apply_all("max", [left.low, low, Const(0)]), apply("max", left.high, high))
        return magnitudes or _Ends(low, high)
    match op:
        case "and" | "or" | "add":
            return _Ends(*(apply(op, *pair) for pair in zip(left, right, strict=True)))
        case "sub" | "gt" | "ge":
            return _Ends(apply(op, left.low, right.high), apply(op, left.high, right.low))
        case "lt" | "le":
            return _Ends(apply(op, left.high, right.low), apply(op, left.low, right.high))
    equal = _through("and", _through("le", left, right), _through("ge", left, right))
    return equal if op == "eq" else _through("not", equal)
