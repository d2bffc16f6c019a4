"""Loads and stores in which every element has an address of its own, prefetches, and packing.

Pallas has none of these, so they drop down to Mosaic itself. Its interpreter cannot follow, and gets plain forms.
"""

from __future__ import annotations

import contextlib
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
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from .....ir.types import LARGEST_SIZE, DType
from ....evaluator import Array
from ...common.quantised import codes_in, with_codes
from ...targets import CODED
from ..plan.padding import THREADS
from .atomics import Run, add_dithered, combine, combined
from .lines import line_of
from .ptx import lanes

READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()  # since JAX 0.12
_IN_FLIGHT = 8  # of a thread's atomic additions whose answers it needs
PATCH_COLUMNS = 8  # of a two-sided tile, of which a thread holds two
_CODED = [each.numpy for each in CODED]
_LINE_BYTES = 128
_PREFETCH = """{{
.reg .b32 thread; .reg .b64 at; .reg .pred is_inside;
mov.u32 thread, %tid.x; mad.wide.u32 at, thread, {line}, {first};
setp.lt.u64 is_inside, at, {stop}; add.u64 at, at, $0;
@is_inside prefetch.global.L2 [at];
}}"""
_EMPTY_CALL = pl.pallas_call(lambda: None, out_shape=())


def array_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Arrays are passed without their axes of size 1, which the copy engine's five dimensions cannot spare."""
    return tuple(size for size in shape if size > 1) or (1,)


def array_dtype(dtype: DType) -> Any:
    """Of the elements that are moved. An array of bools or of 4 bits that is converted has bytes."""
    return jnp.int8 if dtype is DType.BOOL or dtype.bits < 8 else dtype.numpy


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
    patches: int = 1  # of a two-sided tile, side by side, that one load serves. They have the same element,
    is_in_nibbles: bool = False  # or else each has the next word

    def laid_out(self, tile: Array) -> Array:
        """A scalar may be a constant, which takes no layout."""
        return plgpu.layout_cast(tile, self.layout) if tile.ndim else tile

    @property
    def as_followed(self) -> Array:
        """The offsets that the threads use."""
        if self.step is None:
            return self.offsets
        firsts = self.offsets.reshape(-1, self.held)[:, :1]
        return jnp.where(firsts < 0, -1, firsts + self.step * jnp.arange(self.held)).reshape(self.offsets.shape)


def gather(array: Any, places: Places) -> Array:
    """The elements at these places, which must all lie inside the array. Bools and `CODED` ones come as bytes."""
    if is_interpreted():
        whole = codes_in(array[...]) if array.dtype in _CODED else array[...]
        return whole.reshape(-1, places.row_length)[places.row, places.as_followed]

    dtype = jnp.int8 if array.dtype in (jnp.bool_, *_CODED) else array.dtype

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(READ_ONLY, plgpu.Layout.WG_SPLAT(()), places.layout),
        return_type=plgpu.ShapeDtypeStruct(places.offsets.shape, dtype, layout=places.layout),
    )
    def load(_: Any, source: Any, row: Any, offsets: Any) -> Any:
        line = line_of(source, row, places.row_length)

        def run(register: Any) -> Any:
            if not isinstance(register.type, ir.VectorType):
                return line.element(register)
            kind, first = ir.VectorType.get(register.type.shape, line.element_type), lanes(register)[0]
            if places.step is None:
                return vector.from_elements(kind, [*map(line.element, lanes(register))])
            return line.run(first, kind) if places.step else vector.broadcast(kind, line.element(first))

        def runs(register: Any) -> list[Any]:
            return line.nibbles(lanes(register)[0]) if places.is_in_nibbles else [run(register)] * places.patches

        if places.patches == 1:
            registers = np.vectorize(run, otypes=[object])(offsets.registers)
        else:  # their second dimension counts the patches
            by_rows = np.moveaxis(offsets.registers, 1, -1)
            loaded = (each for register in by_rows[..., :: places.patches].flat for each in runs(register))
            registers = np.moveaxis(np.fromiter(loaded, object).reshape(by_rows.shape), -1, 1)
        return mosaic.FragmentedArray(
            _registers=registers, _layout=offsets.layout, _is_signed=mosaic.utils.is_signed(dtype)
        )

    return load(array, places.row, places.laid_out(places.offsets))


def keep_loads_ahead() -> None:
    """To save registers, the compiler would put each load off until its use, and so wait for them one by one."""
    if not is_interpreted():
        plgpu.inline_mgpu(arg_types=())(lambda _: mosaic.utils.warp_barrier())()


def scatter(array: Any, places: Places, values: Array, atomic: str | None, has_vector_atomics: bool = False) -> None:
    """Stores the values whose offsets are not negative, or has the memory combine them with its own.

    Only a Hopper combines several neighbours at once.
    """
    if is_interpreted():
        values = with_codes(values, array.dtype) if array.dtype in _CODED else values.astype(array.dtype)
        offsets, values = places.as_followed.reshape(-1), values.reshape(-1)
        order = jnp.argsort(offsets < 0)

        def store_one(number: Array, _: None) -> None:
            address = places.row * places.row_length + offsets[order[number]]
            place, value = jnp.unravel_index(address, array.shape), values[order[number]]
            array[place] = combined(atomic, array[place], value) if atomic else value

        lax.fori_loop(0, jnp.sum(offsets >= 0), store_one, None)
        return

    tiles = [places.laid_out(each) for each in (places.offsets, values, places.terms) if each is not None]

    @plgpu.inline_mgpu(  # type: ignore[untyped-decorator]
        arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT(()), *[places.layout] * len(tiles))
    )
    def store(_: Any, target: Any, row: Any, offsets: Any, elements: Any, *terms: Any) -> None:
        line, writes = line_of(target, row, places.row_length), list[tuple[Any, ...]]()
        for where, what, *among in zip(*(each.registers.flat for each in (offsets, elements, *terms)), strict=True):
            writes += zip(lanes(where), [what] if places.step == 1 else lanes(what), *map(lanes, among), strict=False)

        if atomic and not places.offsets.ndim:  # all the threads hold a scalar, and only the first may send it
            ((offset, *rest),) = writes
            thread = arith.remui(mosaic.thread_idx(), mosaic.c(THREADS, offset.type))
            is_first = arith.cmpi(arith.CmpIPredicate.eq, thread, mosaic.c(0, offset.type))
            writes = [(arith.select(is_first, offset, mosaic.c(-1, offset.type)), *rest)]

        def run(offset: Any, value: Any, among: Any = None) -> Run:
            pointer = line.pointer(offset)
            values = lanes(value) if places.step == 1 else [value]
            among = mosaic.c(LARGEST_SIZE, offset.type) if among is None else among
            return Run(offset, pointer, values, among, len(values) if has_vector_atomics else 1)

        if atomic == "dithered":
            for first in range(0, len(writes), _IN_FLIGHT):
                add_dithered([run(*each) for each in writes[first : first + _IN_FLIGHT]], salt=first)
            return
        for offset, value in writes:
            with mosaic.when(arith.cmpi(arith.CmpIPredicate.sge, offset, mosaic.c(0, offset.type))):
                if atomic and atomic != "replace":
                    combine(atomic, run(offset, value))
                else:
                    line.store(value, offset)

    store(array, places.row, *tiles)


def into_cache(row: Any, has_copy_engine: bool) -> None:
    """Brings a contiguous row into the L2. Without a copy engine, each thread asks for some of its lines."""
    if is_interpreted():
        return
    size_bytes = math.prod(row.shape) * row.dtype.itemsize
    instruction = f"cp.async.bulk.prefetch.L2.global [$0], {size_bytes};"
    if not has_copy_engine:
        firsts = range(0, size_bytes, THREADS * _LINE_BYTES)
        instruction = "".join(_PREFETCH.format(line=_LINE_BYTES, first=each, stop=size_bytes) for each in firsts)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,))  # type: ignore[untyped-decorator]
    def ask(_: Any, source: Any) -> None:
        with mosaic.single_thread() if has_copy_engine else contextlib.nullcontext():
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
