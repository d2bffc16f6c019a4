"""Turns the counts of a simulation into the report's controller tree, bottleneck and energy."""

from __future__ import annotations

from collections import Counter

from ...ir.schedule import Engine, Stage
from ..protocol import Activity, KernelRun
from .chip import WORD_BYTES, Chip
from .control import Child, name_of
from .engines import vector_words
from .mapping import Mapped
from .netlist import Kind
from .simulation import Tally


def summarise(mapped: Mapped, tally: Tally, chip: Chip) -> KernelRun:
    calls, running = tally["calls",], tally["cycles",]
    launching = calls * chip.launch_cycles
    peak_bytes = running * chip.dram.peak_bytes_per_second / (chip.clock_ghz * 1e9)
    return KernelRun(
        calls=calls,
        cycles=running + launching,
        copies=mapped.copies,
        units={kind.value: mapped.allocation.units[kind] * mapped.copies for kind in Kind},
        bottleneck="launch" if launching > running else _bottleneck(mapped, tally),
        dram_utilisation=tally["bursts",] * chip.dram.burst_bytes / peak_bytes if running else 0.0,
        row_hit_rate=tally["row_hits",] / max(tally["bursts",], 1),
        tree=_activity(mapped.kernel.top, mapped, tally),
    )


def energy_joules(mapped: Mapped, tally: Tally, chip: Chip) -> float:
    """Arithmetic, words through the PMUs' ports, and whole bursts of DRAM."""
    sram_words = 0.0
    for storage in mapped.allocation.storage.values():
        for model, port in storage.step_cycles:
            copies = len(storage.banks) if port.writes else 1
            words = vector_words(model, port.ref.stored) if port.along else 0
            sram_words += tally[model.stage, "steps"] * len(port.groups) * words * copies
    dram_words = tally["bursts",] * chip.dram.burst_bytes / WORD_BYTES
    energy = chip.energy
    return 1e-12 * (
        tally["flops",] * energy.flop_pj + sram_words * energy.sram_word_pj + dram_words * energy.dram_word_pj
    )


def _bottleneck(mapped: Mapped, tally: Tally) -> str:
    """The busiest stage. If that is a copy which mostly waits for its data, what it waits for."""
    busiest = max(mapped.kernel.stages, key=lambda stage: tally[stage, "busy"])
    is_waiting = busiest.engine is Engine.COPY and tally[busiest, "work"] < 0.9 * tally[busiest, "busy"]
    if is_waiting and tally["coalescing",] > 0.75 * tally["cycles",]:
        return "coalescing units"
    return "DRAM" if is_waiting else busiest.name


def _activity(node: Child, mapped: Mapped, tally: Tally) -> Activity:
    units: Counter[str] = Counter()
    children: tuple[Activity, ...] = ()
    if isinstance(node, Stage):
        kind, allocation = node.engine.value, mapped.allocation
        model = allocation.models[node]
        units[model.kind.value] = model.units(allocation.widths[node])
        units[Kind.PMU.value] = sum(allocation.storage[ref].pmus for ref in node.produces)
    else:
        kind, children = node.control.value, tuple(_activity(child, mapped, tally) for child in node.body)
        for child in children:
            units.update(child.units)
    busy, starved, blocked = (tally[node, state] // mapped.copies for state in ("busy", "starved", "blocked"))
    return Activity(name_of(node), kind, tally[node, "firings"], busy, starved, blocked, dict(+units), children)
