"""Allocates a block's shared memory, starts its warpgroups, and wraps the whole as a JAX function."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.errors import Refusal
from ....ir.schedule import Control, Kernel
from ....ir.types import LARGEST_SIZE, Tensor
from ...evaluator import Array
from .channels import Inbound, Outbound
from .memory import SharedForm, array_shape
from .plan import Plan, Transfer, Unsupported
from .workers import Block, Worker

# A multiprocessor has 512 registers for each thread of a warpgroup. The loader hands most of its third to the others.
_LOADER_REGISTERS, _COMPUTE_REGISTERS = 40, 232


def generate(kernel: Kernel) -> Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]] | Refusal:
    """A function from the tensors in scope to those that the kernel stores."""
    try:
        call = jax.jit(_kernel_call(Plan(kernel)))
        # Mosaic has more limits than `plan.py` knows. Lowering needs no GPU, and finds them while we can still fall back.
        call.trace(*map(_array_type, kernel.reads)).lower(lowering_platforms=("cuda",))
    except Unsupported as refusal:
        return Refusal(str(refusal))
    except (NotImplementedError, ValueError) as failure:
        return Refusal(f"Mosaic GPU cannot lower it ({str(failure).strip().splitlines()[0][:160]})")

    def launch(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        results = call(*(tensors[each].reshape(array_shape(each.shape)) for each in kernel.reads))
        return {each: result.reshape(each.shape) for each, result in zip(kernel.writes, results, strict=True)}

    return launch


def _array_type(tensor: Tensor) -> Any:
    return jax.ShapeDtypeStruct(array_shape(tensor.shape), tensor.dtype.numpy)


def _kernel_call(plan: Plan) -> Any:
    kernel, top = plan.kernel, plan.top
    tensors = (*kernel.reads, *kernel.writes)
    cells = math.prod(each.trips for each in top.ranges) if top.control is Control.PARALLEL else 1
    if cells > LARGEST_SIZE:
        raise Unsupported(f"its grid has {cells:,} cells")
    loads = {each: _shared_form(plan, each) for each in plan.loads.values() if each.is_shared}
    staged = ((each, SharedForm.of(plan, each)) for each in plan.stores.values() if each.is_shared)
    stores = {each: form for each, form in staged if form and form.is_bulk}

    def body(*refs: Any, inbound: Any, outbound: Any) -> None:
        arrays = dict(zip(tensors, refs, strict=True))
        cell = lax.axis_index("cell") if cells > 1 else 0
        if any(controller.bounds for controller in kernel.controllers):
            cell = cells - 1 - cell  # under a mask the last cells tend to be the longest, and those should start first
        block = Block(
            plan,
            cell,
            arrays,
            {each.ref: Inbound(plan, each, loads[each], arrays[each.tensor], *room) for each, room in zip(loads, inbound, strict=True)},
            {each.tensor: Outbound(each, stores[each], arrays[each.tensor], room) for each, room in zip(stores, outbound, strict=True)},
        )
        _start_workers(block)

    return plgpu.kernel(
        body,
        out_type=tuple(map(_array_type, kernel.writes)),
        scratch_types={
            "inbound": [Inbound.allocations(plan, each, form) for each, form in loads.items()],
            "outbound": [form.allocation(plan, each) for each, form in stores.items()],
        },
        grid=(cells,),
        grid_names=("cell",),
        num_threads=plan.workers + plan.has_loader,
        thread_name="warpgroup",
        kernel_name="headrace_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name),
        compiler_params=plgpu.CompilerParams(approx_math=plan.may_approximate),
    )


def _shared_form(plan: Plan, load: Transfer) -> SharedForm:
    if form := SharedForm.of(plan, load):
        return form
    raise Unsupported(f"a tile of '{load.tensor.name}' has no form in shared memory: its rows must be contiguous multiples of 32 bytes")


def _start_workers(block: Block) -> None:
    plan, warpgroup = block.plan, lax.axis_index("warpgroup")
    number = warpgroup if plan.workers > 1 else 0
    if not plan.has_loader:
        Worker(block, number).run()
        return

    def compute() -> None:
        if plan.workers > 1:
            plgpu.set_max_registers(_COMPUTE_REGISTERS, action="increase")
        Worker(block, number).run()

    def load() -> None:
        if plan.workers > 1:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        Worker(block, None).run()

    pl.when(warpgroup < plan.workers)(compute)
    pl.when(warpgroup == plan.workers)(load)
