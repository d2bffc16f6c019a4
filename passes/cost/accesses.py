"""What a GPU's load or store of a tile comes to: how it is made, and the bytes and requests that it takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...ir.analysis.positions import NIBBLES_IN_A_LOAD, Runs, is_in_nibbles, page_length, range_of, row_shift
from ...ir.analysis.rows import can_be_turned
from ...ir.analysis.summation import estimated_terms
from ...ir.analysis.transfers import WARP, atomic_operation, ends_of
from ...ir.expr import Const, Expr, Index, Read, apply
from ...ir.schedule import Buffer, Combine, Control, Engine, Kernel, Range, Stage, Store
from ...ir.target import Target
from ...ir.types import Axis, Tensor
from ...ir.walk import reads_in, refs_in, replace
from .addresses import Addresses, distinct, from_the_middle
from .kernel_time import Tiles

SECTOR_BYTES = 32
LINE_BYTES = 128
PATCH = 8  # in the tensor cores' layout a warp's register holds a square with such sides, in pairs along its rows
_TRIED_LANES, _TRIED_ROWS, _TRIED_COLUMNS, _TRIED_TRIPS = 256, 16, 64, 8
_MOST_EARLIER = 8  # loads from the same array, whose sectors a load may find in the cache


class Footprint(NamedTuple):
    """Of one tile that threads move."""

    useful_bytes: float
    sector_bytes: float
    fresh_bytes: float  # of those sectors, what neither the last trips nor an earlier load have touched
    line_bytes: float
    lookups: float  # in the unit's cache: one for each line that a warp's instruction touches


@dataclass(frozen=True, eq=False)
class Access:
    place: Read
    loops: tuple[Range, ...]
    buffer: Buffer
    is_store: bool
    is_ahead: bool
    is_scatter: bool
    combines: str | None  # how, with what the array holds
    runs: Runs
    addresses: Addresses
    earlier: tuple[Read, ...]  # the loads from the same array in the same loop
    target: Target
    _lengths: dict[Index, tuple[int, int]] = field(default_factory=dict)
    _footprints: dict[tuple[object, ...], Footprint] = field(default_factory=dict)
    _windows: dict[tuple[int, ...], int] = field(default_factory=dict)

    @property
    def is_staged(self) -> bool:
        return self.buffer.space == self.target.staging.name

    @functools.cached_property
    def is_indirect(self) -> bool:
        """Whether it has positions that come from data."""
        positions = list(map(self.runs.written_out, self.place.args))
        return bool(reads_in(positions) or refs_in(positions))

    @functools.cached_property
    def awaits_positions(self) -> bool:
        """Whether each trip of its loop must first load those."""
        sources = reads_in(map(self.runs.written_out, self.place.args))
        return any(loop.index in each.free for each in sources for loop in self.loops[-1:])

    @functools.cached_property
    def is_computed(self) -> bool:
        """Whether it has positions that come of arithmetic, and none that come from data."""
        return not self.is_indirect and any(self.runs.written_out(arg).args for arg in self.place.args)

    @functools.cached_property
    def joins_earlier(self) -> bool:
        """Whether the compiler makes one aligned load of it and its neighbour, as of `x[n, 1]` and `x[n, 0]`."""
        tensor, (*others, last) = self.place.tensor, self.place.args or [Const(0)]
        width = math.gcd(*tensor.shape[-1:], tensor.dtype.elements_in(self.target.staging.row_alignment_bytes))
        is_inner = isinstance(last, Const) and last.value % width > 0
        return is_inner and Read(tensor, (*others, apply("sub", last, Const(1)))) in self.earlier

    @functools.cached_property
    def is_in_nibbles(self) -> bool:
        return not self.is_store and any(is_in_nibbles(self.place, each) for each in self.place.free[-1:])

    def sides(self, tiles: Tiles) -> tuple[Index, ...]:
        return tuple(index for index in self.place.free if tiles[index.axis] > 1)

    def tile_bytes(self, tiles: Tiles) -> float:
        """On average: what hangs over the array's edge is not fetched again."""
        sides = (index.axis.size / max(-(-index.axis.size // tiles[index.axis]), 1) for index in self.place.free)
        return math.prod(sides) * self.place.tensor.dtype.size_bytes

    def bytes_within(self, lengths: Mapping[Index, int]) -> int:
        """The most that it touches while some indices take only their first so many values."""
        if (key := tuple(lengths.get(index, index.axis.size) for index in self.place.free)) not in self._windows:
            shorter: dict[Expr, Expr] = {
                index: Index(Axis(index.axis.name, length), 0) for index, length in lengths.items()
            }
            positions = [replace([each], shorter)[each] for each in map(self.runs.written_out, self.place.args)]
            pairs = zip(map(range_of, positions), self.place.tensor.shape, strict=True)
            sides = (min(ends[1] - ends[0] + 1, size) if ends else size for ends, size in pairs)
            self._windows[key] = self.place.tensor.dtype.bytes_for(math.prod(sides))
        return self._windows[key]

    def is_slice(self, tiles: Tiles) -> bool:
        sides = self.sides(tiles)
        return sides == tuple(each for each in self.place.args if not set(sides).isdisjoint(each.free))

    def run(self, tiles: Tiles) -> int:
        """How many neighbours along the tile's last side are aligned neighbours in the array, or the same element."""
        if not (sides := self.sides(tiles)):
            return 1
        last = next(each for each in reversed(self.place.args) if not set(sides).isdisjoint(each.free))
        along = max(sides, key=lambda index: (index in last.free, tiles[index.axis]))
        if along not in self._lengths:
            self._lengths[along] = self.runs.contiguous(self.place, along), self.runs.equal(self.place.args, along)
        tile = tiles[along.axis]
        return max(math.gcd(each, tile) for each in self._lengths[along])

    def moved_together(self, tiles: Tiles, rows: Axis | None, held: int) -> int:
        """By one instruction, of the neighbours that a thread has `held` together."""
        is_across = any(index.axis == rows for index in self.sides(tiles)[-1:])
        return 1 if is_across or self.run(tiles) % held else held

    def patches_together(self, tiles: Tiles, rows: Axis | None) -> int:
        """Of a two-sided tile's patches, how many side by side one load of a thread's serves."""
        sides = self.sides(tiles)
        if self.is_store or len(sides) != 2 or sides[0].axis != rows:
            return 1
        along = sides[1]
        run = NIBBLES_IN_A_LOAD if self.is_in_nibbles else self.runs.equal(self.place.args, along)
        return max(math.gcd(run, along.axis.size, tiles[along.axis]) // PATCH, 1)

    def is_bulk(self, tiles: Tiles, rows: Axis | None) -> bool:
        """Whether the copy engine can move it."""
        if not self.is_staged or self.is_scatter or not (sides := self.sides(tiles)):
            return False
        if len(sides) != 2:
            return len(sides) == 1 and self.is_ahead and self.is_slice(tiles)
        if sides[-1].axis == rows and not (self.is_store or can_be_turned(self.place.tensor.dtype)):
            return False
        run_bytes = self.run(tiles) * self.place.tensor.dtype.size_bytes
        is_in_blocks = row_shift(self.place, sides) is not None or page_length(self.place, sides, self.runs) is not None
        return run_bytes % self.target.staging.row_alignment_bytes == 0 and is_in_blocks

    def footprint(self, tiles: Tiles, rows: Axis | None, held: int) -> Footprint:
        """Those of a larger tile are in proportion to those of the corner that is tried."""
        sides = self.sides(tiles)
        if len(sides) > 1 and all(index.axis != rows for index in sides):  # an operand, with rows of its own
            rows = sides[0].axis
        run = self.moved_together(tiles, rows, held)
        most = {i: _TRIED_ROWS if i.axis == rows else _TRIED_COLUMNS if rows else _TRIED_LANES for i in sides}
        corner = {index: min(tiles[index.axis], most[index]) for index in sides}
        if (key := (rows, held, run, *corner.items())) not in self._footprints:
            self._footprints[key] = self._tried(corner, rows, held, run)
        scale = math.prod(tiles[index.axis] / length for index, length in corner.items())
        return Footprint(*(scale * each for each in self._footprints[key]))

    def _tried(self, corner: Mapping[Index, int], rows: Axis | None, held: int, run: int) -> Footprint:
        swept = [each.index for each in self.loops[-1:] if each.index not in corner and not self.is_store]
        lengths = {**{index: min(index.axis.size, _TRIED_TRIPS) or 1 for index in swept}, **corner}
        steps = itertools.starmap(from_the_middle, lengths.items())
        points = dict(zip(lengths, np.meshgrid(*steps, indexing="ij", sparse=True), strict=True))
        ours, *earlier = (self.addresses.of(each, points) for each in (self.place, *self.earlier))
        fresh = np.setdiff1d(ours // SECTOR_BYTES, np.array(earlier) // SECTOR_BYTES)
        tile = (ours[0] if swept else ours).reshape([*corner.values()] or 1)

        patch = [PATCH if rows else WARP * held for _ in range(tile.ndim)]
        instructions = [tile]
        for place in (place for place, index in enumerate(corner) if index.axis != rows and run < held):
            length = tile.shape[place]
            instructions = [tile.take(range(first, length, held), place) for first in range(min(held, length))]
            patch[place] //= held
        return Footprint(
            useful_bytes=np.unique(tile).size * self.place.tensor.dtype.size_bytes,
            sector_bytes=np.unique(tile // SECTOR_BYTES).size * SECTOR_BYTES,
            fresh_bytes=fresh.size * SECTOR_BYTES * tile.size / ours.size,
            line_bytes=np.unique(tile // LINE_BYTES).size * LINE_BYTES,
            lookups=sum(distinct(each // LINE_BYTES, patch) for each in instructions),
        )


def accesses_of(kernel: Kernel, runs: Runs, target: Target) -> Iterator[Access]:
    buffers, addresses = kernel.buffers, Addresses(kernel)
    loaded = defaultdict[tuple[Tensor, int], tuple[Read, ...]](tuple)
    for stage, around in kernel.walk():
        if not (isinstance(stage, Stage) and stage.engine is Engine.COPY):
            continue
        loops = tuple(each for loop in around[1:] for each in loop.ranges)
        is_ahead = stage.worker == target.workers[Engine.COPY] and around[-1].control is not Control.SEQUENTIAL
        for each in stage.statements:
            ref, place = ends_of(each)
            is_scatter = isinstance(each, Combine) and not each.is_slice
            combines = atomic_operation(each, kernel) if isinstance(each, Combine) and each.op != "replace" else None
            if combines == "dithered" and isinstance(each, Combine) and estimated_terms(each, kernel) is not None:
                combines = "add"  # random positions crowd nowhere
            is_store = isinstance(each, Store)
            earlier = () if is_store else loaded[place.tensor, id(around[-1])][-_MOST_EARLIER:]
            loaded[place.tensor, id(around[-1])] += () if is_store else (place,)
            yield Access(
                place, loops, buffers[ref], is_store, is_ahead, is_scatter, combines, runs, addresses, earlier, target
            )
