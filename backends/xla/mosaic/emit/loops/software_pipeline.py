"""Runs a loop that has `early` and `late` products.

        early(0);  wait;  the rest(0)
for t:  early(t);  late(t - 1);  wait for each early one in its turn, among the rest(t);  wait for the late ones
        late(last);  wait

Each copy of a trip's code takes about a second to compile, so there are just these two. Trip 0 takes the last tile,
which alone can be ragged, and the others branch around their masks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ......ir.expr import Dot, Expr, Ref
from ......ir.schedule import Controller, Stage, Timing
from .....evaluator import Array, Tile
from ....common.trips import Number, Stretch, repeat
from ..elements import is_interpreted
from ..workers import Trip, Worker
from . import Carried, Loop


@dataclass(frozen=True)
class _Started:
    trip: Trip
    accumulator: Any
    requests: int  # of this product and those before it


class PipelinedLoop(Loop):
    def __init__(self, worker: Worker, controller: Controller, outside: Trip) -> None:
        super().__init__(worker, controller, outside)
        self._early, self._late = controller.timed(Timing.EARLY), controller.timed(Timing.LATE)
        self._products = {
            each: found
            for each in (*self._early, *self._late)
            if (found := worker.plan.shapes.product_in(each.values[0]))
        }
        self._handed = tuple(ref for ref in controller.handed if ref not in worker.inbound)
        self._interior = next((each for each in self.trips.stretches(split_ragged=False) if each.is_interior), None)
        self._on_time = [each for each in controller.stages if each not in self._late]

    def sweep(self, carried: Carried) -> Carried:
        start, stop = self.trips.start, self.trips.stop
        if not self.worker.computes:

            def load(number: Number, carried: Carried) -> Carried:
                return self.iteration(Stretch(start, stop), jnp.where(number == start, stop, number) - 1, carried)

            return repeat(start, stop, load, carried)
        if isinstance(has_trips := stop > start, bool):
            return self._sweep(carried) if has_trips else carried
        swept: Carried = lax.cond(has_trips, self._sweep, lambda same: same, carried)
        return swept

    def _sweep(self, carried: Carried) -> Carried:
        start, stop = self.trips.start, self.trips.stop
        trip = self.trip(Stretch(start, stop, is_masked=True), stop - 1, carried)
        self.worker.steps(self._on_time, trip, self._handed)
        for stage in self._late:
            self.worker.acquire(stage, trip)
        carried = self._handing_over(trip, {ref: trip.refs[ref] for each in self._late for ref in each.produces})
        carried = repeat(start, stop - 1, self._overlapped, carried)
        last = self._previous(carried)
        for stage in self._late:
            self.worker.execute(stage, last)
            self.worker.release(stage, last)
        return self.carried(last, {ref: last.refs[ref] for ref in self.controller.produces} | last.updates)

    def _overlapped(self, number: Number, carried: Carried) -> Carried:
        trip = self.trip(Stretch(number, number + 1), number, carried)
        if self._interior:
            trip.is_interior = jnp.logical_and(number >= self._interior.start, number < self._interior.stop)
        place, previous = self._on_time.index(self._early[0]), functools.cache(lambda: self._previous(carried))
        self.worker.steps(self._on_time[:place], trip, self._handed)
        self.worker.acquire(self._early[0], trip)
        started: dict[Stage, _Started] = {}

        def start(stages: Sequence[Stage], requests: int) -> Carried:
            """An accumulator lasts as long as its scope, so the rest of the trip runs inside them all."""

            def scope(accumulator: Any) -> Carried:
                its_trip = previous() if stages[0] in self._late else trip
                total = requests + self._start(stages[0], its_trip, accumulator)
                started[stages[0]] = _Started(its_trip, accumulator, total)
                return start(stages[1:], total) if stages[1:] else self._rest(self._on_time[place:], trip, started)

            result: Carried = pl.run_scoped(scope, self.here.accumulator(self._products[stages[0]][0]))
            return result

        return start([*self._products], 0)

    def _rest(self, stages: Sequence[Stage], trip: Trip, started: dict[Stage, _Started]) -> Carried:
        for stage in stages:
            if stage in started:
                trip.refs[stage.produces[0]] = self._finish(stage, started)
            else:
                self.worker.steps([stage], trip, self._handed)
        _pin(trip.refs, self._handed)
        _pin(trip.updates, tuple(trip.updates))
        # Waiting for the next late tiles is a branch, which keeps the assembler from finishing these products early.
        for stage in self._late:
            self.worker.acquire(stage, trip)
        return self._handing_over(trip, {stage.produces[0]: self._finish(stage, started) for stage in self._late})

    def _start(self, stage: Stage, trip: Trip, accumulator: Any) -> int:
        dot, addend = self._products[stage]
        with jax.named_scope(stage.name):
            if addend and not is_interpreted():
                accumulator[...] = self._addend(addend, dot, trip)
            return self.worker.view(trip).start_product(dot, accumulator)

    def _finish(self, stage: Stage, started: dict[Stage, _Started]) -> Tile:
        """The tensor cores serve requests in order, so this waits until only later ones are unfinished."""
        (dot, addend), own = self._products[stage], started[stage]
        total = plgpu.wgmma_accumulator_load(own.accumulator, wait_n=started[self._late[-1]].requests - own.requests)
        if addend and is_interpreted():  # Mosaic's interpreter cannot store into an accumulator
            total += self._addend(addend, dot, own.trip)
        self.worker.release(stage, own.trip)
        return self.here.held(stage.produces[0], Tile(self.here.dims(dot.free), total))

    def _addend(self, addend: Expr, dot: Dot, trip: Trip) -> Array:
        here = self.worker.view(trip)
        return here.spread(here.compute([addend])[0], here.dims(dot.free))

    def _handing_over(self, trip: Trip, states: dict[Ref, Tile]) -> Carried:
        """An operand is rounded only now, into the registers that the last trip's product has just finished reading."""
        here, dots = self.worker.view(trip), (self._products[each][0] for each in self._late)
        depths = {arg: here.dims(dot.over) for dot in dots for arg in dot.args}
        tiles = {
            ref: here.as_operand(ref, *depths[ref]) if ref in depths else here.held(ref, here.widen(trip.refs[ref]))
            for ref in self._handed
        }
        return self.carried(trip, tiles | trip.updates | states)

    def _previous(self, carried: Carried) -> Trip:
        """What is left of the last trip for its late products, which need none of its positions."""
        trip = Trip(self.controller, self.outside.windows, self.outside.refs | self.tiles(carried), carried.counts)
        trip.counts = trip.counts_after(self.worker.inbound, trips=-1)
        shared = {each.ref: self.worker.inbound.get(each.ref) for each in self.controller.buffers}
        trip.refs |= {ref: channel.tile(trip.counts[ref.name]) for ref, channel in shared.items() if channel}
        return trip


def _pin(tiles: dict[Ref, Tile], refs: tuple[Ref, ...]) -> None:
    """Keeps the compilers below us from putting the work on these tiles off until after the next wait."""
    refs = tuple(ref for ref in refs if tiles[ref].dims)
    arrays = lax.optimization_barrier([tiles[ref].array for ref in refs]) if refs else []
    tiles.update({ref: Tile(tiles[ref].dims, array) for ref, array in zip(refs, arrays, strict=True)})
