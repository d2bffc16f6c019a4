"""The target for a TPU: the memory and the rates of its generation, from the table that Pallas keeps."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ...ir.target import Target
from .targets import TPU

# Where a device's kind is not "TPU" and then Pallas' name for the generation.
_GENERATIONS = {"TPU v4 lite": "v4i", "TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e"}
_LEAST_VMEM_BYTES = 16 * 2**20  # of any generation
_SCALAR_BYTES = 4


def tpu_target(device: Any) -> Target:
    """A kind that Pallas does not know gets a v5e's rates, and buffers that would fit any TPU."""
    return _target_for(str(device.device_kind), is_one_core=getattr(device, "num_cores", None) == 1)


@functools.cache
def _target_for(kind: str, is_one_core: bool) -> Target:
    from jax.experimental.pallas import tpu as pltpu  # Pallas is slow to import

    try:
        chip = pltpu.ChipVersion(_GENERATIONS.get(kind, kind.removeprefix("TPU").strip()))
    except ValueError:
        return _with_vmem(_LEAST_VMEM_BYTES)
    # On a v4 or a v5p, both cores are usually one device. They share a parallel grid, and each has its own VMEM.
    cores = 2 if chip.supports_megacore and not is_one_core else 1
    core = pltpu.get_tpu_info_for_chip(chip, cores)
    assert TPU.limits
    return dataclasses.replace(
        _with_vmem(core.vmem_capacity_bytes),
        parallel_units=cores,
        dram_bytes_per_second=float(cores * core.mem_bw_bytes_per_second),
        matrix_flops_per_second=float(cores * core.bf16_ops_per_second),
        vector_flops_per_second=cores * TPU.vector_flops_per_second,  # the table has none
        limits=dataclasses.replace(TPU.limits, most_scalars=core.smem_capacity_bytes // 8 // _SCALAR_BYTES),
    )


def _with_vmem(core_bytes: int) -> Target:
    """A quarter is kept from the schedule, for the values inside a stage."""
    vmem = dataclasses.replace(TPU.local, capacity_bytes=core_bytes * 3 // 4)
    return dataclasses.replace(TPU, local=vmem, staging=vmem)
