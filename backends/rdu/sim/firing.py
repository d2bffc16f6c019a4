"""One firing of a stage: how long it takes, what for, and what it counts."""

from __future__ import annotations

import collections
import math
from collections.abc import Generator
from typing import Any, NamedTuple

import simpy

from ....ir.analysis.counts import stage_work
from ....ir.expr import Index, positions_in
from ....ir.fabric.engines import places_of
from ....ir.schedule import Combine, Controller, Engine, Send, Stage, Store
from ....ir.types import Tensor
from ...reference.tiles import Point
from ..dram.bursts import Block
from ..mapping import Mapped
from .addresses import touched
from .critical_path import Cause
from .links import Timed
from .machine import Machine, Spent, Tally


class Effort(NamedTuple):
    steps: int
    work_cycles: int  # those steps, at the pace of the slowest port
    flops: int
    dram_bits: int


class Firings:
    """Those of one stage. Only a ragged tile takes another effort than the rest."""

    def __init__(self, stage: Stage, around: tuple[Controller, ...], mapped: Mapped, machine: Machine) -> None:
        setting = machine.setting
        self._stage, self._allocation, self._machine = stage, mapped.allocation, machine
        self._ranges = tuple(each for loop in around for each in loop.ranges)
        self._ragged = [each.index for each in self._ranges if each.is_ragged]
        self._efforts: dict[tuple[int, ...], Effort] = {}
        self._received_bytes: collections.Counter[Tensor] = collections.Counter()
        self.places = places_of(stage)
        pairs = zip(stage.statements, self.places, strict=True) if stage.engine is Engine.COPY else ()
        self._transfers = [(each, place) for each, place in pairs if place.tensor not in setting.resident]
        self.statements = setting.needs.statements[stage]
        self.moves = bool(self._transfers) or stage.engine is Engine.LINK
        self.needs_point = bool(self.statements or self._ragged or self.moves)

    def effort(self, here: Point | None) -> Effort:
        if (counts := tuple(map(here.count, self._ragged)) if here else ()) not in self._efforts:
            stage, allocation, ragged = self._stage, self._allocation, dict(zip(self._ragged, counts, strict=True))
            model, totals = allocation.models[stage], collections.Counter[Engine]()

            def count(index: Index) -> int:
                return ragged.get(index, model.extent(index))

            for work, amount in stage_work(stage, self._ranges, self._machine.setting.resident).items():
                each = 8 * amount if work.engine is Engine.COPY else amount  # in bits, or in FLOPs
                totals[work.engine] += int(each * math.prod(map(count, work.indices)))
            cycles = model.steps(allocation.widths[stage], count), allocation.work_cycles(stage, count)
            self._efforts[counts] = Effort(*cycles, totals[Engine.MATRIX] + totals[Engine.VECTOR], totals[Engine.COPY])
        return self._efforts[counts]

    def move(self, here: Point, effort: Effort, tally: Tally) -> Spent:
        """What a copy or a link stage does off the chip."""
        return self._transfer(here, effort, tally) if self._transfers else self._send(here, effort, tally)

    def _transfer(self, here: Point, effort: Effort, tally: Tally) -> Spent:
        machine, requests, burst_bytes = self._machine, [], self._machine.setting.chip.dram.burst_bytes
        for statement, place in self._transfers:
            where = touched(place, machine.setting.bases[place.tensor], here, burst_bytes)
            is_write, is_sparse = isinstance(statement, Store), not isinstance(where, Block)
            directions = (False, True) if isinstance(statement, Combine) and statement.op != "replace" else (is_write,)
            requests += [(batch, each, is_sparse) for batch in machine.memory.batches(where) for each in directions]
        # Many addresses of a gather can fall in one burst, which then moves once.
        moved_bytes = sum(batch.bursts for batch, _, _ in requests) * burst_bytes
        tally["dram_bits",] += min(effort.dram_bits, 8 * moved_bytes)
        return machine.serve(requests, effort.work_cycles, tally)

    def _send(self, here: Point, effort: Effort, tally: Tally) -> Spent:
        """A tile is some share of its collective. That share of the bytes leaves, and that of the result comes in."""
        machine, clock, start = self._machine, self._machine.clock, self._machine.clock.now
        leaving, arriving = [], []
        for send in (each for each in self._stage.statements if isinstance(each, Send)):
            tensor = send.tensor
            share = math.prod(map(here.count, send.indices)) / max(positions_in(send.indices), 1)
            leaving.append(clock.process(on_links(send, machine.links.send(share * send.collective.link_bytes), tally)))
            if tensor not in machine.setting.resident:
                size, done = int(share * tensor.size_bytes), self._received_bytes[tensor]
                self._received_bytes[tensor] += size
                batches = machine.memory.batches(Block(machine.setting.bases[tensor] + done, (size,), (1,), 1))
                requests = [(batch, True, False) for batch in batches]
                arriving.append(clock.process(machine.serve(requests, effort.work_cycles, tally)))
        yield clock.all_of(leaving)
        sent = clock.now
        yield clock.all_of(arriving)
        return {Cause.LINKS if sent == clock.now else Cause.DRAM: int(clock.now - start)}

    def restart(self) -> None:
        self._received_bytes.clear()


def on_links(send: Send, wait: Timed, tally: Tally) -> Generator[simpy.Event, Any, None]:
    cycles, hidden_cycles = yield from wait
    tally.update({(send.tensor, "link"): cycles, (send.tensor, "hidden"): hidden_cycles})
