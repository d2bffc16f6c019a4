"""A block of a transformer in plain JAX, for the commands: `headrace compare examples/model.py:block`."""

import jax
import jax.numpy as jnp
import numpy as np

HEADS = 4


def block(x: jax.Array, w_qkv: jax.Array, w_out: jax.Array) -> jax.Array:
    tokens, width = x.shape
    normed = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    q, k, v = (each.reshape(tokens, HEADS, -1) for each in jnp.split(normed @ w_qkv, 3, axis=-1))
    scores = jnp.einsum("qhd,khd->hqk", q, k) * (width / HEADS) ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(tokens, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("hqk,khd->qhd", weights, v)
    return x + mixed.reshape(tokens, width) @ w_out


def example_inputs() -> list[np.ndarray]:
    numbers = np.random.default_rng(0)
    return [numbers.standard_normal(shape, np.float32) / 8 for shape in ((256, 64), (64, 192), (64, 64))]
