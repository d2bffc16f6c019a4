"""Runs a loop whose products are `async`: the warpgroup goes on while the tensor cores work through them in order.

The states that they add to stay in accumulators throughout. A trip gives their operands' slots back at its end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ......ir.expr import Dot, Ref
from ......ir.schedule import Controller, Engine, Stage, Timing
from .....evaluator import Tile
from ....common.trips import Number, Stretch
from ..workers import Trip, Worker
from . import Carried, Loop


class _Buffers(dict[Ref, Tile]):
    """A product that is under way is waited for when it is first looked up."""

    def __init__(self, known: Mapping[Ref, Tile]) -> None:
        super().__init__(known)
        self.under_way: dict[Ref, Callable[[], Tile]] = {}
        self.requests = 0  # of the tensor cores, in this trip

    def __missing__(self, ref: Ref) -> Tile:
        return self.setdefault(ref, self.under_way.pop(ref)())


class AsyncLoop(Loop):
    def __init__(self, worker: Worker, controller: Controller, outside: Trip) -> None:
        super().__init__(worker, controller, outside)
        timed = controller.timed(Timing.ASYNC) if worker.computes else []
        self._products = {each: found[0] for each in timed if (found := worker.plan.shapes.product_in(each.values[0]))}
        self._sums = {
            ref: dot for each, dot in self._products.items() for ref in each.produces if ref in controller.produces
        }
        self._accumulators: dict[Ref, Any] = {}
        self.states = [each for each in self.states if each.ref not in self._sums]

    def sweep(self, carried: Carried) -> Carried:
        def scope(*accumulators: Any) -> Carried:
            self._accumulators = dict(zip(self._sums, accumulators, strict=True))
            values, counts = Loop.sweep(self, carried)
            return Carried(values | {ref.name: each[...] for ref, each in self._accumulators.items()}, counts)

        swept: Carried = (
            pl.run_scoped(scope, *map(self.here.accumulator, self._sums.values())) if self._sums else scope()
        )
        return swept

    def iteration(self, stretch: Stretch, number: Number, carried: Carried) -> Carried:
        if not self.worker.computes:
            return super().iteration(stretch, number, carried)
        trip = self.trip(stretch, number, carried)
        trip.refs = buffers = _Buffers(trip.refs)
        return self._from(self.controller.stages, trip, buffers)

    def _from(self, stages: Sequence[Stage], trip: Trip, buffers: _Buffers) -> Carried:
        """An accumulator lasts as long as its scope, so the rest of the trip runs inside that."""
        if not stages:
            freed = [ref for each in self.controller.stages for ref in self.worker.plan.barriers.frees[each]]
            operands = {ref for each in self._products for ref in each.consumes}
            self.worker.give_back([ref for ref in freed if ref not in operands], trip)
            plgpu.wgmma_wait(0)
            self.worker.give_back([ref for ref in freed if ref in operands], trip)
            return self.carried(trip, trip.updates)
        stage, rest = stages[0], functools.partial(self._from, stages[1:], trip, buffers)
        if stage.engine is not Engine.VECTOR:  # it may look at its operands only in a branch
            buffers.update({ref: buffers[ref] for ref in stage.consumes if ref in buffers.under_way})
        if stage not in self._products:
            self.worker.work(stage, trip)
            return rest()
        self.worker.acquire(stage, trip)
        (ref,), dot = stage.produces, self._products[stage]
        dims, kind, start = self._starter(ref, dot, trip)

        def started(accumulator: Any) -> Carried:
            with jax.named_scope(stage.name):
                buffers.requests = own = buffers.requests + start(accumulator)

            def finished() -> Tile:
                tile = Tile(dims, plgpu.wgmma_accumulator_load(accumulator, wait_n=buffers.requests - own))
                return tile if ref in self.worker.plan.crossings else self.worker.view(trip).held(ref, tile)

            buffers.under_way |= {} if ref in self._sums else {ref: finished}
            return rest()

        return started(self._accumulators[ref]) if ref in self._sums else pl.run_scoped(started, kind)

    def _starter(self, ref: Ref, dot: Dot, trip: Trip) -> tuple[Any, Any, Callable[[Any], int]]:
        """The dimensions of a product, the type of its accumulator, and what starts it."""
        if crossing := self.worker.plan.crossings.get(ref):
            part = self.worker.part_of(ref, trip)
            return crossing.dims, part.new_accumulator(), part.start
        here = self.worker.view(trip)
        return here.dims(dot.free), here.accumulator(dot), functools.partial(here.start_product, dot)
