"""The peers of `gpu_structured.py` that PyTorch runs. Those for linear attention also need `fla-core`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import gpu_torch
import jax
import torch
from gpu_peers import Contender
from gpu_structured_cases import BLOCK
from gpu_torch import to_jax, to_torch, wait
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention


def peer(name: str) -> Contender:
    gpu_torch.release()
    return _PEERS[name]()


def attention(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Any:
    return flex_attention(q, k, v, block_mask=mask)


def document_mask(doc: Tensor) -> BlockMask:
    doc, seq = doc.int(), len(doc)
    return create_block_mask(lambda b, h, i, j: (doc[i] == doc[j]) & (j <= i), None, None, seq, seq, device=doc.device)


def heads_first(*arrays: jax.Array) -> list[Tensor]:
    """Dense copies, as a batch of one."""
    return to_torch(*(each.swapaxes(0, 1)[None] for each in arrays))


def tokens_first(result: Tensor) -> Any:
    return to_jax(result.detach()[0].transpose(0, 1))


def doc_ids() -> Contender:
    def arrange(q: jax.Array, k: jax.Array, v: jax.Array, doc: jax.Array) -> list[Any]:
        return [*heads_first(q, k, v), document_mask(*to_torch(doc))]

    return Contender("FlexAttention", gpu_torch.compiled(attention), arrange, tokens_first, wait)


def doc_ids_backward() -> Contender:
    forward = doc_ids()

    def arrange(*inputs: jax.Array) -> list[Any]:
        *qkv, mask = forward.arrange(*inputs[:4])
        return [*(each.requires_grad_() for each in qkv), mask, *heads_first(inputs[4])]

    def both(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, cotangent: Tensor) -> tuple[Tensor, ...]:
        result = forward.run(q, k, v, mask)
        return result, *torch.autograd.grad(result, (q, k, v), cotangent)

    return Contender("FlexAttention", both, arrange, lambda results: tuple(map(tokens_first, results)), wait)


def varlen_cu() -> Contender:
    def arrange(q: jax.Array, k: jax.Array, v: jax.Array, cu: jax.Array) -> list[Any]:
        return [*heads_first(q, k, v), document_mask(torch.repeat_interleave(to_torch(cu)[0].diff()))]

    return Contender("FlexAttention", gpu_torch.compiled(attention), arrange, tokens_first, wait)


def block_mask() -> Contender:
    def arrange(*inputs: jax.Array) -> list[Any]:
        *qkv, blocks = to_torch(*inputs)
        keep, seq = blocks != 0, qkv[0].shape[1]
        mask = create_block_mask(lambda b, h, i, j: keep[i // BLOCK, j // BLOCK], None, None, seq, seq, keep.device)
        return [*(each[None] for each in qkv), mask]

    return Contender("FlexAttention", gpu_torch.compiled(attention), arrange, lambda result: to_jax(result[0]), wait)


def group_ends(sorted_ids: Tensor, groups: int) -> Tensor:
    return torch.searchsorted(sorted_ids, torch.arange(groups, device=sorted_ids.device), right=True, out_int32=True)


def grouped_matmul() -> Contender:
    def arrange(*inputs: jax.Array) -> list[Tensor]:
        x, w, ids = to_torch(*inputs)
        return [x, w, group_ends(ids, len(w)) * x.shape[1]]

    def run(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(x.flatten(0, 1), w, offs=ends).unflatten(0, x.shape[:2])

    return Contender("PyTorch", run, arrange, to_jax, wait)


def experts(x: Tensor, router: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
    """The logits are in f32, as ours are: rounded to bf16, they would send some tokens to other experts."""
    logits = torch.mm(x, router.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ router.float().T
    best, ids = logits.topk(2)
    sorted_ids, order = ids.flatten().sort()
    product = functools.partial(torch._grouped_mm, offs=group_ends(sorted_ids, len(router)))
    rows = x[order // 2]
    results = product(functional.silu(product(rows, w1.mT)) * product(rows, w3.mT), w2.mT)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return (results[places.view_as(ids)] * best.softmax(-1).to(x.dtype)[..., None]).sum(1)


def linear_attention(function: Callable[..., Any], gates: Callable[..., dict[str, Tensor]]) -> Contender:
    """flash-linear-attention takes tokens before heads, and the logarithms of the gates."""

    def arrange(*inputs: jax.Array) -> list[Any]:
        tensors = to_torch(*(each.swapaxes(1, 2) for each in inputs))
        return [*tensors[:3], gates(*tensors)]

    def run(q: Tensor, k: Tensor, v: Tensor, named: dict[str, Tensor]) -> Any:
        return function(q, k, v, scale=1.0, **named)[0]

    return Contender("flash-linear-attention", run, arrange, lambda result: to_jax(result.transpose(1, 2)), wait)


def linear_causal() -> Contender:
    from fla.ops.simple_gla import chunk_simple_gla

    def gates(q: Tensor, *_: Tensor) -> dict[str, Tensor]:
        return {"g_gamma": torch.log(1 - torch.exp2(-5.0 - torch.arange(q.shape[2], device=q.device)))}

    return linear_attention(chunk_simple_gla, gates)


def gla_recurrent() -> Contender:
    from fla.ops.gla import chunk_gla

    return linear_attention(chunk_gla, lambda q, k, v, a: {"g": a.log()})


def top_k(k: int) -> Contender:
    return Contender("PyTorch", lambda x: torch.topk(x, k), to_torch, lambda top: to_jax((top[0], top[1].int())), wait)


_PEERS: dict[str, Callable[[], Contender]] = {
    "doc_ids": doc_ids,
    "doc_ids_backward": doc_ids_backward,
    "varlen_cu": varlen_cu,
    "block_mask": block_mask,
    "grouped_matmul": grouped_matmul,
    "moe_gather": functools.partial(gpu_torch.peer, "PyTorch", experts),
    "linear_causal": linear_causal,
    "gla_recurrent": gla_recurrent,
    "top_50": functools.partial(top_k, 50),
    "top_8": functools.partial(top_k, 8),
}
