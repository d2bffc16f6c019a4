"""Interval analysis: along one index, where can a condition hold, and where must it?

The answers are expressions of the enclosing tiles, such as `last(seq) + 1`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ....ir.expr import Apply, Const, Expr, Index, TileEnd, apply, apply_all, is_one_of
from ....ir.schedule import Interval
from ....ir.types import DType
from ....ir.walk import postorder

# Positions and constants are trusted only while this far from wrapping, so that solving for an index cannot wrap.
SAFE_MAGNITUDE = 2**29

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_DEEPEST_CONDITION = 32

Extremes = tuple[Expr, Expr]  # the least and the greatest value over the enclosing tiles


@dataclass(frozen=True)
class Extent:
    """A condition is false outside `possible` and inside `gap`, and true inside `certain`."""

    possible: Interval
    certain: Interval | None
    gap: Interval | None = None


class Analysis:
    """`at_run_time` gives the extremes of an integer that is not a function of positions, if it can."""

    def __init__(self, index: Index, outer: Collection[Index], at_run_time: Callable[[Expr], Extremes | None]) -> None:
        self._index = index
        self._outer = outer
        self._at_run_time = at_run_time
        self.everywhere = Interval(Const(0), Const(index.axis.size))

    def extent(self, condition: Expr, holds: bool, depth: int = 0) -> Extent:
        """Where `condition` has the value `holds`."""
        is_ours = self._index in condition.free
        if depth < _DEEPEST_CONDITION and (is_ours or all(index in self._outer for index in condition.free)):
            match condition:
                case Apply("not", (operand,)):
                    return self.extent(operand, not holds, depth + 1)
                case Apply("and" | "or", operands):
                    left, right = (self.extent(each, holds, depth + 1) for each in operands)
                    return self._both(left, right) if (condition.op == "and") == holds else self._either(left, right)
                case Apply("eq" | "ne", (one, other)) if one.dtype is DType.I32:
                    is_equal = apply("and", apply("ge", one, other), apply("le", one, other))
                    return self.extent(is_equal, holds == (condition.op == "eq"), depth + 1)
                case Apply("lt" | "le" | "gt" | "ge", (Apply("abs", (inner,)), limit)) if _is_small(inner):
                    sides = (apply(condition.op, each, limit) for each in (inner, apply("neg", inner)))
                    return self.extent(apply("and" if condition.op in ("lt", "le") else "or", *sides), holds, depth + 1)
                case Apply("lt" | "le" | "gt" | "ge", (left_side, right_side)) if not left_side.dtype.is_float:
                    op = condition.op if holds else _NEGATED[condition.op]
                    greater, lesser = (left_side, right_side) if op in ("gt", "ge") else (right_side, left_side)
                    solve = self._comparison if is_ours else self._outer_comparison
                    if found := solve(greater, lesser, int(op in ("gt", "lt"))):
                        return found
        return Extent(self.everywhere, None)

    def intersection(self, one: Interval, other: Interval) -> Interval:
        starts = [each.start for each in (one, other) if each.start is not self.everywhere.start]
        stops = [each.stop for each in (one, other) if each.stop is not self.everywhere.stop]
        return Interval(_extreme("max", starts or [one.start]), _extreme("min", stops or [one.stop]))

    def never_empty(self, interval: Interval) -> Interval:
        start = apply("min", apply("max", interval.start, Const(0)), _plus(self.everywhere.stop, -1))
        return Interval(start, apply("max", interval.stop, _plus(start, 1)))

    def _both(self, left: Extent, right: Extent) -> Extent:
        certain = self.intersection(left.certain, right.certain) if left.certain and right.certain else None
        return Extent(self.intersection(left.possible, right.possible), certain, left.gap or right.gap)

    def _either(self, left: Extent, right: Extent) -> Extent:
        def hull(one: Interval, other: Interval) -> Interval:
            starts, stops = [one.start, other.start], [one.stop, other.stop]
            start = self.everywhere.start if self.everywhere.start in starts else _extreme("min", starts)
            return Interval(start, self.everywhere.stop if self.everywhere.stop in stops else _extreme("max", stops))

        # Of two stretches, one that slides with the outer tiles tends to be the longer, and the later.
        early, late = sorted((left, right), key=self._lateness)
        certain = late.certain or early.certain
        if early.certain and late.certain and early.certain.start is late.certain.start:
            certain = hull(early.certain, late.certain)
        before_late = late.gap or Interval(self.everywhere.start, late.possible.start)
        gap = self.intersection(Interval(early.possible.stop, self.everywhere.stop), before_late)
        is_empty = early.possible.stop is self.everywhere.stop or gap.stop is self.everywhere.start
        return Extent(hull(left.possible, right.possible), certain, None if is_empty else gap)

    def _lateness(self, extent: Extent) -> tuple[bool, ...]:
        """Sorts sinks (`j < 4`) before a window (`i - 64 < j`), so that the gap runs from 4 to `first(i) - 63`.

        Either order gives a gap that is safe; the wrong one gives an empty one.
        """
        start, stop = extent.possible.ends
        return bool(extent.gap), stop is self.everywhere.stop, start is not self.everywhere.start, bool(start.args)

    def _outer_comparison(self, greater: Expr, lesser: Expr, margin: int) -> Extent | None:
        """`greater >= lesser + margin`, where neither has the index, holds all along it or nowhere."""
        if not (_is_small(greater) and _is_small(lesser)):
            return None
        if not (ours := self._extremes(greater)) or not (theirs := self._extremes(lesser)):
            return None
        start, stop = self.everywhere.ends
        may, must = (apply("ge", ours[end], _plus(theirs[1 - end], margin)) for end in (1, 0))
        possible, certain = (Interval(start, apply("where", holds, stop, start)) for holds in (may, must))
        return Extent(possible, certain)

    def _comparison(self, greater: Expr, lesser: Expr, margin: int) -> Extent | None:
        """Solves `greater >= lesser + margin` for the index, which must be on one side only."""
        is_floor = self._index in greater.free  # whether the other side bounds ours from below
        ours, other = (greater, lesser) if is_floor else (lesser, greater)
        if not _is_small(ours) and _is_small(other) and (found := _positions_and_shift(ours)):
            ours, shift, sign = found
            other = apply("sub" if sign > 0 else "add", other, shift)
        if self._index in other.free or self._index not in ours.free or not _is_small(ours):
            return None
        limits = self._extremes(other) if _is_small(other) else self._shifted(other) or self._at_run_time(other)
        if limits is None:
            return None
        low, high = (_plus(limit, margin if is_floor else -margin) for limit in limits)

        # Undo the operations around the index one by one, doing the opposite to the limit.
        while isinstance(ours, Apply):
            places = [place for place, arg in enumerate(ours.args) if self._index in arg.free]
            place, operand = places[0], ours.args[places[0] - 1]
            if ours.op == "neg":
                low, high, is_floor = apply("neg", high), apply("neg", low), not is_floor
            elif len(places) > 1 or (extremes := self._extremes(operand)) is None:
                return None
            elif ours.op == "add":
                low, high = _minus(low, extremes[1]), _minus(high, extremes[0])
            elif ours.op == "sub" and place == 0:
                low, high = _plus(extremes[0], low), _plus(extremes[1], high)
            elif ours.op == "sub":
                low, high, is_floor = _minus(extremes[0], high), _minus(extremes[1], low), not is_floor
            elif ours.op == "mul" and _is_positive(operand):
                round_up = _plus(operand, -1) if is_floor else Const(0)
                low, high = (apply("floordiv", _plus(each, round_up), operand) for each in (low, high))
            elif ours.op == "floordiv" and place == 0 and _is_positive(operand):
                rest = Const(0) if is_floor else _plus(operand, -1)
                low, high = (_plus(apply("mul", each, operand), rest) for each in (low, high))
            else:
                return None
            if not (_is_small(low, slack=2) and _is_small(high, slack=2)):
                return None
            ours = ours.args[place]

        start, stop = self.everywhere.ends
        if is_floor:
            return Extent(Interval(low, stop), Interval(high, stop))
        return Extent(Interval(start, _plus(high, 1)), Interval(start, _plus(low, 1)))

    def _shifted(self, expr: Expr) -> Extremes | None:
        """The extremes of positions plus one run-time integer, in scalar arithmetic. If that is huge, anything goes."""
        if (found := _positions_and_shift(expr)) is None:
            return None
        known, shift, sign = found
        if not (span := self._extremes(known)) or not (ends := self._at_run_time(shift)):
            return None
        low, high = ends if sign > 0 else (apply("neg", ends[1]), apply("neg", ends[0]))
        is_safe = apply("le", apply("max", high, apply("neg", low)), Const(SAFE_MAGNITUDE))
        least = apply("where", is_safe, _plus(span[0], low), Const(-2 * SAFE_MAGNITUDE))
        return clamped(least), clamped(apply("where", is_safe, _plus(span[1], high), Const(2 * SAFE_MAGNITUDE)))

    def _extremes(self, expr: Expr) -> Extremes | None:
        """The extremes of a function of positions that is monotonic in each."""
        found: dict[Expr, Extremes] = {}
        for node in postorder([expr]):
            args = [found[arg] for arg in node.args]
            match node:
                case Const():
                    found[node] = node, node
                case Index() if node in self._outer:
                    found[node] = TileEnd(node, False), TileEnd(node, True)
                case Index():
                    found[node] = Const(0), Const(node.axis.size - 1)
                case Apply("neg"):
                    found[node] = apply("neg", args[0][1]), apply("neg", args[0][0])
                case Apply("sub"):
                    found[node] = _minus(args[0][0], args[1][1]), _minus(args[0][1], args[1][0])
                case Apply(op, operands) if _is_increasing(op, operands):
                    found[node] = apply(op, args[0][0], args[1][0]), apply(op, args[0][1], args[1][1])
                case _:
                    return None
        return found[expr]


def _positions_and_shift(expr: Expr) -> tuple[Expr, Expr, int] | None:
    """Takes a sum apart into small arithmetic on positions, one other term, and that term's sign."""
    shifts: list[tuple[Expr, int]] = []
    positions: list[Expr] = []
    pending = [(expr, 1)]
    while pending and len(positions) < _DEEPEST_CONDITION and len(shifts) < 2:
        node, sign = pending.pop()
        if _is_small(node):
            positions.append(node if sign > 0 else apply("neg", node))
        elif is_one_of(node, "add", "sub"):
            pending += [(node.args[0], sign), (node.args[1], sign if node.op == "add" else -sign)]
        else:
            shifts.append((node, sign))
    if pending or not positions or len(shifts) != 1 or not _is_small(known := apply_all("add", positions)):
        return None
    return known, *shifts[0]


def clamped(value: Expr) -> Expr:
    """A run-time integer, made small. Against a position, it compares as it did before."""
    return apply("min", apply("max", value, Const(-SAFE_MAGNITUDE - 1)), Const(SAFE_MAGNITUDE + 1))


def _is_small(expr: Expr, slack: int = 1) -> bool:
    """Whether it is made of positions, constants and clamped values, and no part of it comes near wrapping."""
    sizes: dict[Expr, int] = {}
    for node in postorder([expr], skip=_is_clamped):
        args = [sizes.get(arg, SAFE_MAGNITUDE + 1) for arg in node.args]
        match node:
            case Const(int(value)):
                sizes[node] = abs(value)
            case Index(axis) | TileEnd(Index(axis)):
                sizes[node] = axis.size
            case Apply("add" | "sub"):
                sizes[node] = sum(args)
            case Apply("mul"):
                sizes[node] = args[0] * args[1]
            case Apply("neg" | "floordiv" | "min" | "max"):
                sizes[node] = args[0] if node.op == "floordiv" else max(args)
            case _:
                return False
    return all(size <= slack * SAFE_MAGNITUDE for size in sizes.values())


def _is_clamped(node: Expr) -> bool:
    match node:
        case Apply("min", (Apply("max", (value, _)), _)) if not value.dtype.is_float:
            return node is clamped(value)
    return False


def _is_increasing(op: str, operands: tuple[Expr, ...]) -> bool:
    if op == "mul":
        return any(map(_is_positive, operands))
    return op in ("add", "min", "max") or (op == "floordiv" and _is_positive(operands[1]))


def _is_positive(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value > 0


def _plus(expr: Expr, other: Expr | int) -> Expr:
    """A sum, with constants gathered so that bounds stay readable."""
    if isinstance(other, Const):
        other = int(other.value)
    if not isinstance(other, int):
        return _plus(other, expr) if isinstance(expr, Const) else apply("add", expr, other)
    match expr:
        case Apply("add" | "sub" as op, (rest, Const(int(value)))):
            expr, other = rest, other + (value if op == "add" else -value)
    return apply("add" if other > 0 else "sub", expr, Const(abs(other))) if other else expr


def _minus(expr: Expr, other: Expr) -> Expr:
    return _plus(expr, -int(other.value)) if isinstance(other, Const) else apply("sub", expr, other)


def _extreme(op: str, exprs: list[Expr]) -> Expr:
    return apply_all(op, dict.fromkeys(exprs))
