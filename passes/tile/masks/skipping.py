"""Finds the tiles of a loop that change nothing, and those in which a mask is known to be true.

before:  sequential kv by 128:   ... where(kv <= seq, score, -inf) ...
after:   sequential kv by 128 visit (0, last(seq) + 1) interior (0, first(seq) + 1):   ... where(edge(kv <= seq), ...
Legal when, with the condition false, every state of the loop provably keeps its value.

A fold's *witness* is the exception. It matters only in a row whose result is NaN unless a gate, such as dropout's,
shuts out every term. In a long sweep, the tiles that run speak for the rest; at least one then does.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from ....ir.expr import (
    Apply,
    Const,
    Dot,
    Expr,
    Index,
    Read,
    Reduce,
    Ref,
    Scan,
    apply,
    apply_all,
    combiner_of,
    is_one_of,
    reduce,
)
from ....ir.schedule import (
    Assign,
    Buffer,
    Combine,
    Controller,
    Engine,
    Interval,
    Kernel,
    Range,
    Stage,
    TileList,
    Update,
)
from ....ir.target import Target
from ....ir.types import DType, Names
from ....ir.walk import postorder, reads_in, refs_in, replace, rewrite, with_args
from .intervals import Analysis, Extent, Extremes, clamped

_MOST_CONDITIONS = 16  # each is tried by a walk over the whole loop
_LONG_SWEEP = 256


# From a mask, a range, those around it and the fewest tiles that must run: their list, if it is worth making.
ListFor = Callable[[Expr, Range, Sequence[Range], int], TileList | None]
_Condition = tuple[Expr, bool]  # with the value that it must have


class Sweeps(Protocol):
    """What the builder of a kernel's loops knows of their states."""

    witnesses: set[Ref]
    residues: set[Ref]  # of compensated sums. They can wait for the next tile that runs, so here they count as 0.
    totals: dict[Expr, Expr]


def skip_tiles(kernel: Kernel, target: Target, sweeps: Sweeps, list_for: ListFor | None = None) -> Kernel:
    """Intervals hold at any tile size. To be given lists, the kernel must have its own tiles already."""
    return dataclasses.replace(kernel, top=_Skipper(kernel, target, sweeps, list_for).controller(kernel.top, (), {}))


def idle_masks(kernel: Kernel, target: Target, sweeps: Sweeps) -> list[tuple[Index, Expr, str]]:
    """Of each loop that neither bounds nor a list could shorten: its index, a mask, and what is in the way."""
    (skipper := _Skipper(kernel, target, sweeps, None)).controller(kernel.top, (), {})
    return skipper.idle


class _Skipper:
    def __init__(self, kernel: Kernel, target: Target, sweeps: Sweeps, list_for: ListFor | None) -> None:
        taken = [ref.name for ref in kernel.buffers] + [stage.name for stage in kernel.stages]
        self._names = Names((*taken, *(index.axis.name for ref in kernel.buffers for index in ref.indices)))
        self._zeros: dict[Expr, Expr] = dict.fromkeys(sweeps.residues, Const(0.0))
        self._target, self._sweeps, self._list_for = target, sweeps, list_for
        self._assigned = kernel.assignments  # and the states of the sweeps that are over
        self.idle: list[tuple[Index, Expr, str]] = []

    def controller(self, controller: Controller, outer: tuple[Range, ...], known: Mapping[Expr, Expr]) -> Controller:
        """`known` holds the formulas of the integer buffers that were filled further out."""
        outer = (*outer, *controller.ranges)
        known = dict(known)
        buffers = list(controller.buffers)
        body: list[Stage | Controller] = []
        for child in controller.body:
            if isinstance(child, Stage):
                known.update(_formulas([child], known, only_integers=True))
            else:
                child = self.controller(child, outer, known)
                is_sweep = child.states and all(isinstance(each, Combine) for each in child.stores)
                if is_sweep and len(child.ranges) == 1 and child.ranges[0].trips > 1:
                    child, limits = self._bounded(child, outer, known)
                    if limits:
                        worker = self._target.workers[Engine.VECTOR]
                        body.append(Stage(self._names.fresh("limits"), Engine.VECTOR, worker, limits))
                        buffers += [Buffer(each.target, self._target.local.name) for each in limits]
                self._assigned |= {
                    each: self._sweeps.totals[each] for each in child.produces if each in self._sweeps.totals
                }
            body.append(child)
        return dataclasses.replace(controller, buffers=tuple(buffers), body=tuple(body))

    def _bounded(
        self, loop: Controller, outer: tuple[Range, ...], known: Mapping[Expr, Expr]
    ) -> tuple[Controller, tuple[Assign, ...]]:
        """The loop with its bounds, and the run-time scalars that they need."""
        (cut,) = loop.ranges
        stages = [child for child in loop.body if isinstance(child, Stage)]
        formulas = _formulas(stages, {**known, **self._zeros}, only_integers=False)
        flat = replace((value for stage in stages for value in stage.values), formulas)
        statements = (each for stage in stages for each in stage.statements if isinstance(each, Update))
        updates = {each.target: flat[each.value] for each in statements if each.target not in self._zeros}
        addends = (each.value for each in loop.stores if isinstance(each.value, Ref))
        updates |= {ref: apply("add", ref, flat[ref]) for ref in addends}  # as if each went to a state
        inner = {
            buffer.ref
            for node, _ in loop.walk()
            if isinstance(node, Controller)
            for buffer in (*node.buffers, *node.states)
        }
        limits: dict[Expr, Ref] = {}

        def at_run_time(value: Expr) -> Extremes | None:
            if any(node in inner for node in postorder([value])):
                return None
            ends = [reduce(op, value.free, value) if value.free else value for op in ("min", "max")]
            for end in ends:
                if end not in limits:
                    limits[end] = Ref(self._names.fresh("limit"), DType.I32, ())
            return clamped(limits[ends[0]]), clamped(limits[ends[1]])

        analysis = Analysis(cut.index, [each.index for each in outer], at_run_time)
        exempt = set(self._sweeps.witnesses if cut.index.axis.size >= _LONG_SWEEP else ())
        changed = {
            mask: _changed(updates, cut.index, {mask[0]: Const(not mask[1])})
            for mask in _conditions(updates, cut.index)
        }
        masks = [mask for mask, states in changed.items() if states <= exempt]
        extents = {part: analysis.extent(*part) for mask in masks for part in _conjuncts(*mask)}
        certain = {part: extent.certain for part, extent in extents.items() if extent.certain}
        must_run = any(changed[mask] for mask in masks)
        if listed := self._listed(cut, outer, extents, analysis.everywhere, least=int(must_run)):
            return _with_range(loop, dataclasses.replace(cut, listed=listed[0]), flat, listed[1]), ()
        if not certain:
            guards = _zero_guards(stages, updates, cut.index)
            ends = at_run_time(apply("to_i32", apply_all("and", guards))) if guards else None
            if not ends:
                self.idle += self._obstacles(cut.index, [mask for mask, _ in masks], [mask for mask, _ in changed])
                return loop, ()
            stop = apply("where", apply("gt", ends[1], Const(0)), analysis.everywhere.stop, Const(0))
            loop = dataclasses.replace(loop, ranges=(dataclasses.replace(cut, visited=Interval(Const(0), stop)),))
            return loop, _needed(limits, loop)
        visited = functools.reduce(analysis.intersection, (extent.possible for extent in extents.values()))
        interior = functools.reduce(analysis.intersection, certain.values())
        if visited != analysis.everywhere and must_run:
            visited = analysis.never_empty(visited)
        gap = next((extent.gap for extent in extents.values() if extent.gap), None)
        skips = gap or visited != analysis.everywhere
        cut = dataclasses.replace(cut, visited=visited if skips else None, gap=gap, interior=interior)
        loop = _with_range(loop, cut, flat, certain.keys())
        return loop, _needed(limits, loop)

    def _obstacles(self, index: Index, masks: list[Expr], conditions: list[Expr]) -> list[tuple[Index, Expr, str]]:
        """The `masks` are those conditions that can leave the states as they are."""
        formulas = list(map(self._written_out, masks or conditions))
        listable = list(filter(is_listable, formulas))
        if not masks:
            reason = "what it shuts out is not sure to add nothing, as with a score of -1e9 or an added -inf"
            return [(index, each, reason) for each in listable if len(each.free) > 1][:1]
        if not listable:
            return [(index, formulas[0], "it depends on a value that the kernel computes")]
        return [] if reads_in(listable) else [(index, listable[0], "the positions where it holds form no interval")]

    def _listed(
        self, cut: Range, outer: Sequence[Range], extents: Mapping[_Condition, Extent], everywhere: Interval, least: int
    ) -> tuple[TileList, list[_Condition]] | None:
        """With the conditions that it stands for, if there is one on data that intervals make nothing of."""
        if not self._list_for:
            return None
        whole = {part: formula for part in extents if is_listable(formula := self._written_out(part[0]))}

        def is_open(part: _Condition) -> bool:
            is_surveyed = any(isinstance(node, Reduce) for node in postorder([whole[part]]))
            return bool(reads_in([whole[part]])) and (is_surveyed or extents[part].possible == everywhere)

        if not any(map(is_open, whole)):
            return None
        mask = apply_all("and", [formula if holds else apply("not", formula) for (_, holds), formula in whole.items()])
        listed = self._list_for(mask, cut, outer, least)
        return (listed, list(whole)) if listed else None

    def _written_out(self, value: Expr) -> Expr:
        """In terms of the kernel's arrays. A running state stays, and so does a float that was computed."""
        while refs := {
            ref: formula
            for ref in refs_in([value])
            if (formula := self._assigned.get(ref)) and (isinstance(formula, Read) or not ref.dtype.is_float)
        }:
            value = replace([value], dict[Expr, Expr](refs.items()))[value]
        return value


def is_listable(condition: Expr) -> bool:
    """Whether another kernel would find the very same values for it: it does no arithmetic on floats."""
    nodes = postorder([condition])
    return not any(
        isinstance(node, Ref | Dot | Scan) or (node.dtype.is_float and not isinstance(node, Read | Const))
        for node in nodes
    )


def _with_range(loop: Controller, cut: Range, flat: Mapping[Expr, Expr], certain: Iterable[_Condition]) -> Controller:
    """The conditions that are `certain` in its interior become edges."""
    values = dict(certain)
    edges = {node: values[each] for node, each in flat.items() if each in values and (node.args or node is each)}
    edges = {node: holds for node, holds in edges.items() if not isinstance(node, Read)}
    body = tuple(_with_edges(child, edges) if isinstance(child, Stage) else child for child in loop.body)
    return dataclasses.replace(loop, ranges=(cut,), body=body)


def _needed(limits: Mapping[Expr, Ref], loop: Controller) -> tuple[Assign, ...]:
    needed = set(postorder(loop.bounds))
    return tuple(Assign(ref, value) for value, ref in limits.items() if ref in needed)


def _zero_guards(stages: Sequence[Stage], updates: Mapping[Ref, Expr], index: Index) -> list[Expr]:
    """Where one of these is false, a gather reads zeros all along the loop, and no state changes."""
    zeros = defaultdict[Expr, dict[Expr, Expr]](dict)
    for each in (each for stage in stages for each in stage.statements if isinstance(each, Assign)):
        if isinstance(each.value, Read) and each.value.is_guarded and index not in each.value.guard.free:
            zeros[each.value.guard][each.target] = Const(0.0)
    return [guard for guard, assumed in zeros.items() if not _changed(updates, index, assumed)]


def _formulas(stages: list[Stage], known: Mapping[Expr, Expr], only_integers: bool) -> dict[Expr, Expr]:
    """What the stages put in each buffer, in terms of loads, states and positions."""
    formulas = dict(known)
    for stage in stages:
        for each in stage.statements:
            if isinstance(each, Assign) and not isinstance(each.value, Read):
                is_plain = all(
                    not node.dtype.is_float and not isinstance(node, Reduce | Dot) for node in postorder([each.value])
                )
                if is_plain or not only_integers:
                    formulas[each.target] = replace([each.value], formulas)[each.value]
    return formulas


def conditions_in(nodes: Iterable[Expr]) -> list[Expr]:
    """Each that selects or scales something."""
    users = (node for node in nodes if is_one_of(node, "where", "to_f32", "to_i32"))
    return list(dict.fromkeys(node.args[0] for node in users if node.args[0].dtype is DType.BOOL))


def _conditions(updates: Mapping[Ref, Expr], index: Index) -> list[_Condition]:
    """Each along the index, with both of the values that it might need."""
    found = [each for each in conditions_in(postorder(updates.values())) if index in each.free]
    return [(condition, value) for condition in found[:_MOST_CONDITIONS] for value in (True, False)]


def _conjuncts(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    """Conditions that must each have their value for `condition` to have its own."""
    pending, seen = [(condition, holds)], set()
    while pending:
        node, value = part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if is_one_of(node, "not"):
            pending.append((node.args[0], not value))
        elif isinstance(node, Apply) and node.op == ("and" if value else "or"):
            pending += [(arg, value) for arg in reversed(node.args)]
        else:
            yield part


def _changed(updates: Mapping[Ref, Expr], index: Index, values: Mapping[Expr, Expr]) -> set[Ref]:
    """The states that a tile may change, if these values hold throughout it."""
    assumed = replace(updates.values(), values)
    settled = rewrite((assumed[each] for each in updates.values()), functools.partial(_settle, index))
    return {state for state, each in updates.items() if settled[assumed[each]] is not state}


def _settle(index: Index, node: Expr) -> Expr:
    """Identities for what a masked tile contributes. The language lets a masked-out zero swallow a NaN or infinity."""
    match node:
        case (
            Apply("mul", (Const(0) as zero, _) | (_, Const(0) as zero))
            | Dot(args=(Const(0) as zero, _) | (_, Const(0) as zero))
        ):
            return zero
        case Apply("mul", (x, Const(1)) | (Const(1), x)) | Apply("add", (x, Const(0)) | (Const(0), x)):
            return x
        case Apply("max" | "min", (x, Const() as bound)) if bound in combiner_of(reduce(node.op, (), x)).identity:
            return x
        case Apply("sub", (x, Apply("finite") as pivot)) if x in (pivot, Const(-math.inf)):
            # A pivot can still be NaN, but then so is every state that uses it.
            return Const(0.0) if x is pivot else x
        case Apply("add" | "sub", (Const(value) as mask, bias)) | Apply("add", (bias, Const(value) as mask)) if (
            value == -math.inf and _is_harmless(bias, index)
        ):
            return mask
        case Apply("div", (Apply("binade" | "max") as pivot, other)) if other is pivot:
            return Const(1.0)
        case Apply("where", (_, chosen, otherwise)) if chosen is otherwise:
            return chosen
        case Reduce(combiner) if node.args == combiner.identity:
            return node.args[node.part]
    return node


def _is_harmless(bias: Expr, index: Index) -> bool:
    """Whether it is finite under the mask unless it spoils the visible positions too, as a slope times a distance."""
    varying = postorder([bias], skip=lambda node: index not in node.free or not node.dtype.is_float)
    return all(is_one_of(node, "add", "sub", "mul", "neg", "abs", "to_f32") for node in varying)


def _with_edges(stage: Stage, edges: Mapping[Expr, bool]) -> Stage:
    new: dict[Expr, Expr] = {}
    for node in postorder(stage.values):
        new[node] = with_args(node, [new[arg] for arg in node.args])
        if node in edges:
            holds = edges[node]
            new[node] = apply("edge", new[node]) if holds else apply("not", apply("edge", apply("not", new[node])))
    statements = tuple(dataclasses.replace(each, value=new[each.value]) for each in stage.statements)
    return dataclasses.replace(
        stage, statements=statements, labels={new[node]: name for node, name in stage.labels.items()}
    )
