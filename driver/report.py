"""What a run reports. The fields are the same in Python and in JSON, and one that does not apply is None."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ..backends.protocol import Executable
from ..ir.cost import kernel_cost, tiles_of
from ..ir.program import Program
from ..ir.schedule import Kernel
from .display import format_report


@dataclass(frozen=True)
class KernelReport(Mapping[str, Any]):
    """One kernel. Its fields can be read as attributes, or by key as in the JSON."""

    name: str
    lines: list[int]
    emitter: str | None
    tiles: dict[str, int]
    dram_bytes: int
    flops: int
    cycles: int | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True, eq=False)
class Report:
    backend: str
    device: str
    fuse: bool | None  # None where the pass did not come up: on `numpy`, or in saved IR that is past it
    pipeline: bool | None
    remarks: list[str]
    kernel_calls: int | None
    device_launches: int | None
    dram_bytes: int | None
    flops: int | None
    temporary_bytes: int
    seconds: float | None
    compile_seconds: float | None
    cycles: int | None
    energy_joules: float | None
    error: float | None  # None: not checked. Infinite: infinities or NaN are not where the reference has them
    kernels: list[KernelReport]
    outputs: tuple[Any, ...] = field(repr=False)  # empty for a row of a comparison that could not run

    def __str__(self) -> str:
        return format_report(self)

    def to_dict(self) -> dict[str, Any]:
        """Every field but `outputs`, ready for `json.dumps`."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "outputs"}
        return values | {
            "remarks": list(self.remarks),
            "kernels": [asdict(kernel) for kernel in self.kernels],
            # JSON has no infinity, and null would read as "not checked".
            "error": None if self.error is None else min(self.error, sys.float_info.max),
        }


def list_remarks(executable: Executable) -> list[str]:
    return list(dict.fromkeys(str(remark) for remark in executable.program.remarks))


def describe_kernels(executable: Executable) -> list[KernelReport]:
    program, emitters = executable.program, executable.emitters
    reports = []
    for kernel in program.kernels:
        cost = kernel_cost(kernel)
        lines, emitter = _lines_of(kernel, program), emitters.get(kernel.name)
        reports.append(KernelReport(kernel.name, lines, emitter, tiles_of(kernel), cost.dram_bytes, cost.flops))
    return reports


def _lines_of(kernel: Kernel, program: Program) -> list[int]:
    """Lines of the user's own file: a bare number from the prelude would mislead."""
    return sorted({span.line for span in kernel.spans if program.span is None or span.source is program.span.source})
