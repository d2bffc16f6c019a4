"""Runs a function on tensors that have no data, and lists the ATen operators that it calls."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ...ir.errors import Span
from .. import places
from ..imported import CannotImport

_BATCH_NORMS = torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default


@dataclass(eq=False)
class Value:
    """A tensor between two writes."""

    like: torch.Tensor  # a fake one; or a real one that the function captured
    wants_gradient: bool = False


@dataclass(eq=False)
class Call:
    op: Any
    arguments: Any  # the positional and the named ones, with values for tensors
    returned: Any  # likewise
    has_gradient: bool  # whether autograd was on
    span: Span | None

    @functools.cached_property
    def name(self) -> str:
        return str(self.op.overloadpacket).removeprefix("aten.")

    @functools.cached_property
    def operands(self) -> list[Value]:
        """Those whose elements it reads."""
        return [] if self.reads_only_shapes else values_in(self.arguments)

    @property
    def reads_only_shapes(self) -> bool:
        return self.name.endswith("_like") or self.name.startswith("new_")

    @functools.cached_property
    def results(self) -> list[Value]:
        return values_in(self.returned)

    def applied(self, function: Callable[..., Any], meaning: Callable[[Value], Any]) -> Any:
        positional, named = pytree.tree_map_only(Value, meaning, self.arguments)
        return function(*positional, **named)


@dataclass
class Recording:
    inputs: list[Value] = field(default_factory=list)
    captured: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    returned: Any = None


def values_in(tree: Any) -> list[Value]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Value)]


def record(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Recording:
    """The tensors are fake, and their mode is on."""
    recorder = _Recorder()
    recorder.found.inputs = [recorder.bind(each, each.requires_grad) for each in tensors]
    with recorder, torch.autograd.graph.saved_tensors_hooks(_same, _same):  # a checkpoint's would take these for real
        returned = function(*tensors)
    recorder.found.returned = pytree.tree_map_only(torch.Tensor, recorder.value_of, returned)
    for call in recorder.found.calls:
        latest = [each.like for each in call.results if recorder.values[id(each.like)] is each]
        _follow_autograd(call, latest)
        _pass_gradients_on(call, lambda value: value.like.requires_grad)
    return recorder.found


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _follow_autograd(call: Call, results: Sequence[torch.Tensor]) -> None:
    """What has a backward pass of its own runs with autograd off. A custom operator brings that pass along."""
    for node in (each.grad_fn for each in results if each.grad_fn and not each._is_view()):
        name = type(node).__name__
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not name.startswith("GeneratedBackward"):
            with places.at(call.span):
                raise CannotImport(f"the autograd.Function '{name.removesuffix('Backward')}'", "use torch.compile")
        call.has_gradient |= call.op.namespace != "aten"


def _pass_gradients_on(call: Call, may: Callable[[Value], bool]) -> None:
    passes = call.has_gradient and call.name != "detach" and any(each.wants_gradient for each in call.operands)
    for each in call.results[: 1 if "batch_norm" in call.name else None]:  # the others are statistics
        each.wants_gradient = passes and may(each)


def functional(recording: Recording) -> Recording:
    """The same work without writes in place, but for a last `copy_` into each input that it changes."""
    if not any(each.op._schema.is_mutable for each in recording.calls):
        return recording
    given = [*recording.inputs, *recording.captured]

    def replay(*tensors: torch.Tensor) -> Any:
        known = dict(zip(given, tensors, strict=True))
        for call in recording.calls:
            with places.at(call.span):
                run(call, known)
        return pytree.tree_map_only(Value, known.get, recording.returned)

    with places.at(next(each.span for each in reversed(recording.calls) if each.op._schema.is_mutable)):
        stand_ins = list(map(blank, given))
        recorder = _Recorder()
        recorder.values = dict(zip(map(id, stand_ins), given, strict=True))
        with recorder, torch._C._DisableAutocast():
            returned = torch.func.functionalize(replay)(*stand_ins)
    returned = pytree.tree_map_only(torch.Tensor, recorder.value_of, returned)
    for call in recorder.found.calls:
        _pass_gradients_on(call, lambda value: value.like.is_floating_point() or value.like.is_complex())
    return Recording(recording.inputs, [*recording.captured, *recorder.found.captured], recorder.found.calls, returned)


def run(call: Call, known: dict[Value, torch.Tensor]) -> None:
    with torch.set_grad_enabled(call.has_gradient):
        op = _bernoulli if call.op is torch.ops.aten.bernoulli.p else call.op
        returned = call.applied(op, blank if call.reads_only_shapes else known.__getitem__)
    known.update(zip(call.results, filter(torch.is_tensor, pytree.tree_leaves(returned)), strict=True))


def _bernoulli(x: torch.Tensor, p: float, **options: Any) -> torch.Tensor:
    """It stands for dropout's `bernoulli_`, which draws in the order of memory."""
    return torch.empty_like(x).bernoulli_(p, **options).contiguous()


def blank(value: Value) -> torch.Tensor:
    like = value.like
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def needed(
    calls: Sequence[Call], results: Iterable[Value], is_kept: Callable[[Call], bool] = lambda call: False
) -> list[Call]:
    wanted, found = set(results), []
    for call in reversed(calls):
        if is_kept(call) or not wanted.isdisjoint(call.results):
            wanted.update(call.operands)
            found.append(call)
    return found[::-1]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.found = Recording()
        self.values: dict[int, Value] = {}  # by the identity of their tensors, which they keep alive
        self._is_drawing = False

    def bind(self, tensor: torch.Tensor, wants_gradient: bool = False) -> Value:
        self.values[id(tensor)] = Value(tensor, wants_gradient)
        return self.values[id(tensor)]

    def value_of(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self.values:
            self.found.captured.append(self.bind(tensor, tensor.requires_grad))
        return self.values[id(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.native_dropout.default and args[2] and not self._is_drawing:
            return self._dropout(*args[:2])
        if op in _BATCH_NORMS:
            return self._batch_norm(op, *args)
        returned = op(*args, **(kwargs or {}))
        if op.namespace == "prim" or (
            returned is not None and not any(map(torch.is_tensor, pytree.tree_leaves(returned)))
        ):
            return returned  # a question about a tensor's device or shape
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        arguments = pytree.tree_map_only(torch.Tensor, self.value_of, (args, kwargs or {}))
        call = Call(op, arguments, None, torch.is_grad_enabled(), places.current() or places.users_line(stack))
        call.returned = pytree.tree_map_only(torch.Tensor, self.bind, returned)
        self.found.calls.append(call)
        return returned

    def _dropout(self, x: torch.Tensor, rate: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The mask is drawn apart from the data, so that it need not cut the graph in two."""
        self._is_drawing = True
        with self:
            _, mask = torch.native_dropout(torch.empty_like(x), rate, True)
            self._is_drawing = False
            return x * mask * (1 / (1 - rate) if rate < 1 else 0), mask

    def _batch_norm(
        self, op: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, trains: bool, *rest: float
    ) -> Any:
        """These update their statistics without saying so, and have twins that do say it."""
        with self:
            if not trains:
                results = torch.ops.aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)
            else:
                statistics = () if mean is None else (mean, variance)
                results = torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, True, *rest)
            return (*results, *[x.new_empty(0, dtype=torch.uint8)] * (len(op._schema.returns) - len(results)))
