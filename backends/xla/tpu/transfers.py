"""The loads and stores of a kernel, and the form that each needs its array in.

A TPU keeps the last two axes of an array in blocks of 8 rows (16 of bf16, 32 of an 8-bit type) by 128 lanes, and a DMA
moves whole blocks. So the sides of a tile must be its array's last axes, and those must be cut, and end, where a block
does. An array that is not like that is rearranged or padded by XLA, outside the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ....ir.expr import Index, Read, Ref, positions_in
from ....ir.schedule import Assign, Control, Controller, Kernel, Range, Stage, Store, extents_under
from ....ir.types import DType, Tensor
from ...evaluator import Array
from ..common.quantised import from_format, to_format

LANES = 128
SUBLANES = 8  # rows of 32-bit words in a block
# A kernel cannot convert these types. Each is held in one that has all its values.
STAND_INS = {DType.I4: DType.I8, DType.U4: DType.U8, DType.F4E2M1: DType.F8E4M3, DType.F8E8M0: DType.BF16}


def round_up(number: Array, multiple: int) -> Array:
    """For a power of two."""
    return (number + (multiple - 1)) & -multiple


def word_dtype(dtype: DType) -> Any:
    """The 32-bit type that holds a value in memory. Bools exist only in the mask registers."""
    return jnp.float32 if dtype.is_float else jnp.int32


@dataclass(frozen=True, eq=False)
class Transfer:
    """One load or store. A tile with no sides is a scalar, and its whole array is kept in SMEM."""

    ref: Ref
    place: Read
    sides: tuple[Index, ...]  # the indices along which the tile is longer than 1, in the array's order
    cuts: Mapping[Index, Range]  # the loops around it that take more than one trip
    slots: int  # more than 1, for a load that is issued ahead
    is_load: bool

    @property
    def tensor(self) -> Tensor:
        return self.place.tensor

    @property
    def dtype(self) -> Any:
        dtype = STAND_INS.get(self.tensor.dtype, self.tensor.dtype)
        return dtype.numpy if self.sides and (dtype.is_narrow or dtype.is_quantised) else word_dtype(dtype)

    @property
    def packing(self) -> int:
        """How many rows share a row of words."""
        return 4 // int(jnp.dtype(self.dtype).itemsize)

    @property
    def block_rows(self) -> int:
        return SUBLANES * self.packing

    @property
    def block(self) -> dict[Index, int]:
        """A block's length along each side."""
        return dict(zip(self.sides[::-1], (LANES, self.block_rows), strict=False))

    @property
    def picks_a_row(self) -> bool:
        """Whether it loads so few rows of a table that to fetch the blocks around them beats rearranging the table."""
        args = self.place.args
        is_row = self.is_load and len(args) > 1 and self.sides == args[-1:]
        return is_row and positions_in(args[-2].free) * self.block_rows <= self.tensor.shape[-2]

    @property
    def leading(self) -> list[int]:
        """The array's axes that a DMA moves one position of."""
        numbers = [number for number, position in enumerate(self.place.args) if position not in self.sides]
        return numbers[:-1] if self.picks_a_row else numbers

    @property
    def tile_shape(self) -> tuple[int, ...]:
        extents = [self.cuts[side].extent if side in self.cuts else side.axis.size for side in self.sides]
        return (1, *extents)[-2:]

    @property
    def slot_shape(self) -> tuple[int, int]:
        rows, lanes = self.tile_shape
        return self.in_blocks(self.block_rows if self.picks_a_row else rows, lanes)

    def in_blocks(self, rows: int, lanes: int) -> tuple[int, int]:
        """An array of only a few rows has lower blocks: a power of two."""
        height = 2 ** (rows - 1).bit_length() if rows <= SUBLANES else self.block_rows
        return round_up(rows, max(height, self.packing)), round_up(lanes, LANES)


class Form:
    """The array of a transfer as the kernel sees it: the leading axes, then rows and lanes in whole blocks."""

    def __init__(self, transfer: Transfer, lengths: Mapping[Range, int]) -> None:
        tensor, sides = transfer.tensor, transfer.sides
        self._tensor = tensor
        self._is_recoded = tensor.dtype.is_float and tensor.dtype in STAND_INS
        self._order = [*transfer.leading, *(each for each in range(len(tensor.shape)) if each not in transfer.leading)]
        self._reordered = [tensor.shape[number] for number in self._order]
        if sides:
            outer, inner = self._reordered[: len(transfer.leading)], self._reordered[len(transfer.leading) :]
            self._bare = (*outer, *(1, *inner)[-2:])
            reached = [lengths[transfer.cuts[side]] if side in transfer.cuts else 0 for side in sides]
            shape = (*outer, *transfer.in_blocks(*map(max, self._bare[-2:], [0, *reached][-2:])))
        else:
            shape = self._bare = (math.prod(tensor.shape),)
        self.type = jax.ShapeDtypeStruct(shape, transfer.dtype)

    @property
    def is_free(self) -> bool:
        """Whether the array's bytes lie like this anyway."""
        long = [number for number in self._order if self._tensor.shape[number] > 1]
        has_same_rows = len(long) < 2 or self._bare[-2:] == tuple(self._tensor.shape[number] for number in long[-2:])
        is_in_place = long == sorted(long) and has_same_rows and self.type.shape == self._bare
        return is_in_place and self.type.dtype == self._tensor.dtype.numpy

    def packed(self, array: Array) -> Array:
        array = from_format(array) if self._is_recoded else array
        array = array.transpose(self._order).reshape(self._bare).astype(self.type.dtype)
        padding = [(0, new - old) for old, new in zip(self._bare, self.type.shape, strict=True)]
        return array if self._bare == self.type.shape else jnp.pad(array, padding)

    def unpacked(self, array: Array) -> Array:
        array = array[tuple(map(slice, self._bare))].reshape(self._reordered)
        dtype = self._tensor.dtype
        array = to_format(array.astype(jnp.float32), dtype) if self._is_recoded else array.astype(dtype.numpy)
        return array.transpose([self._order.index(number) for number in range(array.ndim)])


def loads_of(kernel: Kernel) -> Iterator[Transfer]:
    buffers = kernel.buffers
    for stage, around in stages_of(kernel):
        loop = around[-1]
        made_inside = {ref for child in (loop, *loop.body) for ref in child.produces}
        may_run_ahead = loop.control is not Control.SEQUENTIAL and made_inside.isdisjoint(stage.consumes)
        for each in stage.statements:
            if isinstance(each, Assign) and isinstance(each.value, Read):
                slots = buffers[each.target].slots if may_run_ahead else 1
                yield _transfer(each.target, each.value, around, slots, is_load=True)


def stores_of(kernel: Kernel) -> Iterator[Transfer]:
    for stage, around in stages_of(kernel):
        for each in stage.statements:
            if isinstance(each, Store) and isinstance(each.value, Ref):
                yield _transfer(each.value, each.place, around, slots=1, is_load=False)


def stages_of(kernel: Kernel) -> list[tuple[Stage, tuple[Controller, ...]]]:
    return [(node, around) for node, around in kernel.walk() if isinstance(node, Stage)]


def sides_of(indices: tuple[Index, ...], around: tuple[Controller, ...]) -> tuple[Index, ...]:
    extents = extents_under(around)
    return tuple(index for index in indices if extents.get(index, index.axis.size) > 1)


def _transfer(ref: Ref, place: Read, around: tuple[Controller, ...], slots: int, is_load: bool) -> Transfer:
    sides = sides_of(place.free, around)
    cuts = {each.index: each for controller in around for each in controller.ranges if each.trips > 1}
    return Transfer(ref, place, sides, cuts, slots if sides else 1, is_load)
