"""One warpgroup's part of a product over the rows. The first side of its result takes their place."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .....ir.expr import Index, Ref
from ....evaluator import Array, Tile, Window
from ...common.trips import Number
from ..plan import Plan
from ..plan.crossing import Crossing
from .ampere.products import Operand, added_product
from .registers import Registers


class Part(Registers):
    def __init__(
        self, plan: Plan, crossing: Crossing, windows: Mapping[Index, Window], refs: dict[Ref, Tile], worker: Number
    ) -> None:
        super().__init__(plan, windows, refs)
        self._crossing, self.rows = crossing, crossing.dims[0]
        self.is_own = crossing.parts == plan.workers or worker < crossing.parts  # or else it repeats another's
        length = plan.shapes.extents[crossing.divided] // crossing.parts
        number = worker if crossing.parts == plan.workers else 0  # there are at most three, so then there is one part
        self._starts = [number * length if each is crossing.divided else 0 for each in crossing.dims]
        self.take(crossing.divided, number, length)

    def new_accumulator(self) -> Any:
        return plgpu.ACC(self.shape(self._crossing.dims), jnp.float32)

    def start(self, accumulator: Any) -> int:
        """Returns how many requests that took of the tensor cores."""
        (top, side), depth = self._crossing.dims, self.plan.shapes.rows
        assert depth
        a, b = (self.refs[each].array for each in self._crossing.operands)
        height, width, length = self.shape((top, side, depth))
        down, across = self._starts
        wide, deep = min(width, b.longest_piece(side)), min(each.longest_piece(depth) for each in (a, b))
        pieces = list(itertools.product(range(0, length, deep), range(0, width, wide)))
        for first, left in pieces:
            cuts = {top: (down, height), depth: (first, deep), side: (across + left, wide)}
            target = accumulator if wide == width else accumulator.at[:, left : left + wide]
            plgpu.wgmma(target, a.piece((top, depth), cuts), b.piece((depth, side), cuts))
        return len(pieces)

    def product(self) -> Tile:
        if not self.plan.has_free_engines:
            dims, depth = self._crossing.dims, self.plan.shapes.rows
            assert depth
            pairs = zip(self._crossing.operands, self._starts, strict=True)
            left, right = (Operand(self.refs[ref].array, depth, start) for ref, start in pairs)
            return Tile(dims, added_product(jnp.zeros(self.shape(dims), jnp.float32), left, right))

        def finished(accumulator: Any) -> Array:
            self.start(accumulator)
            return accumulator[...]

        return Tile(self._crossing.dims, pl.run_scoped(finished, self.new_accumulator()))
