"""Cuts a recorded graph into regions that become programs, and the calls between them, which stay with PyTorch.

PyTorch's calls go as early as they can, so that there are few regions. A view, and whatever is made of positions and
constants alone, belongs to no one region: each that needs it has a copy, and it never crosses a cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ...ir.errors import Span
from ..arrays.reductions import reduce
from ..arrays.scalars import all_of
from ..arrays.views import reshape, transpose
from ..imported import Imported, Inputs
from .reader import Reader, type_of
from .recording import Call, Recording, Value, needed, values_in
from .support import refusals

_PYTORCH, _OURS = 0, 1  # the even stages, and the odd ones


@dataclass(frozen=True, eq=False)
class Region:
    """The program has each tensor with its axes in the order of its memory, so that neither side copies it.

    Axes of size 1 are left out.
    """

    imported: Imported
    inputs: Mapping[Value, list[int]]
    outputs: Mapping[Value, list[int]]
    unreached: set[Value]  # the inputs that require a gradient, and get none from here
    is_checked: bool  # a last result says whether all positions were in range


@dataclass(frozen=True)
class Partition:
    steps: list[Call | Region]
    operations: int  # but for views and allocations
    left: dict[Call, str]  # the operations that PyTorch runs, and why


def partition(recording: Recording, names: Sequence[str], name: str, span: Span) -> Partition:
    results = values_in(recording.returned)
    calls = needed(recording.calls, results, _has_an_effect)
    literals = {each for call in calls if call.name.startswith("lift_fresh") for each in call.operands}
    given = [each for each in (*recording.inputs, *recording.captured) if each not in literals]
    refused = refusals(calls, given, results)
    floating = _floating(calls, refused, literals)
    stages = _stages(calls, refused, floating)
    homeless = [each for each in calls if each in floating]

    def with_copies(own: Sequence[Call], wanted: Sequence[Value] = ()) -> list[Call]:
        copies = needed(homeless, [*wanted, *(each for call in own for each in call.operands)])
        members = {*own, *copies}
        return [each for each in calls if each in members]

    last = _next_turn(max(stages, default=0), _PYTORCH)
    full = {stage: with_copies(stages[stage], results if stage == last else ()) for stage in range(last + 1)}
    labels = dict(zip(recording.inputs, names, strict=True))
    steps: dict[Call | Region, None] = {}
    for stage, own in full.items():
        if stage % 2 == _PYTORCH:
            steps |= dict.fromkeys(own)
        elif own:
            others = (
                each for other, theirs in full.items() if other > stage for call in theirs for each in call.operands
            )
            wanted = {*results, *others}
            exported = [each for call in stages[stage] for each in call.results if each in wanted]
            steps[_region(own, exported, literals, labels, name, span)] = None
    counted = [each for each in calls if not (_is_a_view(each) or "empty" in each.name)]
    left = {each: refused[each] for each in counted if each in refused}
    left |= {each: f"'{each.name}', to make a constant" for each in counted if each in steps and each not in left}
    return Partition(list(steps), len(counted), left)


def _has_an_effect(call: Call) -> bool:
    draws = torch.Tag.nondeterministic_seeded in call.op.tags
    return call.op._schema.is_mutable or not call.results or draws


def _is_a_view(call: Call) -> bool:
    return bool(call.op.is_view) or call.name == "_unsafe_view"


def _floating(calls: Sequence[Call], refused: Mapping[Call, str], literals: set[Value]) -> set[Call]:
    found, constants = set(), set(literals)
    for call in (each for each in calls if each not in refused):
        is_constant = constants.issuperset(call.operands)
        if is_constant:
            constants.update(call.results)
        if is_constant or _is_a_view(call):
            found.add(call)
    return found


def _stages(calls: Sequence[Call], refused: Mapping[Call, str], floating: set[Call]) -> dict[int, list[Call]]:
    """The two sides take turns. Each keeps the order of its own calls, as random numbers need."""
    stages: dict[int, list[Call]] = defaultdict(list)
    ready: dict[Value, int] = {}
    latest = {_PYTORCH: 0, _OURS: 0}
    for call in calls:
        stage = max((ready.get(each, 0) for each in call.operands), default=0)
        if call not in floating:
            side = _PYTORCH if call in refused else _OURS
            earliest = max(latest.values()) if call.written else latest[side]  # a write waits for all readers
            stage = latest[side] = _next_turn(max(stage, earliest), side)
            stages[stage].append(call)
        ready |= dict.fromkeys(call.results, stage)
    return stages


def _next_turn(stage: int, side: int) -> int:
    return stage if stage % 2 == side else stage + 1


def _region(
    calls: Sequence[Call],
    exported: Sequence[Value],
    literals: set[Value],
    labels: Mapping[Value, str],
    name: str,
    span: Span,
) -> Region:
    made = {each for call in calls for each in call.results} | literals
    given = {each: _memory_order(each) for call in calls for each in call.operands if each not in made}
    inputs = Inputs()
    reader = Reader(inputs)
    for value, order in given.items():
        dtype = type_of(value.like.dtype, is_input=True)
        assert dtype
        stored = inputs.declare(labels.get(value, "x"), dtype, [size for size in _shape(value, order) if size != 1])
        reader.arrays[value] = transpose(reshape(stored, _shape(value, order)), _inverse(order))
    for call in calls:
        reader.read(call)
    outputs = {each: _memory_order(each) for each in exported}
    turned = (transpose(reader.array(value), order) for value, order in outputs.items())
    results = [reshape(each, [size for size in each.shape if size != 1]) for each in turned]
    is_in_range = all_of([reduce("min", each, range(each.rank)) for each in reader.checks])
    passing = [each for each in calls if any(result.wants_gradient for result in each.results)]
    reached = {each for call in needed(passing, exported) for each in call.operands}
    unreached = {each for each in given if each.wants_gradient and each not in reached}
    checks = [] if is_in_range.value is True and results else [is_in_range]
    return Region(inputs.imported(name, [*results, *checks], span), given, outputs, unreached, bool(checks))


def _memory_order(value: Value) -> list[int]:
    like = value.like
    order = sorted(range(like.ndim), key=lambda axis: -like.stride(axis))
    return list(range(like.ndim)) if like.is_contiguous() or 0 in like.stride() else order


def _shape(value: Value, order: Sequence[int]) -> list[int]:
    return [value.like.shape[axis] for axis in order]


def as_stored(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    tensor = tensor if order == sorted(order) else tensor.permute(order)
    return tensor.squeeze() if 1 in tensor.shape else tensor


def as_recorded(tensor: torch.Tensor, value: Value, order: list[int]) -> torch.Tensor:
    tensor = tensor if tensor.ndim == len(order) else tensor.view(_shape(value, order))
    return tensor if order == sorted(order) else tensor.permute(_inverse(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
