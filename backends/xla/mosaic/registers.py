"""Tiles in the registers of one warpgroup."""

from __future__ import annotations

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
from ..scalars import REDUCERS
from ..stages import JaxEvaluator
from .plan import Plan
from .scalars import MOSAIC_OPERATIONS


@dataclass(frozen=True)
class InShared:
    """Stands in a `Tile` for an array that is still in shared memory. The tile's dimensions are in memory order."""

    memory: Any


class Registers(JaxEvaluator):
    operations = MOSAIC_OPERATIONS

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

    def short_rows(self, dims: tuple[Index, ...]) -> range | None:
        """The rows that are not padding, if a tile of these dimensions has any that are."""
        rows = self._plan.rows
        return range(self._plan.extents[rows]) if self._plan.is_padded and rows in dims else None

    def at_row(self, row: Array) -> tuple[Registers, Tile]:
        """An evaluator for just one of the rows, and which of ours that is."""
        rows = self._plan.rows
        assert rows
        position = self.integer(self.window(rows).start + row)
        is_row = self.apply("eq", [self.node(rows, []), Tile((), position)])
        return Registers(self._plan, {**self.windows, rows: Window(position, 1)}, dict(self.refs)), is_row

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
        outermost = [
            node for node in dict.fromkeys([*exprs, *(arg for each in outside for arg in each.args)]) if node in found
        ]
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

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        return [REDUCERS[combiner.name](arrays[0], axis=axes)]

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
        left, right = (
            self.refs[arg] for arg in sorted(dot.args, key=lambda arg: rows not in arg.free) if isinstance(arg, Ref)
        )
        dims = self.dims(dot.free)
        b = _oriented(right, (depth, dims[1]))
        if isinstance(left.array, InShared):  # a shared tile has zeros wherever its positions do not count
            a = _oriented(left, (rows, depth))
        elif self.window(depth).valid_start is None and self.window(depth).valid_stop is None:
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
