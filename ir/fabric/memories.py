"""Puts a buffer in PMUs: as many as its slots need, or as its ports do, with a layout that spreads over the banks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..chip import WORD_BYTES, Chip
from ..expr import Index
from ..schedule import Buffer
from .engines import EngineModel, Port, vector_words

Access = tuple[EngineModel, Port]


@dataclass(frozen=True)
class Bank:
    """One copy of a buffer's contents, spread over some PMUs, and the accesses that read it."""

    pmus: int
    readers: tuple[Access, ...]


@dataclass(frozen=True, eq=False)
class Storage:
    """A buffer no larger than a vector has no `banks`: it stays in the registers of the units that use it."""

    buffer: Buffer
    writers: tuple[Access, ...]
    banks: tuple[Bank, ...]
    step_cycles: dict[Access, float]  # how long each access takes to move one vector through a port

    @functools.cached_property
    def pmus(self) -> int:
        return sum(bank.pmus for bank in self.banks)


def store_buffer(buffer: Buffer, accesses: Sequence[Access], chip: Chip, is_frugal: bool) -> Storage:
    """Each reader gets its own copy, and rows are padded against bank conflicts, unless the mapping `is_frugal`."""
    writers = tuple(each for each in accesses if each[1].writes)
    readers = tuple(each for each in accesses if not each[1].writes)
    extent, pmu = writers[0][0].extent, chip.pmu
    dims = [index for index in buffer.ref.indices if extent(index) > 1]
    if math.prod(map(extent, dims)) <= chip.pcu.lanes:
        return Storage(buffer, writers, (), {})

    # Neighbours along the writer's lanes lie in neighbouring banks. Along another index they are a row apart.
    contiguous: Index = writers[0][1].along or dims[-1]
    row_words = math.ceil(extent(contiguous) * buffer.ref.stored.size_bytes / WORD_BYTES)
    if not is_frugal and any(port.along not in (None, contiguous) for _, port in accesses):
        while math.gcd(row_words, pmu.banks) > 1:
            row_words += 1
    size_bytes = (
        buffer.slots * WORD_BYTES * row_words * math.prod(extent(each) for each in dims if each is not contiguous)
    )

    # A state's readers come one after the other, so they can share a copy at no cost.
    is_state = buffer.initial is not None
    groups = [readers] if is_frugal or is_state or not readers else [(each,) for each in readers]
    banks, step_cycles = [], {}
    for group in groups:
        needs = [size_bytes / pmu.capacity_bytes, *(len(port.groups) / pmu.vector_outputs for _, port in group)]
        needs += [len(port.groups) / pmu.vector_inputs for _, port in writers]
        banks.append(Bank(math.ceil(max(needs)), group))
        for access in (*writers, *group):
            model, port = access
            words = vector_words(model, buffer.ref.stored) if port.along else 1
            reached = pmu.banks if port.along in (None, contiguous) else pmu.banks // math.gcd(row_words, pmu.banks)
            turns = 1 if port.writes or is_state else len(group)
            step_cycles[access] = max(words * turns / reached, words / chip.network.link_words)
    return Storage(buffer, writers, tuple(banks), step_cycles)
