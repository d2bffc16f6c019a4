"""The views that are charts: a program's kernels under the roofline, and the timeline of one."""

from __future__ import annotations

from ...backends import get_backend
from ...ir.errors import Error
from ...ir.program import nests_of
from ..compilation import Compilation
from ..measure.profiling import timed_on_samples
from ..output.display import slowest_kernels
from ..output.layout import counted
from ..output.records import KernelReport, describe_kernels
from . import charts
from .chart import Chart
from .timeline import first_call
from .views import named

_MOST_POINTS = 12


def draw(compilation: Compilation, view: str, kernel: str | None) -> Chart:
    """A nest's name stands for the kernel that holds it."""
    launches = compilation.executable.program.launches
    homes = {each.name: launch.name for launch in launches for each in (*nests_of(launch), launch)}
    launch = None if kernel is None else named(kernel, homes, compilation.first)
    return _roofline(compilation, launch) if view == "roofline" else _timeline(compilation, launch)


def _roofline(compilation: Compilation, launch: str | None) -> Chart:
    """At the simulated time of each kernel, or on a real device at the predicted one."""
    if (target := compilation.target_as_run) is None:
        raise Error(f"the back end '{compilation.backend}' has no roofline", repair="use xla or rdu")
    if target.chip:
        kernels, hertz, how = timed_on_samples(compilation)[0].kernels, target.chip.clock_ghz * 1e9, "simulated"
        seconds = {each.name: (each.cycles or 0) / hertz for each in kernels}
    else:
        kernels, how = describe_kernels(compilation, runs={}), "predicted"
        seconds = {each.name: each.predicted_seconds or 0 for each in kernels}
    rates = {each.name: _rates(each, seconds[each.name]) for each in kernels}
    points = {name: rate for name, rate in rates.items() if rate and launch in (None, name)}
    if not points:
        raise Error("no kernel here both computes and moves bytes, so none has a place under a roofline")
    slowest = sorted(points, key=seconds.__getitem__)[-_MOST_POINTS:]
    title = f"{compilation.first.name} on {target.chip.name if target.chip else target.name}, as {how}"
    title += f": the {len(slowest)} slowest of {len(points)} kernels" * (len(slowest) < len(points))
    if left_out := sum(rate is None and launch in (None, name) for name, rate in rates.items()):
        title += f"\nleft out, with no FLOPs or no bytes: {counted(left_out, 'kernel')}"
    return charts.roofline({title: (target, {name: rate for name, rate in points.items() if name in slowest})})


def _rates(kernel: KernelReport, seconds: float) -> tuple[float, float] | None:
    is_placed = kernel.flops and kernel.dram_bytes and seconds
    return (kernel.flops / kernel.dram_bytes, kernel.flops / seconds) if is_placed else None


def _timeline(compilation: Compilation, launch: str | None) -> Chart:
    """The first call of that kernel, or of the one that takes the most cycles."""
    if not get_backend(compilation.backend).simulates:
        raise Error(f"'{compilation.backend}' has no timeline: it simulates nothing", repair="use the back end 'rdu'")
    report, measured = timed_on_samples(compilation, trace=True)
    launches = {each.name: each for each in compilation.executable.program.launches}
    for kernel in slowest_kernels([each for each in report.kernels if launch in (None, each.name)], most=1):
        if call := first_call(launches[kernel.name], measured.timeline):
            is_sample = any(f"'{kernel.name}' that" in each or "ends after" in each for each in measured.timeline_notes)
            notes = ["only a sample is simulated"] * is_sample + ["the stages are those of copy 0"] * bool(call.copies)
            notes += [f"the {len(call.tracks)} busiest of {call.stages} stages"] * (len(call.tracks) < call.stages)
            return charts.timeline({"; ".join([f"{kernel.name} takes {kernel.cycles:,} cycles", *notes]): call})
    raise Error("no stage of that kernel fires within the trace, so it has no timeline", compilation.first.span)
