"""Moves tiles between the arrays, shared memory and registers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Const, Expr, Index, apply
from ....ir.types import LARGEST_SIZE, DType
from ...evaluator import Array, Tile
from ..trips import Number, repeat
from .gather import gather
from .plan import MATRIX_ROWS
from .registers import Registers
from .transfers import Transfer, Unsupported


def array_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Arrays are passed without their axes of size 1, which the copy engine's five dimensions cannot spare."""
    return tuple(size for size in shape if size > 1) or (1,)


def array_dtype(dtype: DType) -> Any:
    """Mosaic cannot load a bool, so it is given bytes."""
    return jnp.int8 if dtype is DType.BOOL else dtype.numpy


def window_of(array: Any, transfer: Transfer, here: Registers, multiples: tuple[int, ...] = (1, 1)) -> Any:
    """The part of an array that a tile covers. Its corner is promised to lie at the given multiples."""
    places: list[Any] = []
    promised = dict(zip(transfer.dims, multiples, strict=False))
    for position, axis in zip(transfer.positions, transfer.tensor.axes, strict=True):
        if axis.size == 1:
            continue
        if isinstance(position, Index) and position in promised:
            window = here.window(position)
            is_plain = isinstance(window.start, int) or promised[position] == 1
            places.append(
                pl.ds(window.start if is_plain else pl.multiple_of(window.start, promised[position]), window.extent)
            )
        elif isinstance(position, Index) and position.axis.size <= axis.size:
            places.append(here.window(position).start)
        else:  # out of range the value is undefined, but the access must not fault
            places.append(lax.clamp(jnp.int32(0), here.evaluate([position])[0].array, jnp.int32(axis.size - 1)))
    return array.at[tuple(places) or (0,)]


def load(array: Any, transfer: Transfer, here: Registers) -> Tile:
    """Straight into registers."""
    if not transfer.is_sliced or _is_misaligned(transfer, here):
        return _gathered(array, transfer, here)
    if rows := here.short_rows(transfer.dims):
        return _load_by_rows(array, transfer, here, rows)
    source, dims = _oriented(array, transfer, here)
    return Tile(dims, plgpu.load(source, layout=here.layout(dims), optimized=False) if dims else source[...])


def store(array: Any, transfer: Transfer, here: Registers, tile: Tile) -> None:
    """Straight from registers."""
    if _is_misaligned(transfer, here):
        raise Unsupported(f"the rows of '{transfer.tensor.name}' have an odd length")
    if rows := here.short_rows(transfer.dims):
        _store_by_rows(array, transfer, here, rows, tile)
        return
    target, dims = _oriented(array, transfer, here)
    value = here.laid_out(here.spread(tile, dims), dims)
    if dims and here.has_rows and hasattr(plgpu, "store"):
        plgpu.store(target, value, optimized=False)  # since JAX 0.12, a plain store must fill whole sectors
    else:
        target[...] = value


def _load_by_rows(array: Any, transfer: Transfer, here: Registers, rows: range) -> Tile:
    """Each row is loaded alone, and selected into a tile of zeros."""
    dims, narrower = here.dims(transfer.dims), _without_rows(transfer, here)
    wide = jnp.float32 if transfer.tensor.dtype.is_float else jnp.int32

    def add_row(row: Number, tile: Array) -> Array:
        there, is_row = here.at_row(row)
        values = load(array, narrower, there)
        chosen = here.apply("where", [is_row, Tile(values.dims, values.array.astype(wide)), Tile(dims, tile)], dims)
        return here.laid_out(chosen.array, dims)

    tile = repeat(rows.start, rows.stop, add_row, here.spread(Tile((), wide(0)), dims))
    return Tile(dims, tile.astype(array.dtype))


def _store_by_rows(array: Any, transfer: Transfer, here: Registers, rows: range, tile: Tile) -> None:
    """Each row is picked out by a sum in which all the others are zero."""
    dims, narrower, values = tile.dims, _without_rows(transfer, here), here.widen(tile)

    def store_row(row: Number, _: None) -> None:
        there, is_row = here.at_row(row)
        only = here.apply("where", [is_row, values, Tile((), jnp.zeros((), values.array.dtype))], dims)
        store(array, narrower, there, Tile(dims[1:], jnp.sum(only.array, axis=0).astype(array.dtype)))

    repeat(rows.start, rows.stop, store_row, None)


def _without_rows(transfer: Transfer, here: Registers) -> Transfer:
    return dataclasses.replace(transfer, dims=here.dims(transfer.dims)[1:])


def _gathered(array: Any, transfer: Transfer, here: Registers) -> Tile:
    """Any index map, at any alignment, one element at a time."""
    if math.prod(array.shape) > LARGEST_SIZE:
        raise Unsupported(f"'{transfer.tensor.name}' is too large to gather from")
    offset: Expr = Const(0)
    for position, size in zip(transfer.positions, transfer.tensor.shape, strict=True):
        inside = apply("min", apply("max", position, Const(0)), Const(size - 1))  # the access must not fault
        offset = apply("add", apply("mul", offset, Const(size)), inside)
    dims = here.dims(transfer.dims)
    return Tile(dims, gather(array, here.spread(here.evaluate([offset])[0], dims), here.layout(dims)))


def fill_through_registers(array: Any, transfer: Transfer, here: Registers, memory: Any) -> None:
    """Loads a tile that the copy engine cannot, and puts zeros where its positions do not count."""
    source = window_of(array, transfer, here)
    for rows, columns in _chunks(source.shape, transfer):
        chunk = plgpu.load(source.at[rows, columns], layout=plgpu.Layout.WGMMA, optimized=False)
        for dimension, (index, cut) in enumerate(zip(transfer.dims, (rows, columns), strict=True)):
            window = here.window(index)
            if window.valid_start is not None:
                offsets = plgpu.broadcasted_iota(jnp.int32, chunk.shape, dimension, layout=plgpu.Layout.WGMMA)
                counts = offsets >= window.valid_start - window.start - cut.start
                chunk = jnp.where(counts, chunk, jnp.zeros_like(chunk))
        memory[rows, columns] = chunk


def _chunks(shape: tuple[int, ...], transfer: Transfer) -> Iterator[tuple[slice, slice]]:
    """Pieces small enough for the few registers that the loading warpgroup has."""
    if shape[0] % MATRIX_ROWS or not transfer.has_aligned_pairs:
        raise Unsupported(f"a tile of '{transfer.tensor.name}' is too ragged for the copy engine and for registers")
    width = 64 if shape[1] % 64 == 0 else shape[1]
    for row in range(0, shape[0], MATRIX_ROWS):
        for column in range(0, shape[1], width):
            yield slice(row, row + MATRIX_ROWS), slice(column, column + width)


def _oriented(array: Any, transfer: Transfer, here: Registers) -> tuple[Any, tuple[Index, ...]]:
    window, dims = window_of(array, transfer, here), here.dims(transfer.dims)
    return window if dims == transfer.dims else window.transpose((1, 0)), dims


def _is_misaligned(transfer: Transfer, here: Registers) -> bool:
    dims = here.dims(transfer.dims)
    is_paired = here.holds_pairs(dims) and transfer.is_contiguous and dims[-1] is transfer.dims[-1]
    return is_paired and not transfer.has_aligned_pairs
