"""`compare --html`: a comparison or a sweep as one page, which needs no other file and runs no script."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from markupsafe import Markup

from ...backends import get_backend
from ...ir.program import Program
from ..compilation import Compilation
from ..measure.comparison import Row
from ..measure.designs import Point
from ..measure.report import Report
from ..measure.sweep import Sweep, spelt
from ..output.display import place_of, variant_name
from ..output.layout import counted
from ..pages.markup import drawn, fill, inline
from ..pictures import charts, views
from ..pictures.chart import Chart
from ..pictures.timeline import Call, first_call


def comparison_page(sweep: Sweep) -> str:
    compiled = [(row.report, row.compilation) for row in sweep.first if row.compilation]
    # The pictures are of the last back end, which is the emulator if that took part.
    last_report, last = compiled[-1]
    own = [(report, compilation) for report, compilation in compiled if report.backend == last_report.backend]
    has_kernels, is_placed = bool(last.last.kernels), get_backend(last.backend).simulates
    timeline, notes = _timeline([row for row in sweep.first if row.timeline])
    return fill(
        "comparison",
        name=last.first.name,
        origin=_origin(last.first, sweep.names),
        tables=sweep.tables(),
        sweep=_sweep(sweep) if sweep.names else None,
        designs=_inline(charts.designs(sweep.designs)) if sweep.designs else None,
        point=spelt(sweep.reports[0][0]),
        graphs=_graphs(own),
        schedule=_view(last, "schedule") if has_kernels else None,
        timeline=timeline,
        timeline_notes=" ".join(notes),
        roofline=_roofline(compiled),
        floor_plan=_view(last, "floorplan") if is_placed else None,
        remarks=sweep.remarks,
    )


def _inline(chart: Chart) -> Markup:
    return inline(chart._repr_svg_())


def _origin(program: Program, swept: Sequence[str]) -> str:
    sizes = ", ".join(f"{axis.name} = {axis.size}" for axis in program.axes if not swept)
    return ", with ".join(filter(None, [program.span.source.name if program.span else "", sizes]))


def _graphs(rows: Sequence[tuple[Report, Compilation]]) -> dict[str, Markup]:
    (first, before), (last, after) = rows[0], rows[-1]
    if first.fuse == last.fuse:
        return {variant_name(last): _view(after, "graph")}
    return {"Before fusion": _view(before, "graph"), "After fusion": _view(after, "graph")}


def _view(compilation: Compilation, view: str) -> Markup:
    return drawn(functools.partial(views.draw, compilation, view))


def _timeline(rows: Sequence[Row]) -> tuple[Markup | None, list[str]]:
    """The chart of the first row with one slot and the first with more, and what it leaves out."""
    calls: dict[str, Call] = {}
    notes: dict[str, None] = {}
    for _, (row, *_) in itertools.groupby(rows, lambda each: each.report.pipeline):
        assert row.compilation is not None
        slowest = max(row.report.kernels, key=lambda kernel: (kernel.cycles or 0) * (kernel.calls or 0))
        launch = next(each for each in row.compilation.executable.program.launches if each.name == slowest.name)
        if call := first_call(launch, row.timeline):
            title = f"{_slots(row.report, row.compilation)}: {slowest.name} takes {slowest.cycles:,} cycles"
            calls[title + f" (one of its {slowest.copies} copies is shown)" * (slowest.copies != 1)] = call
            # The other notes are of later calls, or of other kernels.
            cuts = (note for note in row.trace_notes if f"'{slowest.name}' that" in note or "ends after" in note)
            notes |= dict.fromkeys(f"{note[0].upper()}{note[1:]}." for note in cuts)
            if len(call.tracks) < call.stages:
                notes[f"Only the {len(call.tracks)} busiest stages are shown."] = None
    return _inline(charts.timeline(calls)) if calls else None, list(notes)


def _slots(report: Report, compilation: Compilation) -> str:
    if report.pipeline is None:
        return "As written"
    if not report.pipeline:
        return "One slot"
    slots = compilation.options.buffers
    return f"{counted(slots, 'slot')}, metapipelined" if slots else "Two slots or more"


def _roofline(rows: Sequence[tuple[Report, Compilation]]) -> Markup | None:
    machines = {}
    for backend, compilation in {report.backend: compilation for report, compilation in rows}.items():
        reports = [report for report, _ in rows if report.backend == backend]
        points = {
            variant_name(each): (each.flops / each.dram_bytes, each.flops / each.seconds)
            for each in reports
            if each.flops and each.dram_bytes and each.seconds
        }
        if points and (target := get_backend(backend).target(compilation.options)):
            machines[place_of(reports)] = target, points
    return _inline(charts.roofline(machines)) if machines else None


def _sweep(sweep: Sweep) -> Markup:
    """The first name that is swept runs along the axis. Each variant has a line for each value of the others."""
    along = sweep.names[0]
    values = list(dict.fromkeys(point[along] for point, _ in sweep.reports))
    are_numbers = not any(isinstance(value, bool | str) for value in values)
    places: dict[object, float] = {value: float(value if are_numbers else at) for at, value in enumerate(values)}
    rows = {}
    for place, own in sweep.by_backend():
        time = {"cycles": "cycles"} if get_backend(own[0][1][0].backend).simulates else {"time": "seconds"}
        quantities = time | {"off-chip traffic": "dram_bytes"}
        rows[place] = {name: _curves(own, along, places, field) for name, field in quantities.items()}
    return _inline(charts.sweep(along, {places[value]: str(value) for value in values}, rows))


def _curves(
    results: Sequence[tuple[Point, Sequence[Report]]], along: str, places: Mapping[object, float], field: str
) -> charts.Curves:
    """A line has a gap wherever its variant did not run."""
    heights: dict[str, dict[float, float]] = {}
    for point, reports in results:
        others = spelt({name: value for name, value in point.items() if name != along})
        for report in reports:
            line = heights.setdefault(", ".join(filter(None, [variant_name(report), others])), {})
            if report.seconds is not None and getattr(report, field) is not None:
                line[places[point[along]]] = getattr(report, field)
    return {name: [(x, line.get(x, math.nan)) for x in sorted(places.values())] for name, line in heights.items()}
