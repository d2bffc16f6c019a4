"""Reduces a tile by a function of the user's: first within each thread, and then across those that share the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....evaluator import Array
from ...plan.padding import THREADS
from ..arithmetic.instructions import WRITTEN_OUT
from ..arithmetic.scalars import MOSAIC_OPERATIONS
from ..elements import is_interpreted
from .pieces import LANES_IN_A_ROW, ONE_EACH, WARP, Merge, columns_of, pieces_of, shuffled, taken_apart


def combining_step(op: str, arrays: Sequence[Array], layout: Any = ONE_EACH) -> Array:
    """One operation of a combiner, on scalars or on tiles in that layout."""
    layout = layout if any(each.ndim for each in arrays) else plgpu.Layout.WG_SPLAT(())
    arrays = [plgpu.layout_cast(each, layout) if each.ndim else each for each in jnp.broadcast_arrays(*arrays)]
    is_written_out = op in WRITTEN_OUT and arrays[0].dtype == jnp.float32
    return WRITTEN_OUT[op](layout, *arrays) if is_written_out else MOSAIC_OPERATIONS[op](*arrays)


def reduced(merge: Merge, parts: Sequence[Array], layout: Any) -> list[Array]:
    """Each of the `parts` is a one-sided tile of one part of the combiner's tuple."""
    own = _in_tree(merge, taken_apart(pieces_of, parts, layout))
    for step in range(WARP.bit_length() - 1):
        own = merge(own, *taken_apart(functools.partial(shuffled, mode="bfly", by=[1 << step]), own, ONE_EACH))
    return _in_tree(merge, taken_apart(_first_of_each_warp, own, ONE_EACH))


def reduced_along_rows(merge: Merge, parts: Sequence[Array], row_layout: Any) -> list[Array]:
    """Likewise for two-sided tiles, each of whose rows lies in a few neighbouring threads."""
    own = _in_tree(merge, taken_apart(functools.partial(columns_of, row_layout=row_layout), parts, plgpu.Layout.WGMMA))
    return _in_tree(merge, taken_apart(_from_each_lane, own, row_layout))


def _in_tree(merge: Merge, tuples: list[list[Array]]) -> list[Array]:
    half = len(tuples) // 2
    return merge(_in_tree(merge, tuples[:half]), _in_tree(merge, tuples[half:])) if half else tuples[0]


def _first_of_each_warp(tile: Array, layout: Any) -> list[Array]:
    """As scalars, which all the threads read from the shared memory."""
    if is_interpreted():
        return list(tile[::WARP])

    def through(board: Any) -> list[Array]:
        board[...] = tile
        return [board[first] for first in range(0, THREADS, WARP)]

    return list(pl.run_scoped(through, plgpu.SMEM(tile.shape, tile.dtype)))


def _from_each_lane(column: Array, layout: Any) -> list[Array]:
    """What each of a row's threads holds. All of them get it, so all merge in one order."""
    return [column] if is_interpreted() else shuffled(column, layout, "idx", range(LANES_IN_A_ROW), LANES_IN_A_ROW)
