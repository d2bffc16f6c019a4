"""Chooses the *rows* of a kernel: the side that its two-sided tiles share, and that is dealt out to its threads.

The choice depends on the tiles' sizes. The cost model asks it of sizes that it tries, and a back end of the final ones.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..expr import Dot, Expr, Index, Reduce, Scan, free_in
from ..schedule import Engine, Kernel, Store
from ..target import Role, Target
from ..types import DType
from ..walk import postorder
from .crossing import crossing_products
from .transfers import ends_of

TileOf = Callable[[Index], int]


class _Copy(NamedTuple):
    indices: tuple[Index, ...]  # in the array's order
    is_store: bool
    is_rigid: bool  # whether it is staged, and cannot be turned


def can_be_turned(dtype: DType) -> bool:
    """Threads can transpose only 16-bit elements on their way out of the staging memory."""
    return dtype.size_bytes == 2


class Rows:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._target, self._states = target, [ref for loop in kernel.controllers for ref in loop.produces]
        self._rule, buffers = target.rule(Role.ROWS), kernel.buffers
        values = [*postorder(value for stage in kernel.stages for value in stage.values), *buffers]
        terms: dict[Expr, tuple[Index, ...]] = {}
        self._reduced = set[Index]()
        for node in (each for each in values if isinstance(each, Reduce | Dot)):
            terms[node] = free_in([*node.args, *node.over])
            self._reduced.update(node.over)
        self._reduced.update(node.along for node in values if isinstance(node, Scan))
        self._dots = {node: indices for node, indices in terms.items() if isinstance(node, Dot)}
        self._crossing = set(crossing_products(kernel).values())
        self._domains = dict.fromkeys(terms.get(node, node.free) for node in values)
        self._copies, self._loaded = list[_Copy](), set[Expr]()
        for each in (each for stage in kernel.stages if stage.engine is Engine.COPY for each in stage.statements):
            ref, place = ends_of(each)
            is_rigid = buffers[ref].space == target.staging.name and not can_be_turned(place.tensor.dtype)
            self._copies.append(_Copy(place.free, isinstance(each, Store), is_rigid))
            self._loaded.update(() if isinstance(each, Store) else [ref])

    def matrices(self, tile_of: TileOf) -> list[tuple[Index, ...]]:
        """The sides of the tiles that must have the rows: the results of matrix products, or else all with two."""
        domains = [dot.free for dot in self.products(tile_of) if dot not in self._crossing] or self._domains
        return [sides for each in domains if len(sides := _wide(each, tile_of)) > 1]

    def chosen(self, tile_of: TileOf) -> Index | None:
        """If those have no side in common, it is one that most of them have."""
        votes = Counter(index for sides in self.matrices(tile_of) for index in sides)
        return max(votes, key=lambda index: (votes[index], self._merit(index, tile_of)), default=None)

    def workers(self, rows: Index, tile_of: TileOf) -> int:
        """That share the rows, if none needs another. Threads that fetch operands use each for as many as they can."""
        rule, ordering = self._rule, self._target.ordering
        groups, products = -(-tile_of(rows) // rule.multiple), self.products(tile_of)
        if products and ordering and not ordering.has_free_engines:
            summed = {frozenset(each.free) for each in self._states}
            held = [*self._states, *(each for each in products if frozenset(each.free) not in summed)]
            words = sum(math.prod(tile_of(index) for index in each.free if index is not rows) for each in held)
            if 4 * words * groups <= ordering.pipelined_row_bytes:
                return 1
        return next(count for count in range(rule.most // rule.multiple, 0, -1) if groups % count == 0)

    def products(self, tile_of: TileOf) -> list[Dot]:
        """Those with more than two sides, which are work for the matrix engine."""
        return [dot for dot, terms in self._dots.items() if len(_wide(terms, tile_of)) > 2]

    def _merit(self, index: Index, tile_of: TileOf) -> tuple[bool, ...]:
        """What speaks for an index as the rows, the weightiest first."""
        rule, products, is_kept = self._rule, self.products(tile_of), index not in self._reduced
        lasts = [(each, sides[-1]) for each in self._copies if len(sides := _wide(each.indices, tile_of)) == 2]
        rigid = [last for each, last in lasts if each.is_rigid and not each.is_store]
        is_stored_across = all(last is not index for each, last in lasts if each.is_store)
        is_loaded_across = index not in rigid
        others = (side for dot in products for side in _wide(dot.free, tile_of) if side is not index)
        return (
            all(index in dot.over for dot in self._crossing),  # the cells of the grid differ in it
            is_kept or (not products and bool(rigid) and is_loaded_across),  # rows that are reduced must meet
            tile_of(index) <= rule.most,  # the threads can hold them
            is_loaded_across,  # the copy engine can load the tiles
            is_kept,
            all(index in arg.free or arg in self._loaded for dot in products for arg in dot.args),  # no handing over
            is_stored_across or tile_of(index) > rule.multiple,  # the copy engine can store them
            all(tile_of(side) >= rule.multiple for side in others),  # products are wide
            tile_of(index) % rule.multiple == 0,  # no padding
            is_stored_across,
            all(last is not index for _, last in lasts),  # nothing is transposed
        )


def _wide(indices: Iterable[Index], tile_of: TileOf) -> tuple[Index, ...]:
    return tuple(index for index in indices if tile_of(index) > 1)
