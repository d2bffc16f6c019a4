"""The two DRAM models beside DRAMsim3's figures and beside each other, and the host's time for the fast one.

Run it as `python benchmarks/dram.py`. The tests use the traffic defined here too.
"""

from __future__ import annotations

import heapq
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from dram_yardstick import time_bursts
from headrace.backends.rdu.chip import PRESETS, load_chip
from headrace.backends.rdu.dram import Memory
from headrace.backends.rdu.dram.bursts import Block, Integers, bursts_of
from headrace.ir.chip import Chip

KIB = 2**10
MIB = 2**20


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
    traces = [np.concatenate([bursts_of(where, chip.dram).each() for where in stream.transfers]) for stream in streams]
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


def arrays(chip: Chip, count: int, total_bytes: int, tile_bytes: int) -> list[Stream]:
    """Streams through arrays that start at random rows. Of several, the last is written."""
    rows = np.random.default_rng(count).integers(2**20, size=count).tolist()
    return [
        contiguous(row * chip.dram.row_bytes, total_bytes, tile_bytes, is_write=0 < index == count - 1)
        for index, row in enumerate(rows)
    ]


def _row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def _table(title: str, *headings: object) -> None:
    print(f"\n{title}\n")
    _row(*headings)
    print("|---" * len(headings) + "|")


def one_channel() -> None:
    chip = load_chip("plasticine", {"dram.channels": 1})
    _table("One channel: fraction of peak (row hits)", "Pattern", "DRAMsim3", "Yardstick", "Model")
    for name, (streams, published) in dramsim3_table(2**15).items():
        results = (published, run_yardstick(chip, streams), run_model(chip, streams))
        _row(name, *(f"{each.fraction_of_peak:.3f} ({each.row_hit_rate:.2f})" for each in results))

    _table("Other strides: fraction of peak", "Stride, KiB", "Yardstick", "Model", "Yardstick, writes", "Model, writes")
    for stride_kib in (2, 4, 6, 16, 32, 64.25, 65, 72):
        streams = [strided(int(stride_kib * KIB), 2**13, is_write) for is_write in (False, True)]
        fractions = [run(chip, [each]).fraction_of_peak for each in streams for run in (run_yardstick, run_model)]
        _row(str(stride_kib), *fractions)


def whole_chips() -> None:
    chips = [load_chip(name) for name in PRESETS]
    _table("Long streams in tiles of 1 MiB: fraction of peak", "Streams", *range(1, 8))
    for chip in chips:
        _row(chip.name, *(run_model(chip, arrays(chip, n, 16 * MIB, MIB)).fraction_of_peak for n in range(1, 8)))

    _table("One stream of 300 MiB: fraction of peak (the host's seconds)", "Tiles", *PRESETS)
    for name, stream in {
        "16 KiB, contiguous": contiguous(0, 300 * MIB, 16 * KIB),
        "64 KiB, contiguous": contiguous(0, 300 * MIB, 64 * KIB),
        "1 MiB, contiguous": contiguous(0, 300 * MIB, MIB),
        "64 rows x 256 B, pitch 16 KiB": tiles(64, 256, 16 * KIB, 300 * 64),
        "1,024 rows x 1 KiB, pitch 16 KiB": tiles(1024, KIB, 16 * KIB, 300),
    }.items():
        cells = []
        for chip in chips:
            started = time.process_time()
            cells.append(f"{run_model(chip, [stream]).fraction_of_peak:.3f} ({time.process_time() - started:.1f} s)")
        _row(name, *cells)


if __name__ == "__main__":
    one_channel()
    whole_chips()
