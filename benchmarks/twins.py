"""Attention, a layer norm and a loss as users of JAX and of PyTorch write them. Each has a twin among the examples."""

import math

import jax
import jax.numpy as jnp


def attention(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(q.shape[-1])
    mask = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf), axis=-1) @ v


def norm(x, residual, gain, bias):
    total = x + residual
    centred = total - total.mean(-1, keepdims=True)
    return centred / jnp.sqrt(total.var(-1, keepdims=True) + 1e-5) * gain + bias, total


def loss(hidden, weight, label):
    logits = (hidden @ weight.T).astype(jnp.float32)
    return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, label[:, None], axis=-1)[:, 0]


def torch_attention(q, k, v):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    future = scores.new_ones(scores.shape[-2:]).triu(1).bool()
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def torch_norm(x, residual, gain, bias):
    from torch.nn import functional

    total = x + residual
    return functional.layer_norm(total, gain.shape, gain, bias), total


def torch_loss(hidden, weight, label):
    from torch.nn import functional

    return functional.cross_entropy((hidden @ weight.T).float(), label.long(), reduction="none")


# By the names of their twins.
TWINS = {
    "attention": (attention, torch_attention),
    "layernorm": (norm, torch_norm),
    "linear_cross_entropy": (loss, torch_loss),
}
