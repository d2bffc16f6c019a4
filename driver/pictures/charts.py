"""Charts through Matplotlib: a pipeline's timeline, a roofline, a sweep, and the designs that a sweep has tried."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from ...ir.errors import Error
from ...ir.target import Target
from ..measure.designs import COSTS, Design, differ_in_clock, fronts
from ..output.terminal import printable
from . import palette
from .chart import Chart, styled
from .timeline import Call, Track

Curves = Mapping[str, Sequence[tuple[float, float]]]  # points, by the name of their line

_WIDTH_INCHES = 10.5
_FINEST_BAR = 1 / 400  # of the time axis. Firings that are finer are drawn as one
_MARKERS = "soD^"
_UNITS = {"time": "s", "off-chip traffic": "B"}


@styled()
def timeline(calls: Mapping[str, Call]) -> Chart:
    """A panel for each call, under its title. They share the time axis, so that the shorter one looks it."""
    heights = [len(call.tracks) + len(call.copies) + 2 for call in calls.values()]
    figure = _figure(0.23 * sum(heights) + 0.8)
    panels = figure.subplots(len(calls), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    end = max(call.cycles for call in calls.values()) or 1
    for panel, (title, call) in zip(panels, calls.items(), strict=True):
        for line, track in enumerate(call.tracks):
            _draw_track(panel, line, track, finest=end * _FINEST_BAR)
        names = [*(_short(track.name) for track in call.tracks), *call.copies]
        panel.barh(range(len(call.tracks), len(names)), [*call.copies.values()], 0.5, color=palette.LINE)
        panel.axvline(call.cycles, color=palette.INK, linewidth=0.8, linestyle="--")
        panel.set_yticks(range(len(names)), names)
        panel.set(title=printable(title), ylim=(len(names) - 0.4, -0.6), xlim=(0, end * 1.01))
        panel.tick_params(axis="y", length=0)
        panel.xaxis.set_major_formatter(EngFormatter())
    panels[-1].set_xlabel("cycles")
    engines = {track.engine for call in calls.values() for track in call.tracks}
    key = [Patch(color=hue, label=f"{each.value} stage") for each, hue in palette.ENGINES.items() if each in engines]
    key += [Patch(color=palette.LINE, label="a copy of the pipeline, until it ends")] * any(
        call.copies for call in calls.values()
    )
    figure.legend(handles=key, loc="outside upper right", ncols=len(key))
    return Chart(figure)


def _draw_track(panel: Axes, line: int, track: Track, finest: float) -> None:
    """Firings take two shades in turn, so that each can be told from the next."""
    colour, bars = palette.ENGINES[track.engine], _coarsened(track.firings, finest)
    for first, alpha in enumerate((1.0, 0.6) if len(bars) == len(track.firings) else (0.85, 0.85)):
        panel.broken_barh(bars[first::2], (line - 0.36, 0.72), facecolor=colour, alpha=alpha, linewidth=0)


def _coarsened(firings: Iterable[tuple[int, int]], finest: float) -> list[tuple[float, float]]:
    """A long run has more firings than the chart has pixels. Those that merge keep their total length."""
    groups = (list(group) for _, group in itertools.groupby(sorted(firings), lambda firing: firing[0] // finest))
    return [
        (group[0][0], max(min(sum(cycles for _, cycles in group), max(map(sum, group)) - group[0][0]), finest / 2))
        for group in groups
    ]


@styled()
def roofline(machines: Mapping[str, tuple[Target, Mapping[str, tuple[float, float]]]]) -> Chart:
    """A panel for each machine, with a point for each variant or kernel: its FLOPs per byte, and its FLOP/s."""
    figure = _figure(3.8)
    variants = list(dict.fromkeys(name for _, points in machines.values() for name in points))
    panels = figure.subplots(1, len(machines), squeeze=False)[0]
    for panel, (title, (target, points)) in zip(panels, machines.items(), strict=True):
        bandwidth = target.dram_bytes_per_second
        peaks = {"matrix": target.matrix_flops_per_second, "vector": target.vector_flops_per_second}
        marks = [*(intensity for intensity, _ in points.values()), *(peak / bandwidth for peak in peaks.values())]
        left, right = min(marks) / 5, max(marks) * 5
        for (engine, peak), dashes in zip(peaks.items(), ("-", "--"), strict=True):
            roof = [left, peak / bandwidth, right], [left * bandwidth, peak, peak]
            panel.plot(*roof, dashes, color=palette.FAINT, linewidth=1.2, label=f"{engine} engine's roof")
        for name, point in points.items():
            panel.plot(*point, linestyle="none", label=_short(name, 48), **_looks(variants.index(name)))
        title = "\n".join(map(printable, title.split("\n")))
        panel.set(title=title, xscale="log", yscale="log", xlabel="FLOPs per off-chip byte", ylabel="FLOP/s")
        panel.set_xlim(left, right)
        panel.set_ylim(bottom=min(left * bandwidth, *(rate for _, rate in points.values())) / 3)
        _plain_ticks(panel)
        panel.xaxis.set_major_formatter("{x:g}")
    key = {str(line.get_label()): line for panel in panels for line in panel.get_lines()}
    figure.legend(key.values(), key, loc="outside right center")  # inside, its marks would be taken for points
    return Chart(figure)


@styled()
def sweep(swept: str, ticks: Mapping[float, str], rows: Mapping[str, Mapping[str, Curves]]) -> Chart:
    """A row of panels for each back end, and in it a panel for each quantity. `ticks` names the swept values."""
    figure = _figure(3.1 * len(rows))
    for strip, (place, quantities) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows.items(), strict=True):
        for panel, (quantity, curves) in zip(strip.subplots(1, len(quantities)), quantities.items(), strict=True):
            lines = [
                panel.plot(*zip(*points, strict=True), **_looks(number))[0]
                for number, points in enumerate(curves.values())
            ]
            heights = [y for points in curves.values() for _, y in points if not math.isnan(y)]
            panel.set(title=printable(f"{place}: {quantity}"), xlabel=printable(swept))
            panel.set_xscale(_scale(ticks, least_ratio=4))
            _scale_heights(panel, heights, least_ratio=30)
            if panel.get_yscale() == "linear":
                panel.set_ylim(bottom=0)
            _plain_ticks(panel, _UNITS.get(quantity, ""))
            shown = dict(list(ticks.items())[:: -(-len(ticks) // 10)])
            panel.set_xticks(list(shown), [_short(name) for name in shown.values()])
            panel.set_xticks([], minor=True)
        strip.legend(lines, [_short(name, 48) for name in curves], loc="outside right center")
    return Chart(figure)


@styled()
def designs(tried: Sequence[Design]) -> Chart:
    """Cycles against each cost. A line joins the Pareto front: the designs that no other beats on both counts."""
    if not tried:
        raise Error("no chip could run the program with every pass on, so there is nothing to plot")
    figure = _figure(4.2)
    costs = [cost for cost in COSTS if all(cost in each.costs for each in tried)]
    speed = "time" if differ_in_clock(tried) else "cycles"
    for panel, cost in zip(figure.subplots(1, len(costs), squeeze=False, sharey=True)[0], costs, strict=True):
        places = {each: (each.costs[cost], each.seconds if speed == "time" else each.cycles) for each in tried}
        xs, ys = zip(*places.values(), strict=True)
        panel.plot(xs, ys, "o", color=palette.LINE, markersize=4, label="a design")
        for number, front in enumerate(best := fronts(tried, cost)):
            steps, label = zip(*map(places.get, front), strict=True), None if number else "the Pareto front"
            panel.step(*steps, "o-", where="post", color=palette.OFF_CHIP, label=label)
        panel.set(title=f"{speed} against {cost}", xlabel=f"{cost}, {COSTS[cost]}")
        _scale_heights(panel, ys, least_ratio=10)
        panel.margins(x=0.15, y=0.1)
        _plain_ticks(panel)
        _label_apart(panel, {places[each]: ", ".join(map(str, each.point.values())) for f in best for each in f[::-1]})
    names = f"labels: {_short(', '.join(tried[0].point), 80)}"
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2, title=names)
    return Chart(figure)


def _label_apart(panel: Axes, labels: Mapping[tuple[float, float], str]) -> None:
    """In their order, but for those that would cover an earlier one."""
    panel.autoscale_view()
    taken: list[Bbox] = []
    for place, words in labels.items():
        label = panel.annotate(_short(words), place, (5, 5), textcoords="offset points", fontsize=8)
        if (box := label.get_window_extent().padded(2)).count_overlaps(taken):
            label.remove()
        else:
            taken.append(box)


def _looks(number: int) -> dict[str, Any]:
    """Later marks are smaller, so that one does not hide another in the same place."""
    shape = number % len(_MARKERS)
    return {
        "marker": _MARKERS[shape],
        "markersize": 11 - 1.3 * (number % 7),
        "color": palette.SERIES[number % len(palette.SERIES)],
    }


def _scale(values: Iterable[float], least_ratio: float) -> str:
    ordered = sorted(values)
    return "log" if ordered and ordered[0] > 0 and ordered[-1] >= least_ratio * ordered[0] else "linear"


def _scale_heights(panel: Axes, heights: Sequence[float], least_ratio: float) -> None:
    panel.set_yscale(_scale(heights, least_ratio))
    if panel.get_yscale() == "log":
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 3) if max(heights) < 1e4 * min(heights) else (1,)))


def _plain_ticks(panel: Axes, unit: str = "") -> None:
    """A logarithmic axis would write its powers of ten as formulas."""
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(EngFormatter(unit))
        axis.set_minor_formatter(NullFormatter())
    panel.grid(True)


def _short(name: str, longest: int = 32) -> str:
    return printable(name if len(name) <= longest else name[: longest - 3] + "...")


def _figure(height_inches: float) -> Figure:
    return Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")
