"""Names what holds a kernel back, and what that is short of."""

from __future__ import annotations

from collections import Counter

from ....ir.chip import Chip
from ....ir.fabric.allocation import units_of
from ....ir.fabric.netlist import PLURALS, Kind
from ....ir.schedule import Engine, Stage
from ..mapping import Configuration, Mapped
from .critical_path import Cause
from .machine import Tally


def bottleneck(configuration: Configuration, tally: Tally, chip: Chip) -> tuple[str, str | None]:
    """The busiest stage. If that is a copy which mostly waits for its data, what it waits for."""
    if tally["calls",] * chip.launch_cycles > tally["cycles",]:
        return "launch", None
    stages = {stage: nest for nest in configuration.nests.values() for stage in nest.kernel.stages}
    busiest = max(stages, key=lambda stage: tally[stage, "busy"] / stages[stage].copies)
    kind = stages[busiest].allocation.models[busiest].kind
    if kind is not Kind.ADDRESS_GENERATOR or tally[busiest, "work"] >= 0.9 * tally[busiest, "busy"]:
        lacking = _short_of(busiest, stages[busiest], configuration, chip)
        is_plain = lacking in (None, PLURALS[kind], "larger tiles")  # then the stage's name says it
        return busiest.name if is_plain else f"{busiest.name}, short of {lacking}", lacking
    if busiest.engine is Engine.LINK:
        return "links", "link bandwidth"
    if tally["path", Cause.COALESCING] > tally["path", Cause.DRAM]:
        return "coalescing units", "coalescing units"
    # With fewer bursts in a tile than one channel can serve during an access, more bandwidth would change nothing.
    access_bursts = (chip.dram.t_rp + chip.dram.t_rcd + chip.dram.t_cl) / chip.dram.burst_clocks
    copies = sum(tally[stage, "firings"] for stage in stages if stage.engine is Engine.COPY)
    return ("DRAM latency", "larger tiles") if tally["bursts",] < access_bursts * copies else ("DRAM", "channels")


def _short_of(stage: Stage, nest: Mapped, configuration: Configuration, chip: Chip) -> str | None:
    """Why the stage is no wider. None if it could be, but the schedule or its neighbours do not ask for that."""
    allocation, used, total = (
        nest.allocation,
        Counter(each.kind for each in configuration.layout.places),
        units_of(chip),
    )
    if stage.units:
        return None
    if allocation.parts.step_cycles[stage] > 1:
        return "banks" if chip.pmu.banks <= chip.network.link_words else "stream width"
    if not (wider := [each for each, _ in allocation.widened(stage)]):
        return "larger tiles"
    lacking = [
        {kind for kind in Kind if used[kind] + nest.copies * (each.units[kind] - allocation.units[kind]) > total[kind]}
        for each in wider
    ]
    if all(lacking):
        return PLURALS[
            max((kind for kind in Kind if any(kind in e for e in lacking)), key=lambda k: used[k] / total[k])
        ]
    return "routes" if configuration.refusals else None
