"""Wraps the nests of one launch as a Mosaic kernel, and that as a JAX function."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.errors import Refusal, Remark
from ....ir.program import Launch, SpatialKernel, nests_of
from ....ir.schedule import Kernel
from ....ir.types import LARGEST_SIZE, DType, Tensor
from ...evaluator import Array
from ..refusals import Unsupported, summary_of
from ..targets import HOPPER
from ..tracing import Emitted
from .blocks import laid_out, shared_memory, start_workers
from .cluster import AXIS
from .elements import array_dtype, array_shape
from .grid import Grid
from .plan import Plan


def generate(launch: Launch, lower: bool) -> Emitted | Refusal:
    """Mosaic has more limits than `plan.py` knows. To `lower` needs no GPU, and meets them while we can fall back."""
    if isinstance(launch, SpatialKernel) and HOPPER.room_for and (refusal := HOPPER.room_for(launch)):
        return refusal
    nests = nests_of(launch)
    loads = [tensor for nest in nests for tensor in nest.loads]
    updated = {nest.writes[0]: nest.overwrites for nest in nests if nest.overwrites}
    written = [tensor for nest in nests if not nest.overwrites for tensor in nest.writes]
    # It is the real lowering even where the caller will use Mosaic's interpreter, which accepts more.
    with plgpu.force_gpu_interpret_mode(None):
        try:
            plans = list(map(Plan, nests))
            call = jax.jit(functools.partial(_call, launch.name, plans, [*loads, *updated], written))
            if lower:
                types = list(map(_array_type, loads)), list(map(_array_type, updated))
                call.trace(*types).lower(lowering_platforms=("cuda",))
        except Unsupported as refusal:
            return Refusal(str(refusal))
        except Exception as failure:
            return Refusal(f"Mosaic GPU cannot lower it ({summary_of(failure)})")

    def trace(tensors: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
        def passed(array: Array, like: Tensor) -> Array:
            return array.reshape(array_shape(like.shape)).astype(array_dtype(like.dtype))

        operands = [passed(tensors[each], each) for each in loads]
        results = call(operands, [passed(tensors[source], each) for each, source in updated.items()])
        pairs = zip([*written, *updated], results, strict=True)
        return {each: result.reshape(each.shape).astype(each.dtype.numpy) for each, result in pairs}

    costs = dict.fromkeys(text for nest, plan in zip(nests, plans, strict=True) for text in _costs(nest, plan))
    return Emitted("mosaic_gpu", trace, tuple(Remark(f"kernel '{launch.name}' {text}", launch.span) for text in costs))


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
        blank = [lax.empty(each.shape, each.dtype) for each in map(_array_type, written)]
        updated, new = pl.run_state(into)((lax.optimization_barrier(bases), blank))
        return [*new, *lax.optimization_barrier(updated)]

    return list(jax.custom_batching.sequential_vmap(update)(operands, bases) if bases else kernel(*operands))


def _kernel(name: str, plans: list[Plan], given: list[Tensor], written: list[Tensor]) -> Any:
    """Each nest has its own stretch of the blocks. Where there are several, their blocks are all alike."""
    grids, first = list(map(Grid, plans)), plans[0]
    starts = [0, *itertools.accumulate(grid.blocks for grid in grids)]
    warpgroups = first.workers + first.has_loader
    if starts[-1] > LARGEST_SIZE:
        raise Unsupported(f"its grid has {starts[-1]:,} blocks")

    def body(*refs: Any, rooms: list[dict[str, Any]]) -> None:
        arrays, number = dict(zip((*given, *written), refs, strict=True)), lax.axis_index("block")
        for plan, grid, room, start in zip(plans, grids, rooms, starts, strict=False):
            is_ours = len(plans) == 1 or (number >= start) & (number < start + grid.blocks)
            pl.when(is_ours)(
                functools.partial(
                    start_workers, laid_out(plan, grid, number - start if start else number, arrays, **room)
                )
            )

    return plgpu.kernel(
        body,
        out_type=tuple(map(_array_type, written)),
        scratch_types={"rooms": list(map(shared_memory, plans))},
        grid=(starts[-1],),
        grid_names=("block",),
        kernel_name="headrace_" + re.sub(r"[^A-Za-z0-9_]", "_", name),
        compiler_params=plgpu.CompilerParams(
            approx_math=all(plan.shortcuts.may_approximate for plan in plans),
            # Several compute warpgroups reduce only within their warps, and need the room for prepared vectors.
            **({"reduction_scratch_bytes": 16} if first.workers > 1 else {}),
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # we give every layout, so inferring them only takes time
        ),
        **({"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}),
        **({"cluster": (first.sides.blocks,), "cluster_names": (AXIS,)} if first.sides.spread else {}),
    )
