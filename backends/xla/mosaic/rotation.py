"""Overlaps a loop's tensor-core stages with its vector stages, within one warpgroup.

before:  for t:   head(t);  wait;  vector(t);  tail(t);  wait
after:   head(0);  wait;  vector(0)
         for t:   head(t);  tail(t - 1);  wait for the head;  vector(t);  wait for the tail
         tail(last);  wait
The head and the tail are products. Legal when the tail comes last, and only adds to a state that no other stage reads.

Each copy of a trip's code takes about a second to compile, so there are just these two. Trip 0 takes the last tile,
which alone can be ragged, and the others branch around their masks.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Apply, Const, Dot, Expr, Ref
from ....ir.schedule import Assign, Control, Controller, Engine, Stage, Update
from ....ir.walk import postorder
from ...evaluator import Array, Tile
from ..trips import Number, Stretch, repeat
from .elements import is_interpreted
from .loops import Carried, Loop, Trip
from .plan import Plan
from .registers import product_in
from .sides import THREADS

if TYPE_CHECKING:
    from .workers import Worker

_MOST_TILE_BYTES_IN_A_THREAD = 4 * 200  # of 255 registers


@dataclass(frozen=True)
class _Product:
    stage: Stage
    target: Ref
    dot: Dot
    addend: Expr | None


@dataclass(frozen=True)
class Rotation:
    head: _Product
    tail: _Product
    handed: tuple[Ref, ...]  # in registers, from one trip's vector stages to its tail in the next


def rotation_of(loop: Controller, plan: Plan) -> Rotation | None:
    stages = [child for child in loop.body if isinstance(child, Stage)]
    matrix = [stage for stage in stages if stage.engine is Engine.MATRIX]
    is_flat = len(loop.ranges) == 1 and len(stages) == len(loop.body)
    if loop.control is not Control.METAPIPE or not is_flat or len(matrix) < 2 or loop.stores:
        return None
    head, tail = _product(matrix[0], Assign, plan), _product(stages[-1], Update, plan)
    if not head or not tail or head.addend or any(tail.target in stage.consumes for stage in stages[:-1]):
        return None
    if not all(isinstance(node, Apply | Const | Ref) for node in postorder([tail.addend] if tail.addend else [])):
        return None

    # Two trips' tiles are held at once, so the loader must be able to run ahead.
    shared = [each for each in loop.buffers if each.ref in plan.forms]
    if not all(each.ref in plan.inbound and plan.loads[each.ref].is_early and each.slots > 1 for each in shared):
        return None
    handed = tuple(each.ref for each in loop.buffers if each.ref in tail.stage.consumes and each not in shared)
    held = (head.target, *handed, *loop.produces)
    tile_bytes = sum(
        ref.stored.size_bytes * math.prod(map(plan.sides.extents.__getitem__, ref.indices)) for ref in held
    )
    is_roomy = tile_bytes <= _MOST_TILE_BYTES_IN_A_THREAD * THREADS * plan.workers
    reads_other_states = any(ref in loop.produces and ref is not tail.target for ref in tail.stage.consumes)
    return Rotation(head, tail, handed) if is_roomy and not reads_other_states else None


def _product(stage: Stage, kind: type[Assign | Update], plan: Plan) -> _Product | None:
    first = stage.statements[0]
    if len(stage.statements) > 1 or not isinstance(first, Assign | Update) or not isinstance(first, kind):
        return None
    found = product_in(first.value, plan.sides)
    return _Product(stage, first.target, *found) if found else None


class RotatedLoop(Loop):
    def __init__(self, worker: Worker, controller: Controller, outside: Trip, rotation: Rotation) -> None:
        super().__init__(worker, controller, outside)
        self._head, self._tail, self._handed = rotation.head, rotation.tail, rotation.handed
        self._interior = next((each for each in self.trips.stretches(split_ragged=False) if each.is_interior), None)
        place = controller.body.index(self._head.stage)
        self._before, self._after = controller.body[:place], controller.body[place + 1 : -1]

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
        self.worker.steps(self.controller.body[:-1], trip, self._handed)
        self.worker.acquire(self._tail.stage, trip)
        carried = self._handing_over(trip, trip.refs[self._tail.target])
        carried = repeat(start, stop - 1, self._rotated, carried)
        last = self._previous(carried)
        self.worker.execute(self._tail.stage, last)
        self.worker.release(self._tail.stage, last)
        return self.carried(last, {ref: last.refs[ref] for ref in self.controller.produces} | last.updates)

    def _rotated(self, number: Number, carried: Carried) -> Carried:
        worker, head, tail = self.worker, self._head, self._tail
        trip = self.trip(Stretch(number, number + 1), number, carried)
        if self._interior:
            trip.is_interior = jnp.logical_and(number >= self._interior.start, number < self._interior.stop)
        worker.steps(self._before, trip, self._handed)
        worker.acquire(head.stage, trip)

        def with_head(head_sum: Any) -> Carried:
            self._start(head, trip, head_sum)
            rest: Carried = pl.run_scoped(functools.partial(with_tail, head_sum), self.here.accumulator(tail.dot))
            return rest

        def with_tail(head_sum: Any, tail_sum: Any) -> Carried:
            previous = self._previous(carried)
            requests = self._start(tail, previous, tail_sum)
            trip.refs[head.target] = self._finish(head, trip, head_sum, unfinished=requests)
            worker.steps(self._after, trip, self._handed)
            _pin(trip.refs, self._handed)
            _pin(trip.updates, tuple(trip.updates))
            # Waiting for the next tail's tiles is a branch, which keeps the assembler from finishing this one early.
            worker.acquire(tail.stage, trip)
            return self._handing_over(trip, self._finish(tail, previous, tail_sum, unfinished=0))

        result: Carried = pl.run_scoped(with_head, self.here.accumulator(head.dot))
        return result

    def _start(self, product: _Product, trip: Trip, accumulator: Any) -> int:
        with jax.named_scope(product.stage.name):
            if product.addend and not is_interpreted():
                accumulator[...] = self._addend(product.addend, product, trip)
            return self.worker.view(trip).start_product(product.dot, accumulator)

    def _finish(self, product: _Product, trip: Trip, accumulator: Any, unfinished: int) -> Tile:
        """The tensor cores serve requests in order, so this waits until only later ones are `unfinished`."""
        total = plgpu.wgmma_accumulator_load(accumulator, wait_n=unfinished)
        if product.addend and is_interpreted():  # Mosaic's interpreter cannot store into an accumulator
            total += self._addend(product.addend, product, trip)
        self.worker.release(product.stage, trip)
        return self.here.held(product.target, Tile(self.here.dims(product.dot.free), total))

    def _addend(self, addend: Expr, product: _Product, trip: Trip) -> Array:
        here = self.worker.view(trip)
        return here.spread(here.compute([addend])[0], here.dims(product.dot.free))

    def _handing_over(self, trip: Trip, state: Tile) -> Carried:
        """The tail's operand is rounded only now, into the registers that the last tail has just finished reading."""
        here, dot = self.worker.view(trip), self._tail.dot
        tiles = {
            ref: here.as_operand(ref, *here.dims(dot.over))
            if ref in dot.args
            else here.held(ref, here.widen(trip.refs[ref]))
            for ref in self._handed
        }
        return self.carried(trip, tiles | trip.updates | {self._tail.target: state})

    def _previous(self, carried: Carried) -> Trip:
        """What is left of the last trip for its tail, which needs none of its positions."""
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
