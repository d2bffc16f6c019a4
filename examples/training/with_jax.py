"""Trains a small GPT from JAX, which differentiates a function from `hr.jit` like any other.

python -m headrace.examples.training.with_jax
"""

from collections.abc import Callable, Iterable, Iterator

import headrace as hr
import jax
import jax.numpy as jnp
from headrace.examples.training.common import ATTENTION, HEADS, LEARNING_RATE, Tokens, Weights, command
from jax import Array
from jax.example_libraries.optimizers import OptimizerState, adam


def plain_attention(q: Array, k: Array, v: Array, slope: Array, sink: Array) -> Array:
    """The formula of `alibi_sink.hr`."""
    _, seq, _, dim = q.shape
    back = jnp.arange(seq)[:, None] - jnp.arange(seq)
    scores = jnp.einsum("bshd,bkhd->bhsk", q, k) / dim**0.5 - slope[:, None, None] * back
    scores = jnp.where(back >= 0, scores, -jnp.inf)
    share = jax.nn.sigmoid(jax.nn.logsumexp(scores, -1) - sink[:, None])
    return share.mT[..., None] * jnp.einsum("bhsk,bkhd->bshd", jax.nn.softmax(scores, -1), v)


def norm(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def gpt_loss(weights: dict[str, Array], passages: Tokens, attention: Callable[..., Array]) -> Array:
    """How surprised the model is by each character, given those before it."""
    read, following = passages[:, :-1], passages[:, 1:]
    x = weights["embed"][read]
    for layer in range(len(weights["qkv"])):
        q, k, v = jnp.unstack((norm(x) @ weights["qkv"][layer]).reshape(*read.shape, 3, HEADS, -1), axis=2)
        heads = attention(q, k, v, weights["slope"][layer], weights["sink"][layer])
        x = x + heads.reshape(x.shape) @ weights["mix"][layer]
        x = x + jax.nn.gelu(norm(x) @ weights["up"][layer], approximate=False) @ weights["down"][layer]
    logits = norm(x) @ weights["unembed"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), following[..., None], -1).mean()


def train(first: Weights, batches: Iterable[Tokens], plain: bool) -> Iterator[float]:
    attention = plain_attention if plain else hr.jit(hr.load(ATTENTION))
    start, update, weights_in = adam(LEARNING_RATE)

    @jax.jit
    def step(number: int, state: OptimizerState, passages: Tokens) -> tuple[Array, OptimizerState]:
        loss, gradients = jax.value_and_grad(gpt_loss)(weights_in(state), passages, attention)
        return loss, update(number, gradients, state)

    state = start(first)
    for number, passages in enumerate(batches):
        loss, state = step(number, state, passages)
        yield float(loss)


if __name__ == "__main__":
    command(train, "JAX")()
