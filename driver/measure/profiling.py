"""Runs a compiled program, and joins what the back end measured with what the cost model counts."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...backends import get_backend
from ...backends.protocol import Measurement, Request
from ...dsl import Parameter
from ...ir.analysis.counts import program_cost
from ...ir.errors import Error
from ...ir.mesh import devices_in
from ...ir.text.source import start_of
from ..arguments.arrays import Array
from ..arguments.inputs import complete_inputs
from ..compilation import Compilation, may_loop_kernels
from ..loading import Loaded, SavedProgram
from ..output.records import describe_collectives, describe_kernels, list_remarks
from .agreement import blame, reference_outputs, tolerance, worst_error
from .report import Report

_MOST_REPORTS = 20_000  # of progress, which comes every 16 firings: some ten seconds


def profile(
    loaded: Loaded,
    compilation: Compilation,
    arguments: Mapping[Parameter, Any],
    request: Request,
    *,
    seed: int,
    check: bool,
) -> tuple[Report, Measurement, str | None]:
    """The last is where the values first went wrong, if the check failed."""
    if check and request.timing_only:
        raise Error("timing_only computes no results, so there is nothing to check", repair="drop one of them")
    keep_jax = get_backend(compilation.backend).takes_jax_arrays
    needed = needed_inputs(compilation, request)
    arrays = complete_inputs(loaded, compilation.first, arguments, needed, keep_jax, seed)
    # The reference needs the most memory, so it goes first: if it is refused, no time has been lost.
    reference = reference_outputs(compilation.first, arrays) if check else None
    measurement = compilation.executable.measure(arrays, request)
    report, culprit = make_report(compilation, measurement), None
    if reference is not None:
        report = checked(report, reference)
        if report.error is not None and report.error > tolerance(compilation.first):
            culprit = blame(compilation, arrays, reference)
            report = dataclasses.replace(report, remarks=[*report.remarks, culprit])
    return report, measurement, culprit


def timed_on_samples(compilation: Compilation, trace: bool = False) -> tuple[Report, Measurement]:
    """Counts cycles for a user who did not ask for a run, and so gives up on a long one, or on an endless `while`."""
    reports = itertools.count()

    def give_up_in_time(kernel: str, done: float) -> None:
        if next(reports) > _MOST_REPORTS:
            raise Error(f"kernel '{kernel}' takes too long to simulate here", repair="use `run` or `compare`")

    program = compilation.first
    loaded = SavedProgram(program, program.span or start_of(program.name))
    return profile(loaded, compilation, {}, Request(True, trace, give_up_in_time), seed=0, check=False)[:2]


def needed_inputs(compilation: Compilation, request: Request) -> set[str]:
    """The names of the inputs whose values the run will read."""
    executable = compilation.executable
    return {tensor.name for tensor in (executable.timing_inputs if request.timing_only else executable.program.inputs)}


def checked(report: Report, reference: Sequence[Array]) -> Report:
    """The report with its error, if it has results."""
    if report.outputs is None:
        return report
    return dataclasses.replace(report, error=worst_error(report.outputs, reference))


def make_report(compilation: Compilation, measurement: Measurement | None) -> Report:
    """The report of a run. With no measurement, it holds only what is known without running."""
    executable, options = compilation.executable, compilation.options
    cost = program_cost(executable.program, None if measurement is None else measurement.while_trips)
    measured = measurement or Measurement(outputs=None)
    return Report(
        backend=compilation.backend,
        device=executable.device,
        fuse=options.fuse if compilation.reached("fuse") else None,
        pipeline=options.pipeline if compilation.reached("metapipeline") else None,
        loop_kernels=options.loop_kernels
        if may_loop_kernels(compilation.first, compilation.backend, options)
        else None,
        remarks=list(dict.fromkeys([*list_remarks(executable), *measured.timeline_notes])),
        kernel_calls=cost.kernel_calls,
        device_launches=measured.device_launches,
        dram_bytes=cost.dram_bytes if measured.dram_bytes is None else measured.dram_bytes,
        flops=cost.flops if measured.flops is None else measured.flops,
        temporary_bytes=cost.temporary_bytes,
        seconds=measured.seconds,
        compile_seconds=compilation.seconds + (measured.compile_seconds or 0.0),
        cycles=measured.cycles,
        energy_joules=measured.energy_joules,
        kernels=describe_kernels(compilation, measured.kernels),
        devices=devices_in(executable.program.mesh),
        collectives=describe_collectives(executable.program, measurement),
        outputs=measured.outputs,
        transferred_bytes=measured.transferred_bytes,
        area_mm2=measured.area_mm2,
        energy_breakdown=dict(measured.energy_breakdown) if measured.energy_breakdown else None,
    )
