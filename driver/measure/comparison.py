"""`compare`: one program unfused, fused, and fused with metapipelining, on the same inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...backends import get_backend
from ...backends.protocol import Bar, Request
from ...ir.errors import Error, located
from ...ir.options import Options
from ...ir.program import Program
from ..arguments import routing
from ..arguments.arrays import Array
from ..arguments.binding import bind, elaborate
from ..arguments.inputs import complete_inputs
from ..arguments.settings import read_integer, read_mapping, read_settings, read_switch
from ..compilation import Compilation, compile_program, is_ahead, may_loop_kernels
from ..loading import Loaded, require_loaded
from ..output.display import format_comparison, variant_name
from .agreement import reference_outputs
from .profiling import checked, make_report, needed_inputs
from .report import Report


class Comparison(tuple[Report, ...]):
    """The reports of `compare`, one for each row. It prints as their table."""

    def __repr__(self) -> str:
        return format_comparison(self)

    def _repr_html_(self) -> str:
        from ..pages.notebook import comparison_html  # only a notebook needs it

        return comparison_html(self)


@dataclasses.dataclass(frozen=True)
class Row:
    """One variant on one back end. Only a simulation of a fused variant is traced, if a trace is asked for at all."""

    report: Report
    compilation: Compilation | None  # None if it does not fit the chip
    timeline: Sequence[Bar] = ()
    trace_notes: Sequence[str] = ()  # what the timeline leaves out
    cause: Error | None = None  # why it did not run


def compare(
    program: Loaded | Callable[..., Any],
    backend: str | None = None,
    *,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    seed: int = 0,
    timing_only: bool = False,
    baseline: bool = False,
    **options: Any,
) -> Comparison:
    """Runs a program with fusion and metapipelining switched on in turn, and checks each result against `numpy`.

    It takes the options of `jit`, and without a `backend` uses `xla` and then `rdu`. Samples, or else values drawn
    from `seed`, stand in for missing `inputs`. With `timing_only`, cycles are counted on `rdu` and no results are
    computed. A row that cannot run has no `seconds`, and a remark that says why; if none can, that is an error.
    With `baseline`, one more row runs the same formula as plain `jax.numpy` under `jax.jit`.
    A function is traced for `inputs`, which are then its arguments, by name or in a tuple.
    """
    if callable(program):
        from ..traced_function import TracedFunction  # only a function needs these
        from ..tracing import trace

        if inputs is None:
            raise Error("a function has no shapes of its own", repair="give it arguments, as in inputs=(x, y)")
        given = (inputs, {}) if isinstance(inputs, tuple | list) else ((), read_mapping("inputs", inputs))
        function = program.__wrapped__ if isinstance(program, TracedFunction) else program
        program, inputs = trace(function, *given[0], **given[1]), None
    require_loaded(program)
    request = Request(timing_only=read_switch("timing_only", timing_only))
    inputs, seed = read_mapping("inputs", inputs), read_integer("seed", seed, least=0)
    rows = run_comparison(
        program, {"backend": backend, **options}, inputs, seed, request, read_switch("baseline", baseline)
    )
    return Comparison(row.report for row in rows)


def run_comparison(
    loaded: Loaded,
    options: Mapping[str, Any],
    inputs: Mapping[str, Any],
    seed: int,
    request: Request,
    baseline: bool = False,
) -> list[Row]:
    settings = read_settings(loaded, options)
    is_named = options.get("backend") is not None
    backends = (settings.backend,) if is_named else routing.backends_to_compare(loaded, request.timing_only)
    if len(backends) == 1:  # with both, every option has a back end to go to
        routing.require_suitable(backends[0], loaded, settings.options)
        routing.require_capable(backends[0], dataclasses.replace(request, trace=False))
    arguments = bind(loaded, (), inputs)
    program = elaborate(loaded, settings, arguments)
    # Every row is compiled before any runs, so that a wrong option is refused at once.
    compiled = list[Compilation | Row]()
    for backend in backends:
        for variant in _variants(program, backend, routing.options_for(backend, settings.options)):
            before = next((each for each in compiled[-1:] if isinstance(each, Compilation)), None)
            compiled.append(_compile_row(program, backend, variant, before))
    plain = _baseline(program, request) if baseline else None
    needed = {name for row in compiled if isinstance(row, Compilation) for name in needed_inputs(row, request)}
    arrays = complete_inputs(loaded, program, arguments, needed, keep_jax=False, seed=seed)

    def run(row: Compilation) -> Row:
        is_traced = request.trace and get_backend(row.backend).simulates and row.options.fuse == settings.options.fuse
        return _run_row(row, arrays, dataclasses.replace(request, trace=is_traced))

    rows = [run(row) if isinstance(row, Compilation) else row for row in compiled]
    if plain:
        place = sum(row.report.backend == plain.backend for row in rows) or len(rows)
        rows.insert(place, _as_baseline(_run_row(plain, arrays, Request())))
    reports = _reports(rows) if request.timing_only else _with_errors(_reports(rows), program, arrays)
    return [dataclasses.replace(row, report=report) for row, report in zip(rows, reports, strict=True)]


def _baseline(program: Program, request: Request) -> Compilation:
    """Given a graph, and no schedule, `xla` leaves everything to XLA."""
    if request.timing_only:
        raise Error("timing_only runs nothing on a device, so there is no baseline", repair="drop one of them")
    if program.kernels:
        raise Error(
            "a schedule has no formula to give to jax.jit", program.span, "compare the program that it came from"
        )
    return Compilation("xla", Options(), {program.after: program}, seconds=0.0)


def _as_baseline(row: Row) -> Row:
    """What XLA fuses is not known here, so nothing is counted."""
    unknown: dict[str, Any] = dict.fromkeys(("kernel_calls", "dram_bytes", "flops", "temporary_bytes"))
    return Row(dataclasses.replace(row.report, baseline=True, **unknown), None, cause=row.cause)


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


def _compile_row(program: Program, backend: str, options: Options, like: Compilation | None) -> Compilation | Row:
    try:
        return compile_program(program, backend, options, like)
    except Error as cause:
        if not get_backend(backend).simulates:
            raise
        # That a variant does not fit the chip is itself a result.
        fuse = options.fuse if is_ahead("fuse", program) else None
        pipeline = options.pipeline if is_ahead("metapipeline", program) else None
        looped = options.loop_kernels if may_loop_kernels(program, backend, options) else None
        return Row(Report(backend, device=None, fuse=fuse, pipeline=pipeline, loop_kernels=looped), None, cause=cause)


def _run_row(compilation: Compilation, arrays: Sequence[Array | None], request: Request) -> Row:
    try:
        measured = compilation.executable.measure(arrays, request)
    except Error as cause:  # that the unfused program does not fit in memory is a result too
        return Row(make_report(compilation, None), compilation, cause=cause)
    report = make_report(compilation, dataclasses.replace(measured, timeline_notes=()))  # the page shows them in place
    return Row(report, compilation, measured.timeline, measured.timeline_notes)


def _reports(rows: Sequence[Row]) -> list[Report]:
    causes = [row.cause for row in rows if row.cause]
    if len(causes) == len(rows):
        raise causes[-1]
    return [
        _remarked(row.report, f"'{variant_name(row.report)}' did not run on {row.report.backend}", row.cause)
        if row.cause
        else row.report
        for row in rows
    ]


def _with_errors(reports: Sequence[Report], program: Program, arrays: Sequence[Array]) -> list[Report]:
    try:
        reference = reference_outputs(program, arrays)
    except Error as cause:
        return [_remarked(report, "the results are not checked", cause) for report in reports]
    return [checked(report, reference) for report in reports]


def _remarked(report: Report, consequence: str, cause: Error) -> Report:
    remark = located(f"{consequence}: {cause.message}", cause.span)
    return dataclasses.replace(report, remarks=[*report.remarks, remark])
