"""Where a simulated kernel's cycles went, as text: its units, its bottleneck and its tree of controllers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .layout import BYTES, THOUSANDS, count, paragraph, scaled, table
from .records import KernelReport, StageReport

_UNIT_NAMES = {"pcu": "PCU", "pmu": "PMU", "address_generator": "address generator"}
_MOST_ROWS = 40
_LONGEST_EXACT_COUNT = 999_999  # five longer ones would leave no room for a stage's name


def format_kernel_run(kernel: KernelReport) -> str:
    assert kernel.stages is not None and kernel.units is not None, "only a simulated kernel has a run"
    calls = "" if kernel.calls == 1 else f" a call; the stages add up its {count(kernel.calls)} calls"
    units = ", ".join(_plural(number, _UNIT_NAMES.get(unit, unit)) for unit, number in kernel.units.items())
    bursts = "" if kernel.transferred_bytes is None else f"{scaled(kernel.transferred_bytes, BYTES)} in bursts, "
    peak = f"{kernel.dram_utilisation:.0%} of its peak bandwidth"
    facts = [
        f"kernel {kernel.name}: {count(kernel.cycles)} cycles{calls}",
        f"  bottleneck  {describe_bottleneck(kernel)}",
        *([f"  causes      {shares(kernel.breakdown)}"] if kernel.breakdown else []),
        f"  units       {units}",
        f"  copies      {kernel.copies}{_spread(kernel.stages)}",
        f"  DRAM        {bursts}{peak}, {kernel.row_hit_rate:.0%} row hits",
    ]
    stages = list(_walk(kernel.stages, depth=0))
    # The bottleneck is the row that the reader came for, however far down it is.
    shown = stages[:_MOST_ROWS] + [each for each in stages[_MOST_ROWS:] if each[0].name == _slowest(kernel)]
    lines = [*map(paragraph, facts), table([_row(stage, depth) for stage, depth in shown], text_columns=("stage",))]
    if len(shown) < len(stages):
        lines.append(f"and {len(stages) - len(shown):,} more, which --json and report.kernels have")
    return "\n".join(lines)


def describe_bottleneck(kernel: KernelReport) -> str:
    return _slowest(kernel) + f", short of {kernel.short_of}" * (kernel.short_of not in (None, _slowest(kernel)))


def _slowest(kernel: KernelReport) -> str:
    return (kernel.bottleneck or "").removesuffix(f", short of {kernel.short_of}")


def shares(amounts: Mapping[str, float]) -> str:
    """The largest first, without those that round to nothing."""
    total, ranked = sum(amounts.values()) or 1, sorted(amounts, key=amounts.__getitem__, reverse=True)
    parts = ((cause.replace("_", " "), f"{amounts[cause] / total:.0%}") for cause in ranked)
    return ", ".join(
        f"{share} {cause.replace('dram', 'DRAM').replace('sram', 'SRAM')}" for cause, share in parts if share != "0%"
    )


def _spread(top: StageReport) -> str:
    if len(top.copy_cycles) < 2:
        return ""
    least, most = map(_short_count, (min(top.copy_cycles), max(top.copy_cycles)))
    return f", busy for {least} to {most} cycles; below is their mean"


def _walk(stage: StageReport, depth: int) -> Iterator[tuple[StageReport, int]]:
    yield stage, depth
    for child in stage.children:
        yield from _walk(child, depth + 1)


def _row(stage: StageReport, depth: int) -> dict[str, str]:
    return {
        "stage": f"{'  ' * depth}{stage.kind} {stage.name}",
        "PCUs": str(stage.units.get("pcu") or ""),
        "PMUs": str(stage.units.get("pmu") or ""),
        "firings": _short_count(stage.firings),
        "busy": _short_count(stage.busy_cycles),
        "starved": _short_count(stage.starved_cycles),
        "blocked": _short_count(stage.blocked_cycles),
        "idle": _short_count(stage.idle_cycles),
    }


def _short_count(value: int) -> str:
    return count(value) if value <= _LONGEST_EXACT_COUNT else scaled(value, THOUSANDS)


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
