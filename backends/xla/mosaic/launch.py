"""Allocates a block's shared memory, starts its warpgroups, and wraps the whole as a JAX function."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.errors import Refusal, Remark
from ....ir.expr import Ref
from ....ir.schedule import Kernel
from ....ir.types import LARGEST_SIZE, DType, Tensor
from ...evaluator import Array
from ..executable import Launch
from ..refusals import Unsupported, summary_of
from .channels import Inbound, Outbound
from .cluster import AXIS, Cluster
from .elements import array_dtype, array_shape
from .grid import Grid
from .plan import Plan
from .workers import Block, Worker

# A multiprocessor has 512 registers for each thread of a warpgroup. The loader hands most of its share to the others.
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # by the number of compute warpgroups: the loader's, and each of theirs


def generate(kernel: Kernel, lower: bool) -> Launch | Refusal:
    """Mosaic has more limits than `plan.py` knows. To `lower` needs no GPU, and meets them while we can fall back."""
    # It is the real lowering even where the caller will use Mosaic's interpreter, which accepts more.
    with plgpu.force_gpu_interpret_mode(None):
        try:
            plan = Plan(kernel)
            call = jax.jit(lambda *arrays: (_update if kernel.overwrites else _kernel_call)(plan, *arrays))
            if lower:
                call.trace(*map(_array_type, kernel.reads)).lower(lowering_platforms=("cuda",))
        except Unsupported as refusal:
            return Refusal(str(refusal))
        except Exception as failure:
            return Refusal(f"Mosaic GPU cannot lower it ({summary_of(failure)})")

    def launch(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        arrays = (
            tensors[each].reshape(array_shape(each.shape)).astype(array_dtype(each.dtype)) for each in kernel.reads
        )
        results = zip(kernel.writes, call(*arrays), strict=True)
        return {each: result.reshape(each.shape).astype(each.dtype.numpy) for each, result in results}

    return Launch(
        "mosaic_gpu",
        launch,
        tuple(Remark(f"kernel '{kernel.name}' {text}", kernel.span) for text in dict.fromkeys(_costs(kernel, plan))),
    )


def _costs(kernel: Kernel, plan: Plan) -> Iterator[str]:
    """Where the generated kernel does more than its schedule shows."""
    for tensor in (*kernel.reads, *kernel.writes):
        if tensor.dtype is DType.BOOL:
            yield f"takes one more launch, to convert '{tensor.name}' between bools and bytes"
    for ref, load in plan.loads.items():
        if load.is_early and load.is_staged and ref not in plan.inbound:
            reason = "moves only rows that are multiples of 16 bytes" if load.is_sliced else "cannot gather"
            yield f"does not load '{load.tensor.name}' ahead: the copy engine {reason}"
    for scheduled, run in zip(kernel.controllers, plan.kernel.controllers, strict=True):
        if scheduled.bounds and not run.bounds:
            yield f"runs every tile of '{run.ranges[0].index}': the loader cannot work out its bounds"


def _array_type(tensor: Tensor) -> Any:
    return jax.ShapeDtypeStruct(array_shape(tensor.shape), array_dtype(tensor.dtype))


def _update(plan: Plan, *arrays: Array) -> Any:
    """The kernel stores into a reference to the last array, which XLA then need not copy."""

    def update(*arrays: Array) -> tuple[Array]:
        def into(target: Any) -> None:
            _kernel_call(plan, *arrays[:-1], target)

        return (pl.run_state(into)(arrays[-1].reshape(array_shape(plan.kernel.writes[0].shape))),)

    return jax.custom_batching.sequential_vmap(update)(*arrays)


def _kernel_call(plan: Plan, *given: Array) -> Any:
    kernel, grid, forms = plan.kernel, Grid(plan), plan.forms
    warpgroups = plan.workers + plan.has_loader
    if grid.blocks > LARGEST_SIZE:
        raise Unsupported(f"its grid has {grid.blocks:,} blocks")

    def body(*refs: Any, inbound: Any, outbound: Any, operands: Any, meeting: Any, cluster: Any) -> None:
        arrays = dict(zip((*kernel.loads, *kernel.writes), refs, strict=True))
        ins = {
            ref: Inbound(plan.loads[ref], forms[ref], arrays[plan.loads[ref].tensor], *inbound[ref.name])
            for ref in plan.inbound
        }
        outs = {
            tensor: Outbound(plan.stores[tensor], form, arrays[tensor], outbound[tensor.name])
            for tensor, form in plan.outbound.items()
        }
        peers = Cluster(plan.sides.blocks, cluster) if cluster else None
        prepared = {ref: operands[ref.name][0] for ref in plan.prepared}
        _start_workers(Block(plan, grid, lax.axis_index("block"), arrays, ins, outs, prepared, meeting, peers))

    return plgpu.kernel(
        body,
        out_type=() if kernel.overwrites else tuple(map(_array_type, kernel.writes)),
        scratch_types={
            "inbound": {
                ref.name: Inbound.allocations(forms[ref], plan.loads[ref].slots, plan.workers) for ref in plan.inbound
            },
            "outbound": {tensor.name: form.allocation(plan.workers) for tensor, form in plan.outbound.items()},
            "operands": {ref.name: _room_to_prepare(ref, plan) for ref in plan.prepared},
            "meeting": plgpu.Barrier(num_arrivals=plan.workers) if plan.workers > 1 else None,
            "cluster": Cluster.allocations() if plan.sides.spread else None,
        },
        grid=(grid.blocks,),
        grid_names=("block",),
        kernel_name="headrace_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name),
        compiler_params=plgpu.CompilerParams(
            approx_math=plan.may_approximate,
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # we give every layout, so inferring them only takes time
        ),
        **({"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}),
        **({"cluster": (plan.sides.blocks,), "cluster_names": (AXIS,)} if plan.sides.spread else {}),
    )(*given)


def _room_to_prepare(ref: Ref, plan: Plan) -> Any:
    if ref in plan.forms:
        return plan.forms[ref].allocation(1)
    return (plgpu.SMEM((plan.sides.extents[plan.prepared[ref].dims[0]],), ref.stored.numpy),)


def _start_workers(block: Block) -> None:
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
