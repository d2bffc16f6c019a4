"""Allocates a block's shared memory, starts its warpgroups, and wraps the whole as a JAX function."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.errors import Refusal, Remark
from ....ir.schedule import Control, Kernel
from ....ir.types import LARGEST_SIZE, DType, Tensor
from ...evaluator import Array
from ..executable import Launch
from .channels import Inbound, Outbound
from .memory import SharedForm, array_dtype, array_shape
from .plan import Plan, Transfer, Unsupported
from .workers import Block, Worker

# A multiprocessor has 512 registers for each thread of a warpgroup. The loader hands most of its third to the others.
_LOADER_REGISTERS, _COMPUTE_REGISTERS = 40, 232


def generate(kernel: Kernel) -> Launch | Refusal:
    try:
        call = jax.jit(_kernel_call(Plan(kernel)))
        traced = call.trace(*map(_array_type, kernel.reads))
    except Unsupported as refusal:
        return Refusal(str(refusal))
    try:
        # Mosaic has more limits than `plan.py` knows. Lowering needs no GPU, and meets them while we can still fall back.
        traced.lower(lowering_platforms=("cuda",))
    except Exception as failure:  # it reports them with every kind of exception
        first_line = str(failure).strip().partition("\n")[0]
        return Refusal(f"Mosaic GPU cannot lower it ({textwrap.shorten(first_line, 140) or type(failure).__name__})")

    def launch(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        results = call(*(tensors[each].reshape(array_shape(each.shape)).astype(array_dtype(each.dtype)) for each in kernel.reads))
        return {each: result.reshape(each.shape) for each, result in zip(kernel.writes, results, strict=True)}

    masks = [each.name for each in kernel.reads if each.dtype is DType.BOOL]
    texts = (f"kernel '{kernel.name}' takes one more launch, to turn the bools of '{name}' into bytes" for name in masks)
    return Launch("mosaic_gpu", launch, tuple(Remark(text, kernel.span) for text in texts))


def _array_type(tensor: Tensor) -> Any:
    return jax.ShapeDtypeStruct(array_shape(tensor.shape), array_dtype(tensor.dtype))


def _kernel_call(plan: Plan) -> Any:
    kernel, top = plan.kernel, plan.top
    tensors = (*kernel.reads, *kernel.writes)
    cells = math.prod(each.trips for each in top.ranges) if top.control is Control.PARALLEL else 1
    if cells > LARGEST_SIZE:
        raise Unsupported(f"its grid has {cells:,} cells")
    loads = {each: _shared_form(plan, each) for each in plan.loads.values() if each.is_shared}
    staged = ((each, SharedForm.of(plan, each)) for each in plan.stores.values() if each.is_shared)
    stores = {each: form for each, form in staged if form and form.is_bulk}

    def body(*refs: Any, inbound: Any, outbound: Any, turn: Any) -> None:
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
            turn,
        )
        _start_workers(block)

    return plgpu.kernel(
        body,
        out_type=tuple(map(_array_type, kernel.writes)),
        scratch_types={
            "inbound": [Inbound.allocations(plan, each, form) for each, form in loads.items()],
            "outbound": [form.allocation(plan, each) for each, form in stores.items()],
            "turn": plgpu.Barrier(num_arrivals=2) if any(map(plan.turns, kernel.controllers)) else None,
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
