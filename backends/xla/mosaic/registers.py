"""Tiles in the registers of one warpgroup."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....ir.expr import Apply, Combiner, Const, Dot, Expr, Index, Read, Ref, apply
from ....ir.types import DType
from ....ir.walk import postorder, replace, rewrite
from ...evaluator import Array, Tile, Window
from ..scalars import OPERATIONS, Operations, integer_power
from ..stages import JaxEvaluator
from .plan import Plan

_REDUCERS = {"add": jnp.sum, "mul": jnp.prod, "max": jnp.max, "min": jnp.min}


def _not(x: Array) -> Array:
    """Mosaic's own goes through an integer, which it then cannot narrow to a bool."""
    return x ^ (True if x.dtype == jnp.bool_ else -1)


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1.0, nearest)


def _log1p(x: Array) -> Array:
    """The ratio undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    return jnp.where((rounded == 1.0) | (x == math.inf), x, jnp.log(rounded) * (x / (rounded - 1.0)))


def _erf(x: Array) -> Array:
    """Formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7; near 0, where that is not enough, Taylor's series."""
    t = 1.0 / (1.0 + 0.3275911 * jnp.abs(x))
    tail = t * _polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)) * jnp.exp(-x * x)
    series = x * _polynomial(x * x, [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5)])
    return jnp.where(jnp.abs(x) < 0.4, series, jnp.where(x < 0, tail - 1.0, 1.0 - tail))


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype == jnp.int32:
        return integer_power(base, exponent)
    size = jnp.abs(base)
    magnitude = jnp.where((exponent == 0) | (base == 1) | ((size == 1) & (exponent == exponent)), 1.0, jnp.exp(exponent * jnp.log(size)))
    is_whole = _floor(exponent) == exponent
    is_odd = is_whole & (_floor(exponent * 0.5) != exponent * 0.5)
    signed = jnp.where(is_odd & ((base < 0) | (1.0 / base < 0)), -magnitude, magnitude)
    return jnp.where((base < 0) & (size < math.inf) & _not(is_whole), math.nan, signed)


_OPERATIONS: Operations = {
    **OPERATIONS,
    "not": _not,
    "erf": _erf,
    "floor": _floor,
    "pow": _power,
    "log1p": _log1p,
    "round_bf16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    "round_f16": lambda x: x.astype(jnp.float16).astype(jnp.float32),
}


@dataclass(frozen=True)
class InShared:
    """Stands in a `Tile` for an array that is still in shared memory. The tile's dimensions are in memory order."""

    memory: Any


class Registers(JaxEvaluator):
    operations = _OPERATIONS

    def __init__(
        self, plan: Plan, windows: Mapping[Index, Window], refs: dict[Ref, Tile], interior: bool = False
    ) -> None:
        self._products: dict[Ref, Tile] = {}
        super().__init__(windows, ChainMap(self._products, refs), interior)
        self._plan = plan
        self.while_multiplying: Callable[[], None] = lambda: None  # runs between a product's start and its end

    def dims(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(sorted(super().dims(indices), key=lambda index: index is not self._plan.rows))

    def layout(self, dims: tuple[Index, ...]) -> Any:
        if self._plan.rows is None:
            return plgpu.Layout.WG_STRIDED(self.shape(dims), vec_size=self._plan.vector_width(dims[0]))
        if len(dims) == 2:
            return plgpu.Layout.WGMMA
        return plgpu.Layout.WGMMA.reduce(1 if dims[0] is self._plan.rows else 0)

    @property
    def has_rows(self) -> bool:
        return self._plan.rows is not None

    def holds_pairs(self, dims: tuple[Index, ...]) -> bool:
        return self.has_rows and any(index is not self._plan.rows for index in dims)

    def laid_out(self, array: Array, dims: tuple[Index, ...]) -> Array:
        return plgpu.layout_cast(array, self.layout(dims)) if dims else array

    def compute(self, values: list[Expr]) -> list[Tile]:
        new = rewrite(values, _in_base_two) if self._plan.may_approximate else {}
        return super().compute([new.get(value, value) for value in values])

    def evaluate(self, exprs: Sequence[Expr]) -> list[Tile]:
        """Tensor-core products go first: they take their operands as they lie, and add into what they are added to."""
        found = {node: each for node in postorder(exprs) if (each := _product_in(node, self._plan))}
        outside = postorder(exprs, skip=found.__contains__)
        outermost = [node for node in dict.fromkeys([*exprs, *(arg for each in outside for arg in each.args)]) if node in found]
        results: dict[Expr, Expr] = {}
        for node in outermost:
            dot, addend = found[node]
            tile = self._multiply(dot, self.evaluate([addend])[0] if addend else None)
            ref = results[node] = Ref(f"#{len(self._products)}", DType.F32, node.free)
            self._products[ref] = tile
        new = replace(exprs, results)
        return super().evaluate([new[expr] for expr in exprs])

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        if isinstance(node, Apply) and node.op == "div" and self._divides_by_reciprocal(node, args):
            args = [args[0], self.apply("div", [Tile((), jnp.float32(1)), args[1]])]
            tile = self.apply("mul", args, self.dims(node.free))
            return self.settled(node, tile)
        return super().node(node, args)

    def positions(self, index: Index) -> Array:
        start, dims = self.integer(self.window(index).start), self.dims([index])
        if not dims:
            return start
        return plgpu.broadcasted_iota(jnp.int32, self.shape(dims), 0, layout=self.layout(dims)) + start

    def read(self, node: Read, positions: list[Tile]) -> Tile:
        raise AssertionError("loads belong to `memory.py`")

    def widen(self, tile: Tile) -> Tile:
        if isinstance(tile.array, InShared):
            dims = self.dims(tile.dims)
            tile = Tile(dims, plgpu.load(_oriented(tile, dims), layout=self.layout(dims), optimized=False))
        if tile.array.dtype == jnp.int8:
            return Tile(tile.dims, tile.array.astype(jnp.int32) != 0)
        return super().widen(tile)

    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        return self.spread(tile, dims) if tile.dims else tile.array

    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        if tile.dims == dims:
            return tile.array
        places = [dims.index(index) for index in tile.dims]
        return self.laid_out(lax.broadcast_in_dim(tile.array, self.shape(dims), places), dims)

    def rounded(self, product: Array) -> Array:
        return product + 0.0  # becomes a multiply-add of its own, at no cost

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        return [_REDUCERS[combiner.name](arrays[0], axis=axes)]

    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile:
        product = self.apply("mul", [left, right])
        axes = tuple(product.dims.index(index) for index in over)
        kept = tuple(index for index in product.dims if index not in over)
        return Tile(kept, jnp.sum(product.array, axis=axes) if axes else product.array)

    def _divides_by_reciprocal(self, node: Apply, args: list[Tile]) -> bool:
        """One division serves many elements. It costs a rounding, which a narrow result hides."""
        if isinstance(divisor := node.args[1], Const):
            return 2.0**-100 < abs(divisor.value) < 2.0**100
        return self._plan.is_narrow and len(args[1].dims) < len(args[0].dims)

    def _multiply(self, dot: Dot, addend: Tile | None) -> Tile:
        rows, (depth,) = self._plan.rows, self.dims(dot.over)
        assert rows is not None
        left, right = (self.refs[arg] for arg in sorted(dot.args, key=lambda arg: rows not in arg.free) if isinstance(arg, Ref))
        dims = self.dims(dot.free)
        b = _oriented(right, (depth, dims[1]))
        if isinstance(left.array, InShared):  # a shared tile has zeros wherever its positions do not count
            a = _oriented(left, (rows, depth))
        elif self.window(depth).valid_start is None:
            a = left.array
        else:
            a = self.covering(self.widen(left), dot.over, Const(0.0)).array.astype(dot.precision.numpy)

        def into(accumulator: Any) -> None:
            plgpu.wgmma(accumulator, a, b)
            self.while_multiplying()

        def afresh(accumulator: Any) -> Array:
            into(accumulator)
            return accumulator[...]

        if addend is None:
            return Tile(dims, pl.run_scoped(afresh, plgpu.ACC(self.shape(dims), jnp.float32)))
        return Tile(dims, pl.run_state(into)(plgpu.ACC.init(self.spread(addend, dims))))


def _in_base_two(node: Expr) -> Expr:
    """exp(x * c) = exp2(x * (c * log2(e))). The hardware has only exp2, so this saves a multiplication."""
    match node:
        case Apply("exp", (Apply("mul", (x, Const(scale))),)) if abs(scale) < 2.0**100:
            return apply("exp2", apply("mul", x, Const(scale * math.log2(math.e))))
    return node


def _product_in(node: Expr, plan: Plan) -> tuple[Dot, Expr | None] | None:
    """A tensor-core product, alone or with what it is added to."""
    match node:
        case Dot() if plan.uses_tensor_cores(node):
            return node, None
        case Apply("add", (addend, Dot() as dot)) if plan.uses_tensor_cores(dot):
            return dot, addend
    return None


def _oriented(tile: Tile, dims: tuple[Index, ...]) -> Any:
    return tile.array.memory if tile.dims == dims else tile.array.memory.transpose((1, 0))
