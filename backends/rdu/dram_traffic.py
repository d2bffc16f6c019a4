"""Traffic for testing and measuring the two DRAM models, with no program and no simulation around them."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .bursts import Block, Integers, bursts_of
from .chip import Chip
from .dram import Memory
from .dram_yardstick import time_bursts

KIB = 1024


@dataclass(frozen=True, eq=False)
class Stream:
    """The transfers of one address generator, which never waits for a buffer."""

    transfers: Sequence[Block | Integers]
    is_write: bool = False


@dataclass(frozen=True)
class Rates:
    fraction_of_peak: float
    row_hit_rate: float


def run_model(chip: Chip, streams: Sequence[Stream]) -> Rates:
    """Drive `Memory` as the simulation does: a stream requests a batch whenever one of its own has finished."""
    memory = Memory(chip)
    batches = [itertools.chain.from_iterable(map(memory.batches, stream.transfers)) for stream in streams]
    turn = itertools.count()
    ready = [(0, next(turn), index) for _ in range(Memory.BATCHES_IN_FLIGHT) for index in range(len(streams))]
    cycle = 0
    while ready:
        cycle, _, index = heapq.heappop(ready)
        if batch := next(batches[index], None):
            heapq.heappush(ready, (memory.serve(batch, streams[index].is_write, cycle), next(turn), index))
    return _rates(chip, memory.bursts, memory.row_hits, cycle / chip.clock_ghz)


def run_yardstick(chip: Chip, streams: Sequence[Stream]) -> Rates:
    """Drive the yardstick with one burst from each stream in turn."""
    traces = [np.concatenate([bursts_of(where, chip.dram) for where in stream.transfers]) for stream in streams]
    is_write = np.repeat([stream.is_write for stream in streams], [len(trace) for trace in traces])
    order = np.argsort(np.concatenate([np.arange(len(trace)) for trace in traces]), kind="stable")
    timing = time_bursts(np.concatenate(traces)[order], is_write[order], chip.dram)
    return _rates(chip, len(order), timing.row_hits, timing.clocks * chip.dram.clock_ns)


def _rates(chip: Chip, bursts: int, row_hits: int, nanoseconds: float) -> Rates:
    bytes_per_second = bursts * chip.dram.burst_bytes / (nanoseconds * 1e-9)
    return Rates(bytes_per_second / chip.dram.peak_bytes_per_second, row_hits / bursts)


def contiguous(start: int, total_bytes: int, tile_bytes: int, is_write: bool = False) -> Stream:
    starts = range(start, start + total_bytes, tile_bytes)
    return Stream([Block(each, (tile_bytes // 4,), (4,), 4) for each in starts], is_write)


def strided(stride_bytes: int, count: int, is_write: bool = False) -> Stream:
    """A gather or a scatter of evenly spaced elements."""
    return Stream([np.arange(count) * stride_bytes], is_write)


def scattered(count: int, is_write: bool = False) -> Stream:
    """Random elements of 1 GiB, the same on every run."""
    return Stream([np.random.default_rng(0).integers(2**28, size=count) * 4], is_write)


def tiles(rows: int, width_bytes: int, pitch_bytes: int, count: int, is_write: bool = False) -> Stream:
    """Tiles of a matrix, from left to right and then downwards."""
    corners = (divmod(index, pitch_bytes // width_bytes) for index in range(count))
    starts = (down * rows * pitch_bytes + across * width_bytes for down, across in corners)
    return Stream([Block(start, (rows, width_bytes // 4), (pitch_bytes, 4), 4) for start in starts], is_write)


def dramsim3_table(bursts: int) -> dict[str, tuple[list[Stream], Rates]]:
    """Patterns of about that many bursts, and what DRAMsim3 (commit 2981759) gave on one channel of DDR3-1600."""
    total_bytes = bursts * 64
    source, target = contiguous(0, total_bytes // 2, 64 * KIB), contiguous(2**30, total_bytes // 2, 64 * KIB, True)
    return {
        "sequential": ([contiguous(0, total_bytes, 64 * KIB)], Rates(0.962, 0.99)),
        "stride 1 KiB": ([strided(KIB, bursts)], Rates(0.961, 0.87)),
        "stride 8 KiB": ([strided(8 * KIB, bursts)], Rates(0.640, 0)),
        "stride 64 KiB": ([strided(64 * KIB, bursts)], Rates(0.099, 0)),
        "random": ([scattered(bursts)], Rates(0.634, 0)),
        "tiles of 64 rows x 256 B, pitch 16 KiB": ([tiles(64, 256, 16 * KIB, bursts // 256)], Rates(0.960, 0.75)),
        "copy, source and target in the same bank": ([source, target], Rates(0.802, 0.96)),
    }
