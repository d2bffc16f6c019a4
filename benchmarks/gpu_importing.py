"""Times imported code on a GPU: `python benchmarks/gpu_importing.py [ROW ...]`.

A formula in `jax.numpy`, or in PyTorch under `torch.compile`, stands beside its twin in `.hr`, by their kernels' times.
A decoder layer's two passes stand beside those of `torch.compile`'s own back end, by the wall clock. The exit status is
1 if two results differ by more than bf16 explains.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gpu_torch
import headrace as hr
import jax
import torch
from gpu_training import ROUNDS, TOLERANCE, Step, distance, wall_microseconds
from gpu_workloads import Attention, LayerNorm, LinearLoss, Workload
from headrace.driver.torch_backend import compile_graph
from timing import time_round
from twins import TWINS

Row = tuple[str, float, float, float, str]  # its name; our microseconds and the peer's; the difference; a note

_FIRST_CALL = """
import time, jax, headrace as hr
q = jax.block_until_ready(jax.numpy.ones((4, 16, 4096, 128), "bfloat16"))
attention = hr.jit(hr.load("attention"))
start = time.perf_counter()
attention(q, q, q).block_until_ready()
print(1e6 * (time.perf_counter() - start))
"""


def twins(example: str, workload: Workload) -> Iterator[Row]:
    arrays, (in_jax, in_torch) = workload.inputs(), TWINS[example]
    twin, imported, compiled = workload.ours(), hr.jit(in_jax), gpu_torch.compiled(in_torch, backend=compile_graph)
    calls = [
        (functools.partial(twin, *arrays), jax.block_until_ready),
        (functools.partial(imported, *arrays), jax.block_until_ready),
        (functools.partial(compiled, *gpu_torch.to_torch(*arrays)), gpu_torch.wait),
    ]
    results = [jax.tree.leaves(each) for each in (calls[0][0](), calls[1][0](), gpu_torch.to_jax(calls[2][0]()))]
    # Each goes first in turn, since a card slows down as it warms up.
    orders = ([(place + turn) % len(calls) for place in range(len(calls))] for turn in range(3 * len(calls)))
    rounds = [{place: time_round(*calls[place]) for place in order} for order in orders]
    times = [statistics.median(each[place].microseconds for each in rounds) for place in range(len(calls))]
    for place, library in ((1, "jax.numpy"), (2, "PyTorch")):
        note = f"{rounds[0][place].launches} kernels against {rounds[0][0].launches}"
        yield f"{example} in {library}", times[place], times[0], max(map(distance, results[place], results[0])), note


def layer(is_capped: bool) -> Iterator[Row]:
    from decoder_layers import decoder_layer

    module, x, others = decoder_layer(is_capped, 4096, "cuda")
    leaves, cotangent = [x, *module.parameters()], torch.randn_like(x)

    def step(backend: Any) -> Step:
        compiled = gpu_torch.compiled(module, backend=backend)
        return Step(
            lambda: torch.autograd.grad(compiled(x, **others), leaves, cotangent), gpu_torch.wait, gpu_torch.to_jax, int
        )

    steps = step(compile_graph), step("inductor")
    difference = max(map(distance, *(each.gradients(each.run()) for each in steps)))
    rounds = [list(map(wall_microseconds, steps)) for _ in range(2 * ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    graph = hr.torch_graphs()[-1]
    note = f"{graph.compiled} of {graph.operations} operations"
    yield f"{'capped' if is_capped else 'stock'} layer", ours, theirs, difference, note


def first_call() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HEADRACE_CACHE_DIR": folder}
        cold, warm = (
            float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment)) for _ in "12"
        )
    yield "first call", warm, cold, 0.0, "the second process against the first"


ROWS: dict[str, Callable[[], Iterator[Row]]] = {
    "attention": functools.partial(twins, "attention", Attention(4096, causal=True)),
    "layernorm": functools.partial(twins, "layernorm", LayerNorm(16384, 4096)),
    "loss": functools.partial(twins, "linear_cross_entropy", LinearLoss(8192, 2048, 128256)),
    "stock": functools.partial(layer, False),
    "capped": functools.partial(layer, True),
    "first-call": first_call,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    names, agrees = parser.parse_args().rows or list(ROWS), True
    if unknown := set(names) - set(ROWS):
        parser.error(f"there is no row '{unknown.pop()}'")
    print("| Row | Ours, µs | Peer, µs | Our speed over its | Difference | |\n" + "|---" * 6 + "|")
    for name in names:
        for label, ours, theirs, difference, note in ROWS[name]():
            print(
                f"| {label} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} | {difference:.0e} | {note} |",
                flush=True,
            )
            agrees &= difference <= TOLERANCE
        gpu_torch.release()
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
