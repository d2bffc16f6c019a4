"""Turns the counts of a simulation into the report's controller tree, breakdown and energy."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from ....ir.chip import WORD_BYTES, Chip
from ....ir.fabric.engines import vector_words
from ....ir.fabric.links import Child, name_of
from ....ir.fabric.netlist import Kind
from ....ir.program import Loop, Step
from ....ir.schedule import Kernel, Stage
from ...protocol import Activity, KernelRun
from ..mapping import Configuration, Mapped
from .bottleneck import bottleneck
from .critical_path import Cause, breakdown
from .machine import Tally


def summarise(configuration: Configuration, tally: Tally, chip: Chip) -> KernelRun:
    calls, running, launch = tally["calls",], tally["cycles",], configuration.launch
    launching, transferred_bytes = calls * chip.launch_cycles, tally["bursts",] * chip.dram.burst_bytes
    peak_bytes = running * chip.dram.peak_bytes_per_second / (chip.clock_ghz * 1e9)
    units = Counter(unit.kind for unit in configuration.layout.places)
    if isinstance(launch, Kernel):
        copies, tree = configuration.nests[launch].copies, _activity(launch.top, configuration.nests[launch], tally)
    else:
        copies, tree = 1, _parent(launch.name, "spatial", calls, running, _steps(launch.body, configuration, tally))
    causes = breakdown({cause: tally["path", cause] for cause in Cause} | {Cause.LAUNCH: launching}, calls)
    slowest, short_of = bottleneck(configuration, causes, tally, chip)
    return KernelRun(
        calls=calls,
        cycles=running + launching,
        copies=copies,
        units={kind.value: units[kind] for kind in Kind},
        bottleneck=slowest,
        short_of=short_of and short_of.value,
        breakdown=causes,
        transferred_bytes=transferred_bytes,
        dram_utilisation=transferred_bytes / peak_bytes if running else 0.0,
        row_hit_rate=tally["row_hits",] / max(tally["bursts",], 1),
        tree=_with_idle(tree, running + launching),
    )


def energy_breakdown(configurations: Iterable[Configuration], tally: Tally, chip: Chip) -> dict[str, float]:
    """Joules for arithmetic, for words through the PMUs' ports, for whole bursts, and for opening their rows."""
    sram_words, nests = 0.0, (nest for each in configurations for nest in each.nests.values())
    for storage in (each for nest in nests for each in nest.allocation.storage.values()):
        for model, port in storage.step_cycles:
            copies = len(storage.banks) if port.writes else 1
            words = vector_words(model, port.ref.stored) if port.along else 0
            sram_words += tally[model.stage, "steps"] * len(port.groups) * words * copies
    picojoules = {
        "compute": tally["flops",] * chip.energy.flop_pj,
        "sram": sram_words * chip.energy.sram_word_pj,
        "dram": tally["bursts",] * chip.dram.burst_bytes / WORD_BYTES * chip.energy.dram_word_pj,
        "dram_rows": (tally["bursts",] - tally["row_hits",]) * chip.energy.dram_row_pj,
    }
    return {cause: 1e-12 * each for cause, each in picojoules.items()}


def _with_idle(node: Activity, cycles: int) -> Activity:
    idle = max(cycles - node.busy_cycles - node.starved_cycles - node.blocked_cycles, 0)
    children = tuple(_with_idle(child, cycles) for child in node.children)
    return dataclasses.replace(node, idle_cycles=idle, children=children)


def _steps(body: Iterable[Step], configuration: Configuration, tally: Tally) -> Iterator[Activity]:
    """A nest's top controller goes by the nest's name, and a loop is as busy as the busiest thing in it."""
    for step in body:
        if isinstance(step, Kernel):
            top = _activity(step.top, configuration.nests[step], tally)
            yield dataclasses.replace(top, name=f"{step.name}: {top.name}")
        elif isinstance(step, Loop):
            children = list(_steps(step.body, configuration, tally))
            name = f"{step.control.name} in {step.over.name}" if step.over else step.control.name
            busy = max((child.busy_cycles for child in children), default=0)
            yield _parent(name, step.keyword, tally[step, "trips"], busy, children)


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
    found = Activity(name_of(node), kind, tally[node, "firings"], busy, starved, blocked, dict(+units), children)
    copies = range(mapped.copies if node is mapped.kernel.top else 0)
    return dataclasses.replace(found, copy_cycles=tuple(tally[node, "copy", copy] for copy in copies))
