"""A graph of `torch.compile`'s for one set of shapes: records it, cuts it, and runs its parts in turn."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from ...ir.errors import Span
from ...ir.text.source import start_of
from .. import places
from ..imported import CannotImport, Imported
from .functional import functional, memory_of
from .partition import Region, as_recorded, as_stored, partition
from .recording import Call, Recording, Value, record, run, values_in

Compile = Callable[[Imported], Callable[..., Any]]

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_DYNAMO_WORDS = re.compile(r"^[lLgG]_|self_|modules_|parameters_|buffers_")


class Execution:
    """It raises `CannotImport` if PyTorch must run the whole."""

    def __init__(self, graph: torch.fx.GraphModule, arguments: Sequence[Any], compile: Compile) -> None:
        leaves, tree = pytree.tree_flatten(tuple(arguments))
        labels = (
            node.name
            for node, each in zip(graph.graph.nodes, arguments, strict=False)
            for _ in pytree.tree_leaves(each)
        )
        names = [
            _DYNAMO_WORDS.sub("", label).strip("_")
            for label, each in zip(labels, leaves, strict=True)
            if torch.is_tensor(each)
        ]

        def flat(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            return _Located(graph).run(
                *pytree.tree_unflatten([next(given) if torch.is_tensor(e) else e for e in leaves], tree)
            )

        self._recording, self._ends_with_gradient = _recorded(flat, list(filter(torch.is_tensor, leaves)))
        self.name, self.span = origin_of(graph)
        self.partition = partition(self._recording, names, self.name, self.span)
        calls = [each for each in self.partition.steps if isinstance(each, Call)]
        self._written = {each.operands[0] for each in calls if each.op._schema.is_mutable}
        self._trains = any(each.wants_gradient for call in self._recording.calls for each in call.results)
        self._compiled = [compile(each.imported) if isinstance(each, Region) else None for each in self.partition.steps]

    def sees_its_writes(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Not if it writes into an argument that shares its memory with another."""
        if not self._written:
            return True
        memories = [each.untyped_storage().data_ptr() for each in tensors]
        written = (place for place, each in enumerate(self._recording.inputs) if each in self._written)
        return all(memories.count(memories[place]) == 1 for place in written)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        recording = self._recording
        given = dict(zip(recording.inputs, tensors, strict=True)) | {each: each.like for each in recording.captured}
        # A backward pass needs an argument as it was before the write.
        known = given | {each: given[each].clone() for each in self._written if self._trains and each in given}
        with torch._C._DisableAutocast():  # its casts are in the recording
            for step, compiled in zip(self.partition.steps, self._compiled, strict=True):
                if isinstance(step, Region):
                    _run_region(step, compiled, known)
                elif step.op._schema.is_mutable:
                    _write(step, known | {step.operands[0]: given.get(step.operands[0])})
                else:
                    run(step, known)
        if torch.is_grad_enabled() != self._ends_with_gradient:
            torch.set_grad_enabled(self._ends_with_gradient)
        return pytree.tree_map_only(Value, (known | given).__getitem__, recording.returned)


def _write(call: Call, known: dict[Value, Any]) -> None:
    """The argument gains a history only if it does in eager PyTorch."""
    target, source = call.operands
    with torch.set_grad_enabled(source.wants_gradient and not target.like.is_leaf):
        call.applied(call.op, known.__getitem__)


def _run_region(region: Region, compiled: Any, known: dict[Value, torch.Tensor]) -> None:
    with torch.set_grad_enabled(any(each.wants_gradient for each in region.outputs)):
        tensors = (known[each].detach() if each in region.unreached else known[each] for each in region.inputs)
        results = compiled(*map(as_stored, tensors, region.inputs.values()))
        results = results if isinstance(results, tuple) else (results,)
        for (value, order), result in zip(region.outputs.items(), results, strict=False):
            result = result if value.wants_gradient or not result.requires_grad else result.detach()
            known[value] = as_recorded(result.to(value.like.device, value.like.dtype), value, order)
    if region.is_checked and results[-1].is_cuda:
        torch._assert_async(results[-1], "index out of range")
    elif region.is_checked and not results[-1]:
        raise IndexError("index out of range")


def _recorded(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> tuple[Recording, bool]:
    """And whether autograd is on at its end."""
    if odd := [each for each in tensors if type(each) not in (torch.Tensor, torch.nn.Parameter) or each.is_nested]:
        raise CannotImport(f"a graph that takes a {type(odd[0]).__name__}")
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    try:
        fakes = [mode.from_tensor(each) for each in tensors]
        with mode, torch.set_grad_enabled(torch.is_grad_enabled()):
            recording = record(function, fakes)
            ends_with_gradient, pure = torch.is_grad_enabled(), functional(recording)
    except CannotImport:
        raise
    except Exception as failure:  # PyTorch itself will run it, or raise the error that the user should see
        raise CannotImport(f"a graph that cannot be traced ({str(failure).strip().partition(chr(10))[0]})") from None
    arguments = {id(each.like): each for each in recording.inputs}
    written = {memory_of(each) for call in recording.calls for each in call.written}
    written &= set(map(memory_of, recording.inputs))
    if any(memory_of(each) in written and id(each.like) not in arguments for each in values_in(recording.returned)):
        raise CannotImport("a graph that returns a view of an argument which it writes into")
    if any(each.op._schema.is_mutable and each.name != "copy_" for each in pure.calls):
        raise CannotImport("a graph with a write that has no functional form")
    # An argument that was written and is returned is still that argument.
    returned = pytree.tree_map(
        lambda old, new: arguments.get(id(getattr(old, "like", None)), new), recording.returned, pure.returned
    )
    return Recording(pure.inputs, pure.captured, pure.calls, returned), ends_with_gradient


class _Located(torch.fx.Interpreter):  # type: ignore[misc]
    def run_node(self, node: torch.fx.Node) -> Any:
        with places.at(place_of(node)):
            return super().run_node(node)


def place_of(node: torch.fx.Node) -> Span | None:
    frames = [(file, int(line)) for file, line, _ in _FRAME.findall(node.meta.get("stack_trace") or "")]
    return places.users_line(reversed(frames), or_else_outermost=True)


def origin_of(graph: torch.fx.GraphModule) -> tuple[str, Span]:
    """The name of the function that was compiled, and its first line that computes anything."""
    for node in graph.graph.nodes:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        for file, line, name in [each for each in frames if not each[2].startswith("_")][:1]:
            return name, places.line_of(file, int(line))
    return "graph", start_of("<graph>")
