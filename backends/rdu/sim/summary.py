"""Turns the counts of a simulation into the report's controller tree, bottleneck and energy."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from ....ir.chip import WORD_BYTES, Chip
from ....ir.fabric.engines import vector_words
from ....ir.fabric.netlist import Kind
from ....ir.program import Loop, Step
from ....ir.schedule import Engine, Kernel, Stage
from ...protocol import Activity, KernelRun
from ..mapping import Configuration, Mapped
from .control import Child, name_of
from .machine import Tally


def summarise(configuration: Configuration, tally: Tally, chip: Chip) -> KernelRun:
    calls, running, launch = tally["calls",], tally["cycles",], configuration.launch
    launching = calls * chip.launch_cycles
    peak_bytes = running * chip.dram.peak_bytes_per_second / (chip.clock_ghz * 1e9)
    units = Counter(unit.kind for unit in configuration.layout.places)
    if isinstance(launch, Kernel):
        copies, tree = configuration.nests[launch].copies, _activity(launch.top, configuration.nests[launch], tally)
    else:
        copies, tree = 1, _parent(launch.name, "spatial", calls, running, _steps(launch.body, configuration, tally))
    return KernelRun(
        calls=calls,
        cycles=running + launching,
        copies=copies,
        units={kind.value: units[kind] for kind in Kind},
        bottleneck="launch" if launching > running else _bottleneck(configuration, tally, chip),
        dram_utilisation=tally["bursts",] * chip.dram.burst_bytes / peak_bytes if running else 0.0,
        row_hit_rate=tally["row_hits",] / max(tally["bursts",], 1),
        tree=tree,
    )


def energy_joules(configuration: Configuration, tally: Tally, chip: Chip) -> float:
    """Arithmetic, words through the PMUs' ports, and whole bursts of DRAM."""
    sram_words = 0.0
    for storage in (each for nest in configuration.nests.values() for each in nest.allocation.storage.values()):
        for model, port in storage.step_cycles:
            copies = len(storage.banks) if port.writes else 1
            words = vector_words(model, port.ref.stored) if port.along else 0
            sram_words += tally[model.stage, "steps"] * len(port.groups) * words * copies
    dram_words = tally["bursts",] * chip.dram.burst_bytes / WORD_BYTES
    energy = chip.energy
    return 1e-12 * (
        tally["flops",] * energy.flop_pj + sram_words * energy.sram_word_pj + dram_words * energy.dram_word_pj
    )


def _bottleneck(configuration: Configuration, tally: Tally, chip: Chip) -> str:
    """The busiest stage. If that is a copy which mostly waits for its data, what it waits for."""
    stages = {stage: nest for nest in configuration.nests.values() for stage in nest.kernel.stages}
    busiest = max(stages, key=lambda stage: tally[stage, "busy"] / stages[stage].copies)
    is_waiting = stages[busiest].allocation.models[busiest].kind is Kind.ADDRESS_GENERATOR
    is_waiting &= tally[busiest, "work"] < 0.9 * tally[busiest, "busy"]
    if is_waiting and busiest.engine is Engine.LINK:
        return "links"
    if is_waiting and tally["coalescing",] > 0.75 * tally["cycles",]:
        return "coalescing units"
    if not is_waiting:
        return busiest.name
    # With fewer bursts in a tile than one channel can serve during an access, more bandwidth would change nothing.
    access_bursts = (chip.dram.t_rp + chip.dram.t_rcd + chip.dram.t_cl) / chip.dram.burst_clocks
    copies = sum(tally[stage, "firings"] for stage in stages if stage.engine is Engine.COPY)
    return "DRAM latency" if tally["bursts",] < access_bursts * copies else "DRAM"


def _steps(body: Iterable[Step], configuration: Configuration, tally: Tally) -> Iterator[Activity]:
    """A nest's top controller goes by the nest's name, and a loop is as busy as the busiest thing in it."""
    for step in body:
        if isinstance(step, Kernel):
            top = _activity(step.top, configuration.nests[step], tally)
            yield dataclasses.replace(top, name=f"{step.name}: {top.name}")
        elif isinstance(step, Loop):
            children = list(_steps(step.body, configuration, tally))
            kind, name = (
                ("for", f"{step.control.name} in {step.over.name}") if step.over else ("while", step.control.name)
            )
            busy = max((child.busy_cycles for child in children), default=0)
            yield _parent(name, kind, tally[step, "trips"], busy, children)


def _parent(name: str, kind: str, firings: int, busy_cycles: int, children: Iterable[Activity]) -> Activity:
    children = tuple(children)
    units = sum((Counter(child.units) for child in children), Counter[str]())
    return Activity(name, kind, firings, busy_cycles, 0, 0, dict(units), children)


def _activity(node: Child, mapped: Mapped, tally: Tally) -> Activity:
    units: Counter[str] = Counter()
    children: tuple[Activity, ...] = ()
    if isinstance(node, Stage):
        kind, allocation = node.engine.value, mapped.allocation
        model = allocation.models[node]
        units[model.kind.value] = model.units(allocation.widths[node])
        units[Kind.PMU.value] += sum(allocation.storage[ref].pmus for ref in node.produces)
    else:
        kind, children = node.control.value, tuple(_activity(child, mapped, tally) for child in node.body)
        for child in children:
            units.update(child.units)
    busy, starved, blocked = (tally[node, state] // mapped.copies for state in ("busy", "starved", "blocked"))
    return Activity(name_of(node), kind, tally[node, "firings"], busy, starved, blocked, dict(+units), children)
