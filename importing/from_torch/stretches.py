"""Splits a graph of `torch.compile`'s around the nodes that a recording of their operators would not stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.split_module import split_module

Wrap = Callable[[GraphModule, list[Node]], Callable[..., Any]]


class _Stretch(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def wrapped(graph: GraphModule, wrap: Wrap) -> Callable[..., Any]:
    """`wrap` gets each stretch with its opaque nodes. Either it has none, or it has nothing else."""
    for node in graph.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint and not node.kwargs.get("context_fn"):
            inner = wrapped(graph.get_submodule(node.args[0].target), wrap)
            node.target, node.args, node.kwargs = _checkpointed(inner), node.args[1:], {}
    stretches: dict[Node, int] = {}
    number = 0
    for node in (each for each in graph.graph.nodes if each.op.startswith("call")):
        number = stretches[node] = number + (number - _is_opaque(node)) % 2
    if not number:
        return wrap(graph, [])
    split = split_module(graph, graph, lambda node: stretches.get(node, 0), keep_original_order=True)
    for name, part in list(split.named_children()):
        if name.startswith("submod_"):
            opaque = [each for each in part.graph.nodes if _is_opaque(each) and int(name.rpartition("_")[2]) % 2]
            is_ours = opaque and all(hasattr(each.target, "compiled") for each in opaque)
            setattr(split, name, part if is_ours else _Stretch(wrap(part, opaque)))
    return split.forward  # type: ignore[no-any-return]


def _checkpointed(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def checkpoint(*arguments: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(compiled, *arguments, use_reentrant=False)

    checkpoint.compiled = compiled  # type: ignore[attr-defined]
    return checkpoint


def _is_opaque(node: Node) -> bool:
    """It has a backward pass or control flow of its own, or it reads data to give a number or a shape."""
    if not node.op.startswith("call"):
        return False
    target, example = node.target, node.meta.get("example_value")
    is_custom = isinstance(target, torch._ops.HigherOrderOperator) or hasattr(target, "compiled")
    owner = getattr(target, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    is_hook = getattr(target, "__name__", target) in ("register_hook", "retain_grad", "requires_grad_", "call_hook")
    is_sized_by_data = torch.is_tensor(example) and bool(free_unbacked_symbols(example))
    return is_custom or is_function or is_hook or is_sized_by_data or target in ("item", "tolist")
