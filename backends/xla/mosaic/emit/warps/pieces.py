"""Takes a tile of 32-bit words apart into *pieces*, with one element in each thread, and passes those between threads.

Pallas has none of this, so it drops down to Mosaic itself. Its interpreter cannot follow, and gets plain forms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jaxlib.mlir.dialects import llvm

from .....evaluator import Array
from ...plan.padding import THREADS
from ..elements import is_interpreted
from ..ptx import lanes

WARP = 32
LANES_IN_A_ROW = 4  # of a two-sided tile
ONE_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)

Merge = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def taken_apart(take: Callable[[Array, Any], list[Array]], parts: Sequence[Array], layout: Any) -> list[list[Array]]:
    """A tuple for each of the pieces that `take` makes of each part's words."""
    pieces = ([from_words(each, part.dtype) for each in take(as_words(part, layout), layout)] for part in parts)
    return list(map(list, zip(*pieces, strict=True)))


def as_words(x: Array, layout: Any) -> Array:
    words = jnp.where(x, 1, 0) if x.dtype == jnp.bool_ else lax.bitcast_convert_type(x, jnp.int32)
    return plgpu.layout_cast(words, layout)


def from_words(words: Array, dtype: Any) -> Array:
    return words != 0 if dtype == jnp.bool_ else lax.bitcast_convert_type(words, dtype)


def pieces_of(tile: Array, layout: Any) -> list[Array]:
    """Of a one-sided tile. A thread holds short runs of neighbours, and the pieces come run by run."""
    if is_interpreted():
        return list(tile.reshape(-1, THREADS, _run_length(layout)).transpose(0, 2, 1).reshape(-1, THREADS))
    piece = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=ONE_EACH)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[piece] * (tile.size // THREADS))  # type: ignore[untyped-decorator]
    def take_apart(_: Any, whole: Any) -> list[Any]:
        return [_held([each], (1,), ONE_EACH) for each in _words(whole)]

    return list(take_apart(tile))


def from_pieces(pieces: Sequence[Array], layout: Any) -> Array:
    shape, run = (len(pieces) * THREADS,), _run_length(layout)
    if is_interpreted():
        return jnp.stack(pieces).reshape(-1, run, THREADS).transpose(0, 2, 1).reshape(shape)
    whole = plgpu.ShapeDtypeStruct(shape, jnp.int32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(ONE_EACH,) * len(pieces), return_type=whole)  # type: ignore[untyped-decorator]
    def join(_: Any, *ours: Any) -> Any:
        return _held([word for each in ours for word in _words(each)], (len(pieces) // run,), layout, run)

    return join(*pieces)


def columns_of(tile: Array, layout: Any, row_layout: Any) -> list[Array]:
    """Of a two-sided tile: vectors along the rows. A row's threads hold no copies of one, but each its own column."""
    if is_interpreted():
        return list(tile.T)
    column = plgpu.ShapeDtypeStruct(tile.shape[:1], jnp.int32, layout=row_layout)
    count, shape = tile.shape[1] // LANES_IN_A_ROW, row_layout.to_mgpu().registers_shape(tile.shape[:1])

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[column] * count)  # type: ignore[untyped-decorator]
    def take_apart(_: Any, whole: Any) -> list[Any]:
        blocks = np.moveaxis(whole.registers, 1, 0)  # of 8 columns, of which a register has two
        pairs = (zip(*map(lanes, block.flat), strict=True) for block in blocks)
        return [_held(words, shape, row_layout) for pair in pairs for words in pair]

    return list(take_apart(tile))


def from_columns(columns: Sequence[Array], row_layout: Any) -> Array:
    if is_interpreted():
        return jnp.stack(columns, axis=1)
    layout, shape = plgpu.Layout.WGMMA, (columns[0].size, len(columns) * LANES_IN_A_ROW)
    whole = plgpu.ShapeDtypeStruct(shape, jnp.int32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(row_layout,) * len(columns), return_type=whole)  # type: ignore[untyped-decorator]
    def join(_: Any, *ours: Any) -> Any:
        blocks = (zip(_words(even), _words(odd), strict=True) for even, odd in zip(ours[::2], ours[1::2], strict=True))
        down, across, *rest = layout.to_mgpu().registers_shape(shape)
        tile = _held([word for block in blocks for pair in block for word in pair], (across, down, *rest), layout, 2)
        return mosaic.FragmentedArray(
            _registers=np.moveaxis(tile.registers, 0, 1), _layout=tile.layout, _is_signed=True
        )

    return join(*columns)


def shuffled(piece: Array, layout: Any, mode: str, by: Sequence[int], group: int = WARP) -> list[Array]:
    """PTX's `shfl` within groups of neighbouring threads, for each operand. `idx` serves only two-sided tiles."""
    if is_interpreted():
        lane = jnp.arange(THREADS) % group
        sources = (lane ^ each if mode == "bfly" else lane + each * (1 if mode == "down" else -1) for each in by)
        return [piece[jnp.arange(THREADS) + jnp.where(each % group == each, each - lane, 0)] for each in sources]
    result = plgpu.ShapeDtypeStruct(piece.shape, jnp.int32, layout=layout)
    groups = (WARP - group) << 8 | (0 if mode == "up" else WARP - 1)  # the bits of a lane's number to keep, and a bound

    def shuffle(word: Any, operand: int) -> Any:
        text = f"shfl.sync.{mode}.b32 $0, $1, {operand}, {groups}, -1;"
        return llvm.inline_asm(word.type, [word], text, "=r,r", has_side_effects=True)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[result] * len(by))  # type: ignore[untyped-decorator]
    def exchange(_: Any, ours: Any) -> list[Any]:
        return [_held([shuffle(word, each) for word in _words(ours)], ours.registers.shape, layout) for each in by]

    return list(exchange(piece))


def _run_length(layout: Any) -> int:
    return int(layout.to_mgpu().vec_size)


def _words(tile: Any) -> list[Any]:
    return [word for register in tile.registers.flat for word in lanes(register)]


def _held(words: Iterable[Any], shape: tuple[int, ...], layout: Any, run: int = 1) -> Any:
    """A tile with a run of words in each of a thread's registers."""
    runs = zip(*[iter(words)] * run, strict=True)
    registers = np.fromiter(
        (vector.from_elements(ir.VectorType.get((run,), each[0].type), each) for each in runs), object
    )
    return mosaic.FragmentedArray(_registers=registers.reshape(shape), _layout=layout.to_mgpu(), _is_signed=True)
