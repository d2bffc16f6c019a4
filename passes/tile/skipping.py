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
from collections.abc import Collection, Iterator, Mapping

from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, Ref, apply, combiner_of, reduce
from ...ir.schedule import Assign, Buffer, Controller, Engine, Kernel, Stage, Update
from ...ir.target import Target
from ...ir.types import DType, Names
from ...ir.walk import postorder, replace, rewrite, with_args
from .intervals import Analysis, Extremes, clamped

_MOST_CONDITIONS = 16  # each is tried by a walk over the whole loop
_LONG_SWEEP = 256


def skip_tiles(kernel: Kernel, target: Target, witnesses: Collection[Ref], residues: Collection[Ref]) -> Kernel:
    """The `residues` of compensated sums can wait for the next tile that runs, so here they count as 0."""
    taken = [ref.name for ref in kernel.buffers] + [stage.name for stage in kernel.stages]
    taken += [index.axis.name for ref in kernel.buffers for index in ref.indices]
    skipper = _Skipper(target, Names(tuple(taken)), witnesses, residues)
    return dataclasses.replace(kernel, top=skipper.controller(kernel.top, (), {}))


class _Skipper:
    def __init__(self, target: Target, names: Names, witnesses: Collection[Ref], residues: Collection[Ref]) -> None:
        self._zeros: dict[Expr, Expr] = dict.fromkeys(residues, Const(0.0))
        self._witnesses = witnesses
        self._target = target
        self._names = names

    def controller(self, controller: Controller, outer: tuple[Index, ...], known: Mapping[Expr, Expr]) -> Controller:
        """`known` holds the formulas of the integer buffers that were filled further out."""
        outer = (*outer, *(each.index for each in controller.ranges))
        known = dict(known)
        buffers = list(controller.buffers)
        body: list[Stage | Controller] = []
        for child in controller.body:
            if isinstance(child, Stage):
                known.update(_formulas([child], known, only_integers=True))
            else:
                child = self.controller(child, outer, known)
                if child.states and len(child.ranges) == 1 and child.ranges[0].trips > 1:
                    child, limits = self._bounded(child, outer, known)
                    if limits:
                        worker = self._target.workers[Engine.VECTOR]
                        body.append(Stage(self._names.fresh("limits"), Engine.VECTOR, worker, limits))
                        buffers += [Buffer(each.target, self._target.local.name) for each in limits]
            body.append(child)
        return dataclasses.replace(controller, buffers=tuple(buffers), body=tuple(body))

    def _bounded(
        self, loop: Controller, outer: tuple[Index, ...], known: Mapping[Expr, Expr]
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

        analysis = Analysis(cut.index, outer, at_run_time)
        exempt = set(self._witnesses if cut.index.axis.size >= _LONG_SWEEP else ())
        changed = {mask: _changed(updates, cut.index, mask[0], not mask[1]) for mask in _conditions(updates, cut.index)}
        masks = [mask for mask, states in changed.items() if states <= exempt]
        extents = {part: analysis.extent(*part) for mask in masks for part in _conjuncts(*mask)}
        certain = {part: extent.certain for part, extent in extents.items() if extent.certain}
        if not certain:
            return loop, ()
        visited = functools.reduce(analysis.intersection, (extent.possible for extent in extents.values()))
        interior = functools.reduce(analysis.intersection, certain.values())
        if visited != analysis.everywhere and any(changed[mask] for mask in masks):
            visited = analysis.never_empty(visited)
        gap = next((extent.gap for extent in extents.values() if extent.gap), None)
        skips = gap or visited != analysis.everywhere
        cut = dataclasses.replace(cut, visited=visited if skips else None, gap=gap, interior=interior)
        values = dict(certain.keys())
        edges = {node: values[formula] for node, formula in flat.items() if formula in values and node.args}
        body = tuple(_with_edges(child, edges) if isinstance(child, Stage) else child for child in loop.body)
        loop = dataclasses.replace(loop, ranges=(cut,), body=body)
        needed = set(postorder(loop.bounds))
        return loop, tuple(Assign(ref, value) for value, ref in limits.items() if ref in needed)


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


def _conditions(updates: Mapping[Ref, Expr], index: Index) -> list[tuple[Expr, bool]]:
    """Each condition along the index that selects or scales something, with both of the values it might need."""
    users = (
        node
        for node in postorder(updates.values())
        if isinstance(node, Apply) and node.op in ("where", "to_f32", "to_i32")
    )
    found = dict.fromkeys(
        node.args[0] for node in users if node.args[0].dtype is DType.BOOL and index in node.args[0].free
    )
    return [(condition, value) for condition in list(found)[:_MOST_CONDITIONS] for value in (True, False)]


def _conjuncts(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    """Conditions that must each have their value for `condition` to have its own."""
    pending, seen = [(condition, holds)], set()
    while pending:
        node, value = part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if isinstance(node, Apply) and node.op == "not":
            pending.append((node.args[0], not value))
        elif isinstance(node, Apply) and node.op == ("and" if value else "or"):
            pending += [(arg, value) for arg in reversed(node.args)]
        else:
            yield part


def _changed(updates: Mapping[Ref, Expr], index: Index, condition: Expr, value: bool) -> set[Ref]:
    """The states that a tile may change, if the condition has this value throughout it."""
    assumed = replace(updates.values(), {condition: Const(value)})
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
    return all(isinstance(node, Apply) and node.op in ("add", "sub", "mul", "neg", "abs", "to_f32") for node in varying)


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
