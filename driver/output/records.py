"""What a run reports. The fields are the same in Python and in JSON, and one that does not apply is None."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ...backends.protocol import Activity, Executable, KernelRun, Measurement
from ...ir.analysis.counts import collectives_of, kernel_cost, tiles_of
from ...ir.program import Launch, Loop, Program, all_steps
from ...passes.cost import predicted_seconds
from ...passes.cost.roofline import floor_of
from ..compilation import Compilation


class _Record(Mapping[str, Any]):
    """A dataclass whose fields can be read as attributes, or by key as in the JSON."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True, eq=False)
class StageReport(_Record):
    """A stage, or a controller and its children. Counts are of all calls, on average over the kernel's copies."""

    name: str
    kind: str
    firings: int
    busy_cycles: int
    starved_cycles: int  # waiting for a producer
    blocked_cycles: int  # waiting for a consumer
    units: dict[str, int]  # of one copy
    children: list[StageReport]
    idle_cycles: int = 0  # the rest of the kernel's cycles
    copy_cycles: list[int] = field(default_factory=list)  # of a nest's top controller, the busy cycles of each copy


@dataclass(frozen=True, eq=False)
class KernelReport(_Record):
    """One kernel. Bytes, FLOPs and cycles are those of one call. Only a simulation fills `cycles` to `stages`,
    and those from `short_of` on.

    A `while` inside the kernel counts for one trip in the bytes and the FLOPs.
    """

    name: str
    lines: list[int]
    emitter: str | None
    tiles: dict[str, int]
    dram_bytes: int
    flops: int
    cycles: int | None = None
    calls: int | None = None
    units: dict[str, int] | None = None  # of all copies
    copies: int | None = None
    bottleneck: str | None = None
    dram_utilisation: float | None = None
    row_hit_rate: float | None = None
    stages: StageReport | None = None  # the root of the controller tree
    predicted_seconds: float | None = None  # by the cost model
    bound_seconds: float | None = None  # no call is faster
    grid: int | None = None  # the thread blocks of a generated GPU kernel
    short_of: str | None = None  # what the bottleneck would need more of
    breakdown: dict[str, int] | None = None  # the cycles, by cause
    transferred_bytes: int | None = None  # in whole bursts


@dataclass(frozen=True, eq=False)
class CollectiveReport(_Record):
    """One collective. Only a simulation fills `cycles` and `hidden`."""

    name: str  # of its result
    kind: str
    line: int | None
    devices: int
    calls: int | None  # None under a `while` that has not run
    link_bytes: int  # that each device sends in one call
    cycles: int | None = None  # of one call
    hidden: float | None = None  # the share of those in which the device was also at other work


@dataclass(frozen=True, eq=False)
class Figures:
    """The fields of a report."""

    backend: str
    device: str | None  # None for a row of a comparison that could not be compiled
    fuse: bool | None  # None where the pass did not come up: on `numpy`, or in saved IR that is past it
    pipeline: bool | None
    loop_kernels: bool | None = None  # None where no loop could have become one kernel call
    remarks: list[str] = field(default_factory=list)
    kernel_calls: int | None = None
    device_launches: int | None = None
    dram_bytes: int | None = None
    flops: int | None = None
    temporary_bytes: int | None = None
    seconds: float | None = None  # None for a row of a comparison that did not run
    compile_seconds: float | None = None
    cycles: int | None = None
    energy_joules: float | None = None
    error: float | None = None  # None: not checked. Infinite: infinities or NaN are not where the reference has them
    kernels: list[KernelReport] = field(default_factory=list)
    devices: int = 1  # the other figures are those of one of them, the busiest
    collectives: list[CollectiveReport] = field(default_factory=list)
    baseline: bool = False  # whether this is the row for `jax.jit`
    outputs: tuple[Any, ...] | None = field(default=None, repr=False)  # None if it was only timed, or did not run
    transferred_bytes: int | None = None  # in whole bursts
    area_mm2: float | None = None  # of one chip
    energy_breakdown: dict[str, float] | None = None  # joules, by cause

    def to_dict(self) -> dict[str, Any]:
        """Every field but `outputs`, ready for `json.dumps`."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "outputs"}
        return values | {
            "remarks": list(self.remarks),
            "kernels": [asdict(kernel) for kernel in self.kernels],
            "collectives": [asdict(collective) for collective in self.collectives],
            # JSON has no infinity, and null would read as "not checked".
            "error": None if self.error is None else min(self.error, sys.float_info.max),
        }


def list_remarks(executable: Executable) -> list[str]:
    return list(dict.fromkeys(str(remark) for remark in executable.program.remarks))


def describe_kernels(compilation: Compilation, runs: Mapping[str, KernelRun]) -> list[KernelReport]:
    executable, target = compilation.executable, compilation.target_as_run
    program, emitters, grids = executable.program, executable.emitters, getattr(executable, "grids", {})
    reports = []
    for kernel in program.launches:
        cost = kernel_cost(kernel)
        lines, emitter = _lines_of(kernel, program), emitters.get(kernel.name)
        report = KernelReport(kernel.name, lines, emitter, tiles_of(kernel), cost.dram_bytes, cost.flops)
        if target:
            times = predicted_seconds(kernel, target, falls_back=emitter == "lax"), floor_of(kernel, target).seconds
            report = replace(report, predicted_seconds=times[0], bound_seconds=times[1], grid=grids.get(kernel.name))
        reports.append(_with_run(report, runs[kernel.name]) if kernel.name in runs else report)
    return reports


def describe_collectives(program: Program, measurement: Measurement | None) -> list[CollectiveReport]:
    has_while = any(isinstance(step, Loop) and not step.over for step in all_steps(program.body))
    reports = []
    for each, calls in collectives_of(program, measurement.while_trips if measurement else None):
        name, line = each.tensor.name, each.span.line if each.span else None
        known = calls if measurement or not has_while else None
        report = CollectiveReport(name, str(each.kind), line, each.side.devices, known, each.link_bytes)
        if measurement and calls and (run := measurement.collectives.get(name)):
            report = replace(report, cycles=run.cycles // calls, hidden=run.hidden_cycles / max(run.cycles, 1))
        reports.append(report)
    return reports


def _with_run(report: KernelReport, run: KernelRun) -> KernelReport:
    return replace(
        report,
        cycles=run.cycles // run.calls if run.calls else None,  # a `while` may make no trip
        calls=run.calls,
        units=dict(run.units),
        copies=run.copies,
        bottleneck=run.bottleneck,
        dram_utilisation=run.dram_utilisation,
        row_hit_rate=run.row_hit_rate,
        stages=_describe_stage(run.tree),
        short_of=run.short_of,
        breakdown=dict(run.breakdown) if run.breakdown else None,
        transferred_bytes=run.transferred_bytes and run.transferred_bytes // run.calls,
    )


def _describe_stage(activity: Activity) -> StageReport:
    return StageReport(
        name=activity.name,
        kind=activity.kind,
        firings=activity.firings,
        busy_cycles=activity.busy_cycles,
        starved_cycles=activity.starved_cycles,
        blocked_cycles=activity.blocked_cycles,
        units=dict(activity.units),
        children=[_describe_stage(child) for child in activity.children],
        idle_cycles=activity.idle_cycles,
        copy_cycles=list(activity.copy_cycles),
    )


def _lines_of(kernel: Launch, program: Program) -> list[int]:
    """Lines of the user's own file: a bare number from the prelude would mislead."""
    return sorted({span.line for span in kernel.spans if program.span is None or span.source is program.span.source})
