"""Warpgroups that make their own loads and stores, and meet wherever a slot changes hands.

        start(0) ... start(n - 2)                                      for buffers of n slots
for t:  wait for t;  meet;  start(t + n - 1);  work on t               it goes into the slot that t - 1 has left
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax.experimental import pallas as pl

from ......ir.analysis.transfers import Transfer
from ......ir.expr import Ref
from ......ir.schedule import Controller, Stage
from .....evaluator import Array, Tile
from ....common.trips import LookUp, Number, Stretch, repeat
from ...plan.barriers import Child
from ...plan.shared import SharedForm
from ..channels import Inbound, Outbound
from ..elements import is_interpreted
from ..loops import Carried, Loop
from ..memory import slab_of
from ..registers import Registers
from ..shared import InShared, allocation
from ..workers import Trip, Worker
from .copies import Copy, close_group, meet_in_block, meet_in_warpgroup, wait_for_loads


class OwnInbound(Inbound):
    @staticmethod
    def allocations(form: SharedForm, slots: int, consumers: int) -> tuple[Any, Any, Any]:
        return allocation(form, slots), None, None

    def start(self, count: Array, here: Registers, look_up: LookUp, number: Number) -> None:
        room, may_overhang = self.tile(count).array, _may_overhang(self.transfer, here)
        for slab, top, region in self._copies(here, look_up):
            Copy(self.array, region, room, slab, top, may_overhang).load(here.plan.workers, number)


class OwnOutbound(Outbound):
    def _pass_on(self, tile: Tile, here: Registers, room: InShared) -> None:
        meet_in_warpgroup()
        here.write(room, tile, offset=0)
        meet_in_warpgroup()
        for slab in range(self.form.slabs):
            region = slab_of(self.transfer, here, self.form, slab)
            Copy(self.array, region, room, slab, 0, _may_overhang(self.transfer, here)).store(
                bool(self.transfer.atomic)
            )


def _may_overhang(transfer: Transfer, here: Registers) -> bool:
    return bool(transfer.address or transfer.shift) or any(map(here.plan.shapes.may_overhang, transfer.dims))


class LoadingWorker(Worker):
    def finish(self, counts: Mapping[str, Array]) -> None:
        """Nothing is left under way."""

    def give_back(self, refs: Sequence[Ref], trip: Trip) -> None:
        """The next meeting does it."""

    def acquire(self, child: Child, trip: Trip) -> None:
        refs = self.plan.barriers.waits[child]
        if set(refs).difference(self.plan.started_ahead(trip.controller)):
            wait_for_loads()
            self.meet()
        trip.refs.update({ref: self.inbound[ref].tile(trip.counts[ref.name]) for ref in refs})

    def start(self, refs: Sequence[Ref], trip: Trip) -> None:
        whole = Registers(self.plan, trip.windows, trip.refs)
        for channel in map(self.inbound.__getitem__, refs):
            assert isinstance(channel, OwnInbound)
            channel.start(trip.counts[channel.transfer.ref.name], whole, self.look_up, self._number)

    def meet(self) -> None:
        super().meet() if is_interpreted() else meet_in_block()

    def _publish(self) -> None:
        self.meet()

    def _fill(self, stage: Stage, trip: Trip) -> None:
        ahead = self.plan.started_ahead(trip.controller)
        if refs := [ref for ref in stage.produces if ref in self.inbound and ref not in ahead]:
            self.meet()
            self.start(refs, trip)


class MultistageLoop(Loop):
    worker: LoadingWorker

    def __init__(self, worker: Worker, controller: Controller, outside: Trip) -> None:
        super().__init__(worker, controller, outside)
        self._refs = worker.plan.started_ahead(controller)
        self._lead = min(worker.plan.loads[ref].slots for ref in self._refs) - 1

    def sweep(self, carried: Carried) -> Carried:
        self.worker.meet()
        repeat(0, self._lead, lambda ahead, _: self._start(self.trips.start, ahead, carried), None)
        return super().sweep(carried)

    def iteration(self, stretch: Stretch, number: Number, carried: Carried) -> Carried:
        wait_for_loads(but_the_last=self._lead - 1)
        self.worker.meet()
        self._start(number, self._lead, carried)
        return super().iteration(stretch, number, carried)

    def _start(self, number: Number, ahead: Number, carried: Carried) -> None:
        """Past the last trip a group is empty, which keeps the count."""

        def start(later: Number) -> None:
            counts = {name: count + ahead for name, count in carried.counts.items()}
            self.worker.start(self._refs, self.trip(Stretch(later, later + 1), later, Carried({}, counts)))

        pl.when(number + ahead < self.trips.stop)(functools.partial(start, number + ahead))
        close_group()
