"""What a GPU's load or store of a tile comes to: how it is made, and the bytes and requests that it takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.analysis.positions import Runs, range_of, row_shift
from ...ir.analysis.transfers import WARP
from ...ir.expr import Const, Expr, Index, Read, Ref
from ...ir.schedule import Buffer, Combine, Control, Engine, Kernel, Range, Stage, Store
from ...ir.target import Target
from ...ir.types import Axis
from ...ir.walk import reads_in, replace
from .kernel_time import Tiles

THREADS = 128  # of a warpgroup
SECTOR_BYTES = 32
LINE_BYTES = 128
_LANES_IN_A_ROW, _ROWS_IN_A_WARP = 4, 8  # in the tensor cores' layout


class Footprint(NamedTuple):
    """Of one tile."""

    elements: int
    useful_bytes: float
    sector_bytes: float
    run_bytes: int  # that one instruction can move; 0 if it takes a narrow element at a time
    is_dense: bool  # whether its block uses the rest of each sector too, sooner or later
    is_bulk: bool  # whether the copy engine can move it


@dataclass(frozen=True, eq=False)
class Access:
    place: Read
    loops: tuple[Range, ...]
    buffer: Buffer
    is_store: bool
    is_ahead: bool
    is_scatter: bool
    combines: bool  # with what the array holds
    runs: Runs
    target: Target
    _footprints: dict[tuple[int | None, ...], Footprint] = field(default_factory=dict)

    @property
    def is_rigid(self) -> bool:
        """Threads transpose only 16-bit elements on their way out of the staging memory."""
        return not self.is_store and self.place.tensor.dtype.size_bytes != 2

    @property
    def is_staged(self) -> bool:
        return self.buffer.space == self.target.staging.name

    @functools.cached_property
    def is_indirect(self) -> bool:
        """Whether it has positions that come from data."""
        return bool(reads_in(map(self.runs.written_out, self.place.args)))

    @functools.cached_property
    def awaits_positions(self) -> bool:
        """Whether each trip of its loop must first load those."""
        sources = reads_in(map(self.runs.written_out, self.place.args))
        return any(loop.index in each.free for each in sources for loop in self.loops[-1:])

    @functools.cached_property
    def is_computed(self) -> bool:
        """Whether it has positions that come of arithmetic, and none that come from data."""
        return not self.is_indirect and any(self.runs.written_out(arg).args for arg in self.place.args)

    def sides(self, tiles: Tiles) -> tuple[Index, ...]:
        return tuple(index for index in self.place.free if tiles[index.axis] > 1)

    def tile_bytes(self, tiles: Tiles) -> float:
        """On average: what hangs over the array's edge is not fetched again."""
        sides = (index.axis.size / max(-(-index.axis.size // tiles[index.axis]), 1) for index in self.place.free)
        return math.prod(sides) * self.place.tensor.dtype.size_bytes

    def _uses_whole_sectors(self, tiles: Tiles) -> bool:
        pairs = zip(self.place.args, self.place.tensor.shape, strict=True)
        last, pitch = next(((each, size) for each, size in reversed(list(pairs)) if size > 1), (Const(0), 1))
        last, swept = self.runs.written_out(last), {each.index for each in self.loops}
        own: dict[Expr, Expr] = {i: Index(Axis(i.axis.name, tiles[i.axis]), 0) for i in last.free if i not in swept}
        low, high = range_of(replace([last], own)[last]) or (0, 0)
        return high - low + 1 >= min(pitch, SECTOR_BYTES // self.place.tensor.dtype.size_bytes)

    def footprint(self, tiles: Tiles, lanes: int | None = None) -> Footprint:
        """If so many `lanes` share a one-sided tile, a run cannot be longer than each one's share."""
        if (key := (lanes, *(tiles[index.axis] for index in self.place.free))) not in self._footprints:
            self._footprints[key] = self._footprint(tiles, lanes)
        return self._footprints[key]

    def _footprint(self, tiles: Tiles, lanes: int | None) -> Footprint:
        place, size, sides = self.place, self.place.tensor.dtype.size_bytes, self.sides(tiles)
        if not sides:
            return Footprint(1, size, SECTOR_BYTES, size * (size > 2), is_dense=True, is_bulk=False)
        varying = [number for number, each in enumerate(place.args) if not set(sides).isdisjoint(each.free)]
        *others, last = (place.args[number] for number in varying)
        along = max(sides, key=lambda index: (index in last.free, tiles[index.axis]))
        tile, elements = tiles[along.axis], math.prod(tiles[index.axis] for index in sides)
        row, equal = (min(self.runs.equal(each, along) or tile, tile) for each in (others, place.args))
        is_scattered = along not in last.free or reads_in([self.runs.written_out(last)])
        stride = SECTOR_BYTES if is_scattered else size * math.prod(place.tensor.shape[varying[-1] + 1 :])
        sectors = elements / row * math.ceil(row / equal * min(stride, SECTOR_BYTES) / SECTOR_BYTES)
        run = math.gcd(max(self.runs.contiguous(place, along), equal), tile, -(-tile // lanes) if lanes else 0)
        widest = math.gcd(run * size, alignment := self.target.staging.row_alignment_bytes)
        is_block = self.is_staged and len(sides) == 2 and not self.is_scatter and row_shift(place, sides) is not None
        run_bytes, is_bulk = widest * (widest > size or size > 2), is_block and widest == alignment
        useful, moved = elements / equal * size, sectors * SECTOR_BYTES
        is_dense = moved <= useful or self.is_indirect or self._uses_whole_sectors(tiles)
        return Footprint(elements, useful, moved, run_bytes, is_dense, is_bulk)

    def requests(self, tiles: Tiles, rows: Axis | None, footprint: Footprint) -> float:
        """That its warps make of the cache to store a tile: one for each line that an instruction touches."""
        sides, elements = self.sides(tiles), footprint.elements
        if footprint.sector_bytes >= elements * SECTOR_BYTES:
            return elements
        if len(sides) < 2:
            return footprint.sector_bytes / LINE_BYTES
        if self.is_staged and not self.is_scatter and tiles[sides[-1].axis] >= WARP:
            return elements / WARP + footprint.useful_bytes / LINE_BYTES  # it is turned in the staging memory
        has_pairs = footprint.run_bytes > self.place.tensor.dtype.size_bytes
        return elements / (_ROWS_IN_A_WARP if sides[-1].axis == rows else _LANES_IN_A_ROW * (1 + has_pairs))


def accesses_of(kernel: Kernel, runs: Runs, target: Target) -> Iterator[Access]:
    buffers = kernel.buffers
    for stage, around in kernel.walk():
        if not (isinstance(stage, Stage) and stage.engine is Engine.COPY):
            continue
        loops = tuple(each for loop in around[1:] for each in loop.ranges)
        is_ahead = stage.worker == target.workers[Engine.COPY] and around[-1].control is not Control.SEQUENTIAL
        for each in stage.statements:
            ref, place = (each.value, each.place) if isinstance(each, Store) else (each.target, each.value)
            assert isinstance(ref, Ref) and isinstance(place, Read)
            is_scatter = isinstance(each, Combine) and not each.is_slice
            combines = isinstance(each, Combine) and each.op != "replace"
            yield Access(
                place, loops, buffers[ref], isinstance(each, Store), is_ahead, is_scatter, combines, runs, target
            )
