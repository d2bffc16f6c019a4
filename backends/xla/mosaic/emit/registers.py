"""Arithmetic on the tiles in the registers of one warpgroup."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.analysis.bit_fields import bit_field
from .....ir.analysis.positions import range_of
from .....ir.expr import Apply, Combiner, Const, Dot, Expr, Index, Reduce, Reduction, Ref, Scan, combiner_of, is_one_of
from .....ir.types import LARGEST_SIZE, DType
from .....ir.walk import postorder, replace, with_args
from ....evaluator import Array, Tile, Window
from ...common.scalars import REDUCERS
from ...common.stages import edges_in, without_edges
from ..plan import Plan, is_truncating
from .ampere.products import Operand, added_product
from .arithmetic.instructions import WRITTEN_OUT, field_as_float, product, quotient
from .arithmetic.rewrites import as_exponential, as_multiply_add, in_base_two, with_scale_contracted
from .arithmetic.scalars import MOSAIC_OPERATIONS, ROUGH_OPERATIONS, natural_divmod
from .arithmetic.trigonometry import sine_and_cosine
from .layouts import Layouts, columns_of
from .shared import InShared
from .warps.pieces import ONE_EACH
from .warps.scans import Scanner
from .warps.trees import combining_step, reduced, reduced_along_rows

_WIDEST_SPARE = 128  # the columns of a second accumulator that the registers have room for


class Registers(Layouts):
    def __init__(
        self, plan: Plan, windows: Mapping[Index, Window], refs: dict[Ref, Tile], interior: bool | Array = False
    ) -> None:
        self._products: dict[Ref, Tile] = {}
        super().__init__(plan, windows, ChainMap(self._products, refs), interior is True)
        self.operations = ROUGH_OPERATIONS if plan.shortcuts.has_rough_functions else MOSAIC_OPERATIONS
        self._is_interior = None if isinstance(interior, bool) else interior  # if that is known only at run time
        self._masks: dict[Expr, Expr] = {}  # the conditions with edges, by the names that stand in for them
        self._contracted: set[Expr] = set()  # the products that are meant to join a multiply-add
        self._strict: set[Expr] = set()  # those that must not
        self._rough: set[Expr] = set()  # the quotients and powers that need not be exact
        self._angles: dict[Expr, tuple[Array, Array]] = {}  # with their sines and cosines, which are found together

    def rewritten(self, values: list[Expr]) -> list[Expr]:
        new: dict[Expr, Expr] = {}
        for node in postorder(values):
            new[node] = self._with_mask_put_off(with_args(node, [new[arg] for arg in node.args]))
            if is_one_of(node, "div", "pow") and self.plan.shortcuts.hides(node):
                self._rough.add(new[node])
            new[node] = self._cheaper(new[node])
            match new[node]:
                case Apply("strict", (Apply("mul") as inner,)) if self.dims(inner.free):
                    self._strict.add(inner)
        return [new[value] for value in values]

    def _with_mask_put_off(self, node: Expr) -> Expr:
        match node:
            case Apply("where", (condition, chosen, otherwise)) if self._is_interior is not None:
                reduces = any(isinstance(each, Reduce | Dot | Scan) for each in postorder([condition]))
                if edges_in([condition]) and not reduces:
                    self._masks[name := Ref(f"#mask{len(self._masks)}", DType.BOOL, condition.free)] = condition
                    return Apply("where", (name, chosen, otherwise))
        return node

    def _masked(self, node: Apply, chosen: Tile, otherwise: Tile) -> Tile:
        """Works a mask out only at the edge of a loop."""
        dims, mask = self.dims(node.free), self._masks[node.args[0]]

        def under(condition: Expr) -> Array:
            if isinstance(condition, Const):
                return self.laid_out(self.spread(chosen if condition.value else otherwise, dims), dims)
            return self.laid_out(
                self.apply("where", [*self.evaluate([condition]), chosen, otherwise], dims).array, dims
            )

        return Tile(dims, lax.cond(self._is_interior, lambda: under(*without_edges([mask])), lambda: under(mask)))

    def _cheaper(self, node: Expr) -> Expr:
        if is_one_of(node, "pow") and node in self._rough:
            node = as_exponential(node)
        node = with_scale_contracted(in_base_two(node), self.plan.shortcuts.rough_scores)
        if exponential := as_multiply_add(node, self.plan.shortcuts.rough_scores):
            self._contracted.add(exponential.args[0].args[0])
            return exponential
        return node

    def settled(self, node: Expr, tile: Tile) -> Tile:
        return tile if node in self._contracted else super().settled(node, tile)

    def evaluate(self, exprs: Sequence[Expr]) -> list[Tile]:
        """Tensor-core products go first: they take their operands as they lie, and add into what they are added to."""
        found = {node: each for node in postorder(exprs) if (each := self.plan.shapes.product_in(node))}
        outside = postorder(exprs, skip=found.__contains__)
        outermost = [
            node for node in dict.fromkeys([*exprs, *(arg for each in outside for arg in each.args)]) if node in found
        ]
        results: dict[Expr, Expr] = {}
        for node in outermost:
            tile = self._multiply(*found[node])
            ref = results[node] = Ref(f"#{len(self._products)}", node.dtype, node.free)
            self._products[ref] = tile
        new = replace(exprs, results)
        tiles = super().evaluate([new[expr] for expr in exprs])
        self._angles.clear()  # they may have been traced in a branch, which now ends
        return tiles

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        if node in self._masks:
            return Tile((), None)
        if isinstance(node, Apply) and node.args[0] in self._masks:
            return self._masked(node, *args[1:])
        if node in self._strict:
            return Tile(dims := self.dims(node.free), product(*self._side_by_side(args, dims)))
        if is_one_of(node, "strict") and node.args[0] in self._strict:
            return args[0]
        if is_one_of(node, "div"):
            return self.settled(node, self._divided(node, *args))
        match node:
            case Ref(stored=dtype):
                return self.value_of(self.refs[node], dtype)
            case Apply("to_f32", (whole,)) if args[0].dims and (field := bit_field(whole)):
                layout, word = self._side_by_side(self.evaluate([field.word]), args[0].dims)
                return Tile(args[0].dims, field_as_float(layout, word, field))
            case Apply("sin" | "cos" as op, (angle,)):
                if angle not in self._angles:
                    self._angles[angle] = sine_and_cosine(*self._side_by_side(args, args[0].dims))
                return Tile(args[0].dims, self._angles[angle][op == "cos"])
            case Apply("floordiv" | "mod" as op, (dividend, Const(int(divisor)))) if divisor > 0:
                if (ends := range_of(dividend)) and ends[0] >= 0:
                    return Tile(args[0].dims, natural_divmod(args[0].array, divisor)[op == "mod"])
        tile = super().node(node, args)
        return self._over_cluster(node, [tile])[0] if isinstance(node, Dot) else tile

    def reduction(self, node: Reduce, args: list[Tile]) -> list[Tile]:
        if node.combiner.is_predefined or not self.dims(node.over):
            return self._over_cluster(node, super().reduction(node, args))
        pairs, dims = zip(args, node.combiner.identity, strict=True), self.dims([*node.free, *node.over])
        parts = [self.spread(self.covering(each, node.over, identity), dims) for each, identity in pairs]
        if rows := self.dims(node.free):
            step = functools.partial(combining_step, layout=self.layout(rows))
            totals = reduced_along_rows(
                functools.partial(self.merge, node.combiner, step=step), parts, self.layout(rows)
            )
            return [Tile(rows, each) for each in totals]
        totals = reduced(functools.partial(self.merge, node.combiner, step=combining_step), parts, self.layout(dims))
        return self._over_cluster(node, [Tile((), each) for each in totals])

    def scan(self, node: Scan, arrays: Sequence[Array], dims: tuple[Index, ...]) -> list[Array]:
        layout = self.layout(dims[:1]) if self.rows else ONE_EACH
        merge = functools.partial(self.merge, node.combiner, step=functools.partial(combining_step, layout=layout))
        scanner = Scanner(merge, list(map(self.constant, node.combiner.identity)), node.is_backward, layout)

        def of_other_blocks(total: list[Array]) -> list[Array]:
            if not self.cluster or node.along not in self.plan.shapes.spread:
                return scanner.identity
            totals, before = list(enumerate(zip(*map(self.cluster.exchanged, total), strict=True))), scanner.identity
            for rank, theirs in totals[:0:-1] if node.is_backward else totals[:-1]:
                is_ahead = self.cluster.rank < rank if node.is_backward else self.cluster.rank > rank
                before = [jnp.where(is_ahead, *each) for each in zip(merge(before, theirs), before, strict=True)]
            return before

        if self.rows:
            return scanner.along_rows(arrays)
        return scanner.along_lanes(arrays, self.layout(dims), self.plan.vector_width(node.along), of_other_blocks)

    def _over_cluster(self, node: Reduction, ours: list[Tile]) -> list[Tile]:
        """Every block merges the blocks' results in the same order, so all get the same bits."""
        if not self.cluster or self.plan.shapes.spread.isdisjoint(node.over):
            return ours
        results = zip(*(self.cluster.exchanged(tile.array) for tile in ours), strict=True)
        merge = functools.partial(self.merge, combiner_of(node), step=combining_step)
        return [Tile((), array) for array in functools.reduce(merge, map(list, results))]

    def apply(self, op: str, args: Sequence[Tile], dims: tuple[Index, ...] | None = None) -> Tile:
        if op not in ("floordiv", "mod", "pow") or dims is None or args[0].array.dtype != jnp.float32:
            return super().apply(op, args, dims)
        return Tile(dims, WRITTEN_OUT[op](*self._side_by_side(args, dims)))

    def _side_by_side(self, tiles: Sequence[Tile], dims: tuple[Index, ...]) -> list[Any]:
        """The layout of a tile with these dimensions, and then the tiles in it."""
        layout = self.layout(dims) if dims else plgpu.Layout.WG_SPLAT(())
        return [layout, *(self.laid_out(self.spread(tile, dims), dims) for tile in tiles)]

    def elementwise(self, op: str, arrays: Sequence[Array]) -> Array:
        """Mosaic cannot select among tiles by a scalar, and these operations might."""
        selects = op in ("where", "floordiv", "mod", "pow", "shl", "shr")
        return super().elementwise(op, jnp.broadcast_arrays(*arrays) if selects else arrays)

    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
        if combiner.is_builtin:
            return [_axis_by_axis(combiner.name, arrays[0], axes)]
        # An argmax or argmin is the extreme, which a NaN is too, and then the least position that has it.
        values, positions = arrays
        best = _axis_by_axis(combiner.name.removeprefix("arg"), values, axes)
        kept = [axis for axis in range(values.ndim) if axis not in axes]
        has_it = (values == lax.broadcast_in_dim(best, values.shape, kept)) | (values != values)
        return [best, _axis_by_axis("min", jnp.where(has_it, positions, LARGEST_SIZE), axes)]

    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile:
        terms = self.apply("mul", [left, right])
        axes = tuple(terms.dims.index(index) for index in over)
        kept = tuple(index for index in terms.dims if index not in over)
        return Tile(kept, _axis_by_axis("add", terms.array, axes))

    def _divided(self, node: Apply, dividend: Tile, divisor: Tile) -> Tile:
        """Where many elements have one divisor, they share its reciprocal."""
        dims, one, known = self.dims(node.free), Tile((), jnp.float32(1)), node.args[1]
        is_exact = node not in self._rough
        if isinstance(known, Const) and 2.0**-100 < abs(known.value) < 2.0**100:
            reciprocal = Tile((), jnp.float32(np.float32(1) / np.float32(known.value)))
            is_exact &= abs(math.frexp(known.value)[0]) != 0.5
        elif isinstance(known, Const) or divisor.dims == dims:
            operands = [dividend, divisor]
            return (
                Tile(dims, quotient(*self._side_by_side(operands, dims))) if is_exact else self.apply("div", operands)
            )
        else:
            reciprocal = self.apply("div", [one, divisor])
            if is_exact:  # the plain exact division has a subroutine, and a call among whole tiles takes registers
                reciprocal = Tile(divisor.dims, quotient(*self._side_by_side([one, divisor, reciprocal], divisor.dims)))
        if is_exact:
            return Tile(dims, quotient(*self._side_by_side([dividend, divisor, reciprocal], dims)))
        return self.apply("mul", [dividend, reciprocal], dims)

    def as_operand(self, ref: Ref, *depths: Index) -> Tile:
        """A tile for the tensor cores: in their format, and zero where a depth of it does not count."""
        tile = self.refs[ref]
        if padded := tuple(each for each in depths if self.window(each).valid_stop is not None):
            tile = self.covering(self.widen(tile), padded, Const(0.0))
        return Tile(tile.dims, tile.array.astype(ref.stored.numpy))

    def start_product(self, dot: Dot, accumulator: Any, first: int = 0) -> int:
        """Has the tensor cores add a product, from its column `first` on, and returns how many requests that took."""
        left, right = self.plan.shapes.operands(dot)
        (rows, columns), (depth,) = self.dims(dot.free), self.dims(dot.over)
        a, b = self.refs[left].array, self.refs[right].array
        shared = [each for each in (a, b) if isinstance(each, InShared)]  # the copy engine pads these with zeros
        a = a if isinstance(a, InShared) else self.as_operand(left, depth).array
        pieces = self.pieces((rows, depth, columns), shared, self.offset)
        if accumulator.shape[1] < self.window(columns).extent:
            pieces = [{**each, columns: (first, accumulator.shape[1])} for each in pieces]
        for cuts in pieces:
            start, width = cuts[columns]
            plgpu.wgmma(
                accumulator if width == accumulator.shape[1] else accumulator.at[:, start : start + width],
                a.piece((rows, depth), cuts) if isinstance(a, InShared) else columns_of(a, *cuts[depth]),
                b.piece((depth, columns), cuts),
            )
        return len(pieces)

    def accumulator(self, dot: Dot) -> Any:
        return plgpu.ACC(self.shape(self.dims(dot.free)), dot.dtype.numpy)

    def _multiply(self, dot: Dot, addend: Expr | None) -> Tile:
        """A sum of products goes into one accumulator, with no wait between them."""
        dims, dots = self.dims(dot.free), [dot]
        while addend is not None and addend.free == dot.free and (earlier := self.plan.shapes.product_in(addend)):
            if is_one_of(addend, "strict"):  # it must have the bits that it has alone
                break
            dots, addend = [earlier[0], *dots], earlier[1]

        start = None if addend is None else self.spread(self.evaluate([addend])[0], dims)
        if not self.plan.has_free_engines:
            total = jnp.zeros(self.shape(dims), dot.dtype.numpy) if start is None else start
            return Tile(dims, functools.reduce(self._added_by_warps, dots, total))
        if start is not None and any(map(is_truncating, dots)):
            return Tile(dims, functools.reduce(self._added_outside, dots, start))

        def into(accumulator: Any) -> None:
            for each in dots:
                self.start_product(each, accumulator)

        def afresh(accumulator: Any) -> Array:
            into(accumulator)
            return accumulator[...]

        if start is None:
            return Tile(dims, pl.run_scoped(afresh, self.accumulator(dot)))
        return Tile(dims, pl.run_state(into)(plgpu.ACC.init(start)))

    def _added_outside(self, total: Array, dot: Dot) -> Array:
        """The registers have no room for a second wide accumulator, so that takes two turns."""
        (height, width), parts = total.shape, []
        step = width // 2 if width > _WIDEST_SPARE and dot.is_eight_bit else width

        def part(first: int, accumulator: Any) -> Array:
            self.start_product(dot, accumulator, first)
            return accumulator[...]

        for first in range(0, width, step):
            added = pl.run_scoped(functools.partial(part, first), plgpu.ACC((height, step), jnp.float32))
            parts.append(lax.optimization_barrier(columns_of(total, first, step) + added))
        return jnp.concatenate(parts, axis=1) if parts[1:] else parts[0]

    def _added_by_warps(self, total: Array, dot: Dot) -> Array:
        (left, right), (depth,) = self.plan.shapes.operands(dot), self.dims(dot.over)
        a, b = self.refs[left].array, self.refs[right].array
        a = Operand(a, depth, self.offset) if isinstance(a, InShared) else self.as_operand(left, depth).array
        return added_product(total, a, Operand(b, depth, 0))


def _axis_by_axis(combiner: str, array: Array, axes: Sequence[int]) -> Array:
    """Mosaic reduces only one at a time."""
    return functools.reduce(lambda rest, axis: REDUCERS[combiner](rest, axis=axis), sorted(axes, reverse=True), array)
