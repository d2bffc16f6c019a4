"""All that the passes know of a machine. It is plain data: no pass calls a back end."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .chip import Chip
from .expr import Dot
from .schedule import Engine
from .timings import Timings
from .types import LARGEST_SIZE, DType


@dataclass(frozen=True)
class Space:
    """An on-chip memory. In one that is `recycled`, as registers are, a tile takes room only until its last read."""

    name: str
    capacity_bytes: int
    recycled: bool = False
    overwrites_tiles: bool = False  # whether, if so, a stage can narrow a tile where it lies
    planned_share: float = 1.0  # how much `tile` fills by choice, where the back end has other uses for the rest
    share_beside_given_tiles: float = 0.0  # how much it may fill instead, if the user's tiles leave none of that
    largest_planned_tile: int | None = None  # likewise, the elements of any one tile
    side_multiple: int = 1  # what a matrix's sides may be padded to here
    longest_side: int = LARGEST_SIZE  # a tile with one longer side is spread over up to `most_units` of these
    most_units: int = 1
    row_alignment_bytes: int = 1  # of the rows that the copy engine moves here as one block

    def units_for(self, side: int) -> int:
        return min(-(-side // self.longest_side), self.most_units)

    def elements(self, sides: Iterable[int]) -> int:
        """How much of a tile one of these holds."""
        long = [side for side in sides if side != 1]
        if len(long) == 1 and (units := self.units_for(long[0])) > 1:
            return -(-long[0] // units)
        multiple = self.side_multiple if len(long) <= 2 else 1
        return math.prod(long if multiple == 1 else [-(-side // multiple) * multiple for side in long])


class Role(enum.Enum):
    """What an axis is to the engines. One axis can have several roles in a kernel."""

    ROWS = "rows"  # of a two-dimensional tile, and so of a matrix product
    COLUMNS = "columns"
    DEPTH = "depth"  # what a matrix product sums over
    LANES = "lanes"  # the one long side of a tile that only the vector engine sees
    SUBLANES = "sublanes"  # a second side of such a tile, on a machine with a rule for one
    BATCH = "batch"  # any other axis


@dataclass(frozen=True)
class TileRule:
    """The tile sizes that the machine runs well."""

    multiple: int = 1
    most: int = LARGEST_SIZE
    whole_multiple: int = 1  # takes the place of `multiple` for a tile that covers its axis
    best_multiple: int = 1  # a tile that is a multiple of this too may be faster, though it leaves more over
    reduced_whole: int = 0  # an axis that is reduced may be one tile up to this size, whatever the rest says


@dataclass(frozen=True)
class Limits:
    """What a generated kernel can hold, on tiles of at most two sides. Any other kernel falls back."""

    product_types: tuple[DType, ...]  # that the matrix engine multiplies
    combiners: tuple[str, ...]  # that can reduce a tile
    shares_rows: bool = False  # whether two-sided tiles must have a side in common, and a right operand may lack it
    merges_lanes: bool = False  # whether any can reduce or scan a one-sided tile, or each row of a two-sided one
    atomic_types: tuple[DType, ...] = ()  # that the memory can combine updates in; with none, no kernel may scatter
    reorders_floats: bool = True  # whether it may then add or multiply floats in the order in which they arrive
    gathers: bool = True
    most_scalars: int = LARGEST_SIZE  # without gathers, the size of an array that is read one element at a time
    lacking_types: tuple[DType, ...] = ()
    has_float_remainders: bool = True
    has_library: bool = False  # whether a lone product can be handed to a library instead
    unstaged_types: tuple[DType, ...] = ()  # that only threads load and store, decoding them as they go

    def multiplies(self, dot: Dot) -> bool:
        return set(dot.formats) <= set(self.product_types)


@dataclass(frozen=True)
class Ordering:
    """For a machine that deals a grid out to its units."""

    cache_bytes: int  # that the units share
    swizzle: int  # the height of a band of tiles whose operands stay in that cache
    most_coarsening: int
    pipelined_row_bytes: int  # the room for each row of all the tiles that a pipelined loop holds at once
    has_free_engines: bool = True  # as on a Hopper: a tile is copied or multiplied while its worker goes on


@dataclass(frozen=True)
class Peaks:
    """What no kernel exceeds, on any machine of the kind. A cache may still hold its arrays from the last call."""

    dram_bytes_per_second: float
    matrix_flops_per_second: float
    vector_flops_per_second: float
    cache_bytes: int = 0


@dataclass(frozen=True)
class Target:
    """All that the passes know of a machine."""

    name: str
    local: Space  # where computed tiles live
    staging: Space  # where the copy engine puts and fetches the tiles of a kernel that uses the matrix engine
    workers: Mapping[Engine, str]  # who drives each engine; stages of different workers can overlap
    parallel_units: int
    dram_bytes_per_second: float
    matrix_flops_per_second: float
    vector_flops_per_second: float
    launch_seconds: float
    trip_seconds: float  # the fixed cost of one iteration of a controller
    burst_bytes: int  # the least that one off-chip access moves
    widest_tile: int  # how much of one axis `fuse` may expect a tile to cover
    tile_rules: Mapping[Role, TileRule] = field(default_factory=dict)
    cache_bytes_per_second: float | None = None  # for a tile that other units load at about the same time
    link_bytes_per_second: float | None = None  # where the links are an engine, and so a collective is a stage
    run_bytes: int = 0  # what starting each contiguous run of a tile costs, as so many more bytes
    loads_ahead: bool = False  # whether a unit's copy engine can load for the grid's next iteration during this one
    spare_slots: int = 0  # that a loop's loads get beyond what overlap takes, room allowing, to hide their latency
    limits: Limits | None = None  # where only some kernels can be generated
    ordering: Ordering | None = None
    timings: Timings | None = None
    peaks: Peaks | None = None  # where the rates above are typical, and not the greatest

    # Where a launch can hold several nests side by side, each on units of its own.
    horizontal_fusion_bytes: int = 0  # how much nests that need nothing from each other may move between them
    chains_nests: bool = False  # whether they may pass values on the chip, and loop, each loading while others compute
    chip: Chip | None = None  # the units that they then share out

    # Where a kernel is laid out in space.
    has_stage_workers: bool = False  # whether every stage has units, and so a worker, of its own
    streams_tiles: bool = False  # whether a tile passes through a stage just once
    most_operations: int | None = None  # that one kernel can hold
    most_streams: int | None = None  # likewise for loads and stores

    @property
    def spaces(self) -> dict[str, Space]:
        return {space.name: space for space in (self.local, self.staging)}

    @property
    def joins_nests(self) -> bool:
        return self.chains_nests or self.horizontal_fusion_bytes > 0

    @property
    def has_free_engines(self) -> bool:
        return self.ordering is None or self.ordering.has_free_engines

    def speed_up(self, dot: Dot) -> int:
        """Over its rate for 16 bits, of a matrix engine that takes the operands as they are."""
        return 2 if dot.is_eight_bit and self.limits and self.limits.multiplies(dot) else 1

    def rule(self, role: Role) -> TileRule:
        return self.tile_rules.get(role, TileRule())
