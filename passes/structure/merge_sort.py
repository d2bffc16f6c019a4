"""Sorts runs by counting, and then merges them in pairs until one is left. No run grows past the ranks that are wanted.

Every element of a merge is found on its own, by a binary search for how many of those before it come from the left run.
That is the *merge path*, and it makes a merge an ordinary gather.
"""

from __future__ import annotations

from ...ir.expr import Const, Expr, Index, apply
from ...ir.target import Target
from ..tape import moved
from .selection import LOWEST_KEY, Entries, Selection


def merge_sorted(selection: Selection, entries: Entries, rank: Index, length: int, target: Target) -> Expr:
    """The payload of the entry that has this rank. Ties must follow the entries' own order."""
    run, within = selection.index("run", -(-entries.along.axis.size // length)), selection.index("in_run", length)
    members = entries.at(apply("add", apply("mul", run, Const(length)), within), within)
    place = selection.index("place", min(length, rank.axis.size))
    values = selection.counted(members, place, [members.key, members.payload], outer=(run,))
    while run.axis.size > 1:
        key, payload = selection.stored("runs", (run, place), values)
        is_last, longer = run.axis.size == 2, min(2 * place.axis.size, rank.axis.size)
        pair, out = (
            selection.index("run", -(-run.axis.size // 2)),
            rank if is_last else selection.index("place", longer),
        )
        values, run, place = _Merge(selection, key, run, place, pair).at(out, payload, target), pair, out
    return moved(values[1], [run], [Const(0)])


class _Merge:
    def __init__(self, selection: Selection, key: Expr, run: Index, place: Index, pair: Index) -> None:
        self._selection, self._key, self._run, self._place, self._pair = selection, key, run, place, pair
        self._left = apply("mul", pair, Const(2))
        self._right = apply("add", self._left, Const(1))

    def at(self, out: Index, payload: Expr, target: Target) -> list[Expr]:
        """The key and the payload at that place of the merged run."""
        length, run, place = Const(self._place.axis.size), self._run, self._place
        taken, most = apply("max", apply("sub", out, length), Const(0)), apply("min", out, length)
        for power in reversed(range(place.axis.size.bit_length())):
            more = apply("add", taken, Const(1 << power))
            is_ahead = self._is_left_first(apply("sub", more, Const(1)), apply("sub", out, more))
            taken = apply("where", apply("and", apply("le", more, most), is_ahead), more, taken)
            if target.has_stage_workers:  # or else every load would need a link to each later one
                (taken,) = self._selection.stored("path", (self._pair, out), [taken])

        rest = apply("sub", out, taken)
        may_be_first = apply("or", apply("ge", rest, length), self._is_left_first(taken, rest))
        is_left = apply("and", apply("lt", taken, length), may_be_first)
        source = apply("where", is_left, self._left, self._right), apply("where", is_left, taken, rest)
        return [self._key_at(*source), moved(payload, [run, place], source)]

    def _is_left_first(self, left: Expr, right: Expr) -> Expr:
        ours = moved(self._key, [self._run, self._place], [self._left, left])
        return apply("ge", ours, self._key_at(self._right, right))

    def _key_at(self, run: Expr, place: Expr) -> Expr:
        """Of an odd number of runs, the last is merged with padding."""
        key, count = moved(self._key, [self._run, self._place], [run, place]), self._run.axis.size
        return apply("where", apply("lt", run, Const(count)), key, LOWEST_KEY) if count % 2 else key
