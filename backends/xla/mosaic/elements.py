"""Loads and stores in which every element has an address of its own.

Pallas has none, so these drop down to Mosaic itself. Its interpreter cannot follow there, and is given the plain form.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src import config
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from ....ir.types import DType
from ...evaluator import Array


def array_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Arrays are passed without their axes of size 1, which the copy engine's five dimensions cannot spare."""
    return tuple(size for size in shape if size > 1) or (1,)


def array_dtype(dtype: DType) -> Any:
    """Mosaic cannot move a bool, so it is given bytes."""
    return jnp.int8 if dtype is DType.BOOL else dtype.numpy


def is_interpreted() -> bool:
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def gather(array: Any, offsets: Array, layout: Any) -> Array:
    """The elements at these row-major offsets, which must all lie inside the array."""
    if is_interpreted():
        return array[...].reshape(-1)[offsets]

    read_only = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()  # since JAX 0.12

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(read_only, layout),
        return_type=plgpu.ShapeDtypeStruct(offsets.shape, array.dtype, layout=layout),
    )
    def load(_: Any, source: Any, places: Any) -> Any:
        flat = mosaic.memref_reshape(source, (math.prod(array.shape),))
        is_signed = True if jnp.issubdtype(array.dtype, jnp.integer) else None
        return places.foreach(
            lambda place, _: memref.load(flat, [_index(place)]), create_array=True, is_signed=is_signed
        )

    return load(array, plgpu.layout_cast(offsets, layout))


def scatter(array: Any, offsets: Array, values: Array, layout: Any) -> None:
    """Stores the values whose offsets are not negative."""
    if is_interpreted():
        offsets, values = offsets.reshape(-1), values.reshape(-1)
        order = jnp.argsort(offsets < 0)

        def store_one(number: Array, _: None) -> None:
            array[jnp.unravel_index(offsets[order[number]], array.shape)] = values[order[number]]

        lax.fori_loop(0, jnp.sum(offsets >= 0), store_one, None)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))  # type: ignore[untyped-decorator]
    def store(_: Any, target: Any, places: Any, elements: Any) -> None:
        flat = mosaic.memref_reshape(target, (math.prod(array.shape),))
        for place, element in zip(_scalars(places), _scalars(elements), strict=True):
            with mosaic.when(arith.cmpi(arith.CmpIPredicate.sge, place, mosaic.c(0, place.type))):
                memref.store(element, flat, [_index(place)])

    store(array, plgpu.layout_cast(offsets, layout), plgpu.layout_cast(values, layout))


def _scalars(fragments: Any) -> list[Any]:
    """The elements that one thread holds."""
    scalars: list[Any] = []
    fragments.foreach(lambda scalar, _: scalars.append(scalar))
    return scalars


def _index(offset: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), offset)
