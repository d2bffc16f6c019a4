"""`compare`: one program unfused, fused, and fused with metapipelining, on the same inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends import get_backend
from ..backends.protocol import Request
from ..ir.errors import Error, Remark
from ..ir.options import Options
from ..ir.program import Program
from . import routing
from .agreement import reference_outputs
from .arrays import Array
from .binding import bind, elaborate
from .compilation import Compilation, compile_program, is_ahead, may_loop_kernels
from .display import format_comparison, variant_name
from .inputs import complete_inputs
from .loading import Loaded, require_loaded
from .profiling import checked, make_report, needed_inputs
from .report import Report
from .settings import read_integer, read_mapping, read_settings, read_switch


class Comparison(tuple[Report, ...]):
    """The reports of `compare`, one for each row. It prints as their table."""

    def __repr__(self) -> str:
        return format_comparison(self)


@dataclasses.dataclass(frozen=True)
class _Refused:
    """A row that could not be compiled or run, with what is known of it."""

    report: Report
    cause: Error


def compare(
    program: Loaded,
    backend: str | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    timing_only: bool = False,
    **options: Any,
) -> Comparison:
    """Runs a program with fusion and metapipelining switched on in turn, and checks each result against `numpy`.

    It takes the options of `jit`, and without a `backend` uses `xla` and then `rdu`. Samples, or else values drawn
    from `seed`, stand in for missing `inputs`. With `timing_only`, cycles are counted on `rdu` and no results are
    computed. A row that cannot run has no `seconds`, and a remark that says why; if none can, that is an error.
    """
    require_loaded(program)
    request = Request(timing_only=read_switch("timing_only", timing_only))
    inputs, seed = read_mapping("inputs", inputs), read_integer("seed", seed, least=0)
    return run_comparison(program, {"backend": backend, **options}, inputs, seed, request)


def run_comparison(
    loaded: Loaded, options: Mapping[str, Any], inputs: Mapping[str, Any], seed: int, request: Request
) -> Comparison:
    settings = read_settings(loaded, options)
    is_named = options.get("backend") is not None
    backends = (settings.backend,) if is_named else routing.backends_to_compare(loaded, request.timing_only)
    if len(backends) == 1:  # with both, every option has a back end to go to
        routing.require_suitable(backends[0], loaded, settings.options)
        routing.require_capable(backends[0], request)
    arguments = bind(loaded, (), inputs)
    program = elaborate(loaded, settings, arguments)
    # Every row is compiled before any runs, so that a wrong option is refused at once.
    rows = [
        _compile_row(program, backend, variant)
        for backend in backends
        for variant in _variants(program, backend, routing.options_for(backend, settings.options))
    ]
    needed = {name for row in rows if isinstance(row, Compilation) for name in needed_inputs(row, request)}
    arrays = complete_inputs(loaded, program, arguments, needed, keep_jax=False, seed=seed)
    reports = _reports([_run_row(row, arrays, request) if isinstance(row, Compilation) else row for row in rows])
    return Comparison(reports if request.timing_only else _with_errors(reports, program, arrays))


def _variants(program: Program, backend: str, asked: Options) -> list[Options]:
    """The options of each row: each pass that is still to run, and was not switched off, is added in its turn."""
    variants = [asked]
    if get_backend(backend).target(asked) is not None:
        if asked.loop_kernels and may_loop_kernels(program, backend, asked):
            variants.insert(0, dataclasses.replace(asked, loop_kernels=False))
        if asked.pipeline and is_ahead("metapipeline", program):
            variants.insert(0, dataclasses.replace(variants[0], pipeline=False, buffers=None))
        if asked.fuse and is_ahead("fuse", program):
            variants.insert(0, dataclasses.replace(variants[0], fuse=False))
    return variants


def _compile_row(program: Program, backend: str, options: Options) -> Compilation | _Refused:
    try:
        return compile_program(program, backend, options)
    except Error as cause:
        if not get_backend(backend).simulates:
            raise
        # That a variant does not fit the chip is itself a result.
        fuse = options.fuse if is_ahead("fuse", program) else None
        pipeline = options.pipeline if is_ahead("metapipeline", program) else None
        looped = options.loop_kernels if may_loop_kernels(program, backend, options) else None
        return _Refused(Report(backend, device=None, fuse=fuse, pipeline=pipeline, loop_kernels=looped), cause)


def _run_row(row: Compilation, arrays: Sequence[Array | None], request: Request) -> Report | _Refused:
    try:
        return make_report(row, row.executable.measure(arrays, request))
    except Error as cause:  # that the unfused program does not fit in memory is a result too
        return _Refused(make_report(row, None), cause)


def _reports(rows: Sequence[Report | _Refused]) -> list[Report]:
    refused = [row for row in rows if isinstance(row, _Refused)]
    if len(refused) == len(rows):
        raise refused[-1].cause
    return [
        _remarked(row.report, f"'{variant_name(row.report)}' did not run on {row.report.backend}", row.cause)
        if isinstance(row, _Refused)
        else row
        for row in rows
    ]


def _with_errors(reports: Sequence[Report], program: Program, arrays: Sequence[Array]) -> list[Report]:
    try:
        reference = reference_outputs(program, arrays)
    except Error as cause:
        return [_remarked(report, "the results are not checked", cause) for report in reports]
    return [checked(report, reference) for report in reports]


def _remarked(report: Report, consequence: str, cause: Error) -> Report:
    remark = Remark(f"{consequence}: {cause.message}", cause.span)
    return dataclasses.replace(report, remarks=[*report.remarks, str(remark)])
