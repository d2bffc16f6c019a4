"""Reports as plain text that fits 80 columns, the same in a terminal, a pipe or a notebook."""

from __future__ import annotations

import io
import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .terminal import printable

if TYPE_CHECKING:
    from .report import KernelReport, Report

_COLUMNS = 80
_ABSENT = "-"
_TEXT_COLUMNS = ("variant", "kernel", "lines", "emitter", "tiles")
_RULED_HEAD = box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
_BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1}
_JOULES = {"nJ": 1e-9, "uJ": 1e-6, "mJ": 1e-3, "J": 1}
_FLOPS = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}


def variant_name(report: Report) -> str:
    fusion = {True: "fused", False: "unfused", None: "as written"}[report.fuse]
    return f"{fusion} + metapipe" if report.pipeline else fusion


def format_comparison(reports: Sequence[Report]) -> str:
    """A table for each back end, and then every remark once."""
    sections = []
    for (backend, device), group in itertools.groupby(reports, lambda report: (report.backend, report.device)):
        rows = list(group)
        baseline = next((report.seconds for report in rows if report.seconds), None)
        with_launches = any(report.device_launches is not None for report in rows)
        table = _table([_comparison_row(report, baseline, with_launches) for report in rows])
        sections.append(f"{backend} on {printable(device)}\n{table}")
    return "\n\n".join(sections + _remarks(remark for report in reports for remark in report.remarks))


def format_report(report: Report) -> str:
    figures = {
        "kernel calls": _count(report.kernel_calls),
        "device launches": _count(report.device_launches),
        "off-chip bytes": _scaled(report.dram_bytes, _BYTES),
        "temporary bytes": _scaled(report.temporary_bytes, _BYTES),
        "FLOPs": _scaled(report.flops, _FLOPS),
        "cycles": _count(report.cycles),
        "energy": _scaled(report.energy_joules, _JOULES),
        "time": _scaled(report.seconds, _SECONDS),
        "compile time": _scaled(report.compile_seconds, _SECONDS),
        "error": _error(report.error),
    }
    lines = [f"{report.backend} on {printable(report.device)}, {variant_name(report)}"]
    lines += [f"  {label:<17}{figure}" for label, figure in figures.items() if figure != _ABSENT]
    kernels = [_table([_kernel_row(kernel) for kernel in report.kernels])] if report.kernels else []
    return "\n\n".join(["\n".join(lines), *kernels, *_remarks(report.remarks)])


def _comparison_row(report: Report, baseline_seconds: float | None, with_launches: bool) -> dict[str, str]:
    return {
        "variant": variant_name(report),
        "kernel\ncalls": _count(report.kernel_calls),
        **({"device\nlaunches": _count(report.device_launches)} if with_launches else {}),
        "off-chip\nbytes": _scaled(report.dram_bytes, _BYTES),
        "time": _scaled(report.seconds, _SECONDS) if report.outputs else "not run",
        "speed-up": f"{baseline_seconds / report.seconds:.2f}x" if baseline_seconds and report.seconds else _ABSENT,
        "error": _error(report.error),
    }


def _kernel_row(kernel: KernelReport) -> dict[str, str]:
    return {
        "kernel": kernel.name,
        "lines": _line_ranges(kernel.lines),
        "emitter": kernel.emitter or _ABSENT,
        "tiles": " ".join(f"{axis}={tile}" for axis, tile in kernel.tiles.items()),
        "off-chip": _scaled(kernel.dram_bytes, _BYTES),
        "FLOPs": _scaled(kernel.flops, _FLOPS),
    }


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    table = Table(box=_RULED_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        is_text = heading in _TEXT_COLUMNS
        table.add_column(heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))  # as `Text`, a name is never read as markup
    page = io.StringIO()
    Console(file=page, width=_COLUMNS, color_system=None, force_jupyter=False, legacy_windows=False).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _remarks(remarks: Iterable[str]) -> list[str]:
    """One section, or none. Paths stay in one piece, so that a terminal can link them."""
    wrapper = textwrap.TextWrapper(_COLUMNS, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    text = "\n".join(wrapper.fill(printable(remark)) for remark in dict.fromkeys(remarks))
    return [text] if text else []


def _line_ranges(lines: Sequence[int]) -> str:
    """[3, 4, 5, 9] is "3-5 9"."""
    # Along a run of consecutive lines, a line's distance from its place in the list is constant.
    groups = itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0])
    runs = [[line for _, line in group] for _, group in groups]
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _count(value: int | None) -> str:
    return _ABSENT if value is None else f"{value:,}"


def _error(value: float | None) -> str:
    return _ABSENT if value is None else f"{value:.1e}" if value else "0"


def _scaled(value: float | None, units: Mapping[str, float]) -> str:
    """About three digits, in the largest unit that leaves one before the point."""
    if value is None:
        return _ABSENT
    unit = max((name for name in units if units[name] <= value), key=units.__getitem__, default=next(iter(units)))
    amount = value / units[unit]
    is_exact = isinstance(value, int) and units[unit] == 1
    decimals = 0 if is_exact or amount >= 100 else 1 if amount >= 10 else 2
    return f"{amount:.{decimals}f} {unit}".rstrip()
