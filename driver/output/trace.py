"""A simulated run as a timeline, in the Chrome trace-event format that Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TextIO

from ...backends.protocol import Measurement


def dump_trace(measurement: Measurement, file: TextIO) -> None:
    """Writes one event to a line, as it is made: a long run has millions of them."""
    file.write('{"displayTimeUnit": "ns", "traceEvents": [')
    for number, event in enumerate(_events(measurement)):
        file.write((",\n" if number else "\n") + json.dumps(event, allow_nan=False))
    file.write("\n]}\n")


def _events(measurement: Measurement) -> Iterator[dict[str, Any]]:
    """A process for each kernel, a thread for each of its tracks, and a complete event ("X") for each firing."""
    microseconds_per_cycle = 1e6 * (measurement.seconds or 0.0) / (measurement.cycles or 1)
    # Processes and threads draw on one series of ids, from 1. As on Linux, a viewer takes a thread that has its
    # process's id for the main thread, and the id 0 for the idle one.
    ids: dict[str | tuple[str, str], int] = {}
    for bar in measurement.timeline:
        track = bar.kernel, bar.track
        if bar.kernel not in ids:
            ids[bar.kernel] = len(ids) + 1
            yield from _introduce("process", bar.kernel, pid=ids[bar.kernel], tid=ids[bar.kernel])
        if track not in ids:
            ids[track] = len(ids) + 1
            yield from _introduce("thread", bar.track, pid=ids[bar.kernel], tid=ids[track])
        yield {
            "ph": "X",
            "name": bar.name,
            "pid": ids[bar.kernel],
            "tid": ids[track],
            "ts": _rounded(bar.start_cycle * microseconds_per_cycle),
            "dur": _length(bar.start_cycle, bar.cycles, microseconds_per_cycle),
            "args": {"start_cycle": bar.start_cycle, "cycles": bar.cycles},
        }


def _introduce(kind: str, name: str, pid: int, tid: int) -> Iterator[dict[str, Any]]:
    """The metadata events ("M") that name a process or a thread, and keep it in the order of its id."""
    yield {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", "pid": pid, "tid": tid, "args": {"sort_index": tid}}


def _length(start_cycle: int, cycles: int, microseconds_per_cycle: float) -> float:
    """From one rounded end to the other, so that firings that touch never come to overlap."""
    start, end = (_rounded(cycle * microseconds_per_cycle) for cycle in (start_cycle, start_cycle + cycles))
    return _rounded(end - start)


def _rounded(microseconds: float) -> float:
    return round(microseconds, 3)  # Perfetto keeps whole nanoseconds
