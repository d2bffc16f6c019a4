"""`torch.compile(model, backend="headrace")`, which finds `compile_graph` by its entry point.

Only the forward pass is imported. PyTorch's own backward pass would save attention's scores, and ours is derived.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..importing.from_torch.execution import Execution, origin_of, place_of
from ..importing.from_torch.partition import Region
from ..importing.from_torch.stretches import wrapped
from ..importing.imported import CannotImport, Imported
from ..ir.errors import Error, located
from .arguments.settings import require_known
from .function import MOST_SPECIALISATIONS, function_for
from .pytorch import GRAPHS, TorchGraph, to_torch
from .tracing import traced_program

_LOG = logging.getLogger("headrace")
_MOST_LOGGED = 5  # lines for one graph


def compile_graph(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise Error(f"the mode '{mode}' is one of PyTorch's own compiler", repair="leave it out")
    require_known(chosen := dict(options or {}))

    def wrap(stretch: torch.fx.GraphModule, opaque: list[torch.fx.Node]) -> Callable[..., Any]:
        if not opaque:
            return _Specialiser(stretch, chosen)
        reasons = [located(f"'{getattr(each.target, '__name__', each.target)}'", place_of(each)) for each in opaque]
        _report(TorchGraph(origin_of(stretch)[0], len(opaque), tuple(reasons), ()))
        return stretch.forward  # type: ignore[no-any-return]

    return wrapped(graph, wrap)


class _Specialiser:
    """Sizes are static here, so a graph that PyTorch has made dynamic is compiled for each call that differs."""

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._executions: dict[Hashable, Execution | None] = {}  # the most recently used comes last

    def __call__(self, *arguments: Any) -> Any:
        leaves = arguments if all(map(torch.is_tensor, arguments)) else pytree.tree_leaves(arguments)
        tensors = list(filter(torch.is_tensor, leaves))
        first = {id(each): place for place, each in enumerate(tensors)}
        autocast = [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda")]
        key = torch.is_grad_enabled(), *autocast, *first.values(), *map(_key_of, leaves)
        execution = self._executions.pop(key) if key in self._executions else self._specialise(arguments)
        self._executions[key] = execution
        if len(self._executions) > MOST_SPECIALISATIONS:
            del self._executions[next(iter(self._executions))]
        if execution and not execution.sees_its_writes(tensors):
            self._leave("a graph that writes into arguments which share memory")
            execution = self._executions[key] = None
        return execution(tensors) if execution else self._graph.forward(*arguments)

    def _specialise(self, arguments: Sequence[Any]) -> Execution | None:
        try:
            execution = Execution(self._graph, arguments, self._compile)
        except CannotImport as failure:
            self._leave(failure.what)
            return None
        parts = execution.partition
        programs = tuple(traced_program(each.imported) for each in parts.steps if isinstance(each, Region))
        reasons = tuple(located(reason, call.span) for call, reason in parts.left.items())
        _report(TorchGraph(execution.name, parts.operations, reasons, programs))
        return execution

    def _compile(self, imported: Imported) -> Callable[..., Any]:
        return to_torch(function_for(traced_program(imported), self._options))

    def _leave(self, reason: str) -> None:
        nodes = [each for each in self._graph.graph.nodes if each.op.startswith("call")]
        _report(
            TorchGraph(origin_of(self._graph)[0], len(nodes), tuple(located(reason, place_of(e)) for e in nodes), ())
        )


def _key_of(leaf: Any) -> object:
    if not torch.is_tensor(leaf):
        return type(leaf), repr(leaf)
    strides = leaf.stride() if leaf.layout is torch.strided else None
    return type(leaf), leaf.shape, strides, leaf.dtype, leaf.device, leaf.requires_grad


def _report(graph: TorchGraph) -> None:
    GRAPHS.append(graph)
    if graph.in_pytorch:
        lines = str(graph).split("\n")
        _LOG.warning(
            "\n".join(
                lines if len(lines) <= _MOST_LOGGED + 1 else [*lines[:_MOST_LOGGED], "  hr.torch_graphs() has the rest"]
            )
        )
