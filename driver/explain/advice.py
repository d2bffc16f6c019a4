"""What more of each resource would gain. Nothing is estimated: the program is compiled and simulated with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...backends.rdu.chip import load_chip
from ...backends.rdu.resources import Resource, Settings, doubled, remedies
from ...ir.chip import Chip
from ...ir.errors import Error
from ...ir.options import Options
from ..compilation import Compilation, compile_program, is_ahead
from ..measure.profiling import timed_on_samples
from ..measure.report import Report
from ..output.controller_tree import describe_bottleneck, shares
from ..output.display import slowest_kernels
from .outline import Point

_MOST_KERNELS = 3
_ALWAYS_TRIED = (Resource.PCUS, Resource.PMUS, Resource.CHANNELS)  # the others, if a kernel is short of them


class _Change(NamedTuple):
    name: str
    flags: str  # that make it
    options: Options
    settings: Settings


def explain_run(compilation: Compilation, chip: Chip) -> Iterator[Point]:
    try:
        now, _ = timed_on_samples(compilation)
    except Error as cause:
        yield Point(f"It is not simulated: {cause.message}", cause.span)
        return
    kernels = [each for each in slowest_kernels(now.kernels, _MOST_KERNELS) if each.calls]
    lines = (
        f"'{each.name}': bottleneck {describe_bottleneck(each)}; {shares(each.breakdown or {})}" for each in kernels
    )
    yield Point(f"Simulated on '{chip.name}': {now.cycles:,} cycles{_on_area(now)}", details=[*map(Point, lines)])
    if kernels:
        changes = [
            *_more_units(compilation.options, chip, [each.short_of for each in kernels]),
            *_more_slots(compilation),
        ]
        outcomes = [_outcome(each, compilation, chip, now) for each in changes]
        yield Point(
            "What more would gain, simulated with these flags in place of any for the same keys", details=outcomes
        )


def _more_units(options: Options, chip: Chip, lacking: Sequence[str | None]) -> Iterator[_Change]:
    changes = {"twice the PCUs and PMUs": doubled(chip, Resource.PCUS, Resource.PMUS)}
    for resource in (each for each in Resource if each in (*_ALWAYS_TRIED, *lacking)):
        changes |= remedies(resource, chip)
    for name, settings in changes.items():
        yield _Change(name, " ".join(f"--set {key}={value}" for key, value in settings.items()), options, settings)


def _more_slots(compilation: Compilation) -> Iterator[_Change]:
    if not is_ahead("tile", compilation.first):  # saved IR has the slots that it has
        return
    if (options := compilation.options).pipeline:
        slots = 1 + max(each.slots for nest in compilation.last.kernels for each in nest.buffers.values())
        yield _Change(f"{slots} slots", f"--buffers {slots}", dataclasses.replace(options, buffers=slots), {})
    else:
        yield _Change("more slots than one", "without --no-pipeline", dataclasses.replace(options, pipeline=True), {})


def _outcome(change: _Change, compilation: Compilation, chip: Chip, now: Report) -> Point:
    try:
        options = dataclasses.replace(change.options, chip=load_chip(chip, change.settings))
        then, _ = timed_on_samples(compile_program(compilation.first, compilation.backend, options))
    except Error as cause:
        return Point(f"{change.name}: not simulated, since {cause.message}")
    assert now.cycles is not None and then.cycles is not None
    gain = f"{max(now.cycles, 1) / max(then.cycles, 1):.2f} times as fast"
    return Point(f"{change.name}: {gain}, {then.cycles:,} cycles{_on_area(then)}", details=[Point(change.flags)])


def _on_area(report: Report) -> str:
    return "" if report.area_mm2 is None else f", on {report.area_mm2:,.1f} mm²"
