"""Finds a tile in its array, and moves it between there and the registers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.analysis.positions import NIBBLES_IN_A_LOAD, is_in_nibbles, range_of
from .....ir.analysis.transfers import WARP, Transfer
from .....ir.expr import Const, Expr, Index, Read, apply, apply_all
from ....evaluator import Array, Tile
from ...common.quantised import decoded, encoded
from ...targets import CODED
from ..plan.shared import BLOCK_ROWS, SharedForm
from .elements import PATCH_COLUMNS, Places, gather, into_cache, keep_loads_ahead, scatter
from .layouts import columns_of
from .registers import Registers
from .shared import Region


def load(array: Any, transfer: Transfer, here: Registers) -> Tile:
    tile = _loaded(array, transfer, here)
    if not transfer.address:
        return tile
    return here.held(
        transfer.ref,
        here.guarded(Read(transfer.tensor, transfer.positions), here.value_of(tile, transfer.tensor.dtype)),
    )


def _loaded(array: Any, transfer: Transfer, here: Registers) -> Tile:
    dims, dtype = here.dims(transfer.dims), transfer.tensor.dtype
    if array.dtype == jnp.bool_ or not _is_plain(transfer, here):
        tile = gather(array, _places(transfer, here))
        if transfer.ref in here.plan.gathered_at_once:
            keep_loads_ahead()
        return Tile(dims, decoded(tile.astype(jnp.int32), dtype) if dtype in CODED else tile)
    source = _slice(array, transfer, here)
    return Tile(dims, plgpu.load(source, layout=here.layout(dims), optimized=False) if dims else source[...])


def prefetch(array: Any, transfer: Transfer, here: Registers) -> None:
    into_cache(_slice(array, transfer, here), here.plan.has_free_engines)


def store(array: Any, transfer: Transfer, here: Registers, tile: Tile) -> None:
    dims = here.dims(transfer.dims)
    value = _stored_form(tile, dims, here)
    if (dtype := transfer.tensor.dtype) in CODED:
        value = encoded(value, dtype).astype(jnp.int8)
    if transfer.atomic or array.dtype == jnp.bool_ or _slid_sides(transfer, here) or not _is_plain(transfer, here):
        scatter(array, _places(transfer, here), value, transfer.atomic, here.plan.has_free_engines)
    elif dims and here.rows:
        write(_slice(array, transfer, here), value)
    else:
        _slice(array, transfer, here)[...] = value


def add_plainly(array: Any, transfer: Transfer, here: Registers, tile: Tile) -> None:
    """For Mosaic's interpreter, whose copy engine cannot add."""
    if _is_plain(transfer, here):
        _slice(array, transfer, here)[...] += tile.array
    else:
        store(array, transfer, here, tile)


def relay(array: Any, transfer: Transfer, here: Registers, tile: Tile, room: Any) -> None:
    """Stores a tile piece by piece. Each comes back from the `room` with a warp's threads along the array's rows."""
    dims, form, shape = here.dims(transfer.dims), here.plan.relays[transfer.tensor], transfer.tensor.shape
    value, leading = _stored_form(tile, dims, here), transfer.leading
    tiling, warps, lanes = ((WARP, 4), -2, -3) if form.is_transposed else ((4, WARP), -3, -2)
    layout = plgpu.Layout.TILED(plgpu.Tiling((tiling, (1,))), warp_dims=(warps,), lane_dims=(lanes,), vector_dim=-1)
    corner = [Const(0) if each in dims else each for each in transfer.positions]
    row, start = (_row_major(corner[part], shape[part], here).array for part in (slice(leading), slice(leading, None)))
    for left in range(0, value.shape[1], form.width):
        write(room.at[:, : form.width], columns_of(value, left, form.width))
        piece = plgpu.load(room.at[:, : form.width], layout=layout, optimized=False)
        offsets, counts = start, True
        for side, (index, first) in enumerate(zip(dims, (0, left), strict=True)):
            window = here.window(index)
            places = plgpu.broadcasted_iota(jnp.int32, piece.shape, side, layout=layout) + (window.start + first)
            offsets += places * math.prod(shape[transfer.positions.index(index) + 1 :])
            if window.valid_stop is not None:
                counts = (places < window.valid_stop) if counts is True else counts & (places < window.valid_stop)
        offsets = offsets if counts is True else jnp.where(counts, offsets, -1)
        scatter(array, Places(row, math.prod(shape[leading:]), offsets, layout, held=1, step=None), piece, None)


def _stored_form(tile: Tile, dims: tuple[Index, ...], here: Registers) -> Array:
    value = here.spread(tile, dims)
    return here.laid_out(jnp.where(value, 1, 0).astype(jnp.int8) if value.dtype == jnp.bool_ else value, dims)


def write(target: Any, value: Array) -> None:
    """From the tensor cores' layout, in accesses of any size."""
    if hasattr(plgpu, "store"):  # since JAX 0.12, a plain store must fill whole sectors
        plgpu.store(target, value, optimized=False)
    else:
        target[...] = value


def is_in_range(place: Read, here: Registers) -> Array | bool:
    """Whether the scalar positions of a store lie inside its array."""
    scalars = [(each, size) for each, size in zip(place.args, place.tensor.shape, strict=True) if not each.free]
    return here.evaluate([_all_inside(scalars)])[0].array if scalars else True


def _is_inside(transfer: Transfer, here: Registers) -> Tile:
    return here.evaluate([_all_inside(zip(transfer.positions, transfer.tensor.shape, strict=True))])[0]


def _all_inside(positions: Iterable[tuple[Expr, int]]) -> Expr:
    tests = [apply("and", apply("ge", each, Const(0)), apply("lt", each, Const(size))) for each, size in positions]
    return apply_all("and", tests)


def slab_of(transfer: Transfer, here: Registers, form: SharedForm, number: int) -> Region:
    """The part of an array that one slab of a tile covers. It may hang over the array's edges."""
    if form.is_vector:
        (index,) = transfer.dims
        return _region(transfer, here, {index: _unchecked(here.window(index).start, *form.shape, *form.shape)})
    top, left = (here.window(index).start for index in transfer.dims)
    top += here.evaluate([transfer.shift])[0].array if transfer.shift else 0
    rows = _unchecked(top, form.shape[0], 1 if form.has_slabs else BLOCK_ROWS)
    columns = _unchecked(left + number * form.slab_columns, form.slab_columns, form.block_columns)
    return _region(transfer, here, dict(zip(transfer.dims, (rows, columns), strict=True)))


def _unchecked(start: Array, length: int, multiple: int) -> Any:
    """Pallas refuses a slice that it can see is out of bounds, so it is not shown a constant."""
    return pl.ds(pl.multiple_of(lax.add(jnp.int32(start), jnp.int32(0)), multiple), length)


def _is_plain(transfer: Transfer, here: Registers) -> bool:
    """Whether the tile is a slice, all of it inside the array, that threads can move in their own layout."""
    is_inside = all(here.window(index).valid_stop is None for index in transfer.dims)
    return (
        is_inside
        and transfer.tensor.dtype not in CODED
        and transfer.is_sliced
        and here.plan.run_length(transfer, here.rows) is not None
    )


def _slid_sides(transfer: Transfer, here: Registers) -> list[Index]:
    """Those along which a store must leave the start of its tile to another block."""
    shapes, sides = here.plan.shapes, transfer.dims if transfer.is_store else ()
    ranges = (each for loop in shapes.kernel.controllers for each in loop.ranges if each.index in sides)
    slid = {each.index for each in ranges if shapes.slides(each) and not shapes.stores_twice(each)}
    return [index for index in sides if index in slid and here.window(index).valid_start is not None]


def _slice(array: Any, transfer: Transfer, here: Registers) -> Any:
    slices = {index: pl.ds(here.window(index).start, here.window(index).extent) for index in transfer.dims}
    return array.at[_region(transfer, here, slices)]


def _region(transfer: Transfer, here: Registers, slices: dict[Index, Any]) -> Region:
    places: list[Any] = []
    for position, size in zip(transfer.positions, transfer.tensor.shape, strict=True):
        if size == 1:
            continue
        if spanned := [slices[index] for index in position.free if index in slices]:
            places += spanned
        elif isinstance(position, Index) and position.axis.size <= size:
            places.append(here.window(position).start)
        else:  # out of range the value is undefined, but the access must not fault
            places.append(lax.clamp(jnp.int32(0), here.evaluate([position])[0].array, jnp.int32(size - 1)))
    return tuple(places) or (0,)


def _row_major(
    positions: Sequence[Expr], sizes: Sequence[int], here: Registers, inside: Collection[Index] = ()
) -> Tile:
    """Positions are clamped, but for those that are known to be `inside`. The caller sees to a tile's padding."""
    offset: Expr = Const(0)
    for position, size in zip(positions, sizes, strict=True):
        ends = range_of(position)
        safe = (
            position
            if position in inside or (ends and 0 <= ends[0] <= ends[1] < size)
            else apply("min", apply("max", position, Const(0)), Const(size - 1))
        )
        offset = apply("add", apply("mul", offset, Const(size)), safe)
    return here.evaluate([offset])[0]


def _places(transfer: Transfer, here: Registers) -> Places:
    """For any index map. No access may fault, so padding is loaded from offset 0, and not stored."""
    if not transfer.dims:
        shape = transfer.tensor.shape
        row, offset = (
            _row_major(transfer.positions[part], shape[part], here).array for part in (slice(-1), slice(-1, None))
        )
        if transfer.atomic and shape:
            offset = jnp.where(_is_inside(transfer, here).array, offset, -1)
        return Places(row, math.prod(shape[-1:]), offset, plgpu.Layout.WG_SPLAT(()), held=1, step=None)
    dims, shape, run = here.dims(transfer.dims), transfer.tensor.shape, here.plan.run_length(transfer, here.rows) or 1
    leading, inside = transfer.leading, dims if transfer.is_sliced else ()  # or else in the padding
    slid = _slid_sides(transfer, here)
    padded = tuple(index for index in dims if here.window(index).valid_stop is not None or index in slid)
    offsets = Tile(dims, here.spread(_row_major(transfer.positions[leading:], shape[leading:], here, inside), dims))
    if transfer.atomic:  # it must not be repeated where tiles overlap, and may fall outside the array
        padded, offsets = (
            dims,
            here.apply("where", [_is_inside(transfer, here), offsets, Tile((), jnp.int32(-1))], dims),
        )
    offsets = here.covering(offsets, padded, Const(-1 if transfer.is_store else 0))
    row = _row_major(transfer.positions[:leading], shape[:leading], here).array
    are_same = (here.plan.held_among(transfer.repeats, transfer.dims[-1], here.rows) or 1) > 1
    step, held = 1 if run > 1 else 0 if are_same else None, here.plan.held_together(dims[-1], here.rows)
    terms = None if transfer.terms is None else here.spread(here.evaluate([transfer.terms])[0], dims)
    places = Places(row, math.prod(shape[leading:]), offsets.array, here.layout(dims), held, step, terms)
    if transfer.is_store or len(dims) < 2 or dims != transfer.dims:
        return places
    along = dims[1]
    aligned = math.gcd(along.axis.size, here.plan.shapes.tiles[along], here.window(along).extent)
    if is_in_nibbles(Read(transfer.tensor, transfer.positions), along) and aligned % NIBBLES_IN_A_LOAD == 0:
        return dataclasses.replace(places, patches=NIBBLES_IN_A_LOAD // PATCH_COLUMNS, is_in_nibbles=True)
    return dataclasses.replace(places, patches=max(math.gcd(transfer.repeats, aligned) // PATCH_COLUMNS, 1))
