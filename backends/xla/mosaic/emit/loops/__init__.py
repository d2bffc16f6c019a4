"""One worker's way through the iterations of a controller, and what it carries from each to the next."""

from __future__ import annotations

import functools
from typing import NamedTuple

from jax.experimental import pallas as pl

from ......ir.expr import Ref
from ......ir.schedule import Controller
from .....evaluator import Array, Tile
from ....common.trips import Number, Stretch, Trips, repeat
from ..layouts import tile_windows
from ..registers import Registers
from ..workers import Trip, Worker


class Carried(NamedTuple):
    values: dict[str, Array]  # in registers, by the name of their buffer
    counts: dict[str, Array]


class Loop:
    def __init__(self, worker: Worker, controller: Controller, outside: Trip) -> None:
        self.worker = worker
        self.controller = controller
        self.outside = outside
        self.here = worker.view(outside)
        self.trips = Trips(controller, Registers(worker.plan, outside.windows, outside.refs), worker.look_up)
        self.states = [each for each in controller.states if worker.computes]

    def run(self) -> None:
        """Adds the final states to the trip outside, and advances its counts."""
        here, stages = self.here, self.controller.stages
        initial = {
            each.ref.name: here.held(each.ref, *here.evaluate([each.initial])).array
            for each in self.states
            if each.initial
        }
        filled = [ref.name for stage in stages for ref in stage.produces if ref in self.worker.counted]
        final = self.sweep(Carried(initial, {name: self.outside.counts[name] for name in filled}))
        self.outside.counts.update(final.counts)
        self.outside.refs.update(self.tiles(final))

    def sweep(self, carried: Carried) -> Carried:
        for stretch in self.trips.stretches(split_ragged=True):
            carried = repeat(stretch.start, stretch.stop, functools.partial(self.iteration, stretch), carried)
        return carried

    def iteration(self, stretch: Stretch, number: Number, carried: Carried) -> Carried:
        ranges = self.controller.ranges
        if self.controller.stores and any(map(self.worker.plan.shapes.slides, ranges)):
            self.worker.finish_stores(number > 0 if len(ranges) > 1 else number == ranges[0].trips - 1)
        trip = self.trip(stretch, number, carried)
        if self.worker.plan.prefetched_in(self.controller):
            following = self.trip(stretch, number + 1, carried)
            pl.when(number + 1 < ranges[0].trips)(functools.partial(self.worker.prefetch, following))
        self.worker.steps(self.controller.body, trip)
        return self.carried(trip, trip.updates)

    def trip(self, stretch: Stretch, number: Number, carried: Carried) -> Trip:
        shapes, may_be_ragged = self.worker.plan.shapes, stretch.is_masked or not self.controller.states
        windows = self.outside.windows | tile_windows(shapes, self.trips.tile_numbers(number), may_be_ragged)
        refs = self.outside.refs | self.tiles(carried)
        return Trip(self.controller, windows, refs, dict(carried.counts), stretch.is_interior)

    def tiles(self, carried: Carried) -> dict[Ref, Tile]:
        refs = (each.ref for each in (*self.controller.states, *self.controller.buffers))
        values = carried.values
        return {ref: Tile(self.here.dims(ref.indices), values[ref.name]) for ref in refs if ref.name in values}

    def carried(self, trip: Trip, tiles: dict[Ref, Tile]) -> Carried:
        values = {ref.name: self.here.laid_out(tile.array, tile.dims) for ref, tile in tiles.items()}
        return Carried(values, trip.counts_after(self.worker.counted))
