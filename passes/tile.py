"""Turns each nest into a kernel: loops over tiles that fit on chip, with their bodies cut into stages.

before:  nest:    local peak[r] = reduce max(x[r, c] over c);  out[r] = reduce add(exp(x[r, c] - peak[r]) over c)
after:   kernel:  parallel r by 8:  sequential c by 1024:  load a tile of x;  move peak and repair the sum

An axis that fits in one tile needs no loop, and its reductions stay exactly as they were written. Only when an axis
is cut does `algebra` derive a fold for it, which is why the choice of tiles and the folds are made together.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from ..ir.capacity import require_fit
from ..ir.errors import Remark
from ..ir.expr import Dot, Ref
from ..ir.graph import Nest
from ..ir.options import Options
from ..ir.program import Program, Step, map_regions
from ..ir.schedule import Controller, Kernel
from ..ir.target import Role, Target
from ..ir.types import Axis
from .metapipeline import overlapped
from .tiling.formulas import Formulas
from .tiling.loops import LoopBuilder
from .tiling.model import Model, Tiles
from .tiling.roles import roles_of
from .tiling.search import candidates, descend
from .tiling.skipping import skip_tiles
from .tiling.stages import StageCutter


def tile(program: Program, target: Target, options: Options) -> Program:
    remarks: list[Remark] = []

    names = program.unused_names()

    def to_kernels(steps: list[Step], _: object) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Nest):
                formulas = Formulas(step, names)
                yield from formulas.views.values()
                step = _Tiler(formulas, target, options).kernel(remarks)
            yield step

    body = map_regions(program.body, program.outputs, to_kernels)
    return dataclasses.replace(program, target=target.name).with_body(body, remarks)


@dataclass(frozen=True)
class _Draft:
    """A kernel's structure, which depends only on which axes are whole."""

    kernel: Kernel
    remarks: list[Remark]


class _Tiler:
    def __init__(self, formulas: Formulas, target: Target, options: Options) -> None:
        self._formulas = formulas
        self._target = target
        self._options = options
        self._roles = roles_of(formulas, target)
        self._has_products = any(isinstance(node, Dot) for node in formulas.reductions)
        self._drafts: dict[frozenset[Axis], _Draft] = {}

        # An axis that only the results have is a loop at any tile size; for the others, being whole removes loops.
        reduced = {index.axis for node in formulas.reductions for index in node.over}
        in_all_results = set.intersection(*(set(result.tensor.axes) for result in formulas.results))
        self._removable = [axis for axis in formulas.axes if axis in reduced or axis not in in_all_results]

    def kernel(self, remarks: list[Remark]) -> Kernel:
        tiles = self._choose()
        draft = self._draft(self._whole(tiles))

        def sized(controller: Controller) -> Controller:
            ranges = tuple(dataclasses.replace(each, tile=tiles[each.index.axis]) for each in controller.ranges)
            return dataclasses.replace(controller, ranges=ranges)

        kernel = draft.kernel.rebuilt(sized)
        require_fit(kernel, self._target)
        remarks += draft.remarks
        return kernel

    def _choose(self) -> Tiles:
        """Leaves room for the slots that `metapipeline` will want. Failing that, the target's rules give way."""
        slots = self._options.buffers if self._options.pipeline else 1
        attempts = [(slots, True), (slots or 1, True), (slots or 1, False)]
        for attempt in dict.fromkeys(attempts):
            tiles, fits = self._search(*attempt)
            if fits:
                break
        return tiles

    def _search(self, slots: int | None, keep_rules: bool) -> tuple[Tiles, bool]:
        models: dict[frozenset[Axis], Model] = {}

        def cost(tiles: Tiles) -> tuple[int, float]:
            whole = self._whole(tiles)
            if whole not in models:
                models[whole] = Model(overlapped(self._draft(whole).kernel, self._target, slots), self._target)
            return models[whole].overflow_bytes(tiles), models[whole].seconds(tiles)

        def choices(axis: Axis) -> list[int]:
            if axis.name in self._options.tile:
                return [max(min(self._options.tile[axis.name], axis.size), 1)]
            return candidates(axis, map(self._target.rule, self._roles[axis] if keep_rules else ()))

        tiles = descend({axis: choices(axis) for axis in self._formulas.axes}, cost)
        return tiles, cost(tiles)[0] == 0

    def _whole(self, tiles: Tiles) -> frozenset[Axis]:
        return frozenset(axis for axis in self._removable if tiles[axis] == axis.size)

    def _draft(self, whole: frozenset[Axis]) -> _Draft:
        if whole not in self._drafts:
            nest = self._formulas.nest
            loops = LoopBuilder(self._formulas, whole)
            grid = StageCutter(loops, self._target, self._is_matrix).controller(loops.grid)
            spans = tuple(each.span for each in nest.definitions if each.span)
            self._drafts[whole] = _Draft(skip_tiles(Kernel(nest.name, (grid,), spans), self._target), loops.remarks)
        return self._drafts[whole]

    def _is_matrix(self, ref: Ref) -> bool:
        return self._has_products and sum(Role.BATCH not in self._roles[index.axis] for index in ref.indices) >= 2
