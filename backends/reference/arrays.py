"""Tiles as NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.expr import Combiner, Const, Index, Ranked, Read, Ref, Scan
from ...ir.ops import OPS
from ...ir.types import DType, Tensor
from ..evaluator import Array, Evaluator, Tile, Window, aligned, split_dot


class NumpyEvaluator(Evaluator):
    """Computes floats in `float_type`. Call it under `np.errstate(all="ignore")`: infinities and NaN are values.

    A tile is added up in float64 and rounded once. NumPy's own order, and so its error, would depend on the layout.
    """

    def __init__(
        self,
        tensors: Mapping[Tensor, Array],
        float_type: type[np.floating],
        windows: Mapping[Index, Window] | None = None,
        refs: Mapping[Ref, Tile] | None = None,
    ) -> None:
        super().__init__(windows or {}, {} if refs is None else refs)
        self.tensors = tensors
        self._float = float_type

    def constant(self, node: Const) -> Array:
        return np.asarray(node.value, self._float if node.dtype.is_float else node.dtype.numpy)

    def integer(self, value: Array) -> Array:
        return np.asarray(value, np.int32)

    def positions(self, index: Index) -> Array:
        window = self.window(index)
        positions = np.arange(window.start, window.start + window.extent, dtype=np.int32)
        return positions.reshape(self.shape(self.dims([index])))

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        array, dims = self.tensors[node.tensor], self.dims(node.free)
        if array.size == 0:
            return Tile(dims, np.zeros(self.shape(dims), array.dtype))
        if node.args == node.free and all(map(self._is_inside, node.free, array.shape)):
            places = tuple(slice(each.start, each.start + each.extent) for each in map(self.window, node.free))
            return Tile(dims, array[places].reshape(self.shape(dims)))
        wanted = [self.align(position, dims) for position in positions]
        clipped = [np.clip(place, 0, size - 1) for place, size in zip(wanted, array.shape, strict=True)]
        values = self._computed(np.broadcast_to(array[tuple(clipped)], self.shape(dims)))
        if node.dtype.is_float:  # what is undefined is NaN, so that nothing can quietly depend on it
            for place, inside in zip(wanted, clipped, strict=True):
                values = values if np.array_equal(place, inside) else np.where(place == inside, values, np.nan)
        return Tile(dims, values)

    def widen(self, tile: Tile) -> Tile:
        return Tile(tile.dims, self._computed(tile.array))

    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return aligned(tile, dims)

    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return np.broadcast_to(aligned(tile, dims), self.shape(dims))

    def elementwise(self, op: str, arrays: Sequence[Array]) -> Array:
        return self._computed(OPS[op].meaning(*arrays))

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        if combiner.is_builtin:
            ufunc: np.ufunc = OPS[combiner.name].meaning  # type: ignore[assignment]
            (array,), (identity,) = arrays, combiner.identity
            dtype = _summed_in(array) if combiner.name == "add" else array.dtype
            return [self._computed(ufunc.reduce(array, axis=axes, dtype=dtype, initial=identity.value))]
        return self.reduce_in_tree(combiner, arrays, axes, np)

    def scan(self, node: Scan, arrays: Sequence[Array], dims: tuple[Index, ...]) -> list[Array]:
        """By a function of the user's, each round merges every element with the one that is twice as far back."""
        place, order = dims.index(node.along), slice(None, None, -1 if node.is_backward else 1)
        rows = [np.array(np.moveaxis(array, place, 0)[order]) for array in arrays]
        if node.combiner.is_builtin:
            ufunc: np.ufunc = OPS[node.combiner.name].meaning  # type: ignore[assignment]
            rows = [ufunc.accumulate(rows[0], dtype=_summed_in(rows[0]))]
        for distance in () if node.combiner.is_builtin else (1 << n for n in range((len(rows[0]) - 1).bit_length())):
            merged = self.merge(node.combiner, [row[:-distance] for row in rows], [row[distance:] for row in rows])
            for row, new in zip(rows, [np.array(each) for each in merged], strict=True):
                row[distance:] = new
        return [self._computed(np.moveaxis(row[order], 0, place)) for row in rows]

    def ranked(self, node: Ranked, keys: Tile, rank: Tile) -> Tile:
        def in_order(x: Array) -> Array:
            return np.lexsort((-x, x == x) if x.dtype.kind == "f" else (~x,)).astype(np.int32)

        return self.picked(node, keys, rank, in_order, np)

    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile:
        batch, rows, columns = split_dot(left, right, over)

        def matrices(tile: Tile, *groups: tuple[Index, ...]) -> Array:
            array = self.spread(tile, tuple(index for group in groups for index in group))
            return array.astype(_summed_in(array), copy=False).reshape([math.prod(self.shape(each)) for each in groups])

        product = np.matmul(matrices(left, batch, rows, over), matrices(right, batch, over, columns))
        dims = (*batch, *rows, *columns)
        return Tile(dims, self._computed(product).reshape(self.shape(dims)))

    def _is_inside(self, index: Index, size: int) -> bool:
        return bool(self.window(index).start + self.window(index).extent <= size)

    def _computed(self, array: Array) -> Array:
        array = np.asarray(array)
        is_integer = np.can_cast(array.dtype, np.int64)  # those of 4 bits have no kind
        return array if array.dtype == bool else array.astype(np.int32 if is_integer else self._float, copy=False)


def _summed_in(array: Array) -> Any:
    return np.float64 if array.dtype.kind == "f" else array.dtype
