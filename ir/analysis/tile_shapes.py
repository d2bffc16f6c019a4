"""The shapes of a kernel's tiles: how many sides each has, and which index is their *rows*.

A *side* is an index along which a tile is longer than 1. On a GPU the two-sided tiles of a kernel share one side, the
rows, which are dealt out to its threads. In attention those are the queries.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..errors import Unsupported
from ..expr import Apply, Dot, Expr, Index, Reduce, Ref, Scan, free_in
from ..schedule import Assign, Control, Controller, Engine, Kernel, Stage, Store, extents_under
from ..target import Role, Target
from ..walk import postorder, refs_in
from .crossing import crossing_products
from .rows import Rows
from .transfers import Transfer, transfers_of


@dataclass(frozen=True)
class Recipe:
    """How to compute a tile that lacks the rows: by these statements, with one of the `usable` sides as its own."""

    statements: tuple[Assign, ...]  # the last one fills the buffer
    usable: list[Index]


def padded_side(tile: int) -> int:
    """A product sums 16 positions at a time. Going on to 32 halves the number of slabs in the staging memory."""
    multiple = 16 if tile < 16 or tile % 16 == 0 else 32
    return -(-tile // multiple) * multiple


class TileShapes:
    """Raises `Unsupported` unless the kernel's tiles have such shapes."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.target = target
        self.tiles = _tiles(kernel)
        self.cut = {each.index for loop in kernel.controllers for each in loop.ranges if each.trips > 1}
        self.transfers = list(transfers_of(kernel, self.tiles, target))
        self.crossing = crossing_products(kernel)  # they are not among the `values`, which are held by the rows
        values = (*postorder(value for stage in kernel.stages for value in stage.values), *kernel.buffers)
        self.values = [each for each in values if each not in self.crossing and each not in self.crossing.values()]
        self.products = [node for node in self.values if isinstance(node, Dot) and self.is_matrix_product(node)]
        self.rows = self._rows()
        lanes = () if self.rows else self.tiles.items()
        self.spread = {index for index, tile in lanes if target.local.units_for(tile) > 1}  # over several units

    def wide(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(index for index in indices if self.tiles[index] > 1)

    def span(self, node: Expr) -> tuple[Index, ...]:
        """The sides of the largest tile that is held while a node is computed."""
        is_summed = isinstance(node, Reduce) or (isinstance(node, Dot) and not self.is_matrix_product(node))
        return self.wide(free_in([*node.args, *getattr(node, "over", ())]) if is_summed else node.free)

    def is_matrix_product(self, dot: Dot) -> bool:
        """A product whose operands have no more than two sides between them is a multiplication and a sum."""
        return len(self.wide(free_in([*dot.args, *dot.over]))) > 2

    def product_in(self, node: Expr) -> tuple[Dot, Expr | None] | None:
        """A matrix product, alone or with what it is added to."""
        match node:
            case (Dot() as dot) | Apply("strict", (Dot() as dot,)) if self.is_matrix_product(dot):
                return dot, None
            case Apply("add", (addend, Dot() as dot)) if self.is_matrix_product(dot):
                return dot, addend
        return None

    def operands(self, dot: Dot) -> tuple[Ref, Ref]:
        """The one with the rows, and then the *right* one, which all the rows need."""
        left, right = sorted(dot.args, key=lambda arg: self.rows not in arg.free)
        assert isinstance(left, Ref) and isinstance(right, Ref)
        return left, right

    def require_rows(self, sides: tuple[Index, ...], rows: Index | None) -> None:
        if len(sides) > 2:
            raise Unsupported("it has a tile of more than two dimensions")
        if len(sides) == 2 and rows not in sides:
            raise Unsupported("its two-dimensional tiles have no index in common")

    def statements_behind(self, ref: Ref, kernel: Kernel, at_hand: Collection[Ref] = ()) -> tuple[Assign, ...]:
        """Those that make a buffer from scalars and tiles `at_hand`, in order; none, if it needs a state's tile."""
        wanted, statements = {ref}, list[Assign]()
        for each in reversed([each for stage in kernel.stages for each in stage.statements]):
            if isinstance(each, Assign) and each.target in wanted:
                wanted.remove(each.target)
                wanted.update(ref for ref in refs_in([each.value]) if self.wide(ref.indices) and ref not in at_hand)
                statements.insert(0, each)
        return () if wanted else tuple(statements)

    def apart(self, ref: Ref, kernel: Kernel, at_hand: Collection[Ref] = ()) -> Recipe:
        # A sweep leaves a vector that lacks the rows along the columns, where it also suits a tile with other rows.
        states = (state for loop in kernel.controllers for state in loop.produces)
        swept = {state: sides[0] for state in states if len(sides := self.wide(state.indices)) == 1}
        statements = self.statements_behind(ref, kernel, at_hand={*at_hand, *swept})
        nodes = list(postorder(each.value for each in statements))
        taken = {index for state, index in swept.items() if state in nodes}
        if not statements or self.rows in taken or any(node in self.products for node in nodes):
            raise Unsupported(f"'{ref.name}' lacks the rows, and comes from a sweep or a product")
        usable = [index for index in self.wide(ref.indices) if index not in taken and self._can_be_rows(index, nodes)]
        if not usable:
            raise Unsupported(f"the tiles that '{ref.name}' is computed from have no index in common")
        return Recipe(statements, usable)

    @functools.cached_property
    def invariant_stages(self) -> list[Stage]:
        """The stages that every iteration of a grid of one-sided tiles repeats, if there is real work in them."""
        top = self.kernel.top
        if self.rows or self.spread or top.control is not Control.PARALLEL:
            return []
        varying, stages = {each.index for each in top.ranges if each.trips > 1}, list[Stage]()
        for stage in (child for child in top.body if isinstance(child, Stage) and child.produces):
            known = {ref for each in stages for ref in each.produces}
            if known.issuperset(stage.consumes) and all(varying.isdisjoint(ref.indices) for ref in stage.produces):
                stages.append(stage)
        computed = postorder(value for stage in stages if stage.engine is not Engine.COPY for value in stage.values)
        return stages if any(map(self.span, computed)) else []

    @property
    def varying_loads(self) -> list[Transfer]:
        """The other loads of such a grid, if the invariant stages are enough to find their addresses."""
        known = {ref for stage in self.invariant_stages for ref in stage.produces}
        own = {buffer.ref for buffer in self.kernel.top.buffers} - known
        loads = (each for each in self.transfers if not each.is_store and each.ref in own)
        return [each for each in loads if known.issuperset(refs_in(each.positions))]

    def stalling_loads(self, loop: Controller) -> list[Transfer]:
        """Of a sweep whose threads meet and then store on every trip. None can start before the last trip has ended."""
        nodes = postorder(value for stage in loop.stages for value in stage.values)
        is_plain = loop.states and loop.stores and not (self.rows or loop.bounds or loop.ranges[1:])
        if not (is_plain and any(isinstance(each, Reduce) and self.wide(each.over) for each in nodes)):
            return []
        own = {buffer.ref for buffer in loop.buffers}
        loads = (each for each in self.transfers if each.ref in own and each.dims and not each.is_store)
        return [each for each in loads if not refs_in(each.positions)]

    @property
    def bulk_loads(self) -> dict[Ref, Transfer]:
        return {each.ref: each for each in self.transfers if each.is_bulk and not each.is_store}

    def unready_operand(self, loop: Controller) -> Ref | None:
        """A pipelined loop holds two trips' operands at once, so a loader must be able to run ahead with each."""
        loads, staged = self.bulk_loads, {self.operands(dot)[1] for dot in self.products}
        own = (each for each in loop.buffers if each.ref in staged or each.ref in loads)
        return next(
            (each.ref for each in own if not (each.ref in loads and loads[each.ref].is_ahead and each.slots > 1)), None
        )

    @property
    def row_groups(self) -> int:
        """The matrix engine takes the rows a group at a time."""
        return -(-self.tiles[self.rows] // self.target.rule(Role.ROWS).multiple) if self.rows else 1

    def row_workers(self, nodes: Iterable[Expr]) -> int:
        """How many workers share the groups, each computing these nodes for its own rows. One, if rows must meet."""
        reductions = (node for node in nodes if isinstance(node, Reduce | Dot) and self.wide(node.over))
        if not self.rows or any(self.rows in node.over or not self.wide(node.free) for node in reductions):
            return 1
        return Rows(self.kernel, self.target).workers(self.rows, self.tiles.__getitem__)

    def _can_be_rows(self, index: Index, nodes: Sequence[Expr]) -> bool:
        """Whether each row can be computed alone."""
        is_reduced = any(isinstance(node, Reduce | Dot) and index in node.over for node in nodes)
        is_reduced |= any(isinstance(node, Scan) and index is node.along for node in nodes)
        return not is_reduced and all(len(span) <= 1 + (index in span) for span in map(self.span, nodes))

    def _rows(self) -> Index | None:
        choice = Rows(self.kernel, self.target)
        rows = choice.chosen(self.tiles.__getitem__)
        for sides in sorted(choice.matrices(self.tiles.__getitem__), key=len, reverse=True):
            self.require_rows(sides, rows)
        return rows


def shapes_of(kernel: Kernel, target: Target) -> TileShapes | None:
    try:
        return TileShapes(kernel, target)
    except Unsupported:
        return None


def _tiles(kernel: Kernel) -> Mapping[Index, int]:
    """The tile along each index, which must be the same wherever the index appears."""
    tiles: dict[Index, int] = {}
    for node, around in kernel.walk():
        if isinstance(node, Controller):
            bound, indices = extents_under((*around, node)), [each.index for each in node.ranges]
            indices += [index for buffer in (*node.states, *node.buffers) for index in buffer.ref.indices]
        else:
            bound, values = extents_under(around), list(postorder(node.values))
            indices = [index for value in values for index in (*value.free, *getattr(value, "over", ()))]
            indices += [index for each in node.statements if isinstance(each, Store) for index in each.indices]
        for index in indices:
            if tiles.setdefault(index, tile := bound.get(index, index.axis.size)) != tile:
                raise Unsupported(f"it cuts '{index}' into tiles of two different sizes")
    return tiles
