"""Runs the points of a sweep: here, or on all cores if they only simulate and would take a while."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil

from ...backends.protocol import Request
from ...backends.rdu.chip import DEFAULT_PRESET, KEY_TYPES, load_chip
from ...ir.errors import Error
from ..interrupts import INTERRUPTED, exit_on_interrupt
from ..loading import Loaded
from ..measure.comparison import Row, run_comparison
from ..measure.designs import Point
from ..measure.sweep import Outcome, Sweep, outcome_of, run_sweep
from .flags import Common

Progress = Callable[[str, float], None]

_SECONDS_TO_START_WORKERS = 2.0


@dataclass(frozen=True)
class Job:
    """All that a point needs but its program, which another process must load for itself."""

    common: Common
    arrays: Mapping[str, Any]
    seed: int
    timing_only: bool
    baseline: bool

    def rows(self, loaded: Loaded, point: Point, trace: bool = False, progress: Progress | None = None) -> list[Row]:
        request = Request(self.timing_only, trace, progress)
        return run_comparison(loaded, self.common.at(point).options(), self.arrays, self.seed, request, self.baseline)


def within_area(common: Common, points: Sequence[Point], most_mm2: float) -> list[Point]:
    """A point whose chip is wrong stays, to be reported in its place."""

    def area_of(point: Point) -> float | None:
        try:
            return load_chip(common.at(point).chosen_chip() or DEFAULT_PRESET).area_mm2
        except Error:
            return 0.0

    if None in (areas := list(map(area_of, points))):
        raise Error("--max-area needs a chip whose file gives its area", repair="add the table [area] to the file")
    if not (kept := [point for point, area in zip(points, areas, strict=True) if (area or 0) <= most_mm2]):
        raise Error(f"no chip is within {most_mm2:g} mm²: the smallest has {min(filter(None, areas)):,.1f}")
    return kept


def swept(job: Job, loaded: Loaded, points: Sequence[Point], trace: bool, show: Progress) -> Sweep:
    """With `trace`, the first point that runs is traced."""
    start = time.monotonic()

    def progress_at(point: Point) -> Progress:
        place = points.index(point)
        return (lambda *_: show(f"point {place + 1} of {len(points)}", place / len(points))) if points[1:] else show

    def run_first(point: Point) -> list[Row]:
        return job.rows(loaded, point, trace, progress_at(point))

    def run_rest(rest: Sequence[Point], first: Sequence[Row]) -> Iterator[Outcome]:
        workers = min(_cores(), len(rest))
        is_long = (time.monotonic() - start) * len(rest) > 2 * _SECONDS_TO_START_WORKERS
        # Times on a real device would disturb each other, and a pipe cannot be read again.
        only_simulates = all(row.report.backend == "rdu" for row in first)
        can_reload = os.path.isfile(job.common.file) or job.common.file.isidentifier()
        if workers < 2 or not (is_long and only_simulates and can_reload):
            yield from (outcome_of(functools.partial(job.rows, loaded, e, False, progress_at(e))) for e in rest)
            return
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (job,)) as pool:
            for point, future in [(each, pool.submit(_run_in_worker, each)) for each in rest]:
                progress_at(point)("", 0)
                try:
                    yield future.result()
                except BrokenExecutor:
                    yield Error("a worker process died, perhaps for want of memory")

    sweep = run_sweep(points, run_first, run_rest)
    of_workload = [name for name in sweep.names if name not in KEY_TYPES and "." not in name]
    return dataclasses.replace(sweep, of_chips=job.common.sweeps_the_chip(), of_workload=of_workload)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


_worker_rows: Callable[[Point], list[Row]]


def _start_worker(job: Job) -> None:
    global _worker_rows
    exit_on_interrupt()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_rows = functools.partial(job.rows, job.common.load())


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(INTERRUPTED)


def _run_in_worker(point: Point) -> Outcome:
    return outcome_of(lambda: _worker_rows(point))
