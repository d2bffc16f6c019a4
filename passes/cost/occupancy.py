"""What a block takes of its unit's registers and staging memory, and so how many blocks a unit holds."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...ir.expr import Expr, Ref
from .accesses import Access
from .block import Block
from .census import Census
from .kernel_time import Tiles, axes_of

_MOST_WARPGROUPS = 16  # on a unit
_UNIT_REGISTERS = 512  # for each thread of a warpgroup, between all of them
_THREAD_REGISTERS = 255
_SPARE_REGISTERS = 24  # for addresses and temporaries
_UNROLLED_TRIPS = 12  # of a short loop with no barrier, as its machine code shows


def most_registers(block: Block) -> int:
    """That a thread may have."""
    return min(_UNIT_REGISTERS // block.layout.warpgroups, _THREAD_REGISTERS)


def registers(census: Census, block: Block) -> tuple[float, float]:
    """That a thread needs, and that the compiler takes if it may. Only a loaded tile stays narrow."""
    tiles = block.layout.tiles

    def words(values: Iterable[Expr]) -> float:
        return sum(
            block.words.get(each, each.stored.size_bytes / 4 if isinstance(each, Ref) else 1)
            * math.prod(tiles[index.axis] for index in each.free)
            for each in dict.fromkeys(values)
            if not isinstance(each, Ref) or each in census.kept or each in block.words
        )

    # Given the room, threads fetch the whole of a staged tile, and compute a tile as large, before they go on.
    fetched = (
        sum(
            math.prod(tiles[index.axis] for index in ref.indices) * ref.stored.size_bytes / 4
            for ref in each
            if ref not in block.words
        )
        for each in (() if block.flops else census.read_by_threads)
    )
    least, pipelined = (
        _SPARE_REGISTERS + each / block.layout.threads
        for each in (max(map(words, census.held), default=0), words(census.kept))
    )
    if census.readers > 1 and pipelined <= _THREAD_REGISTERS and block.layout.warpgroups == 1:
        return pipelined, pipelined
    return least, least + 2 * max(fetched, default=0) / block.layout.threads


def unrolled_registers(census: Census, block: Block) -> float:
    """That the assembler takes besides, if it may, to keep the loads of several trips in flight."""
    loads = (each for each in census.accesses if each.loops and each.loops not in block.barriers)
    refs = (each.buffer.ref for each in loads if each.loops[-1].index.axis.size >= _UNROLLED_TRIPS)
    words = (block.words.get(ref, 0) * block.elements(axes_of(ref.indices)) for ref in refs if not block.layout.rows)
    return (_UNROLLED_TRIPS - 1) * sum(words) / block.layout.threads


def most_slots(census: Census, tiles: Tiles) -> int:
    """As many as have room."""
    swept = _staged_bytes((each for each in census.accesses if each.loops), tiles, slots=1)
    rest = _staged_bytes((each for each in census.accesses if not each.loops), tiles, slots=1)
    slots = (census.target.staging.capacity_bytes - rest) // max(swept, 1)
    return min(max(slots, 1), 2 + census.target.spare_slots)


def blocks_on_a_unit(census: Census, block: Block, thread_registers: float) -> int:
    if block.has_loader and block.layout.warpgroups > 1:
        return 1
    warpgroups = block.layout.warpgroups + block.has_loader
    shared = max(_staged_bytes(census.accesses, block.layout.tiles), 1)
    most_warpgroups = min(_MOST_WARPGROUPS, _UNIT_REGISTERS / thread_registers)
    return int(min(most_warpgroups / warpgroups, census.target.staging.capacity_bytes / shared))


def _staged_bytes(accesses: Iterable[Access], tiles: Tiles, slots: int | None = None) -> int:
    staged = (each.buffer for each in accesses if each.is_staged)
    return sum(
        (slots or each.slots) * each.ref.stored.bytes_for(math.prod(tiles[index.axis] for index in each.ref.indices))
        for each in staged
    )
