"""Runs a compiled program, and joins what the back end measured with what the cost model counts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends import get_backend
from ..backends.protocol import Measurement
from ..dsl import Parameter
from ..ir.cost import program_cost
from .agreement import reference_outputs, worst_error
from .arrays import Array
from .compilation import Compilation
from .inputs import complete_inputs
from .loading import Loaded
from .report import Report, describe_kernels, list_remarks


def profile(
    loaded: Loaded, compilation: Compilation, arguments: Mapping[Parameter, Any], *, seed: int, check: bool
) -> Report:
    keep_jax = get_backend(compilation.backend).takes_jax_arrays
    arrays = complete_inputs(loaded, compilation.first, arguments, keep_jax, seed)
    # The reference needs the most memory, so it goes first: if it is refused, no time has been lost.
    reference = reference_outputs(compilation.first, arrays) if check else None
    report = make_report(compilation, compilation.executable.measure(arrays))
    return report if reference is None else checked(report, reference)


def checked(report: Report, reference: Sequence[Array]) -> Report:
    return dataclasses.replace(report, error=worst_error(report.outputs, reference))


def make_report(compilation: Compilation, measurement: Measurement | None) -> Report:
    """The report of a run. With no measurement, it holds only what is known without running."""
    executable, options = compilation.executable, compilation.options
    cost = program_cost(executable.program, None if measurement is None else measurement.while_trips)
    measured = measurement or Measurement(outputs=())
    return Report(
        backend=compilation.backend,
        device=executable.device,
        fuse=options.fuse if compilation.reached("fuse") else None,
        pipeline=options.pipeline if compilation.reached("metapipeline") else None,
        remarks=list_remarks(executable),
        kernel_calls=cost.kernel_calls,
        device_launches=measured.device_launches,
        dram_bytes=cost.dram_bytes,
        flops=cost.flops,
        temporary_bytes=cost.temporary_bytes,
        seconds=measured.seconds,
        compile_seconds=compilation.seconds + (measured.compile_seconds or 0.0),
        cycles=measured.cycles,
        energy_joules=measured.energy_joules,
        error=None,
        kernels=describe_kernels(executable),
        outputs=measured.outputs,
    )
