"""Runs a program after any pass, slowly and suspiciously: the yardstick for the passes and for the reports.

A schedule runs in float32, tile by tile. Padding and unused slots hold NaN, every `edge` condition is checked where
it is claimed to hold, and calls, bytes and FLOPs are counted as they happen.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...ir.capacity import require_fit
from ...ir.cost import stage_work
from ...ir.errors import Error
from ...ir.expr import Apply, Expr, Index, Ref, TileEnd
from ...ir.graph import Nest
from ...ir.program import Program
from ...ir.schedule import Assign, Controller, Engine, Interval, Kernel, Range, Stage, Store
from ...ir.target import Target
from ...ir.types import DType, Tensor
from ..evaluator import Array, Tile, Window
from ..memory import require_memory
from .arrays import NumpyEvaluator
from .meaning import evaluate
from .regions import run_steps

_POISON = {DType.I32: -(2**31), DType.BOOL: True}  # for the types that have no NaN


@dataclass
class Counts:
    kernel_calls: int = 0
    dram_bytes: int = 0
    flops: int = 0
    while_trips: Counter[str] = field(default_factory=Counter)


def interpret(
    program: Program, arrays: Sequence[Array], target: Target | None = None
) -> tuple[tuple[Array, ...], Counts]:
    """The results and the counts. Given a target, it refuses a kernel that the target could not hold."""
    counts = Counts()
    if not program.kernels:
        return evaluate(program, arrays, counts.while_trips), counts
    tensors = dict(zip(program.inputs, arrays, strict=True))

    def launch(kernel: Nest | Kernel) -> None:
        assert isinstance(kernel, Kernel)
        if target:
            require_fit(kernel, target)
        require_memory(sum(each.size_bytes for each in kernel.writes), f"kernel '{kernel.name}'", kernel.span)
        counts.kernel_calls += 1
        tensors.update({tensor: _poison(tensor.shape, tensor.dtype) for tensor in kernel.writes})
        for nest in kernel.nests:
            _Run(tensors, counts).controller(nest, {}, {})

    with np.errstate(all="ignore"):
        run_steps(program.body, tensors, launch, counts.while_trips)
    return tuple(tensors[output] for output in program.outputs), counts


def _poison(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.full(shape, _POISON.get(dtype, np.nan), dtype.numpy)


class _TileEvaluator(NumpyEvaluator):
    """Tiles start at multiples of their size, so a ragged one hangs over the end of its axis."""

    def __init__(
        self, tensors: Mapping[Tensor, Array], windows: Mapping[Index, Window], refs: Mapping[Ref, Tile], interior: bool
    ) -> None:
        super().__init__(tensors, np.float32, windows, refs)
        self._interior = interior

    def node(self, node: Expr, args: list[Tile]) -> Tile:
        if isinstance(node, TileEnd):
            window = self.window(node.index)
            first = min(window.start, node.index.axis.size - window.extent)
            return Tile((), self.integer(first + (window.extent - 1 if node.last else 0)))
        is_claimed = self._interior and isinstance(node, Apply) and node.op == "edge"
        if is_claimed and not args[0].array[self.inside(args[0].dims)].all():
            raise Error("an `edge` condition is false inside its loop's interior")
        return super().node(node, args)

    def inside(self, indices: Sequence[Index]) -> tuple[slice, ...]:
        """The part of a tile that is not padding."""
        return tuple(slice(0, self.count(index)) for index in indices)

    def count(self, index: Index) -> int:
        window = self.window(index)
        return int(min(window.extent, index.axis.size - window.start))


class _Run:
    def __init__(self, tensors: dict[Tensor, Array], counts: Counts) -> None:
        self._tensors = tensors
        self._counts = counts

    def controller(
        self, controller: Controller, windows: Mapping[Index, Window], outer: Mapping[Ref, Tile]
    ) -> dict[Ref, Tile]:
        """Runs every iteration, and returns the final states."""
        here = _TileEvaluator(self._tensors, windows, outer, interior=False)
        states = {}
        for state in controller.states:
            assert state.initial
            states[state.ref] = self._held(here, state.ref, here.evaluate([state.initial])[0])
        slots: dict[tuple[Ref, int], Array] = {}

        for trip, tiles in enumerate(itertools.product(*(self._tiles(each, here) for each in controller.ranges))):
            inner = {**windows, **{each.index: tile[0] for each, tile in zip(controller.ranges, tiles, strict=True)}}
            refs = {**outer, **states}
            is_interior = any(tile[1] for tile in tiles)
            evaluator = _TileEvaluator(self._tensors, inner, refs, is_interior)
            for buffer in controller.buffers:
                dims, key = evaluator.dims(buffer.ref.indices), (buffer.ref, trip % buffer.slots)
                if key not in slots:
                    slots[key] = _poison(evaluator.shape(dims), buffer.ref.stored)
                refs[buffer.ref] = Tile(dims, slots[key])
            for child in controller.body:
                if isinstance(child, Stage):
                    states.update(self._stage(child, evaluator))
                else:
                    refs.update(self.controller(child, inner, refs))
            for buffer in controller.buffers:
                refs[buffer.ref].array[...] = _POISON.get(buffer.ref.stored, np.nan)
        return states

    def _tiles(self, each: Range, evaluator: _TileEvaluator) -> Iterator[tuple[Window, bool]]:
        """Each tile that runs, and whether it lies in the interior."""
        size = each.index.axis.size

        def positions(interval: Interval | None, otherwise: tuple[int, int]) -> tuple[int, ...]:
            ends = [tile.array for tile in evaluator.evaluate(interval.ends)] if interval else otherwise
            return tuple(min(max(int(end), 0), size) for end in ends)

        (start, stop), (inner_start, inner_stop) = positions(each.visited, (0, size)), positions(each.interior, (0, 0))
        for first in range(start - start % each.tile, stop if start < stop else 0, each.tile):
            window = Window(first, each.extent, valid_stop=size if first + each.extent > size else None)
            yield window, inner_start <= first and first + each.extent <= inner_stop

    def _stage(self, stage: Stage, evaluator: _TileEvaluator) -> dict[Ref, Tile]:
        """Runs a stage, and returns the next values of the states that it owns."""
        for work, amount in stage_work(stage).items():
            amount *= math.prod(map(evaluator.count, work.indices))
            self._counts.dram_bytes += amount if work.engine is Engine.COPY else 0
            self._counts.flops += 0 if work.engine is Engine.COPY else amount
        updates = {}
        for statement, value in zip(stage.statements, evaluator.evaluate(stage.values), strict=True):
            if isinstance(statement, Store):
                indices = statement.indices
                tile = evaluator.spread(value, evaluator.dims(indices)).reshape(evaluator.shape(indices))
                starts = (evaluator.window(index).start for index in indices)
                places = tuple(slice(at, at + size) for at, size in zip(starts, tile.shape, strict=True))
                self._tensors[statement.tensor][places] = tile[evaluator.inside(indices)]
            elif isinstance(statement, Assign):
                evaluator.refs[statement.target].array[...] = self._held(evaluator, statement.target, value).array
            else:
                updates[statement.target] = self._held(evaluator, statement.target, value)
        return updates

    def _held(self, evaluator: _TileEvaluator, ref: Ref, value: Tile) -> Tile:
        dims = evaluator.dims(ref.indices)
        return Tile(dims, np.array(evaluator.spread(value, dims), ref.stored.numpy))
