"""Reports and comparisons as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ...backends import get_backend
from ...ir.analysis.counts import program_cost
from ...ir.program import Program
from .controller_tree import format_kernel_run, shares
from .layout import ABSENT, BYTES, JOULES, SECONDS, THOUSANDS, count, counted, paragraph, scaled, table
from .records import Figures, KernelReport
from .terminal import printable

_TEXT_COLUMNS = ("variant", "kernel", "lines", "emitter", "tiles", "collective", "kind")
_MOST_KERNEL_ROWS = 30
_MOST_TREES = 8


def variant_name(report: Figures) -> str:
    if report.baseline:
        return "jax.jit"
    fusion = {True: "fused", False: "unfused", None: "as written"}[report.fuse]
    return fusion + " + metapipe" * bool(report.pipeline) + " + loop" * bool(report.loop_kernels)


def format_comparison(reports: Sequence[Figures]) -> str:
    """A table for each back end with the remarks that are its own, and then those that are true of all."""
    tables = [list(rows) for _, rows in itertools.groupby(reports, lambda each: each.backend)]
    remarks = [[remark for report in rows for remark in report.remarks] for rows in tables]
    common = [remark for each in remarks[:1] for remark in each if all(remark in other for other in remarks)]
    sections = []
    for rows, own in zip(tables, remarks, strict=True):
        sections += [_comparison_section(rows), *_remarks(remark for remark in own if remark not in common)]
    return "\n\n".join(sections + _remarks(common))


def report_figures(report: Figures) -> dict[str, str]:
    causes = shares(report.energy_breakdown or {})
    return {
        "kernel calls": count(report.kernel_calls),
        "device launches": count(report.device_launches),
        "off-chip bytes": scaled(report.dram_bytes, BYTES),
        "in whole bursts": scaled(report.transferred_bytes, BYTES),
        "temporary bytes": scaled(report.temporary_bytes, BYTES),
        "FLOPs": scaled(report.flops, THOUSANDS),
        "cycles": count(report.cycles),
        "energy": scaled(report.energy_joules, JOULES) + (f": {causes}" if causes else ""),
        "area": _area(report.area_mm2),
        "time": scaled(report.seconds, SECONDS),
        "compile time": scaled(report.compile_seconds, SECONDS),
        "error": _error(report.error),
    }


def format_report(report: Figures) -> str:
    figures = report_figures(report)
    lines = [f"{place_of([report])}, {variant_name(report)}"]
    lines += [f"  {label:<17}{figure}" for label, figure in figures.items() if figure != ABSENT]
    kernels = _kernel_table(report.kernels) if report.cycles is None else _simulated_kernels(report.kernels)
    return "\n\n".join(["\n".join(lines), *kernels, *_collective_table(report), *_remarks(report.remarks)])


def place_of(reports: Sequence[Figures]) -> str:
    devices = [report.device for report in reports if report.device is not None]
    counts = {report.devices for report in reports if report.device is not None} or {1}
    several = f"{'up to ' * (len(counts) > 1)}{max(counts)} x " if max(counts) > 1 else ""
    return reports[0].backend + (f" on {several}{printable(devices[0])}" if devices else "")


def _comparison_section(reports: Sequence[Figures]) -> str:
    return f"{place_of(reports)}\n{table(comparison_rows(reports), _TEXT_COLUMNS)}"


def comparison_rows(reports: Sequence[Figures]) -> list[dict[str, str]]:
    """The rows of one back end. Speed-ups stay within it: a simulated chip's time says nothing about this machine's."""
    baseline_seconds = next((report.seconds for report in reports if report.seconds), None)
    rows = [_comparison_row(report, baseline_seconds) for report in reports]
    unused = {"time" if get_backend(reports[0].backend).simulates else "cycles"}
    optional = ("device\nlaunches", "link\nbytes", "hidden", "error")
    unused |= {heading for heading in optional if all(row[heading] == ABSENT for row in rows)}
    return [{heading: cell for heading, cell in row.items() if heading not in unused} for row in rows]


def _comparison_row(report: Figures, baseline_seconds: float | None) -> dict[str, str]:
    has_run = report.seconds is not None
    return {
        "variant": variant_name(report),
        "kernel\ncalls": count(report.kernel_calls),
        "device\nlaunches": count(report.device_launches),
        "off-chip\nbytes": scaled(report.dram_bytes, BYTES),
        "link\nbytes": scaled(_link_bytes(report), BYTES),
        "hidden": _share(_hidden(report)),
        "time": scaled(report.seconds, SECONDS) if has_run else "not run",
        "cycles": count(report.cycles) if has_run else "not run",
        "speed-up": f"{baseline_seconds / report.seconds:.2f}x" if baseline_seconds and report.seconds else ABSENT,
        "error": _error(report.error),
    }


def _simulated_kernels(kernels: Sequence[KernelReport]) -> list[str]:
    """A table, and each kernel's controller tree. Of many kernels, those that took the most cycles."""
    listed, explained = slowest_kernels(kernels, _MOST_KERNEL_ROWS), slowest_kernels(kernels, _MOST_TREES)
    sections = _kernel_table(listed) + [format_kernel_run(kernel) for kernel in explained if kernel.calls]
    if len(explained) < len(kernels):
        shown = f"the table has the {len(listed)} slowest, and " if len(listed) < len(kernels) else ""
        note = f"Of {len(kernels):,} kernels, {shown}the {len(explained)} slowest have their stages shown."
        sections.append(paragraph(f"{note} --json and report.kernels have them all."))
    return sections


def slowest_kernels(kernels: Sequence[KernelReport], most: int) -> list[KernelReport]:
    """In the order of the program."""
    ranked = sorted(kernels, key=lambda kernel: (kernel.cycles or 0) * (kernel.calls or 0), reverse=True)
    names = {kernel.name for kernel in ranked[:most]}
    return [kernel for kernel in kernels if kernel.name in names]


def _kernel_table(kernels: Sequence[KernelReport]) -> list[str]:
    """One section, or none."""
    return [table(kernel_rows(kernels), _TEXT_COLUMNS)] if kernels else []


def kernel_rows(kernels: Sequence[KernelReport]) -> list[dict[str, str]]:
    is_simulated = any(kernel.cycles is not None for kernel in kernels)
    return [
        {
            "kernel": kernel.name,
            "lines": _line_ranges(kernel.lines),
            **({} if is_simulated else {"emitter": kernel.emitter or ABSENT}),
            "tiles": " ".join(f"{axis}={tile}" for axis, tile in kernel.tiles.items()),
            "off-chip": scaled(kernel.dram_bytes, BYTES),
            "FLOPs": scaled(kernel.flops, THOUSANDS),
            **({"cycles": count(kernel.cycles)} if is_simulated else {}),
        }
        for kernel in kernels
    ]


def _collective_table(report: Figures) -> list[str]:
    """One section, or none."""
    return [table(collective_rows(report), _TEXT_COLUMNS)] if report.collectives else []


def collective_rows(report: Figures) -> list[dict[str, str]]:
    return [
        {
            "collective": each.name,
            "kind": each.kind,
            "line": count(each.line),
            "calls": count(each.calls),
            "each sends": scaled(each.link_bytes, BYTES),
            **({} if report.cycles is None else {"cycles": count(each.cycles), "hidden": _share(each.hidden)}),
        }
        for each in report.collectives
    ]


def _link_bytes(report: Figures) -> int | None:
    return sum(each.link_bytes * (each.calls or 0) for each in report.collectives) or None


def _hidden(report: Figures) -> float | None:
    times = [((each.cycles or 0) * (each.calls or 0), each.hidden or 0.0) for each in report.collectives]
    total = sum(cycles for cycles, _ in times)
    return sum(cycles * hidden for cycles, hidden in times) / total if total else None


def _area(mm2: float | None) -> str:
    return ABSENT if mm2 is None else f"{mm2:,.1f} mm²"


def _share(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.0%}"


def _remarks(remarks: Iterable[str]) -> list[str]:
    """One section, or none."""
    text = "\n".join(paragraph(remark) for remark in dict.fromkeys(remarks))
    return [text] if text else []


def _line_ranges(lines: Sequence[int]) -> str:
    """[3, 4, 5, 9] is "3-5 9"."""
    # Along a run of consecutive lines, a line's distance from its place in the list is constant.
    groups = itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0])
    runs = [[line for _, line in group] for _, group in groups]
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _error(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1e}" if value else "0"


def format_totals(program: Program) -> str:
    cost, kernels = program_cost(program), len(program.launches)
    figures = [counted(kernels, "kernel")]
    if cost.kernel_calls is not None and cost.kernel_calls != kernels:
        figures.append(counted(cost.kernel_calls, "call"))
    if cost.dram_bytes is not None:
        figures.append(f"{scaled(cost.dram_bytes, BYTES)} of off-chip traffic")
    return ", ".join(figures)
