"""Allocates a thread block's shared memory, and starts its warpgroups."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Ref
from ....ir.types import Tensor
from ...evaluator import Array
from .channels import Inbound, Outbound
from .cluster import Cluster
from .grid import Grid
from .plan import Plan
from .workers import Block, Worker

# A multiprocessor has 512 registers for each thread of a warpgroup. The loader hands most of its share to the others.
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # by the number of compute warpgroups: the loader's, and each of theirs


def shared_memory(plan: Plan) -> dict[str, Any]:
    """What to allocate, by the parameters of `laid_out`."""
    forms = plan.forms
    return {
        "inbound": {
            ref.name: Inbound.allocations(forms[ref], plan.loads[ref].slots, plan.workers) for ref in plan.inbound
        },
        "outbound": {tensor.name: form.allocation(plan.workers) for tensor, form in plan.outbound.items()},
        "prepared": {ref.name: _room_to_prepare(ref, plan) for ref in plan.prepared},
        "meeting": plgpu.Barrier(num_arrivals=plan.workers) if plan.workers > 1 else None,
        "cluster": Cluster.allocations() if plan.sides.spread else None,
    }


def laid_out(
    plan: Plan,
    grid: Grid,
    number: Array,
    arrays: Mapping[Tensor, Any],
    *,
    inbound: Any,
    outbound: Any,
    prepared: Any,
    meeting: Any,
    cluster: Any,
) -> Block:
    ins = {
        ref: Inbound(plan.loads[ref], plan.forms[ref], arrays[plan.loads[ref].tensor], *inbound[ref.name])
        for ref in plan.inbound
    }
    outs = {
        tensor: Outbound(plan.stores[tensor], form, arrays[tensor], outbound[tensor.name])
        for tensor, form in plan.outbound.items()
    }
    rooms = {ref: prepared[ref.name][0] for ref in plan.prepared}
    peers = Cluster(plan.sides.blocks, cluster) if cluster else None
    return Block(plan, grid, number, arrays, ins, outs, rooms, meeting, peers)


def _room_to_prepare(ref: Ref, plan: Plan) -> Any:
    if ref in plan.forms:
        return plan.forms[ref].allocation(1)
    return (plgpu.SMEM((plan.sides.extents[plan.prepared[ref].dims[0]],), ref.stored.numpy),)


def start_workers(block: Block) -> None:
    plan = block.plan
    number = lax.axis_index("warpgroup") if plan.workers > 1 else 0
    if not plan.has_loader:
        with block.cluster.meeting() if block.cluster else contextlib.nullcontext():
            Worker(block, number).run()
        return

    def compute() -> None:
        if plan.workers > 1:
            plgpu.set_max_registers(_REGISTERS[plan.workers][1], action="increase")
        Worker(block, number).run()

    def load() -> None:
        if plan.workers > 1:
            plgpu.set_max_registers(_REGISTERS[plan.workers][0], action="decrease")
        Worker(block, None).run()

    pl.when(lax.axis_index("warpgroup") < plan.workers)(compute)
    pl.when(lax.axis_index("warpgroup") == plan.workers)(load)
