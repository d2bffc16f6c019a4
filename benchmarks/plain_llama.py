"""The model of `llama.hr` in plain jax.numpy, as a loop and unrolled: the peers of `gpu_llama.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

EPS = 1e-5

Weights = dict[str, Array]  # by the names, and in the layouts, of the parameters of llama.hr
Remember = Callable[[Any, Array], tuple[Any, Array]]  # from a cache and a new entry to the cache and this layer's part


@functools.partial(jax.jit, donate_argnames=("keys", "values"))
def looped(
    token: Array, ends: Weights, layers: Weights, keys: Array, values: Array, position: Array, frequency: Array
) -> tuple[Array, Array, Array, Array]:
    """Each weight and each cache is one array for all layers."""

    def trip(carried: tuple[Array, Array, Array], layer: tuple[Array, Weights]) -> tuple[Any, None]:
        number, weights = layer

        def remember(cache: Array, entry: Array) -> tuple[Array, Array]:
            cache = lax.dynamic_update_slice(cache, entry[None, :, None], (number, 0, position, 0))
            return cache, cache[number]

        return decoder(*carried, weights, remember, position, frequency), None

    (x, keys, values), _ = lax.scan(trip, (ends["embedding"][token], keys, values), (jnp.arange(len(keys)), layers))
    return *classify(x, ends), keys, values


@functools.partial(jax.jit, donate_argnames=("keys", "values"))
def unrolled(
    token: Array,
    ends: Weights,
    layers: Sequence[Weights],
    keys: Sequence[Array],
    values: Sequence[Array],
    position: Array,
    frequency: Array,
) -> tuple[Array, Array, list[Array], list[Array]]:
    """Each layer has arrays of its own, so that XLA has no slice to copy out."""

    def remember(cache: Array, entry: Array) -> tuple[Array, Array]:
        cache = lax.dynamic_update_slice(cache, entry[:, None], (0, position, 0))
        return cache, cache

    x, keys, values = ends["embedding"][token], list(keys), list(values)
    for i, weights in enumerate(layers):
        x, keys[i], values[i] = decoder(x, keys[i], values[i], weights, remember, position, frequency)
    return *classify(x, ends), keys, values


def decoder(
    x: Array, keys: Array, values: Array, weights: Weights, remember: Remember, position: Array, frequency: Array
) -> tuple[Array, Array, Array]:
    angle = position * frequency
    h = rmsnorm(x) * weights["attention_gain"]
    q = rotate(weights["wq"] @ h, angle)
    keys, own_keys = remember(keys, rotate(weights["wk"] @ h, angle))
    values, own_values = remember(values, weights["wv"] @ h)

    scores = jnp.einsum("hgd,hkd->hgk", q, own_keys, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    attention = jax.nn.softmax(jnp.where(jnp.arange(scores.shape[-1]) <= position, scores, -jnp.inf))
    mixed = jnp.einsum("hgk,hkd->hgd", attention.astype(x.dtype), own_values)
    x += jnp.einsum("mhgd,hgd->m", weights["wo"], mixed)

    h = rmsnorm(x) * weights["mlp_gain"]
    x += weights["down"] @ (jax.nn.silu(weights["gate"] @ h) * (weights["up"] @ h))
    return x, keys, values


def classify(x: Array, ends: Weights) -> tuple[Array, Array]:
    logits = jnp.matmul(ends["classifier"], rmsnorm(x) * ends["final_gain"], preferred_element_type=jnp.float32)
    return jnp.argmax(logits), logits


def rmsnorm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide) + EPS)).astype(x.dtype)


def rotate(x: Array, angle: Array) -> Array:
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
