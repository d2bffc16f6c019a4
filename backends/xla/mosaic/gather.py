"""Loads in which every element has an address of its own. Pallas has none, so this drops down to Mosaic itself."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax._src import config
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from ...evaluator import Array


def gather(array: Any, offsets: Array, layout: Any) -> Array:
    """The elements at these row-major offsets, which must all lie inside the array."""
    if config.pallas_tpu_interpret_mode_context_manager.value is not None:
        return array[...].reshape(-1)[offsets]  # Mosaic's interpreter cannot follow us down

    read_only = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()  # since JAX 0.12

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(read_only, layout),
        return_type=plgpu.ShapeDtypeStruct(offsets.shape, array.dtype, layout=layout),
    )
    def load(_: Any, source: Any, places: Any) -> Any:
        flat = mosaic.memref_reshape(source, (math.prod(array.shape),))
        is_signed = True if jnp.issubdtype(array.dtype, jnp.integer) else None

        def element(place: Any, _: Any) -> Any:
            return memref.load(flat, [arith.index_cast(ir.IndexType.get(), place)])

        return places.foreach(element, create_array=True, is_signed=is_signed)

    return load(array, plgpu.layout_cast(offsets, layout))
