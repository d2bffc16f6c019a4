"""Runs a function on tensors that have no data, and lists the ATen operators that it calls."""

from __future__ import annotations

import contextlib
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
from .respelling import respelling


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
    tracked: list[Value] = field(default_factory=list)  # the operands that required a gradient then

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

    @functools.cached_property
    def written(self) -> list[Value]:
        positional, named = self.arguments
        given = dict(zip((each.name for each in self.op._schema.arguments), positional, strict=False)) | named
        targets = (each for each in self.op._schema.arguments if each.alias_info and each.alias_info.is_write)
        return values_in([given.get(each.name) for each in targets])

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
    recorder = Recorder({})
    recorder.found.inputs = [recorder.bind(each, each.requires_grad) for each in tensors]
    # A checkpoint's hooks would take these tensors for real ones.
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    with recorder, torch.autograd.graph.saved_tensors_hooks(_same, _same) if is_hooked else contextlib.nullcontext():
        returned = function(*tensors)
    return recorder.finished(returned, lambda value: value.like.requires_grad)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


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


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """It sees operators after autograd and autocast have."""

    def __init__(self, values: dict[int, Value]) -> None:
        super().__init__()
        self.found = Recording()
        self._values = values  # by the identity of their tensors, which they keep alive
        self._unwatched: dict[Value, Call] = {}  # the new tensors that were made with autograd off
        self._is_respelling = False

    def bind(self, tensor: torch.Tensor, wants_gradient: bool = False) -> Value:
        self._values[id(tensor)] = Value(tensor, wants_gradient)
        return self._values[id(tensor)]

    def finished(self, returned: Any, may_want: Callable[[Value], bool]) -> Recording:
        self.found.returned = pytree.tree_map_only(torch.Tensor, self._value_of, returned)
        for call in self.found.calls:
            passes = call.has_gradient and call.name != "detach" and any(each.wants_gradient for each in call.operands)
            for each in call.results[: 1 if "batch_norm" in call.name else None]:  # the others are statistics
                each.wants_gradient = passes and may_want(each)
        return self.found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_respelling and op.namespace == "aten":
            with self:  # this far down, PyTorch no longer takes `linear` apart by itself
                if (returned := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return returned
        elif other := respelling(op, args):
            self._is_respelling = True
            with self:
                returned, self._is_respelling = other(*args, **kwargs), False
            return returned
        returned = op(*args, **kwargs)
        if op.namespace == "prim" or not (returned is None or any(map(torch.is_tensor, pytree.tree_leaves(returned)))):
            return returned  # a question about a tensor's device or shape
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        arguments = pytree.tree_map_only(torch.Tensor, self._value_of, (args, kwargs))
        results = pytree.tree_map_only(torch.Tensor, self.bind, returned)
        call = Call(op, arguments, results, torch.is_grad_enabled(), places.current() or places.users_line(stack))
        call.tracked = [each for each in call.operands if each.like.requires_grad]
        self.found.calls.append(call)
        self._unwatched |= dict.fromkeys([] if call.has_gradient or call.written or op.is_view else call.results, call)
        return returned

    def _value_of(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._values:
            self.found.captured.append(self.bind(tensor, tensor.requires_grad))
        value = self._values[id(tensor)]
        if (call := self._unwatched.get(value)) and tensor.grad_fn:
            _with_its_own_backward_pass(call, tensor.grad_fn)
        return value


def _with_its_own_backward_pass(call: Call, node: Any) -> None:
    """Such a call runs with autograd off, and yet its result has a history. A custom operator brings that along."""
    name = type(node).__name__
    if isinstance(node, torch.autograd.function.BackwardCFunction) and not name.startswith("GeneratedBackward"):
        with places.at(call.span):
            raise CannotImport(f"the autograd.Function '{name.removesuffix('Backward')}'", "use torch.compile")
    call.has_gradient |= call.op.namespace != "aten"
