"""When a compute warpgroup takes each tile in shared memory, and when it gives it back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from .....ir.expr import Ref
from .....ir.schedule import Controller, Stage, Timing

Child: TypeAlias = Stage | Controller


class Barriers:
    """A tile is waited for before its first reader starts, and freed once its last is done, or else its filler."""

    def __init__(
        self, loops: Iterable[Controller], inbound: Collection[Ref], reads: Callable[[Child], list[Ref]]
    ) -> None:
        self.waits: defaultdict[Child, list[Ref]] = defaultdict(list)
        self.frees: defaultdict[Child, list[Ref]] = defaultdict(list)
        for loop in loops:
            early, late = loop.timed(Timing.EARLY), loop.timed(Timing.LATE)
            finishing = {child: reads(child) for child in sorted(loop.body, key=late.__contains__)}
            for ref, filler in ((ref, stage) for stage in loop.body for ref in stage.produces if ref in inbound):
                readers = [child for child, read in finishing.items() if ref in read] or [filler]
                starters = {early[0] if child in early else child for child in readers}
                self.waits[next(child for child in finishing if child in starters)].append(ref)
                self.frees[readers[-1]].append(ref)
