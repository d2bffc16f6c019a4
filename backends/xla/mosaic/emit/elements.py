"""Loads and stores in which every element has an address of its own, prefetches, and packing.

Pallas has none of these, so they drop down to Mosaic itself. Its interpreter cannot follow, and gets plain forms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jaxlib.mlir.dialects import llvm

from .....ir.types import LARGEST_SIZE, DType
from ....evaluator import Array
from .atomics import Run, add_dithered, combine, combined
from .ptx import lanes

_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()  # since JAX 0.12
_IN_FLIGHT = 8  # of a thread's atomic additions whose answers it needs
_EMPTY_CALL = pl.pallas_call(lambda: None, out_shape=())


def array_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Arrays are passed without their axes of size 1, which the copy engine's five dimensions cannot spare."""
    return tuple(size for size in shape if size > 1) or (1,)


def array_dtype(dtype: DType) -> Any:
    """Of the elements that are moved. Mosaic has no bools in memory, so it is given bytes."""
    return jnp.int8 if dtype is DType.BOOL else dtype.numpy


def is_interpreted() -> bool:
    """Whether the caller has forced Pallas' interpreter on. That shows in any call that is traced."""
    return bool(jax.make_jaxpr(_EMPTY_CALL)().eqns[0].params["interpret"])


@dataclass(frozen=True)
class Places:
    """Row-major addresses: `row * row_length + offsets`. Only the whole may pass 2**31."""

    row: Array
    row_length: int
    offsets: Array
    layout: Any
    held: int  # the neighbours along the last side that a thread holds together
    step: int | None  # between their offsets, if it is always 0 or always 1; then only the first is looked at
    terms: Array = None  # about how many a scatter adds at each place, if it knows

    @property
    def as_followed(self) -> Array:
        """The offsets that the threads use."""
        if self.step is None:
            return self.offsets
        firsts = self.offsets.reshape(-1, self.held)[:, :1]
        return jnp.where(firsts < 0, -1, firsts + self.step * jnp.arange(self.held)).reshape(self.offsets.shape)


def gather(array: Any, places: Places) -> Array:
    """The elements at these places, which must all lie inside the array."""
    if is_interpreted():
        return array[...].reshape(-1, places.row_length)[places.row, places.as_followed]

    dtype = jnp.int8 if array.dtype == jnp.bool_ else array.dtype

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(_READ_ONLY, plgpu.Layout.WG_SPLAT(()), places.layout),
        return_type=plgpu.ShapeDtypeStruct(places.offsets.shape, dtype, layout=places.layout),
    )
    def load(_: Any, source: Any, row: Any, offsets: Any) -> Any:
        line = _line(source, row, places.row_length)
        is_signed = True if jnp.issubdtype(dtype, jnp.integer) else None

        def run(register: Any) -> Any:
            kind = ir.VectorType.get(register.type.shape, line.type.element_type)
            if places.step == 1:
                return vector.load(kind, line, [_index(lanes(register)[0])], alignment=_bytes(kind))
            if places.step == 0:
                return vector.broadcast(kind, memref.load(line, [_index(lanes(register)[0])]))
            return vector.from_elements(kind, [memref.load(line, [_index(each)]) for each in lanes(register)])

        registers = np.vectorize(run, otypes=[object])(offsets.registers)
        return mosaic.FragmentedArray(_registers=registers, _layout=offsets.layout, _is_signed=is_signed)

    return load(array, places.row, plgpu.layout_cast(places.offsets, places.layout))


def keep_loads_ahead() -> None:
    """To save registers, the compiler would put each load off until its use, and so wait for them one by one."""
    if not is_interpreted():
        plgpu.inline_mgpu(arg_types=())(lambda _: mosaic.utils.warp_barrier())()


def scatter(array: Any, places: Places, values: Array, atomic: str | None) -> None:
    """Stores the values whose offsets are not negative, or has the memory combine them with its own."""
    if is_interpreted():
        offsets, values = places.as_followed.reshape(-1), values.reshape(-1).astype(array.dtype)
        order = jnp.argsort(offsets < 0)

        def store_one(number: Array, _: None) -> None:
            address = places.row * places.row_length + offsets[order[number]]
            place, value = jnp.unravel_index(address, array.shape), values[order[number]]
            array[place] = combined(atomic, array[place], value) if atomic else value

        lax.fori_loop(0, jnp.sum(offsets >= 0), store_one, None)
        return

    tiles = [
        plgpu.layout_cast(each, places.layout) for each in (places.offsets, values, places.terms) if each is not None
    ]

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT(()), *[places.layout] * len(tiles))
    )
    def store(_: Any, target: Any, row: Any, offsets: Any, elements: Any, *terms: Any) -> None:
        line, writes = _line(target, row, places.row_length), list[tuple[Any, ...]]()
        for where, what, *among in zip(*(each.registers.flat for each in (offsets, elements, *terms)), strict=True):
            writes += zip(lanes(where), [what] if places.step == 1 else lanes(what), *map(lanes, among), strict=False)

        def run(offset: Any, value: Any, among: Any = None) -> Run:
            pointer = mosaic.utils.memref_ptr(mosaic.memref_slice(line, mosaic.ds(_index(offset), 1)))
            values = lanes(value) if places.step == 1 else [value]
            return Run(offset, pointer, values, mosaic.c(LARGEST_SIZE, offset.type) if among is None else among)

        if atomic == "dithered":
            for first in range(0, len(writes), _IN_FLIGHT):
                add_dithered([run(*each) for each in writes[first : first + _IN_FLIGHT]], salt=first)
            return
        for offset, value in writes:
            with mosaic.when(arith.cmpi(arith.CmpIPredicate.sge, offset, mosaic.c(0, offset.type))):
                if atomic and atomic != "replace":
                    combine(atomic, run(offset, value))
                elif places.step == 1:
                    vector.store(value, line, [_index(offset)], alignment=_bytes(value.type))
                else:
                    memref.store(value, line, [_index(offset)])

    store(array, places.row, *tiles)


def into_cache(row: Any) -> None:
    """Has the copy engine bring a contiguous row into the L2."""
    if is_interpreted():
        return
    instruction = f"cp.async.bulk.prefetch.L2.global [$0], {math.prod(row.shape) * row.dtype.itemsize};"

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY,))  # type: ignore[untyped-decorator]
    def ask(_: Any, source: Any) -> None:
        with mosaic.single_thread():
            pointer = mosaic.utils.memref_ptr(source)
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [pointer], instruction, "l", has_side_effects=True)

    ask(row)


def packed(tile: Array, layout: Any) -> Array:
    """The same narrow floats, which the compiler must now hold side by side in 32-bit words.

    `lax.optimization_barrier` would do that, but in JAX 0.11.2 it shuffles the words of registers that have several.
    """
    if is_interpreted():
        return tile

    def pin(register: Any) -> Any:
        word, bits = ir.IntegerType.get_signless(32), mosaic.utils.bitwidth(register.type)
        if bits % 32:
            return register
        words = vector.bitcast(ir.VectorType.get((bits // 32,), word), register)
        pinned = [llvm.inline_asm(word, [each], "", "=r,0", has_side_effects=True) for each in lanes(words)]
        return vector.bitcast(register.type, vector.from_elements(words.type, pinned))

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)
    )
    def pack(_: Any, elements: Any) -> Any:
        registers = np.vectorize(pin, otypes=[object])(elements.registers)
        return mosaic.FragmentedArray(_registers=registers, _layout=elements.layout, _is_signed=None)

    return pack(tile)


def _line(array: Any, row: Any, length: int) -> Any:
    if array.type.element_type == ir.IntegerType.get_signless(1):  # XLA keeps a bool in a byte
        as_bytes = ir.MemRefType.get(array.type.shape, ir.IntegerType.get_signless(8))
        array = mosaic.utils.ptr_as_memref(mosaic.utils.memref_ptr(array), as_bytes)
    rows = mosaic.memref_reshape(array, (math.prod(array.type.shape) // length, length))
    return mosaic.memref_slice(rows, _index(row.registers.item()))


def _bytes(kind: Any) -> int:
    """Of a run, which is aligned to them. Unless the compiler is told so, it moves the elements one by one."""
    return int(mosaic.utils.bitwidth(kind)) // 8


def _index(offset: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), offset)
