"""Turns scalar expressions into operations on whole tiles, for any array library.

A tile is an array with one dimension for each index that its expression varies with, so operands line up by index.
An index whose tile has a single position takes no dimension.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

from ..ir.expr import (
    Apply,
    Combiner,
    Const,
    Dot,
    Expr,
    Index,
    Ranked,
    Read,
    Reduce,
    Ref,
    Scan,
    TileEnd,
    constant,
    free_in,
    side,
)
from ..ir.types import DType
from ..ir.walk import postorder

Array = Any  # NumPy's, JAX's or a tracer


@dataclass(frozen=True)
class Tile:
    dims: tuple[Index, ...]
    array: Array


@dataclass(frozen=True)
class Window:
    """Where an index's current tile lies. Only the positions from `valid_start` up to `valid_stop` count."""

    start: Array
    extent: int
    valid_start: Array | None = None
    valid_stop: Array | None = None


class Evaluator(abc.ABC):
    """Evaluates expressions at one point of a loop nest. An index without a window covers its whole axis."""

    def __init__(self, windows: Mapping[Index, Window], refs: Mapping[Ref, Tile]) -> None:
        self.windows = windows
        self.refs = refs
        self._combined: dict[Expr, list[Tile]] = {}

    def evaluate(self, exprs: Sequence[Expr]) -> list[Tile]:
        order = list(postorder(exprs))
        last_reader = {arg: node for node in order for arg in node.args}
        tiles: dict[Expr, Tile] = {}
        for node in order:
            tiles[node] = self.node(node, [tiles[arg] for arg in node.args])
            for arg in set(node.args):
                if last_reader[arg] is node and arg not in exprs:
                    del tiles[arg]  # the reference's tiles are whole tensors in float64
        return [tiles[expr] for expr in exprs]

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        match node:
            case Const():
                return Tile((), self.constant(node))
            case Index():
                return Tile(self.dims([node]), self.positions(node))
            case TileEnd():
                length = self.tile_length(node.index)
                latest = Tile((), self.integer(node.index.axis.size - length))
                first = self.apply("min", [Tile((), self.integer(self.window(node.index).start)), latest])
                return Tile((), self.integer(first.array + (length - 1 if node.last else 0)))
            case Ref():
                return self.widen(self.refs[node])
            case Read():
                return self.guarded(node, self.widen(self.read(node, args)))
            case Apply():
                return self.apply(node.op, args, self.dims(node.free))
            case Reduce():
                if (key := Reduce(node.combiner, node.over, node.args, 0)) not in self._combined:
                    self._combined[key] = self.reduction(node, args)
                return self._combined[key][node.part]
            case Scan():
                if node.parts[0] not in self._combined:
                    self._combined[node.parts[0]] = self.prefixes(node, args[:-1])
                return self._combined[node.parts[0]][node.part]
            case Ranked():
                return self.ranked(node, *args)
            case Dot():
                zero = constant(0, node.dtype)
                left, right = (self.covering(arg, node.over, zero) for arg in args)
                return self.dot(node.precision, left, right, self.dims(node.over))
            case _:
                assert_never(node)

    def guarded(self, read: Read, tile: Tile) -> Tile:
        if not read.is_guarded:
            return tile
        guard, zero = self.evaluate([read.guard, constant(0, read.dtype)])
        return self.apply("where", [guard, tile, zero], self.dims(read.free))

    def window(self, index: Index) -> Window:
        return self.windows.get(index) or Window(0, index.axis.size)

    def tile_length(self, index: Index) -> int:
        """As the schedule has it, without any padding of the back end's."""
        return self.window(index).extent

    def dims(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        """The dimensions of a tile that varies with these indices."""
        return tuple(index for index in dict.fromkeys(indices) if self.window(index).extent != 1)

    def shape(self, dims: Iterable[Index]) -> tuple[int, ...]:
        return tuple(self.window(index).extent for index in dims)

    def apply(self, op: str, args: Sequence[Tile], dims: tuple[Index, ...] | None = None) -> Tile:
        if dims is None:
            dims = self.dims(index for arg in sorted(args, key=lambda arg: -len(arg.dims)) for index in arg.dims)
        return Tile(dims, self.elementwise(op, [self.align(arg, dims) for arg in args]))

    def merge(
        self,
        combiner: Combiner,
        left: Sequence[Array],
        right: Sequence[Array],
        step: Callable[[str, Sequence[Array]], Array] | None = None,
    ) -> list[Array]:
        """Applies a combiner to two tuples of arrays that all have one shape. `step` stands in for `elementwise`."""
        step = step or self.elementwise
        values: dict[Expr, Array] = {}
        for which, arrays in enumerate((left, right)):
            for part, array in enumerate(arrays):
                values[side(which, part, combiner.identity[part].dtype)] = array
        for node in postorder(combiner.merged, skip=values.__contains__):
            assert isinstance(node, Const | Apply)
            args = [values[arg] for arg in node.args]
            values[node] = self.constant(node) if isinstance(node, Const) else step(node.op, args)
        return [values[expr] for expr in combiner.merged]

    def reduction(self, node: Reduce, args: list[Tile]) -> list[Tile]:
        """All the parts of the tuple that the node is one of."""
        identities = node.combiner.identity
        args = [self.covering(arg, node.over, identity) for arg, identity in zip(args, identities, strict=True)]
        dims = self.dims([*free_in(node.args), *node.over]) if len(args) > 1 else args[0].dims
        kept = tuple(index for index in dims if index not in node.over)
        arrays = [self.spread(arg, dims) for arg in args]
        if kept != dims:
            axes = tuple(place for place, index in enumerate(dims) if index in node.over)
            arrays = self.reduce(node.combiner, arrays, axes)
        return [Tile(kept, array) for array in arrays]

    def prefixes(self, node: Scan, elements: list[Tile]) -> list[Tile]:
        """Likewise of a scan."""
        dims, pairs = self.dims(node.free), zip(elements, node.combiner.identity, strict=True)
        arrays = [self.spread(self.covering(each, (node.along,), identity), dims) for each, identity in pairs]
        if node.along in dims and 0 not in self.shape(dims):
            arrays = self.scan(node, arrays, dims)
        return [Tile(dims, array) for array in arrays]

    def scan(self, node: Scan, arrays: Sequence[Array], dims: tuple[Index, ...]) -> list[Array]:
        raise NotImplementedError

    def ranked(self, node: Ranked, keys: Tile, rank: Tile) -> Tile:
        """Only a graph has it."""
        raise NotImplementedError

    def picked(self, node: Ranked, keys: Tile, rank: Tile, in_order: Callable[[Array], Array], xp: Any) -> Tile:
        """`ranked`, given what sorts the positions along an array's last dimension. `xp` is NumPy, or like it."""
        dims = self.dims(node.free)
        rows = tuple(index for index in keys.dims if index not in node.over)
        order = in_order(self.spread(keys, (*rows, *self.dims(node.over))).reshape(self.shape((*rows, *node.over))))
        places = (self.align(Tile((index,), xp.arange(*self.shape([index]))), dims) for index in rows)
        return Tile(dims, xp.broadcast_to(order[(*places, self.align(rank, dims))], self.shape(dims)))

    def covering(self, tile: Tile, over: tuple[Index, ...], identity: Const) -> Tile:
        """The tile with a dimension for every reduced index, and the identity wherever a position does not count."""
        dims = self.dims([*tile.dims, *over])
        tile = Tile(dims, self.spread(tile, dims))
        for index in over:
            window = self.window(index)
            for op, bound in (("ge", window.valid_start), ("lt", window.valid_stop)):
                if bound is not None:
                    counts = self.apply(op, [self.node(index, []), Tile((), self.integer(bound))])
                    tile = self.apply("where", [counts, tile, self.node(identity, [])], dims)
        return tile

    @abc.abstractmethod
    def constant(self, node: Const) -> Array: ...

    @abc.abstractmethod
    def integer(self, value: Array) -> Array:
        """An i32 scalar, from a Python integer or another such scalar."""

    @abc.abstractmethod
    def positions(self, index: Index) -> Array: ...

    @abc.abstractmethod
    def read(self, node: Read, positions: list[Tile]) -> Tile: ...

    @abc.abstractmethod
    def widen(self, tile: Tile) -> Tile:
        """From a storage format to the type that it is computed in."""

    @abc.abstractmethod
    def align(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        """The tile's array in a form that `elementwise` can combine with an array of these dimensions."""

    @abc.abstractmethod
    def spread(self, tile: Tile, dims: tuple[Index, ...]) -> Array:
        """The tile's array with exactly these dimensions."""

    @abc.abstractmethod
    def elementwise(self, op: str, arrays: Sequence[Array]) -> Array: ...

    @abc.abstractmethod
    def reduce(self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array]: ...

    def reduce_in_tree(
        self, combiner: Combiner, arrays: Sequence[Array], axes: tuple[int, ...], xp: Any
    ) -> list[Array]:
        """Merges halves until one position is left, evening them out with the identity. `xp` is NumPy, or like it."""
        kept = tuple(size for axis, size in enumerate(arrays[0].shape) if axis not in axes)
        length = math.prod(arrays[0].shape[axis] for axis in axes)
        rows = [xp.moveaxis(array, axes, tuple(range(len(axes)))).reshape(length, *kept) for array in arrays]
        padding = [xp.broadcast_to(self.constant(identity), (1, *kept)) for identity in combiner.identity]
        while length != 1:
            if length % 2 or not length:
                rows, length = [xp.concatenate(pair) for pair in zip(rows, padding, strict=True)], length + 1
                continue
            length //= 2
            merged = self.merge(combiner, [row[:length] for row in rows], [row[length:] for row in rows])
            rows = [xp.broadcast_to(row, (length, *kept)) for row in merged]
        return [xp.asarray(row[0]) for row in rows]

    @abc.abstractmethod
    def dot(self, precision: DType, left: Tile, right: Tile, over: tuple[Index, ...]) -> Tile: ...


def aligned(tile: Tile, dims: tuple[Index, ...]) -> Array:
    """`align` for libraries that broadcast as NumPy does: the dimensions in order, with length 1 for missing ones."""
    if tile.dims == dims or not tile.dims:
        return tile.array
    array = tile.array.transpose([tile.dims.index(index) for index in dims if index in tile.dims])
    return array[tuple(slice(None) if index in tile.dims else None for index in dims)]


def split_dot(left: Tile, right: Tile, over: tuple[Index, ...]) -> tuple[tuple[Index, ...], ...]:
    """A product's batch dimensions, the ones that only its left operand has, and those only its right has."""
    batch = tuple(index for index in left.dims if index in right.dims and index not in over)
    rows = tuple(index for index in left.dims if index not in right.dims)
    columns = tuple(index for index in right.dims if index not in left.dims)
    return batch, rows, columns
