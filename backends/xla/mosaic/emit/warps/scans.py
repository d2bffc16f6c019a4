"""Scans a tile: each thread's runs of neighbours, then their totals across the threads, and then across the runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....evaluator import Array
from ...plan.padding import THREADS
from ..elements import is_interpreted
from . import pieces
from .pieces import LANES_IN_A_ROW, ONE_EACH, WARP, Merge, as_words, from_words, shuffled, taken_apart
from .trees import combining_step

Tuple = list[Array]  # the parts of the combiner's


@dataclass(frozen=True)
class Scanner:
    """`merge` takes the earlier tuple first. It works on scalars, and on pieces that have this `layout`."""

    merge: Merge
    identity: Tuple
    is_backward: bool
    layout: Any

    def along_lanes(self, parts: Sequence[Array], layout: Any, run: int, before: Callable[[Tuple], Tuple]) -> Tuple:
        """Of a one-sided tile. `before` is told its total, and gives that of whatever comes ahead of it."""
        thread = plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=ONE_EACH)
        runs = self._within_runs(taken_apart(pieces.pieces_of, parts, layout), run)
        ours, ahead = zip(*(self._across(each[-1], thread & (WARP - 1), WARP) for each in runs), strict=True)
        *starts, total = itertools.accumulate(self._of_each_warp(ours), self.merge, initial=self.identity)
        outside, warps, results = before(total), self._in_order(range(THREADS // WARP)), list[Tuple]()
        for number, (own, earlier) in enumerate(zip(runs, ahead, strict=True)):
            start, *others = starts[number * len(warps) :][: len(warps)]
            for warp, other in zip(warps[1:], others, strict=True):
                start = self._where(thread >> (WARP.bit_length() - 1) == warp, other, start)
            start = self.merge(start if outside is self.identity else self.merge(outside, start), earlier)
            results += (self.merge(start, each) for each in own)
        return self._joined(functools.partial(pieces.from_pieces, layout=layout), results, parts)

    def along_rows(self, parts: Sequence[Array]) -> Tuple:
        """Of a two-sided tile. A few threads share each row, and hold two neighbours at a time."""
        whole, take = plgpu.Layout.WGMMA, functools.partial(pieces.columns_of, row_layout=self.layout)
        column, *_ = take(plgpu.broadcasted_iota(jnp.int32, parts[0].shape, 1, layout=whole), whole)
        group, last = 1 if is_interpreted() else LANES_IN_A_ROW, 0 if self.is_backward else LANES_IN_A_ROW - 1
        start, results = self.identity, list[Tuple]()
        for own in self._within_runs(taken_apart(take, parts, whole), 2):
            total, earlier = self._across(own[-1], column >> 1, group)
            ours = self.merge(start, earlier)
            results += (self.merge(ours, each) for each in own)
            start = self.merge(start, self._shuffled(total, "idx", last, group) if group > 1 else total)
        return self._joined(functools.partial(pieces.from_columns, row_layout=self.layout), results, parts)

    def _within_runs(self, tuples: list[Tuple], run: int) -> list[list[Tuple]]:
        tuples = self._in_order(tuples)
        return [list(itertools.accumulate(tuples[at : at + run], self.merge)) for at in range(0, len(tuples), run)]

    def _across(self, own: Tuple, lane: Array, group: int) -> tuple[Tuple, Tuple]:
        """Within groups of threads: the total so far with this thread's, and without."""
        mode, turn = ("down", group - 1 - lane) if self.is_backward else ("up", lane)
        for distance in (1 << step for step in range(group.bit_length() - 1)):
            own = self._where(turn >= distance, self.merge(self._shuffled(own, mode, distance, group), own), own)
        return own, self._where(
            turn > 0, self._shuffled(own, mode, 1, group), self.identity
        ) if group > 1 else self.identity

    def _of_each_warp(self, totals: Sequence[Tuple]) -> list[Tuple]:
        """What its last thread has, for each run in turn: scalars, which all threads read from the shared memory."""
        ends = self._in_order(range(0 if self.is_backward else WARP - 1, THREADS, WARP))
        places = [first + each for first in range(0, len(totals) * THREADS, THREADS) for each in ends]
        layout = plgpu.Layout.WG_STRIDED((len(totals) * THREADS,), vec_size=1)

        def posted(part: Sequence[Array]) -> list[Array]:
            def through(board: Any) -> list[Array]:
                board[...] = words
                return [board[each] for each in places]

            words = pieces.from_pieces([as_words(each, ONE_EACH) for each in part], layout)
            is_plain, room = is_interpreted(), plgpu.SMEM(words.shape, jnp.int32)
            found = [words[each] for each in places] if is_plain else pl.run_scoped(through, room)
            return [from_words(each, part[0].dtype) for each in found]

        return list(map(list, zip(*map(posted, zip(*totals, strict=True)), strict=True)))

    def _joined(self, join: Callable[[list[Array]], Array], results: list[Tuple], like: Sequence[Array]) -> Tuple:
        by_part = zip(like, zip(*self._in_order(results), strict=True), strict=True)
        return [from_words(join([as_words(each, self.layout) for each in own]), part.dtype) for part, own in by_part]

    def _shuffled(self, own: Tuple, mode: str, by: int, group: int) -> Tuple:
        return taken_apart(functools.partial(shuffled, mode=mode, by=[by], group=group), own, self.layout)[0]

    def _where(self, condition: Array, chosen: Tuple, otherwise: Tuple) -> Tuple:
        return [
            combining_step("where", [condition, *each], self.layout) for each in zip(chosen, otherwise, strict=True)
        ]

    def _in_order(self, items: Sequence[Any]) -> list[Any]:
        return list(items)[:: -1 if self.is_backward else 1]
