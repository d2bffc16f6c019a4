"""A chip, as the passes see it."""

from __future__ import annotations

from ...ir.chip import Chip
from ...ir.schedule import Engine
from ...ir.target import Role, Space, Target, TileRule

# Tiles fill no more than this of the PMUs by choice. Buffers are rounded up to whole PMUs, and feeding many PCUs at
# once takes many PMUs' ports, however little they hold.
_PLANNED_SHARE = 0.25
_FIRING_CYCLES = 200  # a rough figure for the latencies of one trip, which the real mapping replaces
_VECTORS_IN_A_ROW = 4  # at least, so that sums across the lanes and accesses to DRAM are not mostly overhead


def target_for(chip: Chip) -> Target:
    """Every chip's target has the same name, so a schedule made for one can be tried on another."""
    hertz, pcu = chip.clock_ghz * 1e9, chip.pcu
    pmus = Space(
        "pmu", chip.pmu.count * chip.pmu.capacity_bytes, planned_share=_PLANNED_SHARE, share_beside_given_tiles=0.5
    )
    full_vectors = TileRule(multiple=_VECTORS_IN_A_ROW * pcu.lanes)
    return Target(
        name="rdu",
        local=pmus,
        staging=pmus,
        workers=dict.fromkeys(Engine, "chip"),
        parallel_units=1,
        dram_bytes_per_second=chip.dram.peak_bytes_per_second,
        matrix_flops_per_second=2 * pcu.count * pcu.lanes * (pcu.stages if pcu.systolic else 1) * hertz,
        vector_flops_per_second=pcu.count * pcu.lanes * hertz,
        link_bytes_per_second=chip.link.gigabytes_per_second * 1e9,
        launch_seconds=chip.launch_cycles / hertz,
        trip_seconds=_FIRING_CYCLES / hertz,
        burst_bytes=4 * chip.dram.burst_bytes,  # shorter runs than this open rows faster than the banks allow
        run_bytes=chip.dram.burst_bytes // 2,  # each run opens a row, which the other banks do not wholly hide
        widest_tile=512,
        tile_rules=dict.fromkeys((Role.COLUMNS, Role.DEPTH, Role.LANES), full_vectors),
        chains_nests=True,
        chip=chip,
        has_stage_workers=True,
        streams_tiles=True,
        most_operations=pcu.count * pcu.stages // pcu.function_stages,
        most_streams=min(chip.dram.address_generators, chip.pmu.count) // 2,  # so that each can be two wide
    )
