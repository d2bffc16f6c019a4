"""One point of a schedule's loops, in NumPy and float32. The interpreter and the emulator both compute with this."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from ...ir.analysis.summation import is_long_sum
from ...ir.errors import Error
from ...ir.expr import Expr, Index, Ref, is_one_of
from ...ir.schedule import Assign, Buffer, Combine, Interval, Kernel, Range, Send, Statement, Store
from ...ir.types import DType, Tensor
from ..evaluator import Array, Tile, Window
from ..memory import UNCHECKED_BYTES, require_memory
from .arrays import NumpyEvaluator
from .scatter import scatter_into


def poisoned(shape: tuple[int, ...], dtype: DType) -> Array:
    """Memory that nothing has written, filled so that reading it shows."""
    has_nan = dtype.is_float and dtype is not DType.F4E2M1
    return np.full(
        shape, np.nan if has_nan else dtype is DType.BOOL or dtype.limits.min or dtype.limits.max, dtype.numpy
    )


def fresh_arrays(kernel: Kernel, tensors: Mapping[Tensor, Array], wanted: Iterable[Tensor]) -> dict[Tensor, Array]:
    """The memory that a kernel writes into, for those of its results that are wanted."""
    wanted = list(wanted)
    wanted += [send.collective.source for send in kernel.sends if send.tensor in wanted]
    sums = (store.tensor for store in kernel.top.stores if store.tensor in wanted and is_long_sum(store))
    residues = {_residues_of(tensor): np.zeros(math.prod(tensor.shape), np.float32) for tensor in sums}
    updated = {each: tensors[base].reshape(each.shape) for each, base in kernel.in_place.items() if each in wanted}
    new = [tensor for tensor in wanted if tensor not in updated]
    if (size_bytes := sum(tensor.size_bytes for tensor in new)) > UNCHECKED_BYTES:
        require_memory(size_bytes, f"kernel '{kernel.name}'", kernel.span)
    return residues | updated | {tensor: poisoned(tensor.shape, tensor.dtype) for tensor in new}


def _residues_of(tensor: Tensor) -> Tensor:
    """They are no value of the program, so they have a name that no tensor can have."""
    return Tensor(f"{tensor.name}`residues", tensor.dtype, tensor.axes)


def window_at(each: Range, number: int) -> Window:
    """Tiles start at multiples of their size, so a ragged one hangs over the end of its axis."""
    start, size = number * each.tile, each.index.axis.size
    return Window(start, each.extent, valid_stop=size if start + each.extent > size else None)


class Point(NumpyEvaluator):
    def __init__(
        self,
        tensors: Mapping[Tensor, Array],
        windows: Mapping[Index, Window],
        refs: Mapping[Ref, Tile],
        is_interior: bool = False,
    ) -> None:
        super().__init__(tensors, np.float32, windows, refs)
        self._is_interior = is_interior

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        is_claimed = self._is_interior and is_one_of(node, "edge")
        if is_claimed and not args[0].array[self.inside(args[0].dims)].all():
            raise Error("an `edge` condition is false inside its loop's interior")
        return super().node(node, args)

    def count(self, index: Index) -> int:
        """The positions of the current tile that are not padding."""
        window = self.windows.get(index)
        return int(min(window.extent, index.axis.size - window.start)) if window else index.axis.size

    def inside(self, indices: Sequence[Index]) -> tuple[slice, ...]:
        return tuple(slice(0, self.count(index)) for index in indices)

    def tile_numbers(self, each: Range) -> tuple[Sequence[int], Container[int]]:
        """The tiles of an inner loop that run from here, and those that lie in its interior."""
        size = each.index.axis.size
        if listed := each.listed:
            row = tuple(self.window(index).start // self.window(index).extent for index in listed.per)
            count, interior = self.tensors[listed.counts][row] if listed.counts else (each.trips, 0)
            numbers = np.clip(self.tensors[listed.numbers][row], 0, each.trips - 1).tolist()
            return numbers[:count], set(numbers[:interior])

        def positions(interval: Interval | None, otherwise: tuple[int, int]) -> tuple[int, ...]:
            ends = [tile.array for tile in self.evaluate(interval.ends)] if interval else otherwise
            return tuple(min(max(int(end), 0), size) for end in ends)

        (start, stop), (inner_start, inner_stop) = positions(each.visited, (0, size)), positions(each.interior, (0, 0))
        visited: Sequence[int] = range(start // each.tile, -(-stop // each.tile) if start < stop else 0)
        if each.gap:
            pause, resume = positions(each.gap, (0, 0))
            visited = [number for number in visited if not pause <= number * each.tile <= resume - each.tile]
        if each.part:
            length = -(-len(visited) // each.part.axis.size)
            visited = visited[self.window(each.part).start * length :][:length]
        return visited[:: -1 if each.is_backward else 1], range(
            -(-inner_start // each.tile), inner_stop // max(each.extent, 1)
        )

    def initial(self, states: Iterable[Buffer]) -> dict[Ref, Tile]:
        return {each.ref: self.held(each.ref, self.node(each.initial, [])) for each in states if each.initial}

    def held(self, ref: Ref, value: Tile) -> Tile:
        dims = self.dims(ref.indices)
        return Tile(dims, np.array(self.spread(value, dims), ref.stored.numpy))

    def execute(self, statements: Sequence[Statement]) -> dict[Ref, Tile]:
        """Writes into the buffers' slots and the tensors, and returns the next values of states."""
        updates = {}
        for statement, value in zip(statements, self.evaluate([each.value for each in statements]), strict=True):
            if isinstance(statement, Combine):
                dims = self.dims(statement.indices)
                tiles = [*self.evaluate(statement.positions), value]
                *positions, values = (np.asarray(self.spread(tile, dims)[self.inside(dims)]) for tile in tiles)
                residues = self.tensors.get(_residues_of(statement.tensor))
                scatter_into(self.tensors[statement.tensor], statement.op, positions, values, residues)
            elif isinstance(statement, Store):
                indices = statement.indices
                tile = self.spread(value, self.dims(indices)).reshape(self.shape(indices))
                starts = (self.window(index).start for index in indices)
                places = tuple(slice(at, at + size) for at, size in zip(starts, tile.shape, strict=True))
                tensor = statement.collective.source if isinstance(statement, Send) else statement.tensor
                self.tensors[tensor][places] = tile[self.inside(indices)]
            elif isinstance(statement, Assign):
                slot = self.refs[statement.target]
                slot.array[...] = self.spread(value, slot.dims)
            else:
                updates[statement.target] = self.held(statement.target, value)
        return updates
