"""Divides a kernel's cycles among causes, along its critical path.

Every process of the simulation carries a `Path`: the cycles from the kernel's start until now, by cause. Work adds to
it. A process that has had to wait drops its own, and takes over that of whoever ended the wait. So the path of the
last to finish is the chain of events that decided the kernel's length, and it has no gap.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias


class Cause(enum.IntEnum):
    COMPUTE = 0  # the steps of a matrix or a vector stage
    DRAM = 1
    COALESCING = 2
    PORTS = 3  # address generators, banks and streams that are slower than what they serve
    LINKS = 4
    LATENCY = 5  # of each firing: the depth of its units, and its hops
    FILL_AND_DRAIN = 6  # the first tile's way to a pipeline's slowest stage, and the last one's from it
    IMBALANCE = 7  # from the mean end of the copies to the last
    LAUNCH = 8
    FILLING_DRAM = 9  # the DRAM's part in filling and draining, which is reported as one or the other


Path: TypeAlias = tuple[int, ...]

START: Path = (0,) * len(Cause)


def extended(path: Path, cause: Cause, cycles: int) -> Path:
    return (*path[:cause], path[cause] + cycles, *path[cause + 1 :])


def latest(paths: Iterable[Path]) -> Path:
    return max(paths, key=sum)


def as_filling(before: Path, after: Path) -> Path:
    """With the firing between the two put down to filling or draining. Only time on the links keeps its cause."""
    dram, links = (after[cause] - before[cause] for cause in (Cause.DRAM, Cause.LINKS))
    path = extended(before, Cause.FILL_AND_DRAIN, sum(after) - sum(before) - dram - links)
    return extended(extended(path, Cause.FILLING_DRAM, dram), Cause.LINKS, links)


def joined(copies: Sequence[Path]) -> Path:
    """Their mean, and then the wait for the last."""
    mean = tuple(sum(cycles) // len(copies) for cycles in zip(*copies, strict=True))
    return extended(mean, Cause.IMBALANCE, sum(latest(copies)) - sum(mean))


def breakdown(totals: Mapping[Cause, int], calls: int) -> dict[str, int]:
    """For one call. Where the DRAM sets the pace, it is as busy with the first and last tiles as with any other."""
    cycles = {cause: max(total, 0) for cause, total in totals.items()}
    filling = cycles.pop(Cause.FILLING_DRAM)
    on_chip = cycles[Cause.COMPUTE] + cycles[Cause.LATENCY] + cycles[Cause.PORTS]
    cycles[Cause.DRAM if cycles[Cause.DRAM] > on_chip else Cause.FILL_AND_DRAIN] += filling
    cycles = {cause: total // calls for cause, total in cycles.items()}
    cycles[max(cycles, key=cycles.__getitem__)] += sum(totals.values()) // calls - sum(cycles.values())  # the rounding
    return {cause.name.lower(): each for cause, each in cycles.items()}
