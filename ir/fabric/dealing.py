"""Deals the iterations of a kernel's outer loop, its *cells*, to the copies of its pipeline, by what each costs.

Under a causal mask the last tile of queries does many times the work of the first. Dealt in turn, every last tile
could go to the same copy. Here the dearest cell that is left goes to the copy that has the least so far.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..analysis.counts import kernel_work, repeats_by_tile
from ..schedule import Engine, Kernel

_MOST_DEALT_AHEAD = 32  # cells for each copy. With more, all copies are taken to end together


class Cells:
    def __init__(self, kernel: Kernel) -> None:
        """A cell's cost is its arithmetic, or its bytes if it has none. Bounds that come from data are not known."""
        work, top = (
            [(each, amount) for each, amount in kernel_work(kernel).items() if each.ranges and amount],
            kernel.top,
        )
        work = [(each, amount) for each, amount in work if each.engine is not Engine.COPY] or work
        costs: Any = sum(amount * repeats_by_tile(each, top.ranges) for each, amount in work)
        self._costs = np.broadcast_to(costs, [each.trips for each in top.ranges])
        self.count = top.trips
        self.are_alike = not self.count or np.min(costs) == np.max(costs)

    def dealt(self, copies: int, cells: Sequence[int] | None = None) -> list[Sequence[int]]:
        """Those of each copy, in their order."""
        cells = range(self.count) if cells is None else cells
        if self.are_alike or copies == 1:
            return [cells[copy::copies] for copy in range(copies)]
        costs = self._costs.flat[np.asarray(cells, int)].tolist()
        hands, loads = [list[int]() for _ in range(copies)], [(0.0, 0, copy) for copy in range(copies)]
        for place in sorted(range(len(cells)), key=lambda place: -costs[place]):
            load, count, copy = loads[0]
            hands[copy].append(cells[place])
            heapq.heapreplace(loads, (load + costs[place], count + 1, copy))
        return [sorted(hand) for hand in hands]

    def largest_share(self, copies: int) -> float:
        """Of all the work, that any one copy does."""
        if self.are_alike or copies == 1 or self.count > _MOST_DEALT_AHEAD * copies:
            return math.ceil(self.count / copies) / self.count if self.count else 1
        return float(
            max(self._costs.flat[np.asarray(hand, int)].sum() for hand in self.dealt(copies)) / self._costs.sum()
        )
