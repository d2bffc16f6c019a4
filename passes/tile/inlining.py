"""A nest as one formula for each tensor that it stores, with everything local written in."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

from ...ir.analysis.limits import is_atomic
from ...ir.analysis.products import is_decoded
from ...ir.errors import Span
from ...ir.expr import (
    Apply,
    Const,
    Dot,
    Expr,
    Index,
    Read,
    Reduce,
    Reduction,
    Scan,
    apply,
    free_in,
    is_one_of,
    positions_in,
    reduce,
)
from ...ir.graph import Nest
from ...ir.program import View
from ...ir.target import Target
from ...ir.types import Axis, DType, Names, Tensor
from ...ir.walk import Substitution, postorder, reads_in, unused_indices, with_args
from ..algebra.scales import pull_scale_out
from ..algebra.unrolling import short_axes, unrolled
from ..cost.kernel_time import axes_of
from ..simplify.identities import simplified
from ..structure.block_gathers import with_block_gathers
from .flattening import Flattening
from .views import MergedAxis, Views


class Formulas:
    """Values that two patterns share come out as one node, since their indices are unified along the edges.

    The one result of a scatter's nest is its updates, which go to `positions`.
    """

    def __init__(self, nest: Nest, names: Names, merged_axis: MergedAxis, target: Target) -> None:
        self.nest = nest
        self._names = names
        self._gathers_blocks = bool(target.limits and target.limits.gathers)
        self.is_in_order = bool(nest.scatter) and not (nest.scatters_a_slice or is_atomic(nest, target))
        self._views = Views(names, merged_axis, nest.span, target.local.largest_planned_tile or math.inf)
        self._definitions = {each.tensor: each for each in nest.definitions}
        reductions = (node for node in postorder(nest.expressions) if isinstance(node, Reduce))
        self._swept = {
            (read.tensor, place)
            for node in reductions
            for read in reads_in(node.args)
            for place, position in enumerate(read.args)
            if position in node.over
        }
        self.substitute = Substitution(
            {each.tensor: (each.indices, each.body) for each in nest.definitions}, self._picked
        )
        stored = [each for each in nest.definitions if each.stored]
        if scatter := nest.scatter:
            stored = [dataclasses.replace(stored[0], indices=scatter.indices, body=scatter.value)]
        inlined = {each: self.substitute(each.body, {}) for each in stored}
        positions = [self.substitute(each, {}) for each in scatter.positions] if scatter else []
        new = self._rewritten([*inlined.values(), *positions])
        self.results = [dataclasses.replace(each, body=new[body]) for each, body in inlined.items()]
        self.positions = [new[each] for each in positions]
        self.flat: Index | None = None  # the index that stands for several, if it is flattened
        self.unrolled_axes: list[Axis] = []
        self.result_views: list[View] = []
        self._survey()

    def _survey(self) -> None:
        self.nodes = list(postorder([*(result.body for result in self.results), *self.positions]))
        self.views = self._views.used_by(self.nodes)
        self.reductions: list[Reduction] = [node for node in self.nodes if isinstance(node, Reduce | Dot)]
        self.scans = [node for node in self.nodes if isinstance(node, Scan)]
        marked = (node.args[0] for node in self.nodes if is_one_of(node, "strict"))
        self.strict_axes = {index.axis for node in marked if isinstance(node, Dot) for index in node.over}

    @property
    def axes(self) -> list[Axis]:
        indices: list[Index] = [index for result in self.results for index in result.indices]
        indices += [index for reduction in self.reductions for index in reduction.over]
        return list(dict.fromkeys(index.axis for index in indices))

    @property
    def combined(self) -> set[Index]:
        """The indices that it reduces over, or scans along."""
        return {*(index for node in self.reductions for index in node.over), *(node.along for node in self.scans)}

    def unrolled(self) -> Formulas | None:
        """With the terms of its short reductions written out."""
        kept = {*self.strict_axes, *(index.axis for result in self.results for index in result.indices)}
        if not (axes := short_axes(self.nodes, kept.union(each.along.axis for each in self.scans))):
            return None
        other = self._mapped(lambda node, args: unrolled(node, args, axes))
        other.unrolled_axes = axes
        return other

    def flattenings(self) -> Iterator[Formulas]:
        """With one index for those of the results, or for those that are reduced if they are more.

        Elementwise work may also have one for just the last of them, which each array has all or none of.
        """
        reads, whole = [node for node in self.nodes if isinstance(node, Read)], self._to_flatten()
        reread = {tensor for tensor, count in Counter(each.tensor for each in reads).items() if count > 1}
        runs = [tuple(run) for _, run in itertools.groupby(whole, key=lambda i: [i in each.free for each in reads])]
        for parts in [whole, runs[-1]] if runs[1:] and not self.combined else [whole]:
            if sum(each.axis.size > 1 for each in parts) > 1 and (flat := self._merged_index(parts)):
                other = self._under(Flattening(parts, flat, self._views, reread))
                other.flat = flat
                yield other

    def with_merged_sides(self, full: int) -> Formulas | None:
        """With one index for all the rows of its products, and one for their columns, if none fills `full` tiles."""
        merged = self
        for parts in (*self._sides(), *self._transposed_runs()):
            is_short = max(each.axis.size for each in parts) % full or not self.reductions
            if is_short and (index := merged._merged_index(parts)):
                merged = merged._under(Flattening(parts, index, self._views, reread=()))
        return None if merged is self else merged

    def with_merged_pages(self) -> Formulas | None:
        """With one index for the pages that its products gather and the slots in them, so that a tile has several."""
        gathers = [node for node in self.nodes if isinstance(node, Read) and node.is_guarded]
        for parts in (each.over for each in self.reductions if isinstance(each, Dot) and len(each.over) == 2):
            page = next((each for each in parts if any(each in one.guard.free for one in gathers)), None)
            in_order = tuple(sorted(parts, key=lambda each: each is not page))
            if page and self._is_only_summed(parts) and (index := self._merged_index(in_order)):
                return self._under(Flattening(in_order, index, self._views, reread={each.tensor for each in gathers}))
        return None

    def with_merged_depth(self) -> Formulas | None:
        """With one index for the groups and the words that a product decodes, so that a tile has many of them."""
        for dot in (each for each in self.reductions if isinstance(each, Dot) and each.over[1:]):
            orders = (tuple(index for index in each.free if index in dot.over) for each in reads_in(dot.args))
            parts = next((each for each in orders if len(each) == len(dot.over)), None)
            if (
                parts
                and any(map(is_decoded, dot.args))
                and self._is_only_summed(parts)
                and (index := self._merged_index(parts))
            ):
                return self._under(Flattening(parts, index, self._views, reread=()))
        return None

    def _is_only_summed(self, parts: tuple[Index, ...]) -> bool:
        """And always together."""
        is_apart = all(set(each.indices).isdisjoint(parts) for each in self.results)
        return is_apart and all(
            set(each.over) == set(parts) or set(each.over).isdisjoint(parts) for each in self.reductions
        )

    def _merged_index(self, parts: tuple[Index, ...]) -> Index | None:
        """None if a reduction over the same axes has merged them already, and so would bind it."""
        if any(each.along in parts for each in self.scans):
            return None
        axis = self._views.merged_axis(axes_of(parts))
        return Index(axis, 0) if axis and axis not in self.axes else None

    def _sides(self) -> Iterator[tuple[Index, ...]]:
        """Neighbouring indices of all the results that come from the same operands, and are alike to each reduction."""
        kept, *others = {each.indices for each in self.results}
        dots = [each for each in self.reductions if isinstance(each, Dot) and each.is_matrix]
        users = [*self.reductions, *(arg for dot in dots for arg in dot.args)]
        for _, group in itertools.groupby(() if others else kept, key=lambda i: [i in each.free for each in users]):
            first, *rest = group
            is_apart = all(set(each.over).isdisjoint((first, *rest)) for each in self.reductions)
            if rest and is_apart and any(sum(first in arg.free for arg in dot.args) == 1 for dot in dots):
                yield first, *rest

    def _transposed_runs(self) -> Iterator[tuple[Index, ...]]:
        """In `y[i, j, c] = x[j, i, c]`, these are `j` and `c`: with `i` as the other side, both arrays move in runs."""
        kept, *others = {each.indices for each in self.results}
        source = max((node.free for node in self.nodes if isinstance(node, Read)), key=positions_in, default=())
        if not (others or self.combined) and set(source) == set(kept) and source != kept and source[-1] is kept[-1]:
            moved = next(ours for ours, theirs in zip(source[::-1], kept[::-1], strict=True) if ours is not theirs)
            yield kept[kept.index(moved) + 1 :]

    def _mapped(self, rule: Callable[[Expr, list[Expr]], Expr]) -> Formulas:
        """The rule gives what a node becomes, from its new operands. It keeps its name."""
        new: dict[Expr, Expr] = {}
        for node in self.nodes:
            new[node] = rule(node, [new[arg] for arg in node.args])
            if node in self.substitute.origins and new[node].args:
                self.substitute.origins.setdefault(new[node], self.substitute.origins[node])
        other = copy.copy(self)
        other.results = [dataclasses.replace(each, body=new[each.body]) for each in self.results]
        other.positions, other.result_views = [new[each] for each in self.positions], list(self.result_views)
        other._survey()
        return other

    def _under(self, flattening: Flattening) -> Formulas:
        other, parts = self._mapped(flattening.node), flattening.parts
        for place, result in enumerate(other.results):
            if parts[0] in result.indices:
                first, tensor = result.indices.index(parts[0]), result.tensor
                indices = (*result.indices[:first], flattening.flat, *result.indices[first + len(parts) :])
                if not self.nest.scatter:
                    tensor = Tensor(self._names.fresh(f"{tensor.name}_flat"), tensor.dtype, axes_of(indices))
                    other.result_views.insert(place, View(result.tensor, tensor, result.span))
                other.results[place] = dataclasses.replace(result, tensor=tensor, indices=indices)
        return other

    def _to_flatten(self) -> tuple[Index, ...]:
        """None, if a reduction would then be repeated for positions that now share it."""
        kept, *others = {each.indices for each in self.results}
        if others or self.is_in_order or self.nest.scatters_a_slice or self.strict_axes:
            return ()
        if any(not set(kept) <= set(each.free) for each in self.reductions):
            return ()
        for scan in (each for each in self.scans if each.along in kept):
            kept = kept[kept.index(scan.along) + 1 :]
        parts, sweeps = kept, {frozenset(each.over) for each in self.reductions}
        if len(sweeps) == 1 and positions_in(over := sweeps.pop()) > positions_in(kept):
            arrays = ([each for each in node.free if each in over] for node in self.nodes if isinstance(node, Read))
            largest = max(arrays, key=positions_in, default=[])
            parts = (*(each for each in self.reductions[0].over if each not in largest), *largest)
        return parts if positions_in(parts) else ()

    def _rewritten(self, roots: list[Expr]) -> dict[Expr, Expr]:
        """What each node becomes under the rules. It keeps the name of the value that it was."""
        new: dict[Expr, Expr] = {}
        origins = self.substitute.origins
        for node in postorder(roots):
            simple = pull_scale_out(simplified(with_args(node, [new[arg] for arg in node.args])))
            changed = self._views.merged(self._as_product(self._views.split(simple)))
            new[node] = changed = with_block_gathers(changed) if self._gathers_blocks else changed
            if node in origins and changed.args:
                is_pulled = isinstance(node, Reduce) and isinstance(changed, Apply)
                origins.setdefault(changed.args[0] if is_pulled else changed, origins[node])
        return new

    def _as_product(self, node: Expr) -> Expr:
        origin = self.substitute.origins.get(node.args[0]) if isinstance(node, Reduce) else None
        return as_product(node, origin.dtype if origin else DType.F32) or node

    def _picked(self, read: Read) -> Expr | None:
        """x[t, label[t]] = sum(j) where(j == label[t], x[t, j], 0), which is free in a sweep that passes x anyway."""
        for place, position in enumerate(read.args):
            others = [*read.args[:place], *read.args[place + 1 :]]
            is_one_for_each_row = set(position.free) <= set(free_in(others))
            if (
                (read.tensor, place) in self._swept
                and read.dtype.is_float
                and is_one_for_each_row
                and reads_in([position])
            ):
                (index,) = unused_indices([Index(read.tensor.axes[place], 0)], taken=read.free)
                element = Read(read.tensor, (*others[:place], index, *others[place:]))
                return reduce("add", (index,), apply("where", apply("eq", index, position), element, Const(0.0)))
        return None

    def label(self, node: Expr) -> str | None:
        """The source's name for the value that `node` is an element of."""
        origins = self.substitute.origins
        origin = origins.get(node) or (origins.get(apply("strict", node)) if isinstance(node, Dot) else None)
        return origin.name if origin else None

    def span(self, node: Expr) -> Span | None:
        origin = self.substitute.origins.get(node)
        return self._definitions[origin].span if origin else self.nest.span


def as_product(node: Expr, precision: DType) -> Dot | None:
    """sum(q * k, d) = MM(q, k, d) if each has an index of its own: no tile then needs all three."""
    match node:
        case Reduce(combiner, over, (Apply("mul", (left, right)),)) if combiner.name == "add":
            ours, theirs = set(left.free), set(right.free)
            if node.dtype is DType.F32 and ours - theirs and theirs - ours and set(over) <= ours & theirs:
                return Dot(precision, over, (left, right))
    return None
