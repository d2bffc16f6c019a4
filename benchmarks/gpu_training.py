"""Times forward and backward passes together, beside their peers: `python benchmarks/gpu_training.py [ROW ...]`.

Each of our gradients is first compared with the peer's. The exit status is 1 if one differs by more than bf16 explains.
Memory is the peak of one call beside its arguments: by XLA's plan of its buffers, or by PyTorch's allocator.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gpu_torch
import headrace as hr
import jax
import jax.numpy as jnp
import torch
from gpu_peers import Contender, cudnn
from gpu_workloads import Attention, LinearLoss, WindowAndCap, normal
from timing import MOST_CALLS, time_round

ROUNDS = 5
TOLERANCE = 3e-2
_NORM = """axis t = 1, m = 1
def f(x: bf16[t, m], gain: bf16[m], bias: bf16[m]) -> bf16[t, m]:
    return layernorm(x, m) * gain + bias
"""


@dataclass(frozen=True)
class Step:
    """One call of both passes. `gradients` gives what it returned as JAX arrays, in our layout."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any]
    gradients: Callable[[Any], Sequence[jax.Array]]
    peak_bytes: Callable[[], int]  # of one call, beside its arguments


def in_jax(contender: Contender, inputs: Sequence[jax.Array], cotangent: jax.Array) -> Step:
    def both(arrays: Sequence[jax.Array], cotangent: jax.Array) -> Any:
        count = sum(each.dtype != jnp.int32 for each in arrays)
        result, pull_back = jax.vjp(lambda *floats: contender.run(*floats, *arrays[count:]), *arrays[:count])
        return result, pull_back(cotangent)

    def peak_bytes() -> int:
        memory = compiled.memory_analysis()
        return int(memory.temp_size_in_bytes + memory.output_size_in_bytes)

    arguments = contender.arrange(*inputs), *contender.arrange(cotangent)
    run = functools.partial(compiled := jax.jit(both).lower(*arguments).compile(), *arguments)
    return Step(run, jax.block_until_ready, lambda both: list(map(contender.restore, both[1])), peak_bytes)


def in_torch(contender: Contender, inputs: Sequence[jax.Array], cotangent: jax.Array) -> Step:
    arguments, given = contender.arrange(*inputs), gpu_torch.to_torch(cotangent)
    floats = [each.requires_grad_() for each in arguments if torch.is_tensor(each) and each.is_floating_point()]

    def run() -> Any:
        return torch.autograd.grad(contender.run(*arguments), floats, given)

    def peak_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gpu_torch.wait(run())
        return int(torch.cuda.max_memory_allocated() - before)

    return Step(run, gpu_torch.wait, gpu_torch.to_jax, peak_bytes)


def attention(causal: bool, **options: Any) -> tuple[Step, Step]:
    inputs = (workload := Attention(4096, causal=causal)).inputs()
    cotangent = normal(3, inputs[0].shape)
    ours = Contender("ours", workload.ours(**options))
    return in_jax(ours, inputs, cotangent), in_jax(cudnn(causal), inputs, cotangent)


def through_torch(causal: bool) -> tuple[Step, Step]:
    inputs = (workload := Attention(4096, causal=causal)).inputs()
    ours, peer = gpu_torch.peer("ours", hr.to_torch(workload.ours())), next(gpu_torch.library_attention(causal))
    return in_torch(ours, inputs, normal(3, inputs[0].shape)), in_torch(peer, inputs, normal(3, inputs[0].shape))


def window() -> tuple[Step, Step]:
    inputs = (workload := WindowAndCap(4096, 1024)).inputs()
    peer = next(each for each in gpu_torch.torch_peers(workload) if each.column == "FlexAttention")
    cotangent = normal(3, inputs[0].shape)
    return in_jax(Contender("ours", workload.ours()), inputs, cotangent), in_torch(peer, inputs, cotangent)


def layer_norm() -> tuple[Step, Step]:
    inputs, cotangent = [normal(0, (16384, 4096)), normal(1, (4096,)), normal(2, (4096,))], normal(3, (16384, 4096))
    theirs = gpu_torch.compiled(lambda x, gain, bias: torch.nn.functional.layer_norm(x, gain.shape, gain, bias))
    ours = Contender("ours", hr.jit(hr.parse(_NORM)))
    return in_jax(ours, inputs, cotangent), in_torch(gpu_torch.peer("torch.compile", theirs), inputs, cotangent)


def loss() -> tuple[Step, Step]:
    inputs, cotangent = (workload := LinearLoss(8192, 2048, 128256)).inputs(), normal(3, (8192,), jnp.float32)
    peer = gpu_torch.peer("torch.compile", gpu_torch.compiled(gpu_torch.linear_loss))
    return in_jax(Contender("ours", workload.ours()), inputs, cotangent), in_torch(peer, inputs, cotangent)


# Each with its peer's name. Those through PyTorch go by the wall clock, and the others by their kernels' times.
ROWS: dict[str, tuple[str, Callable[[], tuple[Step, Step]]]] = {
    "full": ("cuDNN", functools.partial(attention, False)),
    "causal": ("cuDNN", functools.partial(attention, True)),
    "deterministic-full": ("cuDNN", functools.partial(attention, False, deterministic=True)),
    "deterministic-causal": ("cuDNN", functools.partial(attention, True, deterministic=True)),
    "torch-full": ("PyTorch", functools.partial(through_torch, False)),
    "torch-causal": ("PyTorch", functools.partial(through_torch, True)),
    "window": ("FlexAttention", window),
    "layernorm": ("torch.compile", layer_norm),
    "loss": ("torch.compile", loss),
}


def wall_microseconds(step: Step) -> float:
    start = time.perf_counter()
    for _ in range(MOST_CALLS - 1):
        step.run()
    step.wait(step.run())
    return 1e6 * (time.perf_counter() - start) / MOST_CALLS


def distance(ours: jax.Array, theirs: jax.Array) -> float:
    ours, theirs = (each.astype(jnp.float32).ravel() for each in (ours, theirs))
    return float(jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    names, worst = parser.parse_args().rows or list(ROWS), 0.0
    if unknown := set(names) - set(ROWS):
        parser.error(f"there is no row '{unknown.pop()}'")
    print("| Row | Ours, µs | Peer, µs | Which | Our speed over its | Difference | GB |\n" + "|---" * 7 + "|")
    for name in names:
        peer, steps = ROWS[name][0], ROWS[name][1]()
        difference = max(map(distance, *(each.gradients(each.run()) for each in steps)))
        clock = wall_microseconds if peer == "PyTorch" else lambda step: time_round(step.run, step.wait).microseconds
        rounds = [list(map(clock, steps)) for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        memory = "" if peer == "PyTorch" else " against ".join(f"{each.peak_bytes() / 1e9:.2f}" for each in steps)
        figures = f"{ours:,.0f} | {theirs:,.0f} | {peer} | {theirs / ours:.2f} | {difference:.0e} | {memory}"
        print(f"| {name} | {figures} |", flush=True)
        worst = worst if difference <= worst else difference
    return int(not worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
