"""Runs the programs in `corpus/` against `jax.jit` of the same formula: `python benchmarks/corpus.py [NAME ...]`.

A name is that of a program or of a folder. Times are the kernels' own, by CUDA's profiler. The table also says how far
the cost model's predictions are from them. The exit status is 1 if a program failed, or gave a wrong result.
The programs in `held_out/` are kept out of the fitting of the model, and run only if they are named.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import sys
from pathlib import Path

import headrace as hr
from gpu_jobs import Job, Result, run_jobs
from headrace.driver.measure.agreement import tolerance

PROGRAMS = sorted(Path(__file__).with_name("corpus").glob("*/*.hr"))
HELD_OUT = sorted(Path(__file__).with_name("held_out").glob("*.hr"))
LEAST_PREDICTED = 20e-6  # seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every figure, and the schedules")
    arguments = parser.parse_args()
    named = [each for each in (*PROGRAMS, *HELD_OUT) if {each.stem, each.parent.name} & {*arguments.names}]
    chosen = named if arguments.names else PROGRAMS
    jobs = [Job(each.stem, each.read_text(encoding="utf-8"), has_peer=True) for each in chosen]
    by_name = {}
    for each in run_jobs(sorted(jobs, key=lambda job: -len(job.text))):  # long ones tend to compile longest
        by_name[each.name] = each
        print(f"{each.name}: {each.failure[:200] or _row(each)}", file=sys.stderr, flush=True)
    results = {each: by_name[each.stem] for each in chosen}
    if arguments.json:
        arguments.json.write_text(json.dumps([dataclasses.asdict(each) for each in results.values()]))

    print(
        "| Program | Ours, µs | `jax.jit`, µs | Our speed over its | Predicted, µs | Kernels | Error |\n"
        + "|---" * 7
        + "|"
    )
    for path, result in results.items():
        if not result.failure and not result.error <= tolerance(hr.load(path).elaborate()):
            result.failure = f"its error is {result.error:.1e}"
        print(f"| `{path.stem}` | {result.failure[:200] or _row(result)} |")
    for folder in dict.fromkeys(path.parent.name for path in results):
        print(f"\n{folder}: {_summary([each for path, each in results.items() if path.parent.name == folder])}")
    return int(any(each.failure for each in results.values()))


def _row(result: Result) -> str:
    emitters = [each["emitter"] for each in result.kernels]
    kernels = ", ".join(f"{emitters.count(each)} `{each}`" for each in dict.fromkeys(emitters))
    predicted = sum(each["predicted_seconds"] for each in result.kernels)
    times = f"{result.seconds * 1e6:,.0f} | {result.peer_seconds * 1e6:,.0f}"
    if not result.peer_seconds:
        return f"{result.seconds * 1e6:,.0f} | not compiled in time | | {predicted * 1e6:,.0f} | {kernels} | unchecked"
    ratio = result.peer_seconds / result.seconds
    return f"{times} | {ratio:.2f} | {predicted * 1e6:,.0f} | {kernels} | {result.error:.0e}"


def _summary(results: list[Result]) -> str:
    ratios = {each.name: each.peer_seconds / each.seconds for each in results if each.peer_seconds}
    means = (
        statistics.geometric_mean([ratio for name, ratio in ratios.items() if skipped not in name] or [1])
        for skipped in ("?", "attention")
    )
    timed = [kernel for each in results for kernel in each.kernels if kernel.get("seconds")]
    misses = [each["predicted_seconds"] / each["seconds"] - 1 for each in timed if each["seconds"] > LEAST_PREDICTED]
    return (
        "the geometric mean is {:.2f}, and {:.2f} without attention; ".format(*means)
        + f"{sum(each < 0.9 for each in ratios.values())} of {len(ratios)} are below 0.9. "
        + f"{sum(abs(each) <= 0.25 for each in misses)} of {len(misses)} long ones are within 25%, "
        + f"and {sum(each['seconds'] < each['bound_seconds'] for each in timed)} beat their bound."
    )


if __name__ == "__main__":
    sys.exit(main())
