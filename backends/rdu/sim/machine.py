"""One socket in a simulation: what it works on, and the DRAM and the links that all its stages share."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import simpy

from ....ir.chip import Chip
from ....ir.errors import Error
from ....ir.fabric.links import Child
from ....ir.program import Launch
from ....ir.types import Tensor
from ...evaluator import Array
from ..dram import Batch, Memory
from .backward_slice import Needs
from .control import Counter
from .critical_path import Cause
from .links import Links

# What is counted: ("cycles",), ("bursts",), (stage, "busy") and so on. Every count grows in step with the iterations.
Tally = collections.Counter[tuple[object, ...]]
Counted = Generator[simpy.Event, Any, Tally]
Spent = Generator[simpy.Event, Any, dict[Cause, int]]  # gives the cycles that it took, by what it waited for

# Is told a firing's stage, copy, start and cycles. With a nest's top controller, that copy waits for the others.
Watcher = Callable[[Child, int, int, int], None]


@dataclass
class Setting:
    """What a simulation works on, and who watches it."""

    chip: Chip
    tensors: dict[Tensor, Array]
    bases: Mapping[Tensor, int]
    needs: Needs
    resident: Collection[Tensor]
    has_links: bool
    on_firing: list[Watcher] = field(default_factory=list)


class Machine:
    """What everything on one socket shares: the clock, the DRAM, the coalescing units and the links."""

    def __init__(self, setting: Setting, clock: simpy.Environment) -> None:
        self.setting = setting
        self.clock = clock
        self.links = Links(clock, setting.chip)
        self.memory = Memory(setting.chip)
        self.coalescing_units = simpy.Resource(self.clock)  # they work on one batch together
        self.counters: dict[Counter, None] = {}  # those of the controllers that are running

    def finish(self, work: Counted, kernel: Launch) -> Tally:
        process = self.clock.process(work)
        self.clock.run()
        if not process.triggered:
            waits = "; ".join(dict.fromkeys(filter(None, (each.complaint for each in self.counters))))
            raise Error(f"kernel '{kernel.name}' is deadlocked at cycle {self.clock.now:,}: {waits}", kernel.span)
        return cast(Tally, process.value)

    def serve(self, requests: Sequence[tuple[Batch, bool, bool]], work_cycles: int, tally: Tally) -> Spent:
        """Sends batches to the DRAM a few at a time, and no faster than a stage's ports move them.

        With each comes whether it is a write, and whether it is sparse.
        """
        clock, memory = self.clock, self.memory
        start, sent, total = int(clock.now), 0, sum(batch.bursts for batch, _, _ in requests)
        ends, spent = list[int](), dict.fromkeys((Cause.DRAM, Cause.PORTS, Cause.COALESCING), 0)
        for batch, is_write, is_sparse in requests:
            has_room = ends[-Memory.BATCHES_IN_FLIGHT] if len(ends) >= Memory.BATCHES_IN_FLIGHT else 0
            ready = max(has_room, start + work_cycles * sent // max(total, 1))
            if (cycles := ready - int(clock.now)) > 0:
                spent[Cause.DRAM if ready == has_room else Cause.PORTS] += cycles
                yield clock.timeout(cycles)
            if is_sparse:
                spent[Cause.COALESCING] += yield from self._coalesce(batch)
            row_hits, channel_cycles = memory.row_hits, memory.channel_cycles
            ends.append(memory.serve(batch, is_write, int(clock.now)))
            sent += batch.bursts
            tally["row_hits",] += memory.row_hits - row_hits
            tally["channel_cycles",] += memory.channel_cycles - channel_cycles
        tally["bursts",] += total
        if (cycles := max(ends, default=0) - int(clock.now)) > 0:
            spent[Cause.DRAM] += cycles
            yield clock.timeout(cycles)
        return spent

    def _coalesce(self, batch: Batch) -> Generator[simpy.Event, Any, int]:
        """Each unit sends on one burst in a cycle. Gives the cycles, with the wait for its turn."""
        start = self.clock.now
        with self.coalescing_units.request() as turn:
            yield turn
            yield self.clock.timeout(math.ceil(batch.bursts / self.setting.chip.dram.coalescing_units))
        return int(self.clock.now - start)
