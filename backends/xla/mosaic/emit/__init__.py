"""Wraps the nests of one launch as a Mosaic kernel, and that as a JAX function."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.decisions import on_kernel
from .....ir.errors import Refusal
from .....ir.program import Launch, nests_of
from .....ir.types import Tensor
from ....evaluator import Array
from ...common.quantised import codes_in, with_codes
from ...refusals import compiler_refusal
from ...targets import CODED
from ...tracing import Emitted
from ..plan import Plan
from .ampere.capability import with_oldest_instructions
from .batching import mappable
from .blocks import laid_out, shared_memory, start_workers
from .cluster import AXIS
from .convergence import mark_collectives
from .elements import array_dtype, array_shape


def generate(launch: Launch, plans: list[Plan], try_out: bool) -> Emitted | Refusal:
    """To `try_out` the kernel meets any limit that only the device's compiler knows, while we can still fall back."""
    nests = nests_of(launch)
    loads = [tensor for nest in nests for tensor in nest.loads]
    updated = {tensor: base for nest in nests for tensor, base in nest.in_place.items()}
    written = [tensor for nest in nests for tensor in nest.writes if tensor not in updated]
    # Unless it is inlined, XLA aborts where the interpreter runs a kernel that has no operands.
    call = jax.jit(functools.partial(_call, launch.name, plans, [*loads, *updated], written), inline=True)
    types = _array_types(loads, plans), _array_types(updated, plans)
    # It is the real lowering even where the caller will use Mosaic's interpreter, which accepts more.
    with plgpu.force_gpu_interpret_mode(None):
        if try_out and (refusal := compiler_refusal(call.trace(*types), "cuda", plans[0].shapes.target.name)):
            return refusal

    def trace(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        def passed(source: Tensor, like: Any) -> Array:
            array = tensors[source].reshape(like.shape)
            return codes_in(array) if source.dtype in CODED and array.dtype != like.dtype else array.astype(like.dtype)

        def taken(tensor: Tensor, result: Array) -> Array:
            is_coded = tensor.dtype in CODED and result.dtype != tensor.dtype.numpy
            return (with_codes if is_coded else jnp.astype)(result.reshape(tensor.shape), tensor.dtype.numpy)

        results = call(list(map(passed, loads, types[0])), list(map(passed, updated.values(), types[1])))
        pairs = zip([*written, *updated], results, strict=True)
        return {each: taken(each, result) for each, result in pairs}

    departures = dict.fromkeys(each for plan in plans for each in plan.departures())
    remarks = tuple(on_kernel(launch.name, *each, launch.span) for each in departures)
    return Emitted("mosaic_gpu", trace, remarks, sum(plan.shares.blocks * plan.shapes.blocks for plan in plans))


def _array_types(tensors: Iterable[Tensor], plans: list[Plan]) -> list[Any]:
    converted = {each for plan in plans for each in plan.converted}
    return [
        jax.ShapeDtypeStruct(
            array_shape(each.shape), array_dtype(each.dtype) if each in converted else each.dtype.numpy
        )
        for each in tensors
    ]


def _call(
    name: str, plans: list[Plan], given: list[Tensor], written: list[Tensor], operands: list[Array], bases: list[Array]
) -> list[Array]:
    """The new arrays, and then the `bases`, updated. The kernel gets references to those, so XLA need not copy them."""
    kernel = _kernel(name, plans, given, written)

    def update(operands: list[Array], bases: list[Array]) -> list[Array]:
        def into(references: Any) -> None:
            for target, array in zip(references[1], kernel(*operands, *references[0]), strict=True):
                target[...] = array

        # Under `vmap` a base is a slice. Without barriers, XLA would pass its address and lose the update.
        blank = [lax.empty(each.shape, each.dtype) for each in _array_types(written, plans)]
        updated, new = pl.run_state(into)((lax.optimization_barrier(bases), blank))
        return [*new, *lax.optimization_barrier(updated)]

    return list(jax.custom_batching.sequential_vmap(update)(operands, bases) if bases else mappable(kernel)(*operands))


def _kernel(name: str, plans: list[Plan], given: list[Tensor], written: list[Tensor]) -> Any:
    """Each nest has its own stretch of the blocks. Where there are several, their blocks are all alike."""
    first, starts = plans[0], [0, *itertools.accumulate(plan.shares.blocks for plan in plans)]
    warpgroups = first.workers + first.has_loader

    def body(*refs: Any, rooms: list[dict[str, Any]]) -> None:
        arrays, number = dict(zip((*given, *written), refs, strict=True)), lax.axis_index("block")
        for plan, room, (start, stop) in zip(plans, rooms, itertools.pairwise(starts), strict=True):
            is_ours = len(plans) == 1 or (number >= start) & (number < stop)
            block = laid_out(plan, number - start if start else number, arrays, room)
            pl.when(is_ours)(functools.partial(start_workers, block))
        mark_collectives()

    kernel = plgpu.kernel(
        body,
        out_type=tuple(_array_types(written, plans)),
        scratch_types={"rooms": list(map(shared_memory, plans))},
        grid=(starts[-1],),
        grid_names=("block",),
        kernel_name="headrace_" + re.sub(r"[^A-Za-z0-9_]", "_", name),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            # Several compute warpgroups reduce only within their warps, and need the room for prepared vectors.
            **({"reduction_scratch_bytes": 16} if first.workers > 1 else {}),
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # we give every layout, so inferring them only takes time
        ),
        **({"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}),
        **({"cluster": (first.shapes.blocks,), "cluster_names": (AXIS,)} if first.shapes.spread else {}),
    )
    return kernel if first.has_free_engines else with_oldest_instructions(kernel)
