"""Operators that are recorded as others, which give the same results and are easier to cut apart or to import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def respelling(op: Any, arguments: Any) -> Callable[..., Any] | None:
    """Its calls are recorded as they are, with no respelling of their own."""
    dtypes = {each.dtype for each in pytree.tree_leaves(arguments) if torch.is_tensor(each) and each.ndim}
    floats = [each for each in dtypes if each.is_floating_point]
    if torch.Tag.pointwise in op.tags and not op._schema.is_mutable and torch.int64 in dtypes and len(floats) == 1:
        return lambda *args, **kwargs: op(*pytree.tree_map_only(Tensor, _converted_to(*floats), args), **kwargs)
    return _RESPELLINGS.get(op)


def _converted_to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Only this conversion then needs all 64 bits."""
    return lambda x: aten._to_copy(x, dtype=dtype) if x.dtype is torch.int64 else x


def _dropout(x: Tensor, rate: float, trains: bool | None) -> tuple[Tensor, Tensor]:
    """The mask is drawn apart from the data, so that it need not cut the graph in two."""
    _, mask = aten.native_dropout(torch.empty_like(x), rate, trains)
    return x if trains is False else x * mask * (1 / (1 - rate) if rate < 1 else 0), mask


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, trains: bool, *rest: float) -> Any:
    """It updates its statistics without saying so, and has twins that do say it."""
    if not trains:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)
    return aten._native_batch_norm_legit(x, weight, bias, *(() if mean is None else (mean, variance)), True, *rest)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    width: int,
    heads: int,
    w_qkv: Tensor,
    b_qkv: Tensor,
    w_out: Tensor,
    b_out: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` in inference. A mask of type 1 is one of keys, for each sequence."""
    projected = map(functional.linear, (q, k, v), w_qkv.chunk(3), b_qkv.chunk(3))
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
    scores = q @ k.mT * (width / heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    mixed = functional.linear((weights @ v).transpose(1, 2).flatten(2), w_out, b_out)
    return mixed, (weights.mean(1) if averages else weights) if needs_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """`nn.TransformerEncoderLayer` in inference."""
    projections, (has_gelu, norms_first, eps), norms, mlp = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(x: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if has_gelu else functional.relu)(functional.linear(x, *mlp[:2])), *mlp[2:]
        )

    for block, (gain, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], gain, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, bias, eps)
    return x


_RESPELLINGS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: lambda x, *rest: (*_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)),
    aten.lift_fresh.default: aten.lift_fresh_copy.default,  # or a write into a literal would outlast the call
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
