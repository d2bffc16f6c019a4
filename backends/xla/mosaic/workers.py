"""Walks the controllers and stages once for each worker, and traces that worker's share.

All workers run the same loops. The loading warpgroup does only the copies that `metapipeline` gave it, so nothing but
the buffers' slots holds it back: that is the overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Index, Ref
from ....ir.schedule import Assign, Control, Controller, Engine, Stage, Store
from ....ir.types import Tensor
from ...evaluator import Array, Tile, Window
from ..trips import Number, Stretch, Trips, repeat, window
from . import memory
from .channels import Inbound, Outbound
from .grid import Share
from .plan import MATRIX_ROWS, Plan
from .registers import InShared, Registers


@dataclass(frozen=True)
class Block:
    """What the warpgroups of one thread block have in common."""

    plan: Plan
    number: Array
    arrays: Mapping[Tensor, Any]
    inbound: Mapping[Ref, Inbound]
    outbound: Mapping[Tensor, Outbound]
    meeting: Any  # the barrier at which two compute warpgroups wait for each other


class _Carried(NamedTuple):
    states: list[Array]
    counts: dict[str, Array]  # the tiles that have gone through each shared buffer, by its name


class Worker:
    """`number` says which compute warpgroup this is, or is None for the loading one."""

    def __init__(self, block: Block, number: Array | int | None) -> None:
        self._block = block
        self._plan = block.plan
        self._number = number

    def run(self) -> None:
        top = self._plan.top
        counts = {ref.name: jnp.int32(0) for ref in self._block.inbound}
        if top.control is Control.PARALLEL:
            share = Share(top, self._block.number)

            def iteration(number: Number, counts: dict[str, Array]) -> dict[str, Array]:
                self._finish_stores(number > 0)
                windows = {each.index: window(each, tile) for each, tile in share.tile_numbers(number).items()}
                self._body(top, windows, {}, counts := dict(counts), interior=False)
                return counts

            counts = repeat(0, share.count, iteration, counts)
        else:
            self._controller(top, {}, {}, counts)
        for ref, channel in self._block.inbound.items():
            self._as_producer(channel, functools.partial(channel.drain, counts[ref.name]))
        if self._block.outbound and self._number is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _view(
        self,
        windows: Mapping[Index, Window],
        refs: dict[Ref, Tile],
        part: Array | int | None = None,
        interior: bool = False,
    ) -> Registers:
        """An evaluator for the whole block's tiles, or for one compute warpgroup's `part` of their rows."""
        rows = self._plan.rows
        lengthened = {
            index: Window(0, index.axis.size, valid_stop=length) for index, length in self._plan.lengths.items()
        }
        windows = {**windows, **lengthened}
        if rows and part is not None and (self._plan.workers > 1 or self._plan.is_padded):
            whole = windows.get(rows) or Window(0, rows.axis.size)
            if self._plan.is_padded:
                own = Window(whole.start, MATRIX_ROWS, whole.valid_start, valid_stop=whole.start + whole.extent)
            else:
                extent = whole.extent // self._plan.workers
                own = Window(whole.start + part * extent, extent, whole.valid_start)
            windows = {**windows, rows: own}
        return Registers(self._plan, windows, refs, interior)

    def _controller(
        self, controller: Controller, windows: Mapping[Index, Window], refs: dict[Ref, Tile], counts: dict[str, Array]
    ) -> None:
        """Adds the controller's final states to `refs`, and advances `counts`."""
        trips = Trips(controller, self._view(windows, refs))
        here = self._view(windows, refs, self._number)
        own = [each for each in controller.states if each.initial and self._number is not None]
        states = {each.ref: here.held(each.ref, *here.evaluate([each.initial])) for each in own if each.initial}
        filled = [ref.name for stage in controller.stages for ref in stage.produces if ref in self._block.inbound]

        def iteration(stretch: Stretch, trip: Number, carried: _Carried) -> _Carried:
            if any(each.is_ragged for each in controller.ranges) and controller.stores:
                self._finish_stores(trip > 0 if len(controller.ranges) > 1 else trip == controller.ranges[0].trips - 1)
            inner = refs | {
                ref: Tile(states[ref].dims, array) for ref, array in zip(states, carried.states, strict=True)
            }
            inner_windows, inner_counts = {**windows, **trips.windows(trip, stretch.is_masked)}, dict(carried.counts)
            updates = self._body(controller, inner_windows, inner, inner_counts, stretch.is_interior)
            return _Carried([here.laid_out(updates[ref], states[ref].dims) for ref in states], inner_counts)

        carried = _Carried([state.array for state in states.values()], {name: counts[name] for name in filled})
        takes_turns = self._number is not None and bool(self._plan.turns(controller))
        if takes_turns:  # the second warpgroup sits out the first turn, and the first one the last
            pl.when(self._number == 1)(self._meet)
        for stretch in trips.stretches(split_ragged=True):
            carried = repeat(stretch.start, stretch.stop, functools.partial(iteration, stretch), carried)
        if takes_turns:
            pl.when(self._number == 0)(self._meet)
        counts.update(carried.counts)
        refs.update({ref: Tile(states[ref].dims, array) for ref, array in zip(states, carried.states, strict=True)})

    def _body(
        self,
        controller: Controller,
        windows: Mapping[Index, Window],
        refs: dict[Ref, Tile],
        counts: dict[str, Array],
        interior: bool,
    ) -> dict[Ref, Array]:
        """One iteration. A shared tile is waited for just before its first reader, and given back after its last."""
        updates: dict[Ref, Array] = {}
        channels = {
            each.ref: self._block.inbound[each.ref] for each in controller.buffers if each.ref in self._block.inbound
        }
        turns = self._plan.turns(controller) if self._number is not None else {}
        readers = {ref: _readers(controller, ref) for ref in channels}
        for child in controller.body:
            if isinstance(child, Stage):
                for ref in (ref for ref in child.produces if ref in channels):
                    view = functools.partial(self._view, windows, refs)
                    with jax.named_scope(child.name):
                        self._as_producer(channels[ref], functools.partial(channels[ref].fill, counts[ref.name], view))
            for ref in channels if self._number is not None else ():
                if child is readers[ref][0]:
                    refs[ref] = channels[ref].take(counts[ref.name], self._number)
            if isinstance(child, Controller):
                self._controller(child, windows, refs, counts)
            else:
                here = self._view(windows, refs, self._number, interior)
                if turns.get(child) is Engine.MATRIX:
                    here.while_multiplying = self._meet
                with jax.named_scope(child.name):
                    self._stage(child, here, refs, updates)
                if turns.get(child) is Engine.VECTOR:
                    self._meet()
            for ref in channels if self._number is not None else ():
                if child is readers[ref][-1]:
                    channels[ref].release(counts[ref.name], was_read_by_threads=ref in self._plan.in_registers)
        counts.update({ref.name: counts[ref.name] + 1 for ref in channels})
        return updates

    def _stage(self, stage: Stage, here: Registers, refs: dict[Ref, Tile], updates: dict[Ref, Array]) -> None:
        statements = list(stage.statements)
        if self._number is None:
            statements = [
                each for each in statements if isinstance(each, Assign) and each.target in self._plan.addressing
            ]
        if stage.engine is not Engine.COPY:
            for each, value in zip(statements, here.compute([each.value for each in statements]), strict=True):
                assert not isinstance(each, Store)
                if isinstance(each, Assign):
                    refs[each.target] = here.held(each.target, value)
                else:
                    updates[each.target] = here.held(each.target, value).array
            return
        for each in statements:
            if isinstance(each, Store):
                self._store(each, here)
            elif each.target not in self._block.inbound:
                load = self._plan.loads[each.target]
                refs[each.target] = memory.load(self._block.arrays[load.tensor], load, here)

    def _meet(self) -> None:
        plgpu.barrier_arrive(self._block.meeting)
        plgpu.barrier_wait(self._block.meeting)

    def _finish_stores(self, is_overlapping: Array | bool) -> None:
        """Before a tile that slides back over an earlier one is stored, the earlier one's stores must be done."""

        def finish() -> None:
            if self._block.outbound:
                plgpu.wait_smem_to_gmem(0)
            if self._plan.workers > 1:
                self._meet()

        if self._number is not None:
            pl.when(is_overlapping)(finish)

    def _store(self, statement: Store, here: Registers) -> None:
        assert self._number is not None
        transfer = self._plan.stores[statement.tensor]
        tile = here.refs[transfer.ref]
        if isinstance(tile.array, InShared):
            tile = here.held(transfer.ref, here.widen(tile))
        if statement.tensor in self._block.outbound:
            self._block.outbound[statement.tensor].send(tile, here, self._number)
        else:
            write = functools.partial(memory.store, self._block.arrays[statement.tensor], transfer, here, tile)
            write() if self._plan.rows in transfer.dims else self._on_first(write)

    def _as_producer(self, channel: Inbound, action: Any) -> None:
        """A load that is not the loading warpgroup's is made by the first compute warpgroup, for all of them."""
        if self._number is None and channel.transfer.is_early:
            action()
        elif self._number is not None and not channel.transfer.is_early:
            self._on_first(action)

    def _on_first(self, action: Any) -> None:
        pl.when(self._number == 0)(action)


def _readers(controller: Controller, ref: Ref) -> list[Stage | Controller]:
    """The children that read a buffer. One that nobody reads is taken and given back where it is filled."""
    reading = [child for child in controller.body if ref in child.consumes]
    return reading or [child for child in controller.body if isinstance(child, Stage) and ref in child.produces]
