"""Reads a kernel once for the GPU's cost model, and lists what its blocks do, whatever their tiles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.analysis.crossing import crossing_products
from ...ir.analysis.positions import Runs
from ...ir.analysis.precision import may_use_rough_functions
from ...ir.analysis.rows import Rows
from ...ir.expr import Dot, Expr, Read, Reduce, Ref, Scan, free_in
from ...ir.schedule import Assign, Controller, Engine, Kernel, Range, Stage
from ...ir.target import Target
from ...ir.types import Axis
from ...ir.walk import postorder
from .accesses import accesses_of
from .instructions import addressing, held_values, instructions, merging, narrowing, opaque_among, unmasked_nodes
from .kernel_time import axes_of

Loops = tuple[Range, ...]


_SCAN_MERGES = 6


class Operation(NamedTuple):
    """Where some instructions run. A thread does them once for as many of its neighbours as have one value."""

    axes: tuple[Axis, ...]
    loops: Loops
    repeats: tuple[tuple[Axis, int], ...] = ()  # the lengths of the aligned runs of equal values


class Meeting(NamedTuple):
    """Of a block's warps: to reduce a tile `over` some axes, or with none to hand an operand over."""

    over: tuple[Axis, ...]
    kept: tuple[Axis, ...]
    loops: Loops

    @staticmethod
    def of(node: Reduce | Dot, loops: Loops) -> Meeting:
        return Meeting(axes_of(node.over), axes_of(node.free), loops)


class Merge(NamedTuple):
    """A reduction within a tile, which takes a step for each of its terms but the first of each result."""

    instructions: float  # of a step
    terms: tuple[Axis, ...]
    results: tuple[Axis, ...]
    loops: Loops
    is_own: bool  # whether the combiner is the user's

    @staticmethod
    def of(node: Reduce, loops: Loops, is_narrow: bool) -> Merge:
        terms = axes_of(free_in([*node.args, *node.over]))
        each = merging(node.combiner, is_narrow)
        return Merge(each, terms, axes_of(node.free), loops, is_own=not node.combiner.is_predefined)


class Census:
    def __init__(self, kernel: Kernel, target: Target, nestings: Sequence[Loops]) -> None:
        """`nestings` has the ranges of each of its loops, after those of the loops around it."""
        self.target, self.grid, self.coarsening = target, kernel.top.ranges, kernel.grid.coarsening
        self.readers = 1 + (target.has_free_engines and any(map(_has_products_in_turn, kernel.controllers[1:])))
        mixed = (loop for loop in kernel.controllers[1:] if any(each.engine is Engine.VECTOR for each in loop.stages))
        self.mixed_loops = [loops for loop in mixed for loops in nestings if loops[-len(loop.ranges) :] == loop.ranges]
        self._runs, self._counted, self.rows = Runs(kernel), set[Expr](), Rows(kernel, target)
        self._is_narrow = all(each.dtype.is_narrow for each in kernel.writes)
        self._is_rough = may_use_rough_functions(kernel)
        buffers, stored = kernel.buffers, {each.value for each in kernel.top.stores}
        self.shapes = {axes_of(ref.indices) for ref in buffers}
        self.kept = {buffer.ref for buffer in buffers.values() if buffer.space == target.local.name} - stored
        self._exchanged = {arg for dot in crossing_products(kernel).values() for arg in dot.args}
        self.exchanges: list[Loops] = []  # at each of which the warpgroups give each other their rows of an operand
        self.accesses = list(accesses_of(kernel, self._runs, target))
        self.instructions = defaultdict[Operation, float](float)
        self.products: list[tuple[Dot, Loops]] = []
        self.meetings: list[Meeting] = []
        self.merges: list[Merge] = []
        self.held: list[list[Expr]] = []
        self.read_by_threads: list[tuple[Ref, ...]] = []
        for access in self.accesses:
            self._add_addressing(access.place, access.loops)
        for stage, around in kernel.walk():
            if isinstance(stage, Stage) and stage.engine is not Engine.COPY:
                self._add_arithmetic(stage, tuple(each for loop in around[1:] for each in loop.ranges), stored)
                self._add_held(stage, states=[ref for loop in around[1:] for ref in loop.produces])

    def _add_addressing(self, place: Read, loops: Loops) -> None:
        """The compiler computes a position once, outside the loops that it does not vary with, and once for a run."""
        longest = place.tensor.dtype.elements_in(self.target.staging.row_alignment_bytes)
        run = math.gcd(self._runs.contiguous(place, place.free[-1]), longest) if place.free else 1
        for node in postorder(place.args, skip=lambda node: node in self._counted or not node.args):
            self._counted.add(node)
            own = loops if any(each.index in node.free for each in loops) else ()
            self.instructions[Operation(axes_of(node.free), own)] += addressing(node) / run

    def _add_arithmetic(self, stage: Stage, loops: Loops, stored: set[Expr]) -> None:
        nodes, unmasked = list(postorder(stage.values)), unmasked_nodes(stage.values)
        opaque = opaque_among(unmasked)
        for node, count in instructions(unmasked, self._is_narrow, self._is_rough).items():
            self.instructions[Operation(axes_of(node.free), loops, () if node in opaque else self._repeats(node))] += (
                count
            )
        self.merges += [Merge.of(node, loops, self._is_narrow) for node in unmasked if isinstance(node, Reduce)]
        for scan in dict.fromkeys(node.parts[0] for node in nodes if isinstance(node, Scan)):
            whole = Reduce(scan.combiner, (scan.along,), scan.elements, 0)
            # Each term is merged twice, and each thread's run of them takes part in a tree.
            merge = Merge.of(whole, loops, self._is_narrow)
            self.merges.append(merge._replace(instructions=_SCAN_MERGES * merge.instructions))
            self.meetings.append(Meeting.of(whole, loops))
        self.products += [(node, loops) for node in nodes if isinstance(node, Dot)]
        self.meetings += [Meeting.of(node, loops) for node in nodes if isinstance(node, Reduce)]
        for ref in stage.produces:
            self.instructions[Operation(axes_of(ref.indices), loops)] += narrowing(ref.stored)
            if ref in self._exchanged:
                self.exchanges.append(loops)
            elif ref not in self.kept and ref not in stored:  # an operand, which threads write to the staging memory
                self.instructions[Operation(axes_of(ref.indices), loops)] += 2
                self.meetings += [Meeting((), (), loops)] * 2
        if stage.engine is Engine.VECTOR:
            for ref in stage.consumes:
                self.instructions[Operation(axes_of(ref.indices), loops)] += ref.stored.is_narrow

    def _repeats(self, node: Expr) -> tuple[tuple[Axis, int], ...]:
        runs = ((index.axis, self._runs.equal([node], index)) for index in node.free)
        return tuple((axis, length) for axis, length in runs if length > 1)

    def _add_held(self, stage: Stage, states: list[Ref]) -> None:
        """The `states` of the loops around it stay in the registers throughout."""
        assigned = (each.target for each in stage.statements if isinstance(each, Assign))
        own: list[Expr] = [*stage.consumes, *assigned]
        between = held_values(stage.statements) if stage.engine is Engine.VECTOR else []
        self.held += [[*each, *states] for each in (own, *between)]
        self.read_by_threads.append(tuple(ref for ref in stage.consumes if ref not in self.kept))


def _has_products_in_turn(loop: Controller) -> bool:
    """Two with no operand in common, so that one's slots can be filled while the other works."""
    operands = [set(each.consumes) for each in loop.body if isinstance(each, Stage) and each.engine is Engine.MATRIX]
    return len(operands) > 1 and operands[0].isdisjoint(operands[-1])
