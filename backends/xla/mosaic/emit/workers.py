"""Traces one worker's share of each stage.

All workers run the same loops. The loading warpgroup does only the copies that `metapipeline` gave it, so nothing but
the buffers' slots holds it back: that is the overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.expr import Index, Ref
from .....ir.schedule import Assign, Controller, Engine, Stage, Store
from .....ir.types import DType, Tensor
from ....evaluator import Array, Tile, Window
from ...common.trips import Number
from ..plan import Plan
from ..plan.barriers import Child
from ..plan.padding import MATRIX_ROWS
from . import memory
from .channels import Inbound, Outbound
from .cluster import Cluster
from .crossing import Part
from .elements import packed
from .registers import Registers
from .shared import InShared


@dataclass
class Trip:
    """One iteration of a controller. `counts` has the tiles that have gone through each shared buffer, by its name."""

    controller: Controller
    windows: dict[Index, Window]
    refs: dict[Ref, Tile]
    counts: dict[str, Array]
    is_interior: bool | Array = False
    updates: dict[Ref, Tile] = field(default_factory=dict)

    def counts_after(self, shared: Collection[Ref], trips: int = 1) -> dict[str, Array]:
        own = {each.ref.name for each in self.controller.buffers if each.ref in shared}
        return {name: count + trips if name in own else count for name, count in self.counts.items()}


@dataclass(frozen=True)
class Block:
    """What the warpgroups of one thread block have in common."""

    plan: Plan
    number: Array
    arrays: Mapping[Tensor, Any]
    inbound: Mapping[Ref, Inbound]
    outbound: Mapping[Tensor, Outbound]
    relays: Mapping[Tensor, Any]  # the shared memory of each
    prepared: Mapping[Ref, Any]  # likewise, and of those that are exchanged
    meeting: Any  # the barrier at which the compute warpgroups wait for each other
    cluster: Cluster | None


class Worker:
    """`number` says which compute warpgroup this is, or is None for the loading one."""

    def __init__(
        self, block: Block, number: Number | None, run_loop: Callable[[Worker, Controller, Trip], None]
    ) -> None:
        self.plan = block.plan
        self.inbound = block.inbound
        self.counted = [*block.inbound, *block.plan.exchanged]  # the buffers that have slots
        self.computes = number is not None
        self._block = block
        self._number: Number = 0 if number is None else number
        self._run_loop = run_loop

    def finish(self, counts: Mapping[str, Array]) -> None:
        for ref, channel in self.inbound.items():
            self._as_producer(channel, functools.partial(channel.drain, counts[ref.name]))
        if self._block.outbound and self.computes:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def look_up(self, tensor: Tensor, place: Sequence[Number]) -> Array:
        """One number of a list of tiles, which every thread loads for itself."""
        kept = tuple(each for each, size in zip(place, tensor.shape, strict=True) if size > 1)
        return self._block.arrays[tensor][kept or (0,)]

    def prefetch(self, trip: Trip) -> None:
        """Asks the L2 for the rows of a trip that is still to come."""
        for load in self.plan.prefetched_in(trip.controller):
            memory.prefetch(self._block.arrays[load.tensor], load, self.view(trip))

    def view(self, trip: Trip) -> Registers:
        """An evaluator for this warpgroup's rows."""
        here, shapes = Registers(self.plan, trip.windows, trip.refs, trip.is_interior), self.plan.shapes
        if shapes.rows and self.computes and self.plan.workers > 1:
            here.narrow(shapes.rows, self._number, shapes.extents[shapes.rows] // self.plan.workers)
        if self._block.cluster:
            here.join(self._block.cluster)
        return here

    def steps(self, children: Sequence[Child], trip: Trip, unrounded: Collection[Ref] = ()) -> None:
        for child in children:
            if isinstance(child, Controller):
                self.acquire(child, trip)
                self._run_loop(self, child, trip)
            else:
                self.work(child, trip, unrounded)
            self.release(child, trip)

    def work(self, stage: Stage, trip: Trip, unrounded: Collection[Ref] = ()) -> None:
        with jax.named_scope(stage.name):
            self._fill(stage, trip)
            self.acquire(stage, trip)
            self.execute(stage, trip, unrounded)

    def part_of(self, ref: Ref, trip: Trip) -> Part:
        """This warpgroup's, of a product over the rows."""
        return Part(self.plan, self.plan.crossings[ref], trip.windows, trip.refs, self._number)

    def acquire(self, child: Child, trip: Trip) -> None:
        for ref in self.plan.barriers.waits[child] if self.computes else ():
            self.inbound[ref].wait(trip.counts[ref.name])
            trip.refs[ref] = self.inbound[ref].tile(trip.counts[ref.name])

    def release(self, child: Child, trip: Trip) -> None:
        if self.computes:
            self.give_back(self.plan.barriers.frees[child], trip)

    def give_back(self, refs: Sequence[Ref], trip: Trip) -> None:
        if any(map(self.plan.is_read_by_threads, refs)):
            plgpu.commit_smem()  # orders those reads before the copy engine's next write
        for ref in refs:
            self.inbound[ref].release(trip.counts[ref.name])

    def finish_stores(self, is_overlapping: Array | bool) -> None:
        """Before a tile that slides back over an earlier one is stored, the earlier one's stores must be done."""
        if self.computes and self.plan.workers > 1:
            pl.when(is_overlapping)(self.meet)

    def _fill(self, stage: Stage, trip: Trip) -> None:
        for ref in (ref for ref in stage.produces if ref in self.inbound):
            whole = Registers(self.plan, trip.windows, trip.refs)
            self._as_producer(
                self.inbound[ref], functools.partial(self.inbound[ref].fill, trip.counts[ref.name], whole, self.look_up)
            )

    def execute(self, stage: Stage, trip: Trip, unrounded: Collection[Ref] = ()) -> None:
        """A stage's own work. What it puts in the `unrounded` buffers stays f32 for now."""
        here = self.view(trip)
        statements = [each for each in stage.statements if self.computes and self.plan.is_computed(each)]
        if stage.engine is Engine.COPY:
            for each in statements:
                if isinstance(each, Store) and each.value in self.plan.crossings:
                    part = self.part_of(self.plan.stores[each.tensor].ref, trip)
                    pl.when(part.is_own)(functools.partial(self._store, each, part))
                elif isinstance(each, Store):
                    pl.when(memory.is_in_range(each.place, here))(functools.partial(self._store, each, here))
                else:
                    trip.refs[each.target] = self._load(each.target, here)
        else:
            for each, value in zip(statements, here.compute([each.value for each in statements]), strict=True):
                assert not isinstance(each, Store)
                is_exact = each.target in unrounded and value.dims == here.dims(each.target.indices)
                held = value if is_exact else here.held(each.target, value)
                if each.target.stored.is_narrow and held.dims and each.target in self.plan.vector_operands:
                    # Unless it must really make the narrow tile, the compiler rounds one by one, at an eighth the rate.
                    held = Tile(held.dims, packed(here.laid_out(held.array, held.dims), here.layout(held.dims)))
                (trip.refs if isinstance(each, Assign) else trip.updates)[each.target] = held
        for ref in stage.produces:
            if ref in self.plan.crossings and self.computes:
                trip.refs[ref] = self.part_of(ref, trip).product()
            elif ref in self.plan.addressing:
                self._survey(ref, trip)
            elif ref in self.plan.prepared and self.computes:
                self._prepare(ref, trip)
            elif ref in self.plan.exchanged and self.computes:
                self._exchange(ref, trip)

    def _exchange(self, ref: Ref, trip: Trip) -> None:
        """Each warpgroup writes its own rows. With a second slot, the last meeting has shown that the room is free."""
        here, slots = self.view(trip), self.plan.kernel.buffers[ref].slots
        slot = lax.rem(trip.counts[ref.name], jnp.int32(slots))
        shared = InShared(self.plan.forms[ref], self._block.prepared[ref], slot)
        if slots == 1:
            self.meet()
        here.write(shared, here.as_operand(ref, shared.form.dims[0]), here.offset)
        self._publish()
        trip.refs[ref] = Tile(shared.form.dims, shared)

    def _survey(self, ref: Ref, trip: Trip) -> None:
        here = Registers(self.plan, trip.windows, refs := dict(trip.refs))
        here.replicate()
        self._follow(self.plan.addressing[ref], here, refs)
        trip.refs[ref] = refs[ref]

    def _follow(self, statements: Sequence[Assign], here: Registers, refs: dict[Ref, Tile]) -> None:
        """Runs statements out of their stages, for a layout of their own."""
        for each in statements:
            is_loaded = each.target in self.plan.loads
            value = self._load(each.target, here) if is_loaded else here.compute([each.value])[0]
            refs[each.target] = value if is_loaded else here.held(each.target, value)

    def _prepare(self, ref: Ref, trip: Trip) -> None:
        """The warpgroups take turns at 64 rows of it, once all are done with the last one."""
        preparation, room = self.plan.prepared[ref], self._block.prepared[ref]
        dims, workers = preparation.dims, self.plan.workers
        shares = self.plan.shapes.extents[dims[0]] // MATRIX_ROWS

        def share(turn: Array, _: None) -> None:
            refs = dict(trip.refs)
            here = Registers(self.plan, trip.windows, refs)
            here.narrow(dims[0], turn * workers + self._number, MATRIX_ROWS)
            self._follow(preparation.statements, here, refs)
            if preparation.depths:
                operand = here.as_operand(ref, *preparation.depths)
                here.write(InShared(self.plan.forms[ref], room), operand, here.offset)
            else:
                memory.write(room.at[pl.ds(here.offset, MATRIX_ROWS)], here.laid_out(refs[ref].array, dims))

        self.meet()
        lax.fori_loop(0, lax.div(jnp.int32(shares + workers - 1 - self._number), jnp.int32(workers)), share, None)
        self._publish()
        if preparation.depths:
            trip.refs[ref] = Tile(dims, InShared(self.plan.forms[ref], room))
        else:
            trip.refs[ref] = Tile(dims, plgpu.load(room, layout=self.view(trip).layout(dims), optimized=False))

    def _load(self, ref: Ref, here: Registers) -> Tile:
        load = self.plan.loads[ref]
        return memory.load(self._block.arrays[load.tensor], load, here)

    def _store(self, statement: Store, here: Registers) -> None:
        transfer = self.plan.stores[statement.tensor]
        tile = here.refs[transfer.ref]
        if isinstance(tile.array, InShared) or (transfer.ref.stored is DType.BOOL and tile.array.dtype == jnp.int8):
            tile = here.held(transfer.ref, here.value_of(tile, transfer.ref.stored))
        if statement.tensor in self._block.outbound:
            self._block.outbound[statement.tensor].send(tile, here, self._number)
        elif statement.tensor in self._block.relays:
            room = self._block.relays[statement.tensor].at[self._number]
            memory.relay(self._block.arrays[statement.tensor], transfer, here, tile, room)
        else:
            write = functools.partial(memory.store, self._block.arrays[statement.tensor], transfer, here, tile)
            # What is not divided between the warpgroups, or the blocks of a cluster, is stored by the first of them.
            is_divided = any(index is here.rows or index in self.plan.shapes.spread for index in transfer.dims)
            pl.when(is_divided or (self._block.cluster.rank if self._block.cluster else self._number) == 0)(write)

    def _publish(self) -> None:
        """What the warpgroups have written to shared memory is then there for them all, and for the tensor cores."""
        plgpu.commit_smem()
        self.meet()

    def meet(self) -> None:
        if self.plan.workers > 1:
            plgpu.barrier_arrive(self._block.meeting)
            plgpu.barrier_wait(self._block.meeting)

    def _as_producer(self, channel: Inbound, action: Callable[[], None]) -> None:
        """A load that is not the loading warpgroup's is made by the first compute warpgroup, for all of them."""
        if self.computes != channel.transfer.is_ahead:
            pl.when(self._number == 0)(action)
