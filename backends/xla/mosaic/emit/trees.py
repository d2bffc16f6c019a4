"""Reduces a one-sided tile by a function of the user's: within each thread, across each warp, and then the warps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector

from ....evaluator import Array
from ..plan.padding import THREADS
from .elements import is_interpreted, lanes
from .instructions import WRITTEN_OUT
from .scalars import MOSAIC_OPERATIONS

_WARP = 32
_ONE_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)

Merge = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def combining_step(op: str, arrays: Sequence[Array]) -> Array:
    """One operation of a combiner, on scalars or on tiles with one element for each thread."""
    layout = _ONE_EACH if any(each.ndim for each in arrays) else plgpu.Layout.WG_SPLAT(())
    arrays = [plgpu.layout_cast(each, layout) if each.ndim else each for each in jnp.broadcast_arrays(*arrays)]
    is_written_out = op in WRITTEN_OUT and arrays[0].dtype == jnp.float32
    return WRITTEN_OUT[op](layout, *arrays) if is_written_out else MOSAIC_OPERATIONS[op](*arrays)


def reduced(merge: Merge, parts: Sequence[Array], layout: Any) -> list[Array]:
    """Each of the `parts` is a tile of one part of the combiner's tuple."""

    def in_tree(tuples: list[Sequence[Array]]) -> Sequence[Array]:
        half = len(tuples) // 2
        return merge(in_tree(tuples[:half]), in_tree(tuples[half:])) if half else tuples[0]

    kinds = [each.dtype for each in parts]

    def as_words(values: Sequence[Array], layout: Any) -> list[Array]:
        return [plgpu.layout_cast(_as_word(each), layout) for each in values]

    def from_words(words: Sequence[Array]) -> list[Array]:
        return list(map(_from_word, words, kinds))

    own = in_tree(list(map(from_words, zip(*(_pieces(each, layout) for each in as_words(parts, layout)), strict=True))))
    for step in range(_WARP.bit_length() - 1):
        own = merge(own, from_words([_from_partner(each, 1 << step) for each in as_words(own, _ONE_EACH)]))
    thread, words = plgpu.layout_cast(lax.iota(jnp.int32, THREADS), _ONE_EACH), as_words(own, _ONE_EACH)
    firsts = ([jnp.sum(jnp.where(thread == first, each, 0)) for each in words] for first in range(0, THREADS, _WARP))
    return list(in_tree(list(map(from_words, firsts))))


def _as_word(x: Array) -> Array:
    return jnp.where(x, 1, 0) if x.dtype == jnp.bool_ else lax.bitcast_convert_type(x, jnp.int32)


def _from_word(word: Array, kind: Any) -> Array:
    return word != 0 if kind == jnp.bool_ else lax.bitcast_convert_type(word, kind)


def _pieces(tile: Array, layout: Any) -> list[Array]:
    """Tiles with one element for each thread, which between them hold all of this one's."""
    if is_interpreted():
        return list(tile.reshape(-1, THREADS))
    piece = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=_ONE_EACH)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[piece] * (tile.size // THREADS))  # type: ignore[untyped-decorator]
    def take_apart(_: Any, whole: Any) -> list[Any]:
        return [_one_each(each) for register in whole.registers.flat for each in lanes(register)]

    return list(take_apart(tile))


def _from_partner(tile: Array, distance: int) -> Array:
    """What the thread holds whose number differs in that one bit."""
    if is_interpreted():
        return tile[jnp.arange(THREADS) ^ distance]
    shuffle = functools.partial(mosaic.utils.shfl_bfly, distance=distance)
    result = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=_ONE_EACH)

    @plgpu.inline_mgpu(arg_types=(_ONE_EACH,), return_type=result)  # type: ignore[untyped-decorator]
    def exchange(_: Any, ours: Any) -> Any:
        return _one_each(shuffle(*lanes(ours.registers.item())))

    return exchange(tile)


def _one_each(word: Any) -> Any:
    registers = np.full((1,), vector.from_elements(ir.VectorType.get((1,), word.type), [word]), object)
    return mosaic.FragmentedArray(_registers=registers, _layout=_ONE_EACH.to_mgpu(), _is_signed=True)
