"""A back end for a processor with a 64 KiB scratchpad. It walks each kernel's loops, and computes a tile at a time."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from headrace import plugin as ir

Array = Any
Memory = Mapping[ir.Tensor, Array]
Values = dict[ir.Expr, Array]  # what is known so far; at first, the positions of each index that is in scope


class Scratchpad(ir.Backend):
    name = "scratchpad"
    capacity_bytes = 64 * 1024

    def prepare(self, kernel: ir.Kernel) -> Callable[[Memory], None]:
        return lambda memory: Processor(memory).run(kernel.top)


class Processor:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.scratchpad: dict[ir.Ref, Array] = {}
        self.tiles: dict[ir.Index, range] = {}  # of the loops that are running; a ragged one hangs over its axis

    def run(self, loop: ir.Controller) -> None:
        """One iteration and one stage at a time, which is a legal order for every kind of controller."""
        self.scratchpad |= {state.ref: self.fill(state.ref, state.initial) for state in loop.states if state.initial}
        outer = self.tiles
        for tiles in itertools.product(*map(self.visited, loop.ranges)):
            self.tiles = outer | {each.index: tile for each, tile in zip(loop.ranges, tiles, strict=True)}
            next_states: dict[ir.Ref, Array] = {}
            for child in loop.body:
                if isinstance(child, ir.Stage):
                    self.fire(child, next_states)
                else:
                    self.run(child)
            self.scratchpad |= next_states
        self.tiles = outer

    def visited(self, loop: ir.Range) -> list[range]:
        size = loop.index.axis.size
        start, stop = (int(self.value(end, {})) for end in loop.visited.ends) if loop.visited else (0, size)
        pause, resume = (int(self.value(end, {})) for end in loop.gap.ends) if loop.gap else (0, 0)
        tiles = (range(first, first + loop.tile) for first in range(0, size, loop.tile))
        overlapping = (tile for tile in tiles if max(tile.start, start) < min(tile.stop, stop, size))
        return [tile for tile in overlapping if tile.start < pause or tile.stop > resume]

    def fire(self, stage: ir.Stage, next_states: dict[ir.Ref, Array]) -> None:
        for statement in stage.statements:
            match statement:
                case ir.Assign(target, value):
                    self.scratchpad[target] = self.fill(target, value)
                case ir.Update(target, value):
                    next_states[target] = self.fill(target, value)
                case ir.Combine(tensor, indices, value, op, positions):
                    array = self.memory[tensor]
                    for new, *place in zip(*(x.flat for x in self.across(indices, [value, *positions])), strict=True):
                        if all(0 <= at < size for at, size in zip(place, array.shape, strict=True)):
                            array[*place] = new if op == "replace" else ir.meaning(op, array[*place], new)
                case ir.Store(tensor, indices, value):
                    tile, *place = self.across(indices, [value, *indices])
                    self.memory[tensor][*place] = tile

    def fill(self, ref: ir.Ref, value: ir.Expr) -> Array:
        return self.across(ref.indices, [value])[0].astype(ref.stored.numpy)

    def across(self, indices: Sequence[ir.Index], exprs: Sequence[ir.Expr], outer: Values | None = None) -> list[Array]:
        """The expressions' values, with a dimension for each of these indices, in front of any for the outer ones."""
        values: Values = {node: at for node, at in (outer or {}).items() if isinstance(node, ir.Index)}
        depth = max((at.ndim for at in values.values()), default=0)
        for extra, index in enumerate(reversed(indices), depth):
            tile = self.tiles.get(index, range(index.axis.size))
            values[index] = np.arange(tile.start, min(tile.stop, index.axis.size), dtype=np.int32)[:, *[None] * extra]
        return list(np.broadcast_arrays(*(self.value(each, values) for each in (*exprs, *indices))))[: len(exprs)]

    def value(self, node: ir.Expr, values: Values) -> Array:
        if node not in values:
            values[node] = np.asarray(self.compute(node, values), node.dtype.numpy)
        return values[node]

    def compute(self, node: ir.Expr, values: Values) -> Array:
        match node:
            case ir.Const(value):
                return value
            case ir.TileEnd(index, last):
                tile = self.tiles.get(index, range(index.axis.size))
                end = min(tile.stop, index.axis.size)
                return end - 1 if last else max(end - len(tile), 0)
            case ir.Ref(_, _, indices):
                return self.scratchpad[node][*(values[i] - self.tiles.get(i, range(0)).start for i in indices)]
            case ir.Read(tensor, args):  # out of range, any value will do
                place = (self.value(arg, values) % size for arg, size in zip(args, tensor.shape, strict=True))
                return self.memory[tensor][*place] if self.memory[tensor].size else 0
            case ir.Apply(op, args):
                return ir.meaning(op, *(self.value(arg, values) for arg in args))
            case ir.Dot(_, over, args):
                return np.multiply(*self.across(over, args, values)).sum(axis=tuple(range(len(over))))
            case ir.Reduce(combiner, over, args, part):
                tiles = self.across(over, args, values)
                elements = ([tile[at] for tile in tiles] for at in np.ndindex(tiles[0].shape[: len(over)]))
                identity = [self.value(each, {}) for each in combiner.identity]
                return functools.reduce(functools.partial(self.merge, node), elements, identity)[part]
        raise NotImplementedError(type(node).__name__)

    def merge(self, node: ir.Reduce, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        values: Values = dict(zip(node.combiner.parameters, (*left, *right), strict=True))
        return [self.value(each, values) for each in node.combiner.merged]
