"""Allocates a block's shared memory, starts its warpgroups, and wraps the whole as a JAX function."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.errors import Refusal, Remark
from ....ir.schedule import Kernel
from ....ir.types import LARGEST_SIZE, DType, Tensor
from ...evaluator import Array
from ..executable import Launch
from .channels import Inbound, Outbound
from .grid import block_count
from .memory import array_dtype, array_shape
from .padding import padded
from .plan import Plan
from .shared import load_forms, store_forms
from .transfers import Unsupported
from .workers import Block, Worker

# A multiprocessor has 512 registers for each thread of a warpgroup. The loader hands most of its third to the others.
_LOADER_REGISTERS, _COMPUTE_REGISTERS = 40, 232


def generate(kernel: Kernel) -> Launch | Refusal:
    # Mosaic has more limits than `plan.py` knows. Lowering needs no GPU, and meets them while we can still fall back.
    # It is the real lowering even where the caller will use Mosaic's interpreter, which accepts more.
    with plgpu.force_gpu_interpret_mode(None):
        try:
            longer = padded(kernel)
            call = jax.jit(_kernel_call(Plan(longer.kernel, longer.lengths)))
            traced = call.trace(*map(_array_type, longer.kernel.reads))
        except Unsupported as refusal:
            return Refusal(str(refusal))
        try:
            traced.lower(lowering_platforms=("cuda",))
        except Exception as failure:  # it reports its limits with every kind of exception
            summary = textwrap.shorten(str(failure).strip().partition("\n")[0], 140) or type(failure).__name__
            return Refusal(f"Mosaic GPU cannot lower it ({summary})")

    def operand(array: Array, tensor: Tensor) -> Array:
        if array.shape != tensor.shape:
            array = jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, tensor.shape, strict=True)])
        return array.reshape(array_shape(tensor.shape)).astype(array_dtype(tensor.dtype))

    def launch(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        results = call(*(operand(tensors[each], longer.tensors[each]) for each in kernel.reads))
        return {
            each: result.reshape(longer.tensors[each].shape)[tuple(map(slice, each.shape))]
            for each, result in zip(kernel.writes, results, strict=True)
        }

    chores = [f"turn the bools of '{each.name}' into bytes" for each in kernel.reads if each.dtype is DType.BOOL]
    chores += [f"pad '{old.name}' to {new.shape}" for old, new in longer.tensors.items() if old != new]
    texts = (f"kernel '{kernel.name}' takes one more launch, to {chore}" for chore in chores)
    return Launch("mosaic_gpu", launch, tuple(Remark(text, kernel.span) for text in texts))


def _array_type(tensor: Tensor) -> Any:
    return jax.ShapeDtypeStruct(array_shape(tensor.shape), array_dtype(tensor.dtype))


def _kernel_call(plan: Plan) -> Any:
    kernel, blocks = plan.kernel, block_count(plan.top)
    if blocks > LARGEST_SIZE:
        raise Unsupported(f"its grid has {blocks:,} blocks")
    loads, stores = load_forms(plan), store_forms(plan)

    def body(*refs: Any, inbound: Any, outbound: Any, meeting: Any) -> None:
        arrays = dict(zip((*kernel.reads, *kernel.writes), refs, strict=True))
        number = lax.axis_index("block")
        if any(controller.bounds for controller in kernel.controllers):
            number = blocks - 1 - number  # under a mask the last blocks tend to be the longest, so they start first
        ins = [Inbound(form, arrays[form.transfer.tensor], *room) for form, room in zip(loads, inbound, strict=True)]
        outs = [Outbound(form, arrays[form.transfer.tensor], room) for form, room in zip(stores, outbound, strict=True)]
        by_ref, by_tensor = (
            {each.transfer.ref: each for each in ins},
            {each.form.transfer.tensor: each for each in outs},
        )
        _start_workers(Block(plan, number, arrays, by_ref, by_tensor, meeting))

    return plgpu.kernel(
        body,
        out_type=tuple(map(_array_type, kernel.writes)),
        scratch_types={
            "inbound": [Inbound.allocations(form, plan.workers) for form in loads],
            "outbound": [form.allocation for form in stores],
            "meeting": plgpu.Barrier(num_arrivals=plan.workers) if plan.workers > 1 else None,
        },
        grid=(blocks,),
        grid_names=("block",),
        num_threads=plan.workers + plan.has_loader,
        thread_name="warpgroup",
        kernel_name="headrace_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name),
        compiler_params=plgpu.CompilerParams(approx_math=plan.may_approximate),
    )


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
