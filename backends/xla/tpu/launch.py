"""Allocates a kernel's memory, and wraps it as a JAX function."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ....ir.analysis.capacity import buffer_bytes
from ....ir.analysis.limits import beyond_limits
from ....ir.decisions import on_kernel
from ....ir.errors import Refusal, Unsupported
from ....ir.expr import Ref
from ....ir.schedule import Controller, Kernel, extents_under
from ....ir.target import Target
from ....ir.types import Tensor
from ...evaluator import Array
from ..devices import device_at_hand
from ..refusals import compiler_refusal
from ..targets import TPU
from ..tpu_generations import tpu_target
from ..tracing import Emitted
from .loops import Core
from .memory import Channel, Scalars, State
from .plan import Plan
from .transfers import Transfer, sides_of

_SPARE_VMEM_BYTES = 24 * 2**20  # for the values inside a stage, beyond as much again as the buffers take
_MOST_VMEM = 5 / 4  # of the target's, which is three quarters of the core's


def generate(kernel: Kernel) -> Emitted | Refusal:
    target = tpu_target(device) if (device := device_at_hand()).platform == "tpu" else TPU
    if refusal := beyond_limits(kernel, target):
        return refusal
    try:
        plan = Plan(kernel)
    except Unsupported as reason:
        return Refusal(str(reason))
    call = jax.jit(lambda *arrays: _kernel_call(plan, target)(*arrays), inline=True)
    # It is the real lowering even where the caller will use the interpreter, which accepts more.
    with pltpu.force_tpu_interpret_mode(None):
        if refusal := compiler_refusal(call.trace(*(plan.forms[each].type for each in plan.loads)), "tpu"):
            return refusal

    # Pallas would batch a kernel by cutting its arrays into blocks, which it cannot do to those left in HBM.
    mappable = jax.custom_batching.sequential_vmap(call) if plan.loads else call

    def launch(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        results = mappable(*(plan.forms[each].packed(tensors[each.tensor]) for each in plan.loads))
        return {each.tensor: plan.forms[each].unpacked(array) for each, array in zip(plan.stores, results, strict=True)}

    reasons = (
        f"'{each.tensor.name}' is held as {form.type.dtype}{list(form.type.shape)}"
        for each, form in plan.forms.items()
        if not form.is_free
    )
    remarks = (on_kernel(kernel.name, "takes one more launch", reason, kernel.span) for reason in reasons)
    return Emitted("pallas_tpu", launch, tuple(remarks))


def _kernel_call(plan: Plan, target: Target) -> Any:
    kernel, states = plan.kernel, _state_allocations(plan)

    def body(*refs: Any) -> None:
        *arrays, rings, rooms = refs
        ends = {
            each: Channel(each, array, *ring) if each.sides else Scalars(each, array)
            for each, array, ring in zip(plan.transfers, arrays, rings, strict=True)
        }
        loads, stores = {each.ref: ends[each] for each in plan.loads}, {each.tensor: ends[each] for each in plan.stores}
        Core(plan, loads, stores, {ref: State(ref, room) for ref, room in zip(states, rooms, strict=True)}).run()

    held_bytes = sum(buffer_bytes(kernel).values())
    return pl.pallas_call(
        body,
        out_shape=[plan.forms[each].type for each in plan.stores],
        grid=(plan.cells,),
        in_specs=list(map(_left_whole, plan.loads)),
        out_specs=list(map(_left_whole, plan.stores)),
        scratch_shapes=[
            [Channel.allocations(each) if each.sides else () for each in plan.transfers],
            [*states.values()],
        ],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel" if plan.has_independent_cells else "arbitrary",),
            vmem_limit_bytes=min(2 * held_bytes + _SPARE_VMEM_BYTES, int(_MOST_VMEM * target.local.capacity_bytes)),
        ),
        name="headrace_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name),
    )


def _left_whole(transfer: Transfer) -> Any:
    """Without a block shape, Pallas does no pipelining of its own: that is for the schedule to decide."""
    return pl.BlockSpec(memory_space=pl.ANY if transfer.sides else pltpu.SMEM)


def _state_allocations(plan: Plan) -> dict[Ref, Any]:
    allocations = {}
    for node, around in plan.kernel.walk():
        for ref in node.produces if isinstance(node, Controller) else ():
            extents = extents_under(around)
            sides = {index: extents.get(index, index.axis.size) for index in sides_of(ref.indices, around)}
            allocations[ref] = State.allocation(ref, plan.register_shape(sides))
    return allocations
