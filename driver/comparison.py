"""`compare`: one program unfused, fused, and fused with metapipelining, on the same inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends import get_backend
from ..ir.errors import Error, Remark
from ..ir.options import Options
from ..ir.program import Program
from .agreement import reference_outputs
from .arrays import Array
from .binding import bind, elaborate
from .compilation import Compilation, compile_program, is_ahead
from .display import format_comparison, variant_name
from .inputs import complete_inputs
from .loading import Loaded, require_loaded
from .profiling import checked, make_report
from .report import Report
from .settings import read_integer, read_mapping, read_settings

_DEFAULT_BACKENDS = ("xla",)  # the built-in ones that execute a schedule


class Comparison(tuple[Report, ...]):
    """The reports of `compare`, one for each row. It prints as their table."""

    def __repr__(self) -> str:
        return format_comparison(self)


def compare(
    program: Loaded,
    backend: str | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """Runs a program with fusion and metapipelining switched on in turn, and checks each result against `numpy`.

    It takes the options of `jit`. Samples, or else values drawn from `seed`, stand in for missing `inputs`. A row
    that cannot run has no `outputs`, and a remark that says why; if none can, that is an error.
    """
    require_loaded(program)
    backends = _DEFAULT_BACKENDS if backend is None else (backend,)
    settings = read_settings({"backend": backends[0], **options})
    seed = read_integer("seed", seed, least=0)
    arguments = bind(program, (), read_mapping("inputs", inputs))
    graph = elaborate(program, settings, arguments)
    # Every row is compiled before any runs, so that a wrong option is refused at once.
    rows = [
        compile_program(graph, name, each) for name in backends for each in _variants(graph, name, settings.options)
    ]
    arrays = complete_inputs(program, graph, arguments, keep_jax=False, seed=seed)
    return Comparison(_with_errors(_run_rows(rows, arrays), graph, arrays))


def _variants(program: Program, backend: str, asked: Options) -> list[Options]:
    """The options of each row: each pass that is still to run, and was not switched off, is added in its turn."""
    variants = [asked]
    if get_backend(backend).target(asked) is not None:
        if asked.pipeline and is_ahead("metapipeline", program):
            variants.insert(0, dataclasses.replace(variants[0], pipeline=False, buffers=None))
        if asked.fuse and is_ahead("fuse", program):
            variants.insert(0, dataclasses.replace(variants[0], fuse=False))
    return variants


def _run_rows(rows: Sequence[Compilation], arrays: Sequence[Array]) -> list[Report]:
    reports, refusals = [], []
    for row in rows:
        try:
            reports.append(make_report(row, row.executable.measure(arrays)))
        except Error as refusal:  # that the unfused program does not fit in memory is itself a result
            refusals.append(refusal)
            report = make_report(row, None)
            reports.append(_remarked(report, f"'{variant_name(report)}' did not run on {row.backend}", refusal))
    if len(refusals) == len(rows):
        raise refusals[-1]
    return reports


def _with_errors(reports: Sequence[Report], program: Program, arrays: Sequence[Array]) -> list[Report]:
    try:
        reference = reference_outputs(program, arrays)
    except Error as refusal:
        return [_remarked(report, "the results are not checked", refusal) for report in reports]
    return [checked(report, reference) if report.outputs else report for report in reports]


def _remarked(report: Report, consequence: str, cause: Error) -> Report:
    remark = Remark(f"{consequence}: {cause.message}", cause.span)
    return dataclasses.replace(report, remarks=[*report.remarks, str(remark)])
