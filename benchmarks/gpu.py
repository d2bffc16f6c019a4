"""Times generated kernels beside their peers on a Hopper GPU, in one run: `python benchmarks/gpu.py [NAME ...]`.

Each result is first checked against the plain formula in float32. Times are kernel times from CUDA's profiler: the
median of 5 rounds of 10 calls, with ours and the peer's taking turns so that both meet the same clocks.
"""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

import headrace as hr
import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu.profiler import Cupti

ROUNDS, CALLS = 5, 10
TOLERANCE = 1e-2


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Any
    inputs: tuple[jax.Array, ...]
    expected: Callable[[], jax.Array]
    peer_name: str
    peer: Callable[..., jax.Array]
    peer_inputs: tuple[jax.Array, ...]


def example(name: str, entry: str | None = None) -> Any:
    return hr.parse(resources.files("headrace.examples").joinpath(f"{name}.hr").read_text(), entry=entry)


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def attention(entry: str) -> Workload:
    q, k, v = (normal(seed, 4, 16, 4096, 128) for seed in range(3))
    is_causal = entry == "causal"

    def plain(*batch: jax.Array) -> jax.Array:
        queries, keys, values = (each.astype(jnp.float32) for each in batch)
        scores = jnp.einsum("hid,hjd->hij", queries, keys, precision="highest") / queries.shape[-1] ** 0.5
        if is_causal:
            scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -jnp.inf)
        return jnp.einsum("hij,hjd->hid", jax.nn.softmax(scores), values, precision="highest")

    return Workload(
        f"attention {entry}",
        hr.jit(example("attention", entry)),
        (q, k, v),
        lambda: jax.lax.map(lambda batch: plain(*batch), (q, k, v)),
        "cuDNN",
        functools.partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn"),
        tuple(each.swapaxes(1, 2) for each in (q, k, v)),  # the layout that cuDNN is given, made beforehand
    )


def softmax() -> Workload:
    x = normal(0, 16384, 8192)
    ours = hr.jit(example("softmax"), types={"x": "bf16", "out0": "bf16"})
    # The profiler does not see a memcpy. Flipping the same bytes as 32-bit words is a kernel that runs as fast.
    words = x.view(jnp.uint32)
    return Workload(
        "softmax short", ours, (x,), lambda: jax.nn.softmax(x.astype(jnp.float32)), "copy", jnp.invert, (words,)
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "full": functools.partial(attention, "full"),
    "causal": functools.partial(attention, "causal"),
    "softmax": softmax,
}


def microseconds(function: Callable[..., Any], inputs: tuple[jax.Array, ...]) -> float:
    _, milliseconds = Cupti(finalize=False).measure(function, iterations=CALLS)(*inputs)  # type: ignore[no-untyped-call]
    return 1000 * float(statistics.median(milliseconds))


def rows(names: list[str]) -> Iterator[str]:
    yield f"{'workload':18} {'emitter':11} {'error':>8} {'ours, µs':>9} {'peer':>6} {'peer, µs':>9} {'speed':>6}"
    for name in names:
        load = WORKLOADS[name]()
        expected = load.expected()
        error = float(jnp.linalg.norm(load.ours(*load.inputs) - expected) / jnp.linalg.norm(expected))
        if not error < TOLERANCE:
            raise SystemExit(f"{load.name}: the error is {error:.2e}")
        contenders = [
            (jax.jit(lambda *arrays, ours=load.ours: ours(*arrays)), load.inputs),
            (jax.jit(load.peer), load.peer_inputs),
        ]
        rounds = [[microseconds(*each) for each in contenders] for _ in range(ROUNDS)]
        ours, peer = (statistics.median(times) for times in zip(*rounds, strict=True))
        emitters = ",".join(kernel.emitter for kernel in load.ours.lower(*load.inputs).kernels)
        times = f"{ours:9.1f} {load.peer_name:>6} {peer:9.1f} {peer / ours:6.2f}"
        yield f"{load.name:18} {emitters:11} {error:8.1e} {times}"


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for row in rows(sys.argv[1:] or list(WORKLOADS)):
        print(row, flush=True)
