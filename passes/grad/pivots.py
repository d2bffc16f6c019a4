"""Finds the peaks that a program subtracts only to stay in range. Its results do not change with them.

In `e = exp(x - peak);  y = e / sum(e)`, let the peak grow at a rate of 1. Then `x - peak` has the rate -1, `e` has -1
times itself and so has its sum, and `y` has none. So the peak's cotangent is 0, and its ties need not be counted.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...ir.expr import Apply, Const, Dot, Expr, Ranked, Read, Reduce, Scan, apply, free_in, is_one_of
from ...ir.graph import Definition
from ...ir.program import Step, is_plain_nest
from ...ir.types import Tensor
from ...ir.walk import postorder
from ..tape import moved
from .activity import is_flat
from .derivatives import PASSING
from .primitives import operation_of
from .ranges import is_at_most_one


@dataclass(frozen=True)
class _Rate:
    """At which a value grows with the peak's element `at` some positions: `slope`, or that times the value itself."""

    slope: Expr
    is_relative: bool
    at: tuple[Expr, ...]

    def times(self, factor: Expr, op: str = "mul") -> _Rate:
        return _Rate(apply(op, self.slope, factor), self.is_relative, self.at)

    def moved_to(self, read: Read, home: Definition) -> _Rate:
        slope, *at = (moved(each, home.indices, read.args) for each in (self.slope, *self.at))
        return _Rate(slope, self.is_relative, tuple(at))


class _Irregular(Exception):
    """A value's rate has neither form."""


class Pivots:
    """Those that are `found` among the patterns of one region, and the `exponentials` that they keep in range."""

    def __init__(self, steps: Sequence[Step], results: Collection[Tensor]) -> None:
        self.found, self.exponentials = set[Tensor](), set[Expr]()
        self._steps, self._results = steps, results
        self._readers: defaultdict[Tensor, list[int]] = defaultdict(list)
        self._homes: dict[Tensor, Definition] = {}
        peaks = set[Tensor]()  # with their guarded and scaled forms
        for place, step in enumerate(steps):
            for tensor in step.reads:
                self._readers[tensor].append(place)
            for each in step.definitions if is_plain_nest(step) else ():
                self._homes[each.tensor] = each
                is_peak = isinstance(each.body, Reduce) and operation_of(each.body) in ("max", "min")
                is_as_small = any(read in peaks and read.shape == each.tensor.shape for read in each.reads)
                peaks.update([each.tensor] if is_peak or (is_as_small and not each.reduces) else [])
        self.exponentials.update(each.body for each in self._homes.values() if is_at_most_one(each.body, self._homes))
        for peak in peaks.difference(results):
            known: dict[Expr, _Rate | None] = {}
            if self._cancels(peak, known):
                self.found.add(peak)
                self.exponentials.update(node for node in known if is_one_of(node, "exp", "exp2"))

    def _cancels(self, tensor: Tensor, known: dict[Expr, _Rate | None]) -> bool:
        """Follows its rate forwards, until nothing has one. `known` is given those of the nodes on its way."""
        rates, pending = {tensor: _Rate(Const(1.0), False, self._homes[tensor].indices)}, list(self._readers[tensor])
        while pending:
            step = self._steps[heapq.heappop(pending)]
            if not is_plain_nest(step):
                return False
            (definition,) = step.definitions
            try:
                rate = None if definition.tensor in rates else self._rate(definition.body, rates, known)
            except _Irregular:
                return False
            if rate and definition.tensor in self._results:
                return False
            if rate:
                rates[definition.tensor] = rate
                for place in self._readers[definition.tensor]:
                    heapq.heappush(pending, place)
        return True

    def _rate(self, body: Expr, rates: dict[Tensor, _Rate], known: dict[Expr, _Rate | None]) -> _Rate | None:
        for node in postorder([body], skip=is_flat):
            if isinstance(node, Read):
                known[node] = (
                    rates[node.tensor].moved_to(node, self._homes[node.tensor]) if node.tensor in rates else None
                )
            elif any(of_args := [known.get(arg) for arg in node.args]):
                known[node] = _rate_of(node, of_args)
        return known.get(body)


def _rate_of(node: Expr, of_args: list[_Rate | None]) -> _Rate | None:
    """One of the operands has a rate."""
    rate, minus = next(filter(None, of_args)), Const(-1.0)
    op = node.op if isinstance(node, Apply) else operation_of(node) if isinstance(node, Reduce) else "mul"
    if isinstance(node, Scan | Ranked):
        raise _Irregular
    if isinstance(node, Reduce | Dot):
        if not set(node.over).isdisjoint(
            free_in(part for each in filter(None, of_args) for part in (each.slope, *each.at))
        ):
            raise _Irregular
        if isinstance(node, Reduce) and len(of_args) == 1 and op == "add" and rate.is_relative:
            return rate
        if isinstance(node, Reduce) or not rate.is_relative:
            raise _Irregular
    match op, of_args:
        case _ if op in PASSING:
            return rate
        case "neg", _:
            return rate if rate.is_relative else rate.times(minus)
        case "exp" | "exp2", _ if not rate.is_relative:
            return _Rate(rate.times(Const(1.0 if op == "exp" else math.log(2))).slope, True, rate.at)
        case "log" | "log2", _ if rate.is_relative:
            return _Rate(rate.times(Const(1.0 if op == "log" else math.log(2)), "div").slope, False, rate.at)
        case "add" | "sub", [left, right] if not rate.is_relative:
            return _sum(left, right, is_subtracted=op == "sub")
        case "mul" | "div", [left, right] if rate.is_relative:
            return _sum(left, right, is_subtracted=op == "div")
        case ("mul", [left, None] | [None, left]) | ("div", [left, None]) if left:
            return left.times(node.args[of_args.index(None)], str(op))
        case "add" | "sub" | "where", [*_, left, right]:
            branches = zip(node.args[-2:], (left, right), strict=True)
            if all(own == rate or (arg is Const(0.0) and rate.is_relative) for arg, own in branches):
                return rate
    raise _Irregular


def _sum(left: _Rate | None, right: _Rate | None, is_subtracted: bool) -> _Rate | None:
    """Of two plain rates under a sum, or of two relative ones under a product."""
    sign = Const(-1.0 if is_subtracted else 1.0)
    if not (left and right):
        return right.times(sign) if right else left
    if (left.is_relative, left.at) != (right.is_relative, right.at):
        raise _Irregular
    one, other = left.slope, right.times(sign).slope
    are_opposite = isinstance(one, Const) and isinstance(other, Const) and math.isclose(one.value, -other.value)
    if are_opposite or (is_subtracted and left == right):
        return None
    return _Rate(apply("add", one, other), left.is_relative, left.at)
