"""The machines that `xla` schedules for. Rates are round figures: they only rank one choice against another."""

from __future__ import annotations

import dataclasses

from ...ir.schedule import Engine
from ...ir.target import Limits, Ordering, Peaks, Role, Space, Target, TileRule
from ...ir.timings import Timings
from ...ir.types import DType

_CACHE = Space("cache", 16 * 2**20, recycled=True)

CPU = Target(
    name="cpu",
    local=_CACHE,
    staging=_CACHE,
    workers={Engine.COPY: "loader", Engine.MATRIX: "compute", Engine.VECTOR: "compute"},
    parallel_units=1,  # XLA spreads the work on one tile over the cores
    dram_bytes_per_second=20e9,
    matrix_flops_per_second=150e9,
    vector_flops_per_second=10e9,
    launch_seconds=20e-6,
    trip_seconds=20e-6,
    burst_bytes=256,
    widest_tile=1024,
    peaks=Peaks(2e12, 200e12, 50e12, cache_bytes=2**30),  # of the largest servers
)

CODED = (DType.F8E8M0, DType.F4E2M1, DType.I4, DType.U4)  # a generated kernel sees their arrays as bytes
_LONGEST_LANES = 128 * 128  # a warpgroup has 128 threads
_CLUSTER = 8  # the most blocks that can reach each other's shared memory on every card

HOPPER = Target(
    name="hopper",
    local=Space(
        "registers",
        198 * 2**10,  # of 256 KiB; the rest is for addresses and temporaries
        recycled=True,
        overwrites_tiles=True,
        largest_planned_tile=128 * 256,  # three warpgroups have too few registers for the widest accumulator
        longest_side=_LONGEST_LANES,
        most_units=_CLUSTER,
    ),
    staging=Space(
        "shared",
        224 * 2**10,  # of 227 KiB; the rest is for barriers and reductions
        side_multiple=64,
        row_alignment_bytes=16,
    ),
    workers={Engine.COPY: "loader", Engine.MATRIX: "compute", Engine.VECTOR: "compute"},
    parallel_units=132,
    dram_bytes_per_second=4.3e12,
    matrix_flops_per_second=750e12,
    vector_flops_per_second=30e12,
    launch_seconds=4e-6,
    trip_seconds=100e-9,
    burst_bytes=64,
    widest_tile=256,
    tile_rules={
        Role.ROWS: TileRule(multiple=64, most=192, whole_multiple=64),  # 64 rows for each of three warpgroups
        Role.COLUMNS: TileRule(multiple=64, most=256),
        Role.DEPTH: TileRule(multiple=64, most=256),
        Role.LANES: TileRule(
            128, _LONGEST_LANES, whole_multiple=128, best_multiple=128 * 8, reduced_whole=_CLUSTER * _LONGEST_LANES
        ),
        Role.BATCH: TileRule(most=1),
    },
    cache_bytes_per_second=8e12,
    loads_ahead=True,
    spare_slots=2,
    limits=Limits(
        product_types=(DType.BF16, DType.F16, DType.F8E4M3, DType.F8E5M2, DType.I8),
        combiners=("add", "mul", "max", "min", "argmax", "argmin"),
        shares_rows=True,
        merges_lanes=True,
        atomic_types=(DType.F32, DType.I32, DType.BF16, DType.F16),
        has_library=True,
        unstaged_types=CODED,
    ),
    ordering=Ordering(
        cache_bytes=50 * 10**6,
        swizzle=8,
        most_coarsening=8,
        pipelined_row_bytes=2 * 4 * 200,  # a row has two threads, which can spare 200 of their 255 registers
    ),
    timings=Timings(
        start_seconds=1.6e-06,
        dispatch_seconds=6.4e-08,
        block_seconds=4.93e-07,
        trip_seconds=1.56e-07,
        load_seconds=2.57e-07,
        cached_load_seconds=2.18e-07,
        bulk_seconds=4.8e-07,
        unrolled_share=0.364,
        meeting_seconds=1.84e-07,
        handover_seconds=3.89e-07,
        across_rows_seconds=3.33e-07,
        cluster_seconds=1.75e-06,
        unit_bytes_per_second=6.63e10,
        bulk_bytes_per_second=8.51e10,
        ragged_row_bytes=48.4,
        near_bytes=3e05,
        thrashing=1.71,
        lookup_seconds=3.14e-10,
        missed_share=0.25,
        padding_bytes_per_second=3.87e12,
        request_seconds=1.51e-09,
        partial_sector_seconds=2.64e-11,
        atomic_sector_seconds=5.22e-12,
        atomic_seconds=2.48e-12,
        dither_slowdown=1.32,
        conflict_seconds=4.32e-09,
        matrix_flops_per_second=8.5e14,
        instructions_per_second=3.32e13,
        block_instructions=19.9,
        cached_instructions=2.65e03,
        lone_slowdown=1.25,
        chain_slowdown=3.16,
        slab_slowdown=1.67,
        shared_slowdown=1.26,
        crowded_slowdown=1.18,
        overlap=1.57,
        pipelined_overlap=1.9,
        third_overlap=1.38,
        loading_overlap=1.06,
        sharing=2.29,
        queueing=0.412,
        saturation=4.58,
        spill_slowdown=4.17,
        shuffle_instructions=30.2,
        row_shuffle_instructions=5.36,
        plain_instructions=2.53,
        scattered_instructions=3.68,
        unstaged_instructions=3.45,
        turned_instructions=5.5,
    ),
    peaks=Peaks(4.92e12, 1.07e15, 67e12, cache_bytes=64 * 2**20),  # a GH200's memory, and every unit at 1.98 GHz
    horizontal_fusion_bytes=2**28,  # beside more, the launch that is saved is too little to risk sharing the registers
)


# The same kernels with `mma` and `cp.async`, which keep threads busy. `cards.py` has each GPU's memory and rates.
assert HOPPER.ordering and HOPPER.limits
AMPERE = dataclasses.replace(
    HOPPER,
    name="ampere",
    local=dataclasses.replace(HOPPER.local, most_units=1),
    tile_rules={
        **HOPPER.tile_rules,
        Role.ROWS: TileRule(multiple=64, most=128, whole_multiple=64),
        Role.LANES: dataclasses.replace(HOPPER.rule(Role.LANES), reduced_whole=_LONGEST_LANES),
    },
    loads_ahead=False,
    spare_slots=1,
    limits=dataclasses.replace(HOPPER.limits, product_types=(DType.BF16, DType.F16, DType.I8)),
    ordering=dataclasses.replace(HOPPER.ordering, has_free_engines=False),
)

# A TPU v5e, whose one core has 128 MiB. Mosaic keeps a stage's intermediate values there too, so most is left to it.
_VMEM = Space("vmem", 96 * 2**20, planned_share=1 / 8)

TPU = Target(
    name="tpu",
    local=_VMEM,
    staging=_VMEM,
    workers={Engine.COPY: "loader", Engine.MATRIX: "compute", Engine.VECTOR: "compute"},
    parallel_units=1,
    dram_bytes_per_second=819e9,
    matrix_flops_per_second=197e12,
    vector_flops_per_second=6e12,  # this and the two times are estimates; the two rates above are Google's
    launch_seconds=5e-6,
    trip_seconds=0.4e-6,
    burst_bytes=512,
    widest_tile=1024,
    tile_rules={
        # Any side of a product may be the last axis of some array, and copies cut that at multiples of 128.
        Role.ROWS: TileRule(multiple=128, most=512),
        Role.COLUMNS: TileRule(multiple=128, most=1024),
        Role.DEPTH: TileRule(multiple=128, most=1024),
        Role.LANES: TileRule(multiple=128, most=16384),
        Role.SUBLANES: TileRule(multiple=16, most=256),  # a register holds 8 rows of f32, or 16 of bf16
        Role.BATCH: TileRule(most=1),
    },
    loads_ahead=True,
    limits=Limits(
        product_types=(DType.BF16, DType.F32),
        combiners=("add", "max", "min"),
        gathers=False,
        most_scalars=2**15,  # an eighth of its scalar memory
        lacking_types=(DType.F16,),
        has_float_remainders=False,
    ),
)

OLDER_GPU = dataclasses.replace(CPU, name="older_gpu")
GPUS = (HOPPER.name, AMPERE.name)  # that kernels are generated for
TARGETS = {target.name: target for target in (CPU, HOPPER, AMPERE, OLDER_GPU, TPU)}
