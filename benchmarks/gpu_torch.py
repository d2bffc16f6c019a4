"""The peers that PyTorch runs. Nothing else in the project needs PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from gpu_peers import Contender
from gpu_workloads import Attention, Decoding, LayerNorm, LinearGelu, LinearLoss, Softmax, WindowAndCap, Workload
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Visible = Callable[[Tensor], Tensor]  # of how far back from its query a key lies
Adjust = Callable[[Tensor], Tensor]  # of the scores


def torch_peers(workload: Workload) -> Iterator[Contender]:
    match workload:
        case Attention(causal=causal):
            yield from library_attention(causal)
            yield from written_attention(visible=(lambda back: back >= 0) if causal else None)
        case Decoding():
            yield from library_attention(causal=False)
            yield from written_attention()
        case WindowAndCap(window=window, cap=cap):
            variant = (lambda back: (back >= 0) & (back < window)), (lambda scores: cap * torch.tanh(scores / cap))
            yield peer("PyTorch", plain_attention(*variant))
            yield from written_attention(*variant)
        case Softmax():
            yield from eager_and_compiled(lambda x: torch.softmax(x, -1))
        case LayerNorm():
            yield from eager_and_compiled(layer_norm)
        case LinearGelu():
            yield from eager_and_compiled(linear_gelu)
        case LinearLoss():
            yield from eager_and_compiled(linear_loss)


def layer_norm(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return functional.layer_norm(total, gain.shape, gain, bias, eps=1e-5), total


def linear_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(torch.addmm(bias, x, w), approximate="tanh")


def linear_loss(hidden: Tensor, weight: Tensor, label: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), label, reduction="none")


def library_attention(causal: bool) -> Iterator[Contender]:
    """PyTorch's own choice of kernel, and cuDNN again: here it takes heads before tokens, as we do."""

    def default(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def cudnn(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return default(*inputs)

    yield peer("PyTorch", default)
    yield peer("cuDNN", cudnn)


def written_attention(visible: Visible | None = None, adjust: Adjust | None = None) -> Iterator[Contender]:
    """The two compilers that are given the variant as code."""

    def arrange(*inputs: jax.Array) -> list[Any]:
        q, k, v = to_torch(*inputs[:3])
        if visible is None:
            return [q, k, v, None]
        sizes = q.shape[-2], k.shape[-2]
        return [q, k, v, create_block_mask(lambda b, h, i, j: visible(i - j), None, None, *sizes, device=q.device)]

    score_mod = None if adjust is None else lambda score, b, h, i, j: adjust(score)

    def flex(q: Tensor, k: Tensor, v: Tensor, block_mask: Any) -> Any:
        return flex_attention(q, k, v, score_mod=score_mod, block_mask=block_mask)

    yield Contender("FlexAttention", compiled(flex), arrange, to_jax, wait)
    yield peer("torch.compile", compiled(plain_attention(visible, adjust)))


def plain_attention(visible: Visible | None, adjust: Adjust | None) -> Callable[..., Tensor]:
    def attention(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if adjust is not None:
            scores = adjust(scores)
        if visible is not None:
            back = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
            scores = torch.where(visible(back), scores, -math.inf)
        return torch.softmax(scores, -1) @ v

    return attention


def eager_and_compiled(function: Callable[..., Any]) -> Iterator[Contender]:
    yield peer("PyTorch", function)
    yield peer("torch.compile", compiled(function))


# Like ours, the kernels are made for one set of sizes.
compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)


def peer(column: str, run: Callable[..., Any]) -> Contender:
    return Contender(column, run, to_torch, to_jax, wait)


def to_torch(*arrays: jax.Array) -> list[Tensor]:
    """Floats share their memory with JAX. Integers are widened, as PyTorch wants of labels."""
    tensors = [torch.from_dlpack(array) for array in jax.block_until_ready(arrays)]
    return [tensor if tensor.is_floating_point() else tensor.long() for tensor in tensors]


def to_jax(result: Tensor | tuple[Tensor, ...]) -> Any:
    if isinstance(result, tuple):
        return tuple(map(to_jax, result))
    dense = result.contiguous()
    wait(dense)
    return jnp.from_dlpack(dense)


def wait(_: object) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def release() -> None:
    """Hands memory back for JAX to use, and forgets compiled code: past a few versions of a function, PyTorch stops."""
    torch.compiler.reset()
    torch.cuda.empty_cache()


def versions() -> str:
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
