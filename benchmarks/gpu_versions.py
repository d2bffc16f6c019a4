"""Times the GPU benchmark's rows beside other versions of Headrace: `python benchmarks/gpu_versions.py FOLDER ...`.

Each folder holds a version, as `git archive` gives it. Each version has a process of its own, and they take turns
on one GPU. First calls are made all at once, so they are slower than they would be alone.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path


def serve(folder: Path, shrink: int, pipe: Connection) -> None:
    """Sends the seconds of each row's first call, and then the µs of a round for each name that it is sent."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as links:
        Path(links, "headrace").symlink_to(folder.resolve())
        sys.path.insert(0, links)
        import jax
        from gpu_workloads import rows
        from timing import time_round

        calls, first_seconds = {}, {}
        for name, row in rows(shrink).items():
            calls[name] = functools.partial(row.workload.ours(), *jax.block_until_ready(row.workload.inputs()))
            start = time.perf_counter()
            jax.block_until_ready(calls[name]())
            first_seconds[name] = time.perf_counter() - start
        pipe.send(first_seconds)
        for name in iter(pipe.recv, None):
            pipe.send(time_round(calls[name], jax.block_until_ready).microseconds)


def median_times(pipes: list[Connection], name: str, rounds: int) -> list[float]:
    """A card slows down as it warms, so each round starts with another version."""
    times: dict[Connection, list[float]] = {pipe: [] for pipe in pipes}
    for number in range(rounds):
        first = number % len(pipes)
        for pipe in pipes[first:] + pipes[:first]:
            pipe.send(name)
            times[pipe].append(pipe.recv())
    return [statistics.median(each) for each in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--shrink", type=int, default=1, help="divide every long axis by this, to try it on a CPU")
    arguments, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), list[Connection]()
    for folder in arguments.folders:
        if not (folder / "__init__.py").is_file():
            parser.error(f"'{folder}' does not hold a version of Headrace")
    for folder in [Path(__file__).resolve().parents[1], *arguments.folders]:
        near, far = context.Pipe()
        context.Process(target=serve, args=(folder, arguments.shrink, far), daemon=True).start()
        far.close()
        pipes.append(near)
    first_seconds, *_ = [pipe.recv() for pipe in pipes]

    titles = ["Row", "First call, s", "Time, µs", *(f"Over that of `{each}`" for each in arguments.folders)]
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    for name, seconds in first_seconds.items():
        ours, *others = median_times(pipes, name, arguments.rounds)
        ratios = " | ".join(f"{ours / each:.3f}" for each in others)
        print(f"| {name} | {seconds:.2f} | {ours:,.1f} | {ratios} |", flush=True)
    for pipe in pipes:
        pipe.send(None)
    for process in context.active_children():
        process.join()


if __name__ == "__main__":
    main()
