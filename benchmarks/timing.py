"""Two clocks: the time that a call's kernels take on a GPU, and the time that a call takes the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

MOST_CALLS = 10
ROUND_SECONDS = 0.1  # a contender so slow that MOST_CALLS would take longer makes fewer
BURSTS = 40  # a single call's time on the host varies by tens of microseconds


@dataclass(frozen=True)
class Round:
    """The mean of a few calls in a row."""

    microseconds: float
    launches: int | None


def time_round(call: Callable[[], Any], wait: Callable[[Any], Any]) -> Round:
    """All the kernels of a call, summed. `wait` returns when the device has finished a result.

    Without a GPU this gives wall-clock time, which serves only to try a benchmark out.
    """
    start = time.perf_counter()
    wait(call())
    seconds = time.perf_counter() - start
    if jax.default_backend() != "gpu":
        return Round(1e6 * seconds, None)
    calls = max(1, min(MOST_CALLS, int(ROUND_SECONDS / seconds)))

    def run() -> None:
        for _ in range(calls - 1):
            call()
        wait(call())

    milliseconds = [each for _, each in profiled_kernels(run)]
    if not milliseconds or len(milliseconds) % calls:
        raise RuntimeError(f"the profiler saw {len(milliseconds)} kernels in {calls} calls")
    return Round(1000 * sum(milliseconds) / calls, len(milliseconds) // calls)


def profiled_kernels(run: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and milliseconds of each kernel that this process launches during `run`, through whichever library.

    CUDA's profiler takes one subscriber, so JAX's has to time PyTorch too. Its public wrapper, `Cupti.measure`, would
    try to jit the function, hence these two calls beneath it. It sees kernels only, and no memcpy or memset.
    """
    from jax.experimental.mosaic.gpu import profiler

    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext
    cupti._cupti_init()
    try:
        run()
    finally:
        kernels = cupti._cupti_get_timings(False)  # False leaves the profiler loaded, for the next round
    return list(kernels)


def added_host_microseconds(function: Callable[..., Any], inputs: Sequence[jax.Array]) -> float:
    """How much longer a warm call takes to return than that of a trivial jitted function of the same arguments."""
    plain = jax.jit(lambda *arrays: sum(each[(0,) * each.ndim].astype(jnp.float32) for each in arrays) + 1)

    times: dict[Callable[..., Any], list[float]] = {function: [], plain: []}
    jax.block_until_ready([called(*inputs) for called in times])
    for called in BURSTS * list(times):
        for _ in range(MOST_CALLS):  # few enough to fit in JAX's queue, so that none waits for the device
            start = time.perf_counter()
            result = called(*inputs)
            times[called].append(time.perf_counter() - start)
        jax.block_until_ready(result)
    return 1e6 * (statistics.median(times[function]) - statistics.median(times[plain]))
