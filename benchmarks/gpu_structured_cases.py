"""What `gpu_structured.py` computes: for each row, the program, its inputs, its peer and a plain formula."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
from gpu_peers import Contender
from gpu_workloads import normal, widen
from jax import Array

BLOCK = 128  # of the mask in `block_mask`


@dataclass(frozen=True)
class Case:
    run: Callable[..., Any]
    lower: Callable[[], Any]
    inputs: tuple[Array, ...]
    peer: Contender | str  # or the name of one that needs PyTorch
    part: Any  # an index into each result
    formula: Callable[..., Any]  # gives that part, from the inputs
    tolerance: float = 3e-2
    comparable: Callable[[Any], Any] = lambda result: result
    counts_bytes: bool = False


def example(name: str, inputs: tuple[Array, ...], sizes: dict[str, int] | None = None, **fields: Any) -> Case:
    ours = hr.jit(hr.load(name), sizes=sizes or {})
    return Case(ours, lambda: ours.lower(*inputs), inputs, **fields)


def operands(*shape: int) -> tuple[Array, ...]:
    return tuple(normal(seed, shape) for seed in range(3))


def integers(values: Any) -> Array:
    return jnp.asarray(np.asarray(values, np.int32))


def uniform(shape: tuple[int, ...], least: float, greatest: float) -> Array:
    return jax.random.uniform(jax.random.key(3), shape, jnp.float32, least, greatest)


def one_head(q: Array, k: Array, v: Array, keep: Any, bias: Any = 0.0) -> Array:
    scores = widen(q) @ widen(k).T / math.sqrt(q.shape[-1]) + bias
    return jax.nn.softmax(jnp.where(keep, scores, -jnp.inf)) @ widen(v)


def how_far_back(seq: int) -> Array:
    return jnp.arange(seq)[:, None] - jnp.arange(seq)


def last_head_of_documents(q: Array, k: Array, v: Array, doc: Array) -> Array:
    return one_head(q[:, -1], k[:, -1], v[:, -1], (doc[:, None] == doc) & (how_far_back(len(doc)) >= 0))


def packed(small: bool, uneven: bool = False) -> tuple[tuple[Array, ...], np.ndarray]:
    """The operands, and the edges of 16 documents."""
    seq, head, dim = (512, 2, 64) if small else (16384, 16, 128)
    edges = np.arange(17) * seq // 16
    if uneven:
        edges[1:-1] = np.sort(1 + np.random.default_rng(0).choice(seq - 1, 15, replace=False))
    return operands(seq, head, dim), edges


def doc_ids(small: bool, uneven: bool = False) -> Case:
    """Uneven documents also have their ids in no order."""
    qkv, edges = packed(small, uneven)
    doc = integers(np.repeat(np.random.default_rng(1).permutation(16) if uneven else np.arange(16), np.diff(edges)))
    return example("doc_ids", (*qkv, doc), peer="doc_ids", part=np.s_[:, -1], formula=last_head_of_documents)


def doc_ids_backward(small: bool) -> Case:
    """Both passes. The kernels that `lower` lists are those of the program of its gradients."""
    forward = doc_ids(small)
    inputs = (*forward.inputs, normal(3, forward.inputs[0].shape))

    def both(q: Array, k: Array, v: Array, doc: Array, cotangent: Array) -> Any:
        result, pull_back = jax.vjp(lambda *qkv: forward.run(*qkv, doc), q, k, v)
        return result, *pull_back(cotangent)

    def formula(q: Array, k: Array, v: Array, doc: Array, cotangent: Array) -> Any:
        heads = (widen(each[:, -1:]) for each in (q, k, v))
        result, pull_back = jax.vjp(lambda *qkv: last_head_of_documents(*qkv, doc), *heads)
        return result, *pull_back(widen(cotangent[:, -1]))

    def lower() -> Any:
        return hr.jit(hr.grad(hr.load("doc_ids"))).lower(*inputs)

    return Case(jax.jit(both), lower, inputs, "doc_ids_backward", forward.part, formula)


def varlen_cu(small: bool) -> Case:
    def formula(q: Array, k: Array, v: Array, cu: Array) -> Array:
        return last_head_of_documents(q, k, v, (cu <= jnp.arange(len(q))[:, None]).sum(1))

    qkv, edges = packed(small)
    return example("varlen_cu", (*qkv, integers(edges)), peer="varlen_cu", part=np.s_[:, -1], formula=formula)


def block_mask(small: bool) -> Case:
    def formula(q: Array, k: Array, v: Array, mask: Array) -> Array:
        return one_head(q[-1], k[-1], v[-1], mask.repeat(BLOCK, 0).repeat(BLOCK, 1) != 0)

    head, seq, dim = (2, 512, 64) if small else (16, 8192, 128)
    blocks = np.arange(seq // BLOCK)
    inputs = (*operands(head, seq, dim), integers((blocks[:, None] - blocks) % 8 == 0))
    return example("block_mask", inputs, peer="block_mask", part=-1, formula=formula)


def paged_decode(small: bool) -> Case:
    @jax.jit
    def contiguous(q: Array, kp: Array, vp: Array, table: Array, length: Array) -> tuple[Array, ...]:
        k, v = (jax.lax.collapse(each[table].swapaxes(1, 2), 2, 4) for each in (kp, vp))
        return q, k, v, length

    def formula(q: Array, kp: Array, vp: Array, table: Array, length: Array) -> Array:
        k, v = (jax.lax.collapse(each[table[-1], -1], 0, 2) for each in (kp, vp))
        return one_head(q[-1, -1], k, v, jnp.arange(len(k)) < length[-1])

    batch, head, page, slot, dim = (3, 2, 8, 16, 64) if small else (32, 8, 256, 16, 128)
    pools = (normal(seed, (batch * page, head, slot, dim)) for seed in (1, 2))
    table = integers(np.arange(batch * page).reshape(batch, page) * 37 % (batch * page))
    inputs = (normal(0, (batch, head, 4, dim)), *pools, table, integers([page * slot] * batch))
    peer = Contender("ours", hr.jit(hr.load("decode")), contiguous)
    return example("paged_decode", inputs, peer=peer, part=(-1, -1), formula=formula)


def grouped_matmul(small: bool) -> Case:
    def formula(x: Array, w: Array, ids: Array) -> Array:
        return widen(x[::7]) @ widen(w[ids[::7]])

    block, model, hidden, expert = (8, 64, 32, 4) if small else (128, 2048, 1536, 64)
    w = normal(1, (expert, model, hidden), scale=model**-0.5)
    inputs = normal(0, (block, 128, model)), w, integers(np.arange(block) * expert // block)
    return example("grouped_matmul", inputs, peer="grouped_matmul", part=np.s_[::7], formula=formula)


def moe_gather(small: bool) -> Case:
    token, model, hidden, expert = (128, 64, 32, 4) if small else (4096, 2048, 768, 64)
    part = np.s_[:: token // 32]

    def formula(x: Array, router: Array, w1: Array, w3: Array, w2: Array) -> Array:
        x = widen(x[part])
        logits, ids = jax.lax.top_k(x @ widen(router).T, 2)
        gate, up = (jnp.einsum("tm,tphm->tph", x, widen(each[ids])) for each in (w1, w3))
        return jnp.einsum("tph,tpmh->tm", jax.nn.softmax(logits)[..., None] * jax.nn.silu(gate) * up, widen(w2[ids]))

    shapes = (expert, model), (expert, hidden, model), (expert, hidden, model), (expert, model, hidden)
    weights = (normal(seed, shape, scale=shape[-1] ** -0.5) for seed, shape in enumerate(shapes, 1))
    inputs = (normal(0, (token, model)), *weights)
    return example("moe_gather", inputs, peer="moe_gather", part=part, formula=formula, counts_bytes=True)


def sequences(small: bool) -> tuple[int, int, int, int]:
    """Batch, heads, tokens and a head's width."""
    return (2, 2, 128, 32) if small else (4, 16, 4096, 128)


def forgetting(small: bool) -> Case:
    def formula(*inputs: Array) -> Array:
        q, k, v, gate = (each[-1, -1] for each in inputs)
        total = jnp.cumsum(jax.nn.log_sigmoid(gate))
        return one_head(q, k, v, how_far_back(len(q)) >= 0, total[:, None] - total)

    inputs = (*operands(*sequences(small)), uniform(sequences(small)[:3], 2, 4))
    peer = Contender("ours", hr.jit(hr.load("attention", entry="causal")), lambda *given: given[:3], restore=None)
    return example("forgetting", inputs, peer=peer, part=(-1, -1), formula=formula)


def linear_operands(small: bool, terms: int) -> tuple[Array, ...]:
    """Scaled so that a sum over about so many tokens is of order 1."""
    shape = sequences(small)
    return normal(0, shape, scale=shape[-1] ** -0.5), normal(1, shape), normal(2, shape, scale=terms**-0.5)


def linear_causal(small: bool) -> Case:
    def formula(*inputs: Array) -> Array:
        q, k, v = (widen(each[-1]) for each in inputs)
        back, decay = how_far_back(q.shape[1]), np.log(1 - 2.0 ** (-5 - np.arange(len(q))))
        weights = jnp.where(back >= 0, jnp.exp(np.float32(decay)[:, None, None] * back), 0)
        return (q @ k.mT * weights) @ v

    return example("linear_causal", linear_operands(small, 512), peer="linear_causal", part=-1, formula=formula)


def gla_recurrent(small: bool) -> Case:
    def formula(*inputs: Array) -> Array:
        def step(state: Array, token: list[Array]) -> tuple[Array, Array]:
            q, k, v, a = token
            state = a[:, None] * state + k[:, None] * v
            return state, q @ state

        tokens = [widen(each[-1, -1]) for each in inputs]
        return jax.lax.scan(step, jnp.zeros((tokens[1].shape[1], tokens[2].shape[1])), tokens)[1]

    inputs = (*linear_operands(small, 10), uniform(sequences(small), 0.9, 1))
    return example("gla_recurrent", inputs, peer="gla_recurrent", part=(-1, -1), formula=formula)


def top_k(small: bool, rows: int, cols: int, k: int) -> Case:
    """Libraries break ties in their own ways, so positions are compared by the elements that they point to."""

    def formula(x: Array) -> tuple[Array, Array]:
        return (jax.lax.top_k(x[::7], k)[0],) * 2

    x = normal(0, (8, min(cols, 1000)) if small else (rows, cols), jnp.float32)
    return dataclasses.replace(
        example("top_k", (x,), {"k": k}, peer=f"top_{k}", part=np.s_[::7], formula=formula),
        tolerance=0.0,
        comparable=lambda result: (result[0], jnp.take_along_axis(x, result[1], axis=1)),
    )


def cumsum(small: bool) -> Case:
    """The copy negates, so that a kernel makes it: the profiler sees no memcpy."""
    size = 256 if small else 8192
    inputs = (normal(0, (size, size), jnp.float32, size**-0.5),)
    peer = Contender("copy", jax.jit(jnp.negative), restore=None)
    return example("cumsum", inputs, peer=peer, part=np.s_[::61], formula=lambda x: x[::61].cumsum(1), tolerance=1e-4)
