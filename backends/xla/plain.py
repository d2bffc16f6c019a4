"""A nest as plain `jax.numpy` on whole arrays, as someone would write it for `jax.jit`: the baseline of `compare`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir.expr import Combiner, Dot, Expr, Index, Ranked, Read, free_in, positions_in
from ...ir.graph import Definition, Nest, Scatter
from ...ir.types import DType, Tensor
from ...ir.walk import reads_in
from ..evaluator import Array, Tile, aligned, split_dot
from ..reference.arrays import NumpyEvaluator
from .common.scalars import REDUCERS
from .common.stages import JaxEvaluator

_MOST_LISTED = 2**22  # positions that are worked out while tracing, to see whether they make a slice


def run_nest(nest: Nest, tensors: dict[Tensor, Array]) -> None:
    for definition in nest.definitions:
        tensors[definition.tensor] = whole_value(definition, tensors)
    if nest.scatter:
        tensors[nest.writes[0]] = _Arrays(tensors).scattered(tensors[nest.writes[0]], nest.scatter)


def whole_value(definition: Definition, tensors: Mapping[Tensor, Array]) -> Array:
    arrays, tensor = (
        _Arrays(tensors, definition.tensor.dtype if isinstance(definition.body, Dot) else None),
        definition.tensor,
    )
    value = arrays.spread(arrays.evaluate([definition.body])[0], arrays.dims(definition.indices))
    return arrays.narrowed(value.reshape(tensor.shape), tensor.dtype)


class _Arrays(JaxEvaluator):
    def __init__(self, tensors: Mapping[Tensor, Array], stored: DType | None = None) -> None:
        super().__init__({}, {})
        self._stored = stored  # the type that a product's result goes straight into
        self._tensors = tensors

    def positions(self, index: Index) -> Array:
        return lax.iota(jnp.int32, index.axis.size).reshape(self.shape(self.dims([index])))

    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return aligned(tile, dims)

    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return jnp.broadcast_to(aligned(tile, dims), self.shape(dims))

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        """Axes that are read whole stay as they are. The others are reshaped if that will do, or else gathered."""
        array = self._tensors[node.tensor]
        if array.size == 0:
            return Tile(self.dims(node.free), jnp.zeros(self.shape(self.dims(node.free)), array.dtype))
        picked, whole = _parted(node.args, array.shape)
        kept, dims = self.dims(whole.values()), self.dims(free_in(node.args[place] for place in picked))
        array = array.transpose([*picked, *whole])
        if found := self._as_slice([node.args[place] for place in picked], array.shape[: len(picked)], dims):
            start, dims = found
            array = array.reshape(-1, *array.shape[len(picked) :])[start : start + positions_in(dims)]
        else:
            array = array.at[tuple(self.align(positions[place], dims) for place in picked)].get(mode="clip")
        return Tile((*dims, *kept), array.reshape(self.shape((*dims, *kept))))

    def _as_slice(
        self, args: list[Expr], sizes: Sequence[int], dims: tuple[Index, ...]
    ) -> tuple[int, tuple[Index, ...]] | None:
        """Where the positions start, and the order of `dims` in which they are consecutive."""
        if reads_in(args) or not 0 < positions_in(dims) <= _MOST_LISTED:
            return None
        known, offsets = NumpyEvaluator({}, np.float32), np.zeros(self.shape(dims), np.int64)
        for tile, size in zip(known.evaluate(args), sizes, strict=True):
            offsets = offsets * size + np.clip(known.spread(tile, dims), 0, size - 1)
        order = sorted(range(len(dims)), key=lambda axis: -np.diff(offsets, axis=axis).flat[0])
        is_consecutive = np.all(np.diff(offsets.transpose(order).ravel()) == 1)
        return (int(offsets.flat[0]), tuple(dims[axis] for axis in order)) if is_consecutive else None

    def scattered(self, base: Array, scatter: Scatter) -> Array:
        picked, whole = _parted(scatter.positions, base.shape)
        kept = self.dims(whole.values())
        dims, order = tuple(each for each in self.dims(scatter.indices) if each not in kept), [*picked, *whole]
        value, *positions = self.evaluate([scatter.value, *(scatter.positions[place] for place in picked)])
        values = self.spread(value, (*dims, *kept)).reshape(*self.shape(dims), *(base.shape[each] for each in whole))
        # JAX would count a negative position from the end.
        places = tuple(jnp.where(each < 0, base.size, each) for each in (self.spread(tile, dims) for tile in positions))
        method = {"replace": "set", "mul": "multiply"}.get(scatter.op, scatter.op)
        updated = getattr(base.transpose(order).at[places], method)(values.astype(base.dtype), mode="drop")
        return updated.transpose(np.argsort(order))

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        if combiner.is_builtin:
            return [REDUCERS[combiner.name](arrays[0], axis=axes, initial=combiner.identity[0].value)]
        identity = [self.constant(each) for each in combiner.identity]
        return list(lax.reduce(list(arrays), identity, functools.partial(self.merge, combiner), axes))

    def ranked(self, node: Ranked, keys: Tile, rank: Tile) -> Tile:
        keys = self.apply("ordinal", [keys]) if node.args[0].dtype.is_float else keys
        return self.picked(node, keys, rank, lambda x: lax.top_k(x, positions_in(node.args[1].free))[1], jnp)

    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile:
        return product(precision, left, right, over, self._stored)


def product(
    precision: DType, left: Tile, right: Tile, over: tuple[Index, ...], stored: DType | None, is_eight_bit: bool = False
) -> Tile:
    """By default a GPU would round f32 operands to 11 bits, and a whole sum in fp8 to 14."""
    batch, rows, columns = split_dot(left, right, over)
    places = [tuple([tile.dims.index(index) for index in group] for tile in (left, right)) for group in (over, batch)]
    operands = (tile.array if is_eight_bit else tile.array.astype(precision.numpy) for tile in (left, right))
    exactness = lax.Precision.DEFAULT if precision.is_narrow and not is_eight_bit else lax.Precision.HIGHEST
    array = lax.dot_general(
        *operands, tuple(places), exactness, (precision if stored is precision else precision.computed).numpy
    )  # type: ignore[call-arg]
    return Tile((*batch, *rows, *columns), array)


def _parted(positions: Sequence[Expr], shape: Sequence[int]) -> tuple[list[int], dict[int, Index]]:
    """The places of the positions that pick; and the index of each other, which alone runs over its whole axis."""
    whole = {
        place: each
        for place, (each, size) in enumerate(zip(positions, shape, strict=True))
        if isinstance(each, Index) and each.axis.size == size and sum(each in other.free for other in positions) == 1
    }
    return [place for place in range(len(shape)) if place not in whole], whole
