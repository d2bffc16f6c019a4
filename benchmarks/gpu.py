"""Checks and times generated kernels beside their peers on a Hopper GPU: `python benchmarks/gpu.py [ROW ...]`.

Every contender's result is first compared with the plain formula in float64. A time is the sum of a call's kernels, by
CUDA's profiler: the median of 5 rounds of up to 10 calls, with the contenders taking turns so that all meet the same
clocks. The host's times come before all that, since the profiler, once loaded, stays attached to every launch. Progress
goes to stderr and Markdown to stdout. The exit status is 1 if ours failed in any row.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import importlib
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from gpu_peers import Contender, flip, jax_peers, words_to_move
from gpu_table import COLUMNS, OURS, UNFUSED, Findings, Outcome, report
from gpu_workloads import normal, rows
from timing import added_host_microseconds, time_round

ROUNDS = 5
TORCH_COLUMNS = ("FlexAttention", "PyTorch", "torch.compile")
SMALL = 32  # what --small divides the long axes by


def main() -> int:
    arguments = read_arguments()
    # JAX reads this when it first uses the GPU, and would otherwise leave PyTorch a quarter of the memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu" and not arguments.small:
        raise SystemExit("JAX has no GPU here; --small tries the benchmark out without one")
    shrink, options = SMALL if arguments.small else 1, {"tile": dict(arguments.tile), "buffers": arguments.buffers}
    table = [Findings(rows(shrink)[name]) for name in arguments.rows or rows()]
    functions = [time_on_the_host(findings, options) for findings in table]

    left_out = {*arguments.without, *((UNFUSED, *TORCH_COLUMNS) if arguments.quick else ())}
    torch_side = None if left_out.issuperset(TORCH_COLUMNS) else import_torch_side()
    versions = [f"JAX {jax.__version__}", *([torch_side.versions()] if torch_side else [])]
    heading = f"{jax.devices()[0].device_kind}, {', '.join(versions)}. {ceilings(shrink)}"
    log(heading)

    for findings, ours in zip(table, functions, strict=True):
        start, row = time.perf_counter(), findings.row
        peers = [*jax_peers(row.workload), *(torch_side.torch_peers(row.workload) if torch_side else ())]
        if ours:
            measure(findings, ours, peers, left_out)
        log(f"{row.title}, {time.perf_counter() - start:.0f} s: {'; '.join(map(summary, findings.outcomes))}")
        gc.collect()
        if torch_side:
            with contextlib.suppress(RuntimeError):  # after a fault on the device, the rows so far are still wanted
                torch_side.release()
    print(f"{heading}\n\n{report(table)}")
    return 0 if all(findings.passed for findings in table) else 1


def read_arguments() -> argparse.Namespace:
    def tile(text: str) -> tuple[str, int]:
        axis, size = text.split("=")
        return axis, int(size)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(rows())}")
    parser.add_argument("--quick", action="store_true", help="only ours, fused, and the peers that JAX runs")
    parser.add_argument("--without", action="append", default=[], choices=COLUMNS[1:], help="leave a column out")
    parser.add_argument("--tile", action="append", default=[], type=tile, metavar="AXIS=N", help="for ours, fused")
    parser.add_argument("--buffers", type=int, metavar="N", help="for ours, fused")
    parser.add_argument("--small", action="store_true", help="tiny sizes on any device; the times mean nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in rows()]:
        parser.error(f"there is no row '{unknown[0]}'; choose from {', '.join(rows())}")
    return arguments


def import_torch_side() -> Any:
    try:
        return importlib.import_module("gpu_torch")
    except ImportError as problem:
        log(f"Leaving out PyTorch's peers: {problem}")
        return None


def ceilings(shrink: int) -> str:
    """What the card can do at best."""

    def seconds(function: Callable[..., Any], *arrays: jax.Array) -> float:
        call = functools.partial(function, *arrays)
        jax.block_until_ready(call())
        return statistics.median(time_round(call, jax.block_until_ready).microseconds for _ in range(ROUNDS)) / 1e6

    moved_bytes, side = 2**31 // shrink**2, 8192 // shrink
    bandwidth = moved_bytes / seconds(flip, words_to_move(moved_bytes))
    rate = 2 * side**3 / seconds(jax.jit(jnp.matmul), normal(0, (side, side)), normal(1, (side, side)))
    return f"A copy moves {bandwidth / 1e12:.2f} TB/s, and a bf16 matrix product reaches {rate / 1e12:.0f} TFLOP/s."


def time_on_the_host(findings: Findings, options: dict[str, Any]) -> Any:
    """Returns our function, compiled, or None if it failed. The first row also pays for importing Pallas."""
    workload = findings.row.workload
    with noting_failure(findings):
        inputs, ours = jax.block_until_ready(workload.inputs()), workload.ours(**options)
        start = time.perf_counter()
        jax.block_until_ready(ours(*inputs))
        findings.first_call_seconds = time.perf_counter() - start
        findings.added_host_microseconds = added_host_microseconds(ours, inputs)
        lowered = ours.lower(*inputs)
        emitters = Counter(kernel.emitter for kernel in lowered.kernels)
        findings.emitters = ", ".join(f"{count} `{emitter}`" for emitter, count in emitters.items())
        findings.notes += lowered.remarks if "lax" in emitters else []
        return ours
    return None


def measure(findings: Findings, ours: Any, peers: Sequence[Contender], left_out: set[str]) -> None:
    workload = findings.row.workload
    with noting_failure(findings):
        inputs = jax.block_until_ready(workload.inputs())
        contenders = [Contender(OURS, ours), Contender(UNFUSED, workload.ours(fuse=False)), *peers]
        contenders = [each for each in contenders if each.column not in left_out]
        findings.outcomes = race(contenders, inputs, workload.reference(inputs), workload.tolerance)


def race(contenders: Sequence[Contender], inputs: Sequence[Any], expected: Any, tolerance: float) -> list[Outcome]:
    """Checks each contender, then times those that are right."""
    outcomes = [Outcome(contender.column) for contender in contenders]
    entered = []
    for contender, outcome in zip(contenders, outcomes, strict=True):
        with blaming(outcome):
            call = functools.partial(contender.run, *jax.block_until_ready(contender.arrange(*inputs)))
            result = call()
            contender.wait(result)
            if contender.restore:
                outcome.error = float(worst_error(contender.restore(result), expected))
                if not outcome.error < tolerance:  # NaN fails too
                    outcome.failure, outcome.reason = "wrong", f"its error is {outcome.error:.1e}"
            del result
            entered.append((call, contender.wait, outcome))
    for _ in range(ROUNDS):
        for call, wait, outcome in entered:
            if not outcome.failure:
                with blaming(outcome):
                    outcome.rounds.append(time_round(call, wait))
    return outcomes


@jax.jit
def worst_error(results: Any, expected: Any) -> jax.Array:
    """The norm of the difference over the norm of the reference, for the result where that is largest."""

    def error(result: jax.Array, wanted: jax.Array) -> jax.Array:
        if result.shape != wanted.shape:
            raise ValueError(f"its result has shape {result.shape}, not {wanted.shape}")
        return jnp.sqrt(jnp.sum((result.astype(wanted.dtype) - wanted) ** 2) / jnp.sum(wanted**2))

    return functools.reduce(jnp.maximum, jax.tree.leaves(jax.tree.map(error, results, expected)))


@contextlib.contextmanager
def blaming(outcome: Outcome) -> Iterator[None]:
    """One contender's failure must not end the run."""
    try:
        yield
    except Exception as problem:
        is_memory = "out of memory" in str(problem).lower() or "RESOURCE_EXHAUSTED" in str(problem)
        outcome.failure, outcome.reason = "out of memory" if is_memory else "failed", describe(problem)


@contextlib.contextmanager
def noting_failure(findings: Findings) -> Iterator[None]:
    """Nor must one row's."""
    try:
        yield
    except Exception as problem:
        findings.notes.append(describe(problem))


def describe(problem: Exception) -> str:
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"


def summary(outcome: Outcome) -> str:
    """The time in µs, and the error, which the table gives only for ours."""
    if outcome.failure:
        return f"{outcome.column} {outcome.failure}"
    return f"{outcome.column} {outcome.microseconds:.1f}" + ("" if outcome.error is None else f" ({outcome.error:.0e})")


def log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
