"""Stages on a TPU's scalar, vector and matrix units.

A tile with no sides is a scalar. Any other is an array of two dimensions, in the shape that the plan gives it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from ....ir.expr import Combiner, Dot, Expr, Index, Read, Ref, builtin_combiner
from ....ir.ops import DECODINGS
from ....ir.types import DType
from ...evaluator import Array, Tile, Window, split_dot
from ..common.scalars import OPERATIONS, REDUCERS, Operations
from ..common.stages import JaxEvaluator
from .plan import Plan
from .transfers import LANES, STAND_INS


def _decoded(code: Array, dtype: DType) -> Array:
    """The float that has the lowest bits of `code`. The usual way is through an f16, which a TPU lacks."""
    limits, sign, single = dtype.limits, 2 ** (dtype.bits - 1), DType.F32.limits
    magnitude = code & (sign - 1)
    moved = (magnitude << (single.nmant - limits.nmant)) + ((limits.minexp - single.minexp) << single.nmant)
    subnormal = magnitude.astype(jnp.float32) * float(limits.smallest_subnormal)
    value = jnp.where(magnitude < 2**limits.nmant, subnormal, lax.bitcast_convert_type(moved, jnp.float32))
    beyond = math.nan if dtype is DType.F8E4M3 else jnp.where(value == 2.0**limits.maxexp, math.inf, math.nan)
    bits = lax.bitcast_convert_type(jnp.where(value > float(limits.max), beyond, value), jnp.int32)
    return lax.bitcast_convert_type(bits | ((code & sign) << (DType.F32.bits - dtype.bits)), jnp.float32)


_OPERATIONS: Operations = {
    **OPERATIONS,
    "round_bf16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    **{
        f"as_{each}": functools.partial(_decoded, dtype=each)
        for each in (DType.F16, DType.F8E4M3, DType.F8E5M2, DType.F4E2M1)
    },
}

# Any other operation on a float scalar takes a detour through the vector unit.
_SCALAR_UNIT_FLOATS = {"add", "sub", "mul", "max", "min", "lt", "le", "gt", "ge", "eq", "ne", "where", "round_f32"}


class Tiles(JaxEvaluator):
    operations = _OPERATIONS

    def __init__(
        self, plan: Plan, windows: Mapping[Index, Window], refs: Mapping[Ref, Tile], interior: bool = False
    ) -> None:
        super().__init__(windows, refs, interior)
        self._plan = plan

    def register_shape(self, dims: tuple[Index, ...]) -> tuple[int, ...]:
        return self._plan.register_shape(dict(zip(dims, self.shape(dims), strict=True)))

    def turned(self, tile: Tile) -> Tile:
        """A row as a column, or the reverse, if that is how the plan holds it."""
        is_right = tile.array.shape == self.register_shape(tile.dims)
        return tile if is_right else Tile(tile.dims, _transposed(tile.array))

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        if isinstance(node, Dot) and not any(self._is_masked(index) for index in node.over):
            # With nothing to mask, the operands go to the matrix unit in the type that they are stored in.
            left, right = (self.refs[arg] for arg in node.args if isinstance(arg, Ref))
            if _is_matrix_product(left, right, self.dims(node.over)):
                return self.dot(node.precision, left, right, self.dims(node.over))
        return self.turned(super().node(node, args))

    def held(self, ref: Ref, tile: Tile) -> Tile:
        """Only a tile with two sides is kept narrow, since it is rows that share a word."""
        dims = self.dims(ref.indices)
        if len(dims) == 2 or not (ref.stored.is_narrow or ref.stored.is_quantised):
            return super().held(ref, tile)
        return Tile(dims, self._rounded(self.spread(tile, dims), ref.stored))

    def narrowed(self, array: Array, dtype: DType) -> Array:
        if dtype in STAND_INS:
            return self._rounded(self.widen(Tile((), array)).array, dtype).astype(STAND_INS[dtype].numpy)
        return super().narrowed(array, dtype)

    def _rounded(self, array: Array, dtype: DType) -> Array:
        """An integer is in its type's range already."""
        return self.elementwise(f"round_{dtype}", [array]) if dtype.is_float else array

    def positions(self, index: Index) -> Array:
        start, shape = self.integer(self.window(index).start), self.register_shape(self.dims([index]))
        return start + lax.broadcasted_iota(jnp.int32, shape, shape.index(max(shape))) if shape else start

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        raise AssertionError("loads belong to `memory.py`")

    def elementwise(self, op: str, arrays: Sequence[Array]) -> Array:
        is_scalar = not any(array.shape for array in arrays)
        if is_scalar and (arrays[0].dtype == jnp.float32 or op in DECODINGS) and op not in _SCALAR_UNIT_FLOATS:
            return super().elementwise(op, [jnp.full((1, LANES), array) for array in arrays])[0, 0]
        return super().elementwise(op, arrays)

    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        if not tile.dims or tile.dims == dims:
            return tile.array
        is_upright = tile.array.shape[0] > 1
        return tile.array if (tile.dims[0] is dims[0]) == is_upright else _transposed(tile.array)

    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return jnp.broadcast_to(self.align(tile, dims), self.register_shape(dims))

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        (array,) = arrays
        if 1 in array.shape:
            axes = (array.shape.index(array.size),)  # the one side of a row or a column
        for axis in axes:  # Mosaic reduces one at a time
            array = REDUCERS[combiner.name](array, axis=axis, keepdims=True).astype(array.dtype)
        return [array[0, 0] if array.size == 1 else array]

    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile:
        if not _is_matrix_product(left, right, over):
            return self._summed(self.apply("mul", [left, right]), over, precision.computed)
        _, rows, columns = split_dot(left, right, over)
        product = lax.dot_general(
            left.array.astype(precision.numpy),
            right.array.astype(precision.numpy),
            (([left.dims.index(over[0])], [right.dims.index(over[0])]), ([], [])),
            # By default the matrix unit would round f32 operands to bf16.
            precision=lax.Precision.DEFAULT if precision.is_narrow else lax.Precision.HIGHEST,
            preferred_element_type=jnp.float32,
        )
        return Tile((*rows, *columns), product)

    def _summed(self, terms: Tile, over: tuple[Index, ...], dtype: DType) -> Tile:
        if not over:
            return terms
        (total,) = self.reduce(builtin_combiner("add", dtype), [terms.array], tuple(map(terms.dims.index, over)))
        return Tile(tuple(index for index in terms.dims if index not in over), total)

    def _is_masked(self, index: Index) -> bool:
        window = self.window(index)
        return window.valid_start is not None or window.valid_stop is not None


def _is_matrix_product(left: Tile, right: Tile, over: tuple[Index, ...]) -> bool:
    """Any other product is a multiplication and a sum, on the vector unit."""
    shared = tuple(index for index in left.dims if index in right.dims)
    return len(left.dims) == len(right.dims) == 2 and len(over) == 1 and shared == over


def _transposed(array: Array) -> Array:
    return jnp.where(array, jnp.int32(1), jnp.int32(0)).T != 0 if array.dtype == jnp.bool_ else array.T
