"""Fused attention on a CPU: its peak memory, its speed beside `jax.jit` of the plain formula, and the cost of a call.

Run it as `python benchmarks/cpu.py`. It needs a Unix, for the peak resident size of a child process.
"""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

ROUNDS = 5


def peak_memory() -> None:
    """The whole process counts: Python, JAX, the compiler and the inputs."""
    command = [sys.executable, "-m", "headrace", "run", "attention", "--size", "head=4", "--size", "seq=16384"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"causal attention, 4 heads of 16,384 tokens: peak memory {peak_bytes / 1e9:.2f} GB")


def speed() -> None:
    import headrace as hr
    import jax
    import jax.numpy as jnp

    def plain(q: Any, k: Any, v: Any) -> Any:
        scores = jnp.einsum("bhid,bhjd->bhij", q, k, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhij,bhjd->bhid", weights, v.astype(jnp.float32)).astype(q.dtype)

    inputs = [jax.random.normal(jax.random.key(seed), (1, 4, 4096, 64), jnp.bfloat16) for seed in range(3)]
    contenders: dict[str, Callable[..., Any]] = {
        "jax.jit": jax.jit(plain),
        "fused": hr.jit(hr.load("attention"), pipeline=False),
        "fused + metapipe": hr.jit(hr.load("attention")),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, function in contenders.items():
            start = time.perf_counter()
            function(*inputs).block_until_ready()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    print(f"causal attention, 4 heads of 4,096 tokens, on {os.cpu_count()} cores with JAX {jax.__version__}:")
    for name, seconds in medians.items():
        print(f"  {name:18} {seconds * 1000:7.0f} ms  {medians['jax.jit'] / seconds:5.2f}x")


def call_overhead() -> None:
    import headrace as hr
    import jax.numpy as jnp
    from timing import added_host_microseconds

    attention = hr.jit(hr.load("attention"))
    inputs = 3 * [jnp.ones((1, 1, 2, 2), jnp.bfloat16)]  # so small that the arithmetic takes no time
    by_position = added_host_microseconds(attention, inputs)
    by_name = added_host_microseconds(lambda q, k, v: attention(q=q, k=k, v=v), inputs)
    print(f"a later call adds {by_position:.0f} µs to a plain jitted function's, or {by_name:.0f} µs with keywords")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    peak_memory()
    speed()
    call_overhead()
