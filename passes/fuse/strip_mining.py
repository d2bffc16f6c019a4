"""Makes a gradient's vast temporary one strip at a time, so that training needs no more memory than its arrays do.

before:  g[t, v] = f(dot(x, w));  d_x[t] = dot(g, w over v);  d_w[v] = dot(g, x over t)
after:   for i:  g[t, u] = f(dot(x, w[i, u]));  d_x[t] += dot(g, w[i, u] over u);  d_w[i, u] = dot(g, x over t)

That is for a value that is larger than the cache, and than all inputs and results together. All that one trip
stores is no larger than the largest of those. The axis is the one that leaves the least to add up, and the number of
strips must divide it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import networkx as nx

from ...ir.analysis.crossing import summed_indices
from ...ir.analysis.dependences import around
from ...ir.decisions import Decision, goes_off_chip, times_as_long
from ...ir.expr import Const, Dot, Expr, Index, Read, Reduce, Scan, apply, constant, indices_of
from ...ir.graph import Definition, Nest, Scatter
from ...ir.program import Carry, Loop, Program, Step, View, is_plain_nest
from ...ir.target import Target
from ...ir.types import Axis, DType, Names, Tensor
from ...ir.walk import postorder, rebuild_reduction, with_args
from ..cost import MODEL_ERROR
from ..tile.estimates import NOTHING, least_estimate
from ..tile.packing.operands import without_dead

_MOST_STRIPS = 64


def in_strips(program: Program, target: Target, tiled: Collection[str]) -> Program:
    if not (program.is_gradient and target.ordering) or program.mesh:
        return program
    own = [each.size_bytes for each in (*program.inputs, *program.outputs)]
    made = (each for step in program.body if is_plain_nest(step) for each in step.writes)
    vast = [each for each in made if each.size_bytes > max(sum(own), target.ordering.cache_bytes)]
    users = nx.Graph((each, step) for each in vast for step in program.body if each in (*step.reads, *step.writes))
    for part in nx.connected_components(users):
        values, steps = [each for each in vast if each in part], [step for step in program.body if step in part]
        nests, largest = list(filter(is_plain_nest, steps)), max(values, key=lambda each: each.size_bytes)
        others = {each for nest in nests for each in nest.writes}.difference(values)
        is_closed = nests == steps and all(others.isdisjoint(each.reads) for each in nests)
        axes = [axis for axis in largest.axes if axis.name not in tiled and all(axis in each.axes for each in values)]
        counts = range(-(-sum(each.size_bytes for each in (*values, *others)) // max(own)), _MOST_STRIPS + 1)
        cuts = [(axis, n) for axis in axes if is_closed and _can_cut(nests, axis) for n in counts if axis.size % n == 0]
        if not (cuts and (sides := around(program.body, nests))):
            reason = "no axis of it can be cut into equal strips for all its readers"
            program = program.with_body(
                program.body, [Decision(f"'{largest.name}' is made whole", reason, nests[0].span)]
            )
            continue
        axis, count = min(cuts, key=lambda each: (_summed_bytes(nests, each[0]), each[1]))
        program = _Strips(program, values, axis, count).program(nests, *sides, target)
    return program


def _can_cut(nests: Sequence[Nest], axis: Axis) -> bool:
    """Whether one index runs along it, which only whole definitions sum over, and no position depends on those sums."""
    index = Index(axis, 0)
    for nest in nests:
        later = set[Tensor]()
        for each in nest.definitions:
            nodes, is_summed = list(postorder([each.body])), index in summed_indices(each.body)
            reduced = [node for node in nodes if isinstance(node, Reduce | Dot) and index in node.over]
            own = {one for node in nodes for one in (*node.free, *each.indices) if one.axis == axis}
            local = {one.tensor for one in nest.definitions}.union(*(one.writes for one in nests))
            moved = (node for node in nodes if isinstance(node, Read) and node.tensor in local)
            is_moved = any(
                (at == axis) != (arg is index)
                for read in moved
                for at, arg in zip(read.tensor.axes, read.args, strict=True)
            )
            is_late = not later.isdisjoint(each.reads)
            if own - {index} or is_moved or reduced != [each.body] * is_summed or (own and is_late):
                return False
            if any(isinstance(node, Scan) and node.along is index for node in nodes) or nest.ranks:
                return False
            if is_summed and each.body.dtype is not DType.F32:
                return False
            later.update([each.tensor] if is_summed or is_late else [])
    return True


def _summed_bytes(nests: Sequence[Nest], axis: Axis) -> int:
    definitions = (each for nest in nests for each in nest.definitions)
    return sum(each.tensor.size_bytes for each in definitions if Index(axis, 0) in summed_indices(each.body))


class _Strips:
    def __init__(self, program: Program, values: Sequence[Tensor], axis: Axis, count: int) -> None:
        self._program, self._values, self._whole = program, values, Index(axis, 0)
        self._names = program.unused_names()
        self._other_names = Names((*(each.name for each in program.axes), *(nest.name for nest in program.nests)))
        self._strips = Axis(self._other_names.fresh(f"{axis.name}_strip"), count)
        self._within = Index(Axis(self._other_names.fresh(f"{axis.name}_within"), axis.size // count), 0)
        self._number = Read(Tensor(self._names.fresh("strip"), DType.I32, ()), ())
        self._narrowed: dict[Tensor, Tensor] = {}
        self._views: dict[tuple[Tensor, int], Tensor] = {}
        self._carried: list[Carry] = []
        self._before, self._after = list[Step](), list[Step]()
        self._parts, self._decisions = set[Tensor](), list[Decision]()

    def program(self, nests: Sequence[Nest], before: Sequence[Step], after: Sequence[Step], target: Target) -> Program:
        body = [step for nest in nests for each in self._trip(nest) for step in self._fastest(each, target)]
        span, old = nests[0].span, self._program
        loop = Loop(self._number.tensor, self._strips, tuple(self._carried), tuple(body), span)
        reason = "whole, it would outgrow the inputs and results together"
        along = f"is made in {self._strips.size} strips along '{self._whole}'"
        remarks = (Decision(f"'{each.name}' {along}", reason, span) for each in self._values)
        new = dataclasses.replace(old, axes=(*old.axes, self._strips, self._within.axis))
        return new.with_body([*before, *self._before, loop, *self._after, *after], [*remarks, *self._decisions])

    def _trip(self, nest: Nest) -> Iterator[Nest]:
        """What a nest does for one strip. Whatever lacks the axis and is stored comes after the loop."""
        inner, outer, slices = list[Definition](), list[Definition](), list[Nest]()
        for each in nest.definitions:
            if self._whole in each.indices:
                tensor = self._narrowed.setdefault(each.tensor, self._like(each.tensor, "strip", [self._within.axis]))
                indices = tuple(self._within if index is self._whole else index for index in each.indices)
                inner.append(Definition(tensor, indices, self._cut(each.body), each.span, each.stored))
                slices += (
                    [self._slice(each.tensor, inner[-1])] if each.stored and each.tensor not in self._values else []
                )
            elif self._whole in summed_indices(each.body):
                total = self._carry(dataclasses.replace(each.tensor, dtype=DType.F32), each)
                part = Definition(
                    self._like(total.tensor, "part"), each.indices, self._cut(each.body), each.span, False
                )
                self._parts.add(part.tensor)
                added = apply("add", Read(total.tensor, each.indices), Read(part.tensor, each.indices))
                inner += [part, Definition(total.next, each.indices, added, each.span)]
                outer.append(dataclasses.replace(each, body=Read(total.tensor, each.indices)))
            else:
                inner.append(dataclasses.replace(each, stored=False))
                outer.append(each)
        if any(each.stored for each in outer):
            self._after.append(without_dead(Nest(self._other_names.fresh(f"{nest.name}_end"), tuple(outer))))
        yield without_dead(Nest(nest.name, tuple(inner)))
        yield from slices

    def _fastest(self, nest: Nest, target: Target) -> list[Nest]:
        """A running sum takes room from its product's tiles. On its own, the product may also go to a library."""
        made = {each.tensor for each in nest.definitions}
        parts = [each for each in nest.definitions if each.tensor in self._parts and made.isdisjoint(each.reads)]
        if not (products := [each for each in parts if isinstance(each.body, Dot)]):
            return [nest]
        rest = Nest(nest.name, tuple(each for each in nest.definitions if each not in products))
        apart = [*(step for each in products for step in self._lone_product(each)), rest]
        whole, cut = (sum((least_estimate(each, target) for each in way), NOTHING) for way in ([nest], apart))
        if not cut.beats(whole, MODEL_ERROR):
            return [nest]
        reason = f"adding it up in the same kernel would take {times_as_long(whole.seconds, cut.seconds)}"
        self._decisions += [goes_off_chip(each.tensor.name, reason, each.span, is_remark=False) for each in products]
        return apart

    def _lone_product(self, part: Definition) -> Iterator[Nest]:
        """After a copy of each operand that is not a whole array."""
        operands = list(part.body.args)
        for place, read in enumerate(operands):
            if isinstance(read, Read) and self._number in read.args:
                indices = tuple(dict.fromkeys(index for arg in read.args for index in arg.free))
                axes = tuple(index.axis for index in indices)
                copy = Tensor(self._names.fresh(f"{read.tensor.name}_one"), read.tensor.dtype, axes)
                operands[place] = Read(copy, indices)
                yield Nest(self._other_names.fresh(copy.name), (Definition(copy, indices, read, part.span),))
        product = dataclasses.replace(part, body=with_args(part.body, operands), stored=True)
        yield Nest(self._other_names.fresh(part.tensor.name), (product,))

    def _cut(self, body: Expr) -> Expr:
        start = apply("mul", self._number, Const(self._within.axis.size))
        new: dict[Expr, Expr] = {self._whole: apply("add", start, self._within)}
        for node in postorder([body], skip=new.__contains__):
            args = [new[arg] for arg in node.args]
            if isinstance(node, Reduce | Dot):
                over = tuple(self._within if index is self._whole else index for index in node.over)
                new[node] = rebuild_reduction(node, over, args)
            else:
                new[node] = self._read(node, args) if isinstance(node, Read) else with_args(node, args)
        return new[body]

    def _read(self, read: Read, args: list[Expr]) -> Read:
        """Through a view whose strips have an axis of their own, so that a tile of it is a plain slice."""
        tensor, pairs = read.tensor, enumerate(zip(read.args, read.tensor.axes, strict=True))
        place = next((place for place, pair in pairs if pair == (self._whole, self._whole.axis)), None)
        if place is None:
            return Read(tensor, tuple(args))
        if tensor in self._narrowed:
            return Read(self._narrowed[tensor], (*args[:place], self._within, *args[place + 1 :]))
        if (tensor, place) not in self._views:
            axes = (*tensor.axes[:place], self._strips, self._within.axis, *tensor.axes[place + 1 :])
            self._views[tensor, place] = Tensor(self._names.fresh(f"{tensor.name}_strips"), tensor.dtype, axes)
            self._before.append(View(self._views[tensor, place], tensor))
        return Read(self._views[tensor, place], (*args[:place], self._number, self._within, *args[place + 1 :]))

    def _slice(self, result: Tensor, strip: Definition) -> Nest:
        """Puts a strip into its place in a result."""
        whole = self._carry(self._like(result, "strips", [self._strips, self._within.axis]), strip)
        self._after.append(View(result, whole.tensor, strip.span))
        indices, place = indices_of(whole.tensor.axes), strip.indices.index(self._within)
        positions: tuple[Expr, ...] = (*strip.indices[:place], self._number, *strip.indices[place:])
        scatter = Scatter("replace", strip.indices, positions, Read(strip.tensor, strip.indices))
        start = Definition(whole.next, indices, Read(whole.tensor, indices), strip.span)
        return Nest(self._other_names.fresh(whole.next.name), (start,), scatter)

    def _carry(self, like: Tensor, source: Definition) -> Carry:
        """It starts as 0."""
        self._carried.append(carry := Carry(*(self._like(like, each) for each in ("so_far", "start", "next"))))
        start = Definition(carry.initial, indices_of(like.axes), constant(0, like.dtype.computed), source.span)
        self._before.append(Nest(self._other_names.fresh(carry.initial.name), (start,)))
        return carry

    def _like(self, tensor: Tensor, suffix: str, instead: Sequence[Axis] = ()) -> Tensor:
        """With other axes `instead` of the one that is cut."""
        axes = (new for axis in tensor.axes for new in (instead if axis == self._whole.axis else [axis]))
        return Tensor(self._names.fresh(f"{tensor.name}_{suffix}"), tensor.dtype, tuple(axes))
