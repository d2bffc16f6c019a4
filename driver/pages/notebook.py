"""What programs, lowered programs, reports and comparisons show in a notebook."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from ...ir.errors import Source
from ...ir.program import Program
from ...ir.text.printer import format_program
from ..compilation import Compilation
from ..output.display import (
    collective_rows,
    comparison_rows,
    kernel_rows,
    place_of,
    report_figures,
    slowest_kernels,
    variant_name,
)
from ..output.layout import ABSENT, count
from ..output.records import Figures, KernelReport, StageReport, describe_kernels, list_remarks
from ..pictures import views
from .markup import drawn, fill

_MOST_KERNELS = 30
_MOST_TREES = 4
_MOST_STAGES = 40
_MOST_LINES = 1000


def program_html(graph: Callable[[], Program], source: Source) -> str:
    """`graph` may fail: a program need not make sense at its default sizes."""
    picture = drawn(lambda: views.draw_as_written(graph()))
    return fill("notebook", picture=picture, summary=source.name, text=_cut(source.text))


def lowered_html(compilation: Compilation) -> str:
    kernels = describe_kernels(compilation, runs={})
    return fill(
        "notebook",
        picture=drawn(lambda: views.draw(compilation)),
        tables={_heading(kernels, "first"): kernel_rows(kernels[:_MOST_KERNELS])},
        remarks=list_remarks(compilation.executable),
        summary="IR",
        text=_cut(format_program(compilation.last)),
    )


def report_html(report: Figures) -> str:
    figures = {name: figure for name, figure in report_figures(report).items() if figure != ABSENT}
    listed = kernel_rows(slowest_kernels(report.kernels, _MOST_KERNELS))
    tables = {
        f"{place_of([report])}, {variant_name(report)}": [figures],
        _heading(report.kernels, "slowest" if report.cycles else "first"): listed,
    } | ({"Collectives": collective_rows(report)} if report.collectives else {})
    trees = {
        f"Cycles of kernel {kernel.name}; its bottleneck is {kernel.bottleneck}": _tree(kernel.stages)
        for kernel in slowest_kernels(report.kernels, _MOST_TREES)
        if kernel.stages and kernel.calls
    }
    return fill("notebook", tables=tables, trees=trees, remarks=report.remarks)


def comparison_html(reports: Sequence[Figures]) -> str:
    sections = [list(rows) for _, rows in itertools.groupby(reports, lambda each: each.backend)]
    remarks = list(dict.fromkeys(remark for report in reports for remark in report.remarks))
    return fill("notebook", tables={place_of(rows): comparison_rows(rows) for rows in sections}, remarks=remarks)


def _heading(kernels: Sequence[KernelReport], which: str) -> str:
    return "Kernels" if len(kernels) <= _MOST_KERNELS else f"The {_MOST_KERNELS} {which} of {len(kernels):,} kernels"


def _tree(root: StageReport) -> list[dict[str, object]]:
    """A row for each node, whose bar shows its cycles against those of the longest."""
    nodes = list(itertools.islice(_descend(root, depth=0), _MOST_STAGES))
    longest = max(sum(_states(node).values()) for node, _ in nodes) or 1
    return [
        {
            "name": f"{'    ' * depth}{node.kind} {node.name}",
            "firings": count(node.firings),
            "cycles": {state: count(cycles) for state, cycles in _states(node).items()},
            "shares": {state: f"{cycles / longest:.1%}" for state, cycles in _states(node).items()},
        }
        for node, depth in nodes
    ]


def _descend(node: StageReport, depth: int) -> Iterator[tuple[StageReport, int]]:
    yield node, depth
    for child in node.children:
        yield from _descend(child, depth + 1)


def _states(node: StageReport) -> dict[str, int]:
    return {state: getattr(node, f"{state}_cycles") for state in ("busy", "starved", "blocked", "idle")}


def _cut(text: str) -> str:
    lines = text.split("\n")
    return text if len(lines) <= _MOST_LINES else "\n".join([*lines[:_MOST_LINES], "..."])
