"""The constants of the cost model for a GPU."""

from __future__ import annotations

from dataclasses import dataclass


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
    dither_slowdown: float  # of those in a long sum, which wait for the old value; more for a run of neighbours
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
