"""Allocates a thread block's shared memory, and starts its warpgroups."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.expr import Ref
from .....ir.schedule import Control, Controller, Range, Timing
from .....ir.types import Tensor
from ....evaluator import Array
from ...common.trips import Number, Trips
from ...targets import CODED
from ..plan import Plan
from .ampere.workers import LoadingWorker, MultistageLoop, OwnInbound, OwnOutbound
from .channels import Inbound, Outbound
from .cluster import Cluster
from .elements import array_dtype
from .grid import GridWalk
from .layouts import tile_windows
from .loops import Loop
from .loops.asynchronous import AsyncLoop
from .loops.software_pipeline import PipelinedLoop
from .shared import allocation, overlaid, views_of
from .workers import Block, Trip, Worker


def shared_memory(plan: Plan) -> dict[str, Any]:
    forms = plan.forms
    return {
        "inbound": {
            ref.name: _channels(plan)[0].allocations(forms[ref], plan.loads[ref].slots, plan.workers)
            for ref in plan.inbound
        },
        "outbound": {
            lender.name: overlaid([view for _, _, views in users for view in views])
            for lender, users in _outbound_rooms(plan).items()
        },
        "relays": {
            tensor.name: plgpu.SMEM((plan.workers, each.height, each.pitch), array_dtype(tensor.dtype))
            for tensor, each in plan.relays.items()
        },
        "prepared": {ref.name: _room_to_prepare(ref, plan) for ref in plan.prepared},
        "exchanged": {ref.name: allocation(forms[ref], plan.kernel.buffers[ref].slots) for ref in plan.exchanged},
        "meeting": plgpu.Barrier(num_arrivals=plan.workers) if plan.workers > 1 else None,
        "cluster": Cluster.allocations() if plan.shapes.spread else None,
    }


def laid_out(plan: Plan, number: Array, arrays: Mapping[Tensor, Any], room: Mapping[str, Any]) -> Block:
    inbound, outbound = _channels(plan)
    ins = {
        ref: inbound(plan.loads[ref], plan.forms[ref], arrays[plan.loads[ref].tensor], *room["inbound"][ref.name])
        for ref in plan.inbound
    }
    outs = {}
    for lender, users in _outbound_rooms(plan).items():
        made = iter(room["outbound"][lender.name])
        for tensor, stride, views in users:
            own = [*itertools.islice(made, len(views))]
            outs[tensor] = outbound(plan.stores[tensor], plan.outbound[tensor], arrays[tensor], own, stride)
    rooms = {ref: room["prepared"][ref.name][0] for ref in plan.prepared}
    rooms |= {ref: room["exchanged"][ref.name][0] for ref in plan.exchanged}
    peers = Cluster(plan.shapes.blocks, room["cluster"]) if plan.shapes.spread else None
    relays = {tensor: room["relays"][tensor.name] for tensor in plan.relays}
    return Block(plan, number, arrays, ins, outs, relays, rooms, room["meeting"], peers)


def _channels(plan: Plan) -> tuple[type[Inbound], type[Outbound]]:
    return (Inbound, Outbound) if plan.has_free_engines else (OwnInbound, OwnOutbound)


def _outbound_rooms(plan: Plan) -> dict[Tensor, list[tuple[Tensor, int, list[Any]]]]:
    """The results that leave through each one's room: how many of their tiles fill a warpgroup's share, and views."""
    rooms = defaultdict[Tensor, list[tuple[Tensor, int, list[Any]]]](list)
    for tensor, form in plan.outbound.items():
        lender = plan.borrowed.get(tensor, tensor)
        stride = plan.outbound[lender].size_bytes // form.size_bytes
        rooms[lender].append((tensor, stride, views_of(form, plan.workers * stride)))
    return rooms


def _room_to_prepare(ref: Ref, plan: Plan) -> Any:
    if ref in plan.forms:
        return allocation(plan.forms[ref], 1)
    return (
        plgpu.SMEM(
            (plan.shapes.extents[plan.prepared[ref].dims[0]],), (ref.dtype if ref.stored in CODED else ref.stored).numpy
        ),
    )


def start_workers(block: Block) -> None:
    plan = block.plan
    number = lax.axis_index("warpgroup") if plan.workers > 1 else 0
    if not plan.has_loader:
        with block.cluster.meeting() if block.cluster else contextlib.nullcontext():
            _run_worker(block, number)
        return

    def start(is_loader: bool) -> None:
        if plan.registers:
            plgpu.set_max_registers(plan.registers[not is_loader], action="decrease" if is_loader else "increase")
        _run_worker(block, None if is_loader else number)

    pl.when(lax.axis_index("warpgroup") < plan.workers)(functools.partial(start, False))
    pl.when(lax.axis_index("warpgroup") == plan.workers)(functools.partial(start, True))


def _run_worker(block: Block, number: Number | None) -> None:
    plan, top = block.plan, block.plan.kernel.top
    worker = (Worker if plan.has_free_engines else LoadingWorker)(block, number, _run_loop)
    outside = Trip(top, {}, {}, {ref.name: jnp.int32(0) for ref in worker.counted})
    worker.steps(plan.first_loads, outside)
    ahead = functools.partial(_prefetch, worker, outside)
    ahead(block.number)
    worker.steps([stage for stage in plan.hoisted if stage not in plan.first_loads], outside)

    def iteration(tiles: dict[Range, Number], overlaps: Array | bool, counts: dict[str, Array]) -> dict[str, Array]:
        worker.finish_stores(overlaps)
        tiles = Trips(top, worker.view(outside), worker.look_up).in_order(tiles)
        trip = Trip(top, tile_windows(plan.shapes, tiles, may_be_ragged=True), dict(outside.refs), dict(counts))
        worker.steps([child for child in top.body if child not in plan.hoisted], trip)
        return trip.counts_after(worker.counted)

    if top.control is Control.PARALLEL:
        outside.counts = GridWalk(plan.shares).run(block.number, iteration, outside.counts, ahead)
    else:
        _run_loop(worker, top, outside)
    worker.finish(outside.counts)


def _run_loop(worker: Worker, controller: Controller, outside: Trip) -> None:
    kind = PipelinedLoop if controller.timed(Timing.LATE) else AsyncLoop if controller.timed(Timing.ASYNC) else Loop
    (MultistageLoop if worker.plan.started_ahead(controller) else kind)(worker, controller, outside).run()


def _prefetch(worker: Worker, outside: Trip, share: Array) -> None:
    """A share's first tiles. The trip `outside` holds the scalars that their addresses use."""
    plan = worker.plan

    def ask() -> None:
        windows = tile_windows(plan.shapes, GridWalk(plan.shares).first_tiles(share), may_be_ragged=True)
        worker.prefetch(Trip(outside.controller, windows, dict(outside.refs), {}))

    if plan.prefetched_in(outside.controller):
        pl.when(share < plan.shares.count)(ask)
