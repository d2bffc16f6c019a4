"""Writes a `ranked` as sums, maxima and gathers, which every back end has.

before:  at[k] = ranked(x[n], k over n)
after:   rank[n] = reduce add(x[n'] comes before x[n] over n');  at[k] = reduce add(where(rank[n] == k, n, 0) over n)

That is *counting*, and is quadratic. Of many keys, the best k lie in the k *blocks* with the best maxima, which makes
two smaller selections. To sort many, `merge_sort.py` *merges* runs that were counted. The model picks among these.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Const, Expr, Index, Ranked, apply, positions_in, reduce
from ...ir.graph import Definition, Nest
from ...ir.target import Target
from ...ir.types import LARGEST_SIZE
from ..tape import Tape, moved
from .merge_sort import merge_sorted
from .selection import Entries, Selection

_COMPARING = 4  # operations, for two keys and their ties
_PROBING = 24  # likewise for a step of a binary search, with its two loads
_WORD_BYTES = 4


class _Plan(NamedTuple):
    seconds: float
    method: str
    length: int  # of a block, or of a run that is counted


def with_selection(nest: Nest, tape: Tape, target: Target) -> Decision:
    """Adds the nests that take its place to the tape. The last has its name."""
    (result,) = nest.definitions
    assert isinstance(result.body, Ranked)
    (along,), (key, rank) = result.body.over, result.body.args
    assert isinstance(rank, Index)
    rows = tuple(index for index in result.indices if index in key.free and index is not along)
    selection, planner = Selection(tape, rows, result), _Planner(positions_in(rows), rank.axis.size, target)
    entries = Entries(along, apply("ordinal", key) if key.dtype.is_float else key, along, along, along.axis.size)
    body = _selected(selection, planner, entries, rank) if result.tensor.size_bytes else Const(0)
    tape.steps.append(Nest(nest.name, (Definition(result.tensor, result.indices, body, result.span),)))

    best, *others = planner.plans(along.axis.size, is_in_order=True)
    rejected = {each.method: f"it would take {times_as_long(each.seconds, best.seconds)}" for each in others[::-1]}
    rejected.pop(best.method, None)
    how = best.method + (f" of {best.length}" if best.method != "counting" else "")
    choice, reason = f"'{result.tensor.name}' is found by {how}", "no other way is predicted to be faster"
    return Decision(choice, reason, result.span, rejected=(*rejected.items(),), is_remark=False)


class _Planner:
    def __init__(self, rows: int, wanted: int, target: Target) -> None:
        self._rows, self._wanted, self.target = rows, wanted, target
        self.plans = functools.cache(lambda count, is_in_order: sorted(self._ways(count, is_in_order)))

    def _ways(self, count: int, is_in_order: bool) -> Iterator[_Plan]:
        """Merging settles a tie by which run an entry is in, so it needs them in the order of their ties."""
        wanted = self._wanted
        yield _Plan(self._counting(count, count), "counting", count)
        for length in (1 << power for power in range(1, count.bit_length() - 1)):
            blocks, candidates = -(-count // length), wanted * length
            if candidates < count and wanted:
                parts = self.plans(blocks, is_in_order)[0], self.plans(candidates, False)[0]
                own = self._kernel(count, _COMPARING * count) + self._kernel(3 * candidates, _PROBING * candidates)
                yield _Plan(own + sum(each.seconds for each in parts), "the maxima of blocks", length)
            if is_in_order:
                sizes = (min(length << level, wanted) * -(-blocks // 2**level) for level in range(1, 32))
                levels = (each for each, _ in zip(sizes, range((blocks - 1).bit_length()), strict=False))
                merging = sum(self._kernel(4 * each, _PROBING * each * math.log2(wanted + 1)) for each in levels)
                yield _Plan(self._counting(count, length) + merging, "merging sorted runs", length)

    def _counting(self, count: int, run: int) -> float:
        return sum(self._kernel(2 * count, _COMPARING * count * each) for each in (run, min(run, self._wanted)))

    def _kernel(self, words: int, operations: float) -> float:
        """For each row."""
        target = self.target
        moving, working = (
            _WORD_BYTES * words / target.dram_bytes_per_second,
            operations / target.vector_flops_per_second,
        )
        return target.launch_seconds + self._rows * (moving + working)


def _selected(selection: Selection, planner: _Planner, entries: Entries, rank: Index) -> Expr:
    """The payload of the entry that has this rank."""
    plan = planner.plans(entries.along.axis.size, entries.tie is entries.along)[0]
    if plan.method == "counting":
        return selection.counted(entries, rank, [entries.payload])[0]
    if plan.method == "merging sorted runs":
        return merge_sorted(selection, entries, rank, plan.length, planner.target)

    block, within = (
        selection.index("block", -(-entries.along.axis.size // plan.length)),
        selection.index("in_block", plan.length),
    )
    members = entries.at(apply("add", apply("mul", block, Const(plan.length)), within), within)
    best = reduce("max", (within,), members.key)
    if entries.tie is entries.along:
        blocks = Entries(block, selection.stored("maxima", (block,), [best])[0], block, block, block.axis.size)
    else:
        first = reduce(
            "min", (within,), apply("where", apply("eq", members.key, best), members.tie, Const(LARGEST_SIZE))
        )
        key, tie = selection.stored("maxima", (block,), [best, first])
        blocks = Entries(block, key, tie, block, members.limit)
    (chosen,) = selection.stored("blocks", (rank,), [_selected(selection, planner, blocks, rank)])

    along = selection.index("candidate", rank.axis.size * plan.length)
    places = (
        moved(chosen, [rank], [apply("floordiv", along, Const(plan.length))]),
        apply("mod", along, Const(plan.length)),
    )
    gathered = [moved(each, [block, within], places) for each in (members.key, members.tie, members.payload)]
    key, tie, payload = selection.stored("candidates", (along,), gathered)
    return _selected(selection, planner, Entries(along, key, tie, payload, members.limit), rank)
