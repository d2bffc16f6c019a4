"""All that the passes know of a machine. It is plain data: no pass calls a back end."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .chip import Chip
from .schedule import Engine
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
    merges_lanes: bool = False  # whether any other can reduce a one-sided tile, or each row of a two-sided one
    atomic_types: tuple[DType, ...] = ()  # that the memory can combine updates in; with none, no kernel may scatter
    reorders_floats: bool = True  # whether it may then add or multiply floats in the order in which they arrive
    gathers: bool = True
    most_scalars: int = LARGEST_SIZE  # without gathers, the size of an array that is read one element at a time
    lacking_types: tuple[DType, ...] = ()
    has_float_remainders: bool = True
    has_library: bool = False  # whether a lone product can be handed to a library instead


@dataclass(frozen=True)
class Ordering:
    """For a machine that deals a grid out to its units, and whose matrix engine runs beside its worker."""

    cache_bytes: int  # that the units share
    swizzle: int  # the height of a band of tiles whose operands stay in that cache
    most_coarsening: int
    pipelined_row_bytes: int  # the room for each row of all the tiles that a pipelined loop holds at once


@dataclass(frozen=True)
class Peaks:
    """What no kernel exceeds, on any machine of the kind. A cache may still hold its arrays from the last call."""

    dram_bytes_per_second: float
    matrix_flops_per_second: float
    vector_flops_per_second: float
    cache_bytes: int = 0


@dataclass(frozen=True)
class Timings:
    """Of a GPU, whose units each hold several thread blocks. `benchmarks/calibrate.py` fits all of these."""

    start_seconds: float  # the least that a kernel takes
    dispatch_seconds: float  # between the starts of two blocks on a unit
    block_seconds: float  # to start a block, or a persistent block's next tile
    trip_seconds: float  # for the waits of a trip that takes a loader's tiles through a vector stage
    load_seconds: float  # from asking for a tile until it arrives
    cached_load_seconds: float  # likewise from an array that fits in the cache
    bulk_seconds: float  # likewise through the copy engine
    unrolled_share: float  # of such a wait for its threads' loads, in a loop that has no barrier
    meeting_seconds: float  # for a block's warps to reduce a tile together
    handover_seconds: float  # likewise to hand an operand over
    across_rows_seconds: float  # likewise to reduce 64 columns of a two-sided tile
    cluster_seconds: float  # likewise for a cluster's blocks
    unit_bytes_per_second: float  # that one unit's threads can load and store
    bulk_bytes_per_second: float  # likewise its copy engine
    ragged_row_bytes: float  # what that moves besides, for a row of a tile that is not whole lines
    near_bytes: float  # that the unit's own cache keeps of its threads' loads
    thrashing: float  # the power by which its hits fall off beyond that
    lookup_seconds: float  # there, for each line that a warp's load touches
    missed_share: float  # of what threads load from an array that fits in the cache: what the unit's own cache lacks
    padding_bytes_per_second: float  # that the copy engine fills with zeros, on all units together
    request_seconds: float  # for each line of the cache that a warp's store touches
    partial_sector_seconds: float  # for the cache to merge a store that fills little of a sector
    atomic_sector_seconds: float  # likewise to combine the updates of one sector
    atomic_seconds: float  # and for each instruction's worth of them
    dither_slowdown: float  # of those in a long sum, which wait for the old value
    conflict_seconds: float  # between two such updates of one line
    matrix_flops_per_second: float
    instructions_per_second: float  # each for one element
    block_instructions: float  # of each thread, to find its tiles
    cached_instructions: float  # a block whose code is longer waits for it to be fetched
    lone_slowdown: float  # of a warpgroup's instructions, when no other fills their gaps
    chain_slowdown: float  # what it adds to that if a thread has just one element, and so waits for each result
    slab_slowdown: float  # of a product with a side that the staging memory holds in narrow slabs
    shared_slowdown: float  # of instructions, beside the tensor cores
    crowded_slowdown: float  # of the engines, when several blocks take turns on them
    overlap: float  # of the tensor cores with vector work: their times add up as in a norm of this order
    pipelined_overlap: float  # likewise in a loop that has two products in turn
    third_overlap: float  # the factor by which a third warpgroup raises either order, in a loop with vector work
    loading_overlap: float  # likewise the order for a block's work and the loads that it makes itself
    sharing: float  # likewise for a unit's arithmetic, loads and stores, when it holds several blocks
    queueing: float  # likewise the order for a unit's engines and a block's path, for each block that the unit holds
    saturation: float  # likewise the order for the units' work and the DRAM's
    spill_slowdown: float  # of the engines, for each share of the registers that is lacking
    shuffle_instructions: float  # of each thread, to reduce a one-sided tile with the others
    row_shuffle_instructions: float  # likewise a row of a two-sided one
    plain_instructions: float  # for a load or a store of a slice
    scattered_instructions: float  # for one at an address of its own
    unstaged_instructions: float  # what an element of a two-sided tile takes besides, if threads load it
    turned_instructions: float  # and what more, if the tile's rows are the array's columns


@dataclass(frozen=True)
class Target:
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

    def rule(self, role: Role) -> TileRule:
        return self.tile_rules.get(role, TileRule())
