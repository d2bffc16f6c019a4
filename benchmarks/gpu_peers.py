"""What a contender is, and the peers that JAX runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from gpu_workloads import Attention, Decoding, LayerNorm, Softmax, Workload


@dataclass(frozen=True)
class Contender:
    """One way to compute a workload. Where several share a column, the fastest stands for it. Only `run` is timed."""

    column: str
    run: Callable[..., Any]
    arrange: Callable[..., Sequence[Any]] = lambda *inputs: inputs  # from our inputs to the arguments that suit it
    restore: Callable[[Any], Any] | None = lambda result: result  # to JAX arrays in our layout; None is not checked
    wait: Callable[[Any], Any] = jax.block_until_ready


def jax_peers(workload: Workload) -> Iterator[Contender]:
    yield Contender("jax.jit", jax.jit(workload.formula))
    match workload:
        case Attention(causal=causal):
            yield cudnn(causal)
        case Decoding(heads=heads):
            yield cudnn(causal=False)
            yield cudnn_grouped(heads)
        case Softmax() | LayerNorm():
            yield copy(workload)


def cudnn(causal: bool) -> Contender:
    """It takes tokens before heads. In decoding, a group's queries pass for tokens."""
    return Contender(
        "cuDNN",
        jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=causal, implementation="cudnn")),
        arrange=lambda *inputs: [each.swapaxes(1, 2) for each in inputs[:3]],
        restore=lambda result: result.swapaxes(1, 2),
    )


def cudnn_grouped(heads: int) -> Contender:
    """Decoding as one token whose query heads share key heads, for which cuDNN may choose another kernel."""

    def arrange(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> list[jax.Array]:
        return [q.reshape(q.shape[0], 1, -1, q.shape[-1]), k.swapaxes(1, 2), v.swapaxes(1, 2)]

    return Contender(
        "cuDNN",
        jax.jit(functools.partial(jax.nn.dot_product_attention, implementation="cudnn")),
        arrange,
        restore=lambda result: result.reshape(result.shape[0], heads, -1, result.shape[-1]),
    )


def copy(workload: Workload) -> Contender:
    """Moves as many bytes as the inputs and results hold together."""

    def arrange(*inputs: jax.Array) -> list[jax.Array]:
        arrays = jax.tree.leaves([inputs, jax.eval_shape(workload.formula, *inputs)])
        return [words_to_move(sum(each.size * each.dtype.itemsize for each in arrays))]

    return Contender("copy", flip, arrange, restore=None)


# The profiler does not see a memcpy. Flipping the bits of 32-bit words is a kernel that runs as fast.
flip = jax.jit(jnp.invert)


def words_to_move(total_bytes: int) -> jax.Array:
    """Each is read once and written once."""
    return jax.random.bits(jax.random.key(0), (total_bytes // 8,), jnp.uint32)
