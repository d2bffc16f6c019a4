"""What the GPU benchmark computes: for each row, the program, its inputs, and the plain formula that defines it."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import headrace as hr
import jax
import jax.numpy as jnp

CHUNKS = 4  # of the reference, whose scores and logits would otherwise take 8 GB a copy
BEST = "the best"


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.bfloat16, scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def widen(array: jax.Array) -> jax.Array:
    """At least float32, so that one formula serves as a peer in bf16 and as the reference in float64."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


class Workload(abc.ABC):
    divided: ClassVar[tuple[int, ...]] = (0,)  # the inputs whose first axis is that of the results

    @property
    def tolerance(self) -> float:
        """A few times the rounding of the narrowest type on the way to the result."""
        return 1e-2

    @abc.abstractmethod
    def ours(self, **options: Any) -> Any: ...

    @abc.abstractmethod
    def inputs(self) -> tuple[jax.Array, ...]: ...

    @abc.abstractmethod
    def formula(self, *inputs: jax.Array) -> Any: ...

    def reference(self, inputs: tuple[jax.Array, ...]) -> Any:
        """The formula in float64, a chunk at a time. Only its results are rounded, to float32."""

        def whole(*arrays: jax.Array) -> Any:
            def chunk(parts: dict[int, jax.Array]) -> Any:
                chosen = [parts.get(position, array) for position, array in enumerate(arrays)]
                exact = [each if each.dtype == jnp.int32 else each.astype(jnp.float64) for each in chosen]
                return jax.tree.map(lambda result: result.astype(jnp.float32), self.formula(*exact))

            chunks = {each: arrays[each].reshape(CHUNKS, -1, *arrays[each].shape[1:]) for each in self.divided}
            return jax.tree.map(lambda result: jax.lax.collapse(result, 0, 2), jax.lax.map(chunk, chunks))

        with jax.enable_x64(True):
            return jax.block_until_ready(jax.jit(whole)(*inputs))


@dataclass(frozen=True)
class Attention(Workload):
    seq: int
    dim: int = 128
    causal: bool = False

    divided = (0, 1, 2)

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("attention", entry="causal" if self.causal else "full"), **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        return tuple(normal(seed, (4, 16, self.seq, self.dim)) for seed in range(3))

    def formula(self, *inputs: jax.Array) -> Any:
        return attend(*inputs, lambda scores, back: jnp.where(back >= 0, scores, -jnp.inf) if self.causal else scores)


@dataclass(frozen=True)
class WindowAndCap(Workload):
    seq: int
    window: int
    cap: float = 30.0

    divided = (0, 1, 2)

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("window_cap"), constants={"window": self.window, "cap": self.cap}, **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        return Attention(self.seq).inputs()

    def formula(self, *inputs: jax.Array) -> Any:
        def adjust(scores: jax.Array, back: jax.Array) -> jax.Array:
            return jnp.where((back >= 0) & (back < self.window), self.cap * jnp.tanh(scores / self.cap), -jnp.inf)

        return attend(*inputs, adjust)


@dataclass(frozen=True)
class Decoding(Workload):
    """The cache is full. Ours learns that when it runs, whereas the peers are spared the mask."""

    kv: int
    heads: int = 8

    divided = (0, 1, 2)

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("decode"), **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        queries, cache = (4, self.heads, 4, 128), (4, self.heads, self.kv, 128)
        return normal(0, queries), normal(1, cache), normal(2, cache), jnp.full(4, self.kv, jnp.int32)

    def formula(self, *inputs: jax.Array) -> Any:
        return attend(*inputs[:3], lambda scores, back: scores)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, adjust: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """`adjust` is given the scores, and how far back from its query each key lies."""
    scores = widen(jnp.einsum("bhid,bhjd->bhij", q, k)) / math.sqrt(q.shape[-1])
    back = jnp.arange(q.shape[-2])[:, None] - jnp.arange(k.shape[-2])
    return jnp.einsum("bhij,bhjd->bhid", jax.nn.softmax(adjust(scores, back)).astype(v.dtype), v)


@dataclass(frozen=True)
class Softmax(Workload):
    rows: int
    cols: int
    dtype: str

    @property
    def tolerance(self) -> float:
        return 1e-5 if self.dtype == "f32" else 1e-2

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("softmax"), types={"x": self.dtype, "out0": self.dtype}, **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        return (normal(0, (self.rows, self.cols), jnp.float32 if self.dtype == "f32" else jnp.bfloat16),)

    def formula(self, *inputs: jax.Array) -> Any:
        (x,) = inputs
        return jax.nn.softmax(widen(x)).astype(x.dtype)


@dataclass(frozen=True)
class LayerNorm(Workload):
    token: int
    model: int

    divided = (0, 1)
    tolerance = 1e-5

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("layernorm"), **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        shapes = 2 * [(self.token, self.model)] + 2 * [(self.model,)]
        return tuple(normal(seed, shape, jnp.float32) for seed, shape in enumerate(shapes))

    def formula(self, *inputs: jax.Array) -> Any:
        x, residual, gain, bias = inputs
        total = x + residual
        centred = total - total.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain + bias, total


@dataclass(frozen=True)
class LinearGelu(Workload):
    m: int
    k: int
    n: int

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("linear_gelu"), **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        # Unscaled products would be so large that GELU could not be told from max(0, x).
        return normal(0, (self.m, self.k)), normal(1, (self.k, self.n), scale=self.k**-0.5), normal(2, (self.n,))

    def formula(self, *inputs: jax.Array) -> Any:
        x, w, bias = inputs
        return jax.nn.gelu(x @ w + bias, approximate=True)


@dataclass(frozen=True)
class LinearLoss(Workload):
    token: int
    model: int
    vocab: int

    divided = (0, 2)
    tolerance = 1e-3  # the logarithm shrinks any error in the sum

    def ours(self, **options: Any) -> Any:
        return hr.jit(hr.load("linear_cross_entropy"), **options)

    def inputs(self) -> tuple[jax.Array, ...]:
        # Unscaled, the largest logit would be the whole sum.
        weight = normal(1, (self.vocab, self.model), scale=self.model**-0.5)
        label = jax.random.randint(jax.random.key(2), (self.token,), 0, self.vocab, jnp.int32)
        return normal(0, (self.token, self.model)), weight, label

    def formula(self, *inputs: jax.Array) -> Any:
        hidden, weight, label = inputs
        logits = hidden @ weight.T
        return jax.nn.logsumexp(widen(logits), axis=-1) - jnp.take_along_axis(logits, label[:, None], axis=-1)[:, 0]


@dataclass(frozen=True)
class Row:
    title: str
    workload: Workload
    peer: str  # the column that our speed is given against, or BEST


def rows(shrink: int = 1) -> dict[str, Row]:
    """The table's rows by name, with every long axis divided by `shrink`."""

    def sized(*sizes: int) -> list[int]:
        return [size // shrink for size in sizes]

    seq, ragged = sized(4096, 4093)
    return {
        "full": Row("Attention", Attention(seq), "cuDNN"),
        "causal": Row("Causal attention", Attention(seq, causal=True), "cuDNN"),
        "full-64": Row("Attention, head size 64", Attention(seq, dim=64), "cuDNN"),
        "causal-64": Row("Causal attention, head size 64", Attention(seq, dim=64, causal=True), "cuDNN"),
        "full-ragged": Row(f"Attention, {ragged:,} tokens", Attention(ragged), "cuDNN"),
        "causal-ragged": Row(f"Causal attention, {ragged:,} tokens", Attention(ragged, causal=True), "cuDNN"),
        "window": Row("Window and cap", WindowAndCap(*sized(4096, 1024)), "FlexAttention"),
        "decode": Row("Decoding", Decoding(*sized(32768)), "cuDNN"),
        "softmax-short": Row("Softmax, short rows", Softmax(*sized(16384, 8192), "bf16"), "copy"),
        "softmax-odd": Row("Softmax, odd width", Softmax(*sized(4096, 50257), "f32"), BEST),
        "softmax-long": Row("Softmax, long rows", Softmax(*sized(2048, 131072), "bf16"), BEST),
        "layernorm": Row("Layer norm", LayerNorm(*sized(16384, 4096)), "copy"),
        "gelu": Row("Linear and GELU", LinearGelu(*sized(8192, 4096, 8192)), BEST),
        "loss": Row("Linear and loss", LinearLoss(*sized(8192, 2048, 128256)), BEST),
    }
