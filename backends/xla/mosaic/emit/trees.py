"""Reduces a tile by a function of the user's: first within each thread, and then across those that share the result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jaxlib.mlir.dialects import llvm

from ....evaluator import Array
from ..plan.padding import THREADS
from .elements import is_interpreted
from .instructions import WRITTEN_OUT
from .ptx import lanes
from .scalars import MOSAIC_OPERATIONS

_WARP = 32
_LANES_IN_A_ROW = 4  # of a two-sided tile
_ONE_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)

Merge = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def combining_step(op: str, arrays: Sequence[Array], layout: Any = _ONE_EACH) -> Array:
    """One operation of a combiner, on scalars or on tiles in that layout."""
    layout = layout if any(each.ndim for each in arrays) else plgpu.Layout.WG_SPLAT(())
    arrays = [plgpu.layout_cast(each, layout) if each.ndim else each for each in jnp.broadcast_arrays(*arrays)]
    is_written_out = op in WRITTEN_OUT and arrays[0].dtype == jnp.float32
    return WRITTEN_OUT[op](layout, *arrays) if is_written_out else MOSAIC_OPERATIONS[op](*arrays)


def reduced(merge: Merge, parts: Sequence[Array], layout: Any) -> list[Array]:
    """Each of the `parts` is a one-sided tile of one part of the combiner's tuple."""
    own = _in_tree(merge, _taken_apart(_pieces, parts, layout))
    for step in range(_WARP.bit_length() - 1):
        own = merge(own, *_taken_apart(functools.partial(_from_partner, distance=1 << step), own, _ONE_EACH))
    return _in_tree(merge, _taken_apart(_first_of_each_warp, own, _ONE_EACH))


def reduced_along_rows(merge: Merge, parts: Sequence[Array], row_layout: Any) -> list[Array]:
    """Likewise for two-sided tiles, each of whose rows lies in a few neighbouring threads."""
    own = _in_tree(merge, _taken_apart(functools.partial(_columns, row_layout=row_layout), parts, plgpu.Layout.WGMMA))
    return _in_tree(merge, _taken_apart(_from_each_lane, own, row_layout))


def _in_tree(merge: Merge, tuples: list[list[Array]]) -> list[Array]:
    half = len(tuples) // 2
    return merge(_in_tree(merge, tuples[:half]), _in_tree(merge, tuples[half:])) if half else tuples[0]


def _taken_apart(take: Callable[[Array, Any], list[Array]], parts: Sequence[Array], layout: Any) -> list[list[Array]]:
    """A tuple for each of the pieces that `take` makes of a tile of 32-bit words."""

    def pieces(x: Array) -> list[Array]:
        if x.dtype == jnp.bool_:
            return [each != 0 for each in pieces(jnp.where(x, 1, 0))]
        words = plgpu.layout_cast(lax.bitcast_convert_type(x, jnp.int32), layout)
        return [lax.bitcast_convert_type(each, x.dtype) for each in take(words, layout)]

    return list(map(list, zip(*map(pieces, parts), strict=True)))


def _pieces(tile: Array, layout: Any) -> list[Array]:
    """Tiles with one element for each thread, which between them hold all of this one's."""
    if is_interpreted():
        return list(tile.reshape(-1, THREADS))
    piece = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=_ONE_EACH)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[piece] * (tile.size // THREADS))  # type: ignore[untyped-decorator]
    def take_apart(_: Any, whole: Any) -> list[Any]:
        return [_held([each], (1,), _ONE_EACH) for register in whole.registers.flat for each in lanes(register)]

    return list(take_apart(tile))


def _from_partner(tile: Array, layout: Any, distance: int) -> list[Array]:
    """What the thread holds whose number differs in that one bit."""
    if is_interpreted():
        return [tile[jnp.arange(THREADS) ^ distance]]
    return _exchanged(tile, layout, [functools.partial(mosaic.utils.shfl_bfly, distance=distance)])


def _first_of_each_warp(tile: Array, layout: Any) -> list[Array]:
    """As scalars, which all the threads read from the shared memory."""
    if is_interpreted():
        return list(tile[::_WARP])

    def through(board: Any) -> list[Array]:
        board[...] = tile
        return [board[first] for first in range(0, THREADS, _WARP)]

    return list(pl.run_scoped(through, plgpu.SMEM(tile.shape, tile.dtype)))


def _columns(tile: Array, layout: Any, row_layout: Any) -> list[Array]:
    """Vectors along the rows. A row's threads do not hold copies of one, as they would, but each its own column."""
    if is_interpreted():
        return list(tile.T)
    column = plgpu.ShapeDtypeStruct(tile.shape[:1], jnp.int32, layout=row_layout)
    count, shape = tile.shape[1] // _LANES_IN_A_ROW, row_layout.to_mgpu().registers_shape(tile.shape[:1])

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[column] * count)  # type: ignore[untyped-decorator]
    def take_apart(_: Any, whole: Any) -> list[Any]:
        blocks = np.moveaxis(whole.registers, 1, 0)  # of 8 columns, of which a register has two
        pairs = (zip(*map(lanes, block.flat), strict=True) for block in blocks)
        return [_held(words, shape, row_layout) for pair in pairs for words in pair]

    return list(take_apart(tile))


def _from_each_lane(column: Array, layout: Any) -> list[Array]:
    """What each of a row's threads holds. All of them get it, so all merge in one order."""
    if is_interpreted():
        return [column]

    def from_lane(word: Any, lane: int) -> Any:
        # The third operand cuts the warp into groups: the bits of a lane's number to keep, and then the last lane.
        groups = (_WARP - _LANES_IN_A_ROW) << 8 | _WARP - 1
        return llvm.inline_asm(
            word.type, [word], f"shfl.sync.idx.b32 $0, $1, {lane}, {groups}, -1;", "=r,r", has_side_effects=True
        )

    return _exchanged(column, layout, [functools.partial(from_lane, lane=each) for each in range(_LANES_IN_A_ROW)])


def _exchanged(tile: Array, layout: Any, shuffles: Sequence[Callable[[Any], Any]]) -> list[Array]:
    result = plgpu.ShapeDtypeStruct(tile.shape, jnp.int32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[result] * len(shuffles))  # type: ignore[untyped-decorator]
    def exchange(_: Any, ours: Any) -> list[Any]:
        words = [word for register in ours.registers.flat for word in lanes(register)]
        return [_held(map(shuffle, words), ours.registers.shape, layout) for shuffle in shuffles]

    return list(exchange(tile))


def _held(words: Iterable[Any], shape: tuple[int, ...], layout: Any) -> Any:
    """A tile with one word in each of a thread's registers."""
    registers = np.fromiter(
        (vector.from_elements(ir.VectorType.get((1,), each.type), [each]) for each in words), object
    )
    return mosaic.FragmentedArray(_registers=registers.reshape(shape), _layout=layout.to_mgpu(), _is_signed=True)
