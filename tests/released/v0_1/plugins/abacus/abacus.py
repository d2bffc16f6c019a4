"""A back end that computes one element at a time. It relies on all that the manual promises, and on nothing else."""

import itertools
import math
from collections.abc import Iterator, Mapping

import headrace as hr
import numpy as np
from headrace.plugin import (
    Apply,
    Assign,
    Backend,
    Combine,
    Const,
    Controller,
    Dot,
    Expr,
    Index,
    Kernel,
    Range,
    Read,
    Reduce,
    Ref,
    Stage,
    Store,
    Tensor,
    TileEnd,
    Update,
    meaning,
)

MOST_ELEMENTS = 2**24  # of an array that is stored, since an address has 24 bits
SLOTS: list[tuple[str, int]] = []  # for each kernel that was prepared, its name and the slots of its deepest buffer

Point = Mapping[Index, int]


class Abacus(Backend):
    name = "abacus"
    capacity_bytes = 32 * 1024

    def prepare(self, kernel: Kernel):
        slots = [1]
        for node, tiles in _walk(kernel.top, {}):
            if isinstance(node, Stage):
                _require_addressable(node)
                continue
            for buffer in (*node.buffers, *node.states):
                elements = math.prod(min(tiles.get(each, math.inf), each.axis.size) for each in buffer.ref.indices)
                size_bytes = buffer.slots * elements * np.dtype(buffer.ref.stored.numpy).itemsize
                assert size_bytes <= self.capacity_bytes, f"'{buffer.ref.name}' does not fit"
                slots.append(buffer.slots)
        SLOTS.append((kernel.name, max(slots)))
        return lambda arrays: _Run(arrays).controller(kernel.top)


def _walk(controller: Controller, outer: Mapping[Index, int]):
    """Every controller and stage, with the tiles that hold in it."""
    tiles = {**outer, **{each.index: each.tile for each in controller.ranges}}
    yield controller, tiles
    for child in controller.body:
        yield from _walk(child, tiles) if isinstance(child, Controller) else [(child, tiles)]


def _require_addressable(stage: Stage) -> None:
    for store in stage.statements:
        if isinstance(store, Store) and math.prod(store.tensor.shape) > MOST_ELEMENTS:
            raise hr.Error(f"the abacus cannot address '{store.tensor.name}', which '{stage.name}' stores")


def _is_inside(tensor: Tensor, place: tuple[int, ...]) -> bool:
    return all(0 <= position < size for position, size in zip(place, tensor.shape, strict=True))


class _Run:
    def __init__(self, arrays: Mapping[Tensor, np.ndarray]) -> None:
        for tensor, array in arrays.items():
            assert (array.shape, array.dtype) == (tuple(tensor.shape), tensor.dtype.numpy), tensor.name
        self.arrays = arrays
        self.sram: dict[Ref, dict] = {}  # the elements of each buffer and state, by their positions along whole axes
        self.tiles: dict[Index, range] = {}
        self.known: dict = {}  # the values that the current stage has worked out

    def controller(self, loop: Controller) -> None:
        outer = self.tiles
        for state in loop.states:
            self.sram[state.ref] = self.filled(state.ref, state.initial)
        for tiles in itertools.product(*map(self.tiles_to_run, loop.ranges)):
            self.tiles = outer | {each.index: tile for each, tile in zip(loop.ranges, tiles, strict=True)}
            following: dict[Ref, dict] = {}
            for child in loop.body:
                if isinstance(child, Controller):
                    self.controller(child)
                    continue
                for statement in child.statements:
                    self.statement(statement, following)
            self.sram |= following
        self.tiles = outer

    def tiles_to_run(self, cut: Range) -> list[range]:
        self.known = {}
        size = cut.index.axis.size
        tiles = [range(start, start + cut.tile) for start in range(0, size, cut.tile)]
        if cut.visited is not None:
            start, stop = (self.value(end, {}) for end in cut.visited.ends)
            tiles = [tile for tile in tiles if any(start <= position < min(stop, size) for position in tile)]
        if cut.gap is not None:
            start, stop = (self.value(end, {}) for end in cut.gap.ends)
            tiles = [tile for tile in tiles if not all(start <= position < stop for position in tile)]
        return tiles

    def statement(self, statement, following: dict[Ref, dict]) -> None:
        self.known = {}
        match statement:
            case Assign(target, value):
                self.sram[target] = self.filled(target, value)
            case Update():
                following[statement.target] = self.filled(statement.target, statement.value)
            case Combine(tensor, indices, value, op, positions):
                array = self.arrays[tensor]
                for point in self.points(indices, {}):
                    place, new = tuple(int(self.value(each, point)) for each in positions), self.value(value, point)
                    if _is_inside(tensor, place):
                        array[place] = new if op == "replace" else meaning(op, array[place].astype(new.dtype), new)
            case Store(tensor, indices, value):
                for point in self.points(indices, {}):
                    self.arrays[tensor][tuple(point[each] for each in indices)] = self.value(value, point)
            case _:
                raise TypeError(f"the manual has no statement {statement!r}")

    def filled(self, ref: Ref, value: Expr) -> dict:
        return {
            tuple(point[each] for each in ref.indices): self.value(value, point).astype(ref.stored.numpy)
            for point in self.points(ref.indices, {})
        }

    def points(self, indices, outer: Point) -> Iterator[Point]:
        """The current tiles' positions in row-major order, without those past the end of an axis."""
        tiles = [self.tiles.get(each, range(each.axis.size)) for each in indices]
        owned = [range(tile.start, min(tile.stop, each.axis.size)) for each, tile in zip(indices, tiles, strict=True)]
        return ({**outer, **dict(zip(indices, place, strict=True))} for place in itertools.product(*owned))

    def value(self, node: Expr, point: Point) -> np.ndarray:
        key = node, *(point[each] for each in node.free)
        if key not in self.known:
            self.known[key] = np.asarray(self.computed(node, point)).astype(node.dtype.numpy)
        return self.known[key]

    def computed(self, node: Expr, point: Point):
        match node:
            case Const(value):
                return value
            case Index():
                return point[node]
            case TileEnd(index, last):
                tile = self.tiles.get(index, range(index.axis.size))
                stop = min(tile.stop, index.axis.size)
                return stop - 1 if last else max(stop - len(tile), 0)
            case Ref(_, _, indices):
                return self.sram[node][tuple(point[each] for each in indices)]
            case Read(tensor, args):
                place = tuple(int(self.value(each, point)) for each in args)
                return self.arrays[tensor][place] if _is_inside(tensor, place) else 0
            case Apply(op, args):
                return meaning(op, *(self.value(each, point) for each in args))
            case Dot(_, over, (left, right)):
                return sum(self.value(left, inner) * self.value(right, inner) for inner in self.points(over, point))
            case Reduce(combiner, over, args, part):
                result = [self.value(each, {}) for each in combiner.identity]
                for inner in self.points(over, point):
                    element = [self.value(each, inner) for each in args]
                    operands = dict(zip(combiner.parameters, (*result, *element), strict=True))
                    result = [_merged(each, operands) for each in combiner.merged]
                return result[part]
        raise TypeError(f"the manual has no expression {node!r}")


def _merged(node: Expr, known: dict[Expr, np.ndarray]) -> np.ndarray:
    """One part of a combiner's result. At first `known` holds the parameters."""
    if node not in known:
        value = node.value if isinstance(node, Const) else meaning(node.op, *(_merged(arg, known) for arg in node.args))
        known[node] = np.asarray(value).astype(node.dtype.numpy)
    return known[node]
