"""The peers of `gpu_narrow.py` that PyTorch runs. Products give bf16, but for that of integers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import gpu_torch
import jax
import jax.numpy as jnp
import torch
from gpu_narrow_cases import GROUP
from gpu_peers import Contender
from gpu_torch import to_jax, to_torch, wait
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_INNER_TILES = 8  # of 16 elements along the summed axis, which the int4 kernel loads together; the most that it takes


def flash(causal: bool) -> Contender:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return gpu_torch.peer("FlashAttention-2", run)


def flash_backward(causal: bool) -> Contender:
    """It is given tokens before heads in memory, as it wants them: it would otherwise copy the cotangent."""
    forward = flash(causal)

    def arrange(*inputs: jax.Array) -> list[Tensor]:
        *qkv, cotangent = (each.transpose(1, 2) for each in to_torch(*(each.swapaxes(1, 2) for each in inputs)))
        return [*(each.requires_grad_() for each in qkv), cotangent]

    def both(q: Tensor, k: Tensor, v: Tensor, cotangent: Tensor) -> tuple[Tensor, ...]:
        result = forward.run(q, k, v)
        return result.detach(), *torch.autograd.grad(result, (q, k, v), cotangent)

    return Contender("FlashAttention-2", both, arrange, to_jax, wait)


def _bytes_as(array: jax.Array, dtype: Any) -> Tensor:
    return torch.from_dlpack(jax.block_until_ready(array.view(jnp.uint8))).view(dtype)


def fp8_product(arrange_scales: Callable[..., tuple[Tensor, Tensor]]) -> Contender:
    """Without `use_fast_accum`, so partial sums are added in f32, as ours are."""

    def arrange(x: jax.Array, w: jax.Array, *scales: jax.Array) -> list[Tensor]:
        left, right = (_bytes_as(each, torch.float8_e4m3fn) for each in (x, w))
        return [left, right.T, *arrange_scales(*to_torch(*(scales or [jnp.ones(1)] * 2)))]

    return Contender("cuBLAS", functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16), arrange, to_jax, wait)


def int8_product() -> Contender:
    def arrange(x: jax.Array, w: jax.Array) -> list[Tensor]:
        return [_bytes_as(x, torch.int8), _bytes_as(w, torch.int8).T]

    return Contender("cuBLAS", torch._int_mm, arrange, to_jax, wait)


def int4_product() -> Contender:
    """Its weight is (nibble - 8) * scale + zero, with the high nibble first. A CPU has other entry points."""

    def arrange(x: jax.Array, w: jax.Array, scale: jax.Array) -> list[Any]:
        rows, scales = to_torch(x, jnp.stack([scale.T, jnp.zeros_like(scale.T)], -1))
        pairs = _bytes_as(w, torch.uint8)
        if pairs.is_cuda:
            packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, _INNER_TILES)
        else:
            nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).int()
            packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, _INNER_TILES)
        return [rows, packed, GROUP, scales]

    run = torch._weight_int4pack_mm if jax.default_backend() == "gpu" else torch._weight_int4pack_mm_for_cpu
    return Contender("PyTorch", run, arrange, to_jax, wait)


PEERS: dict[str, Callable[[], Contender]] = {
    "flash": functools.partial(flash, False),
    "flash_causal": functools.partial(flash, True),
    "flash_backward": functools.partial(flash_backward, False),
    "flash_causal_backward": functools.partial(flash_backward, True),
    "plain": functools.partial(fp8_product, lambda x, w: (x, w)),
    "scaled": functools.partial(fp8_product, lambda x, w: (x[:, None], w[None])),
    "block_scaled": functools.partial(fp8_product, lambda x, w: (x.T.contiguous().T, w.T)),  # both by columns
    "int8": int8_product,
    "int4": int4_product,
}
