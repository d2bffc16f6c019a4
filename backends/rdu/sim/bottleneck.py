"""Names what holds a kernel back, and what that is short of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ....ir.chip import Chip
from ....ir.fabric.allocation import units_of
from ....ir.fabric.netlist import PLURALS, Kind
from ....ir.schedule import Stage
from ..mapping import Configuration, Mapped
from ..resources import Resource
from .machine import Tally


def bottleneck(
    configuration: Configuration, causes: Mapping[str, int], tally: Tally, chip: Chip
) -> tuple[str, Resource | None]:
    """What the critical path mostly waits for. If that is work on the chip, the busiest stage."""
    if tally["calls",] * chip.launch_cycles > tally["cycles",]:
        return "launch", None
    stages = {stage: nest for nest in configuration.nests.values() for stage in nest.kernel.stages}
    busiest = max(stages, key=lambda stage: tally[stage, "busy"] / stages[stage].copies)
    kind = stages[busiest].allocation.models[busiest].kind
    is_waiting = kind is Kind.ADDRESS_GENERATOR and tally[busiest, "work"] < 0.9 * tally[busiest, "busy"]
    if causes["links"] and causes["links"] == max(cycles for cause, cycles in causes.items() if cause != "launch"):
        return "links", Resource.LINKS
    if not is_waiting:
        lacking = _short_of(busiest, stages[busiest], configuration, chip)
        is_plain = lacking in (None, PLURALS[kind], Resource.TILES)  # then the stage's name says it
        return busiest.name if is_plain else f"{busiest.name}, short of {lacking}", lacking
    if causes["coalescing"] > causes["dram"]:
        return "coalescing units", Resource.COALESCING_UNITS
    # Channels that mostly stand idle while a copy waits for them are not asked for enough at a time.
    is_latency = 2 * tally["channel_cycles",] < chip.dram.channels * tally[busiest, "busy"] / stages[busiest].copies
    return ("DRAM latency", Resource.TILES) if is_latency else ("DRAM", Resource.CHANNELS)


def _short_of(stage: Stage, nest: Mapped, configuration: Configuration, chip: Chip) -> Resource | None:
    """Why the stage is no faster. None if it could be, but the schedule or its neighbours do not ask for that."""
    if stage.units:
        return None
    allocation = nest.allocation
    if allocation.parts.step_cycles[stage] > 1:
        return Resource.BANKS if chip.pmu.banks <= chip.network.link_words else Resource.STREAM_WIDTH
    used, total = Counter(each.kind for each in configuration.layout.places), units_of(chip)

    def lacking(added: Mapping[Kind, int]) -> set[Kind]:
        return {kind for kind in Kind if used[kind] + nest.copies * added[kind] > total[kind]}

    ways = [{k: each.units[k] - allocation.units[k] for k in Kind} for each, _ in allocation.widened(stage)]
    if is_widest := not ways:  # only more copies could then help
        ways = [allocation.units] if nest.cells.count > nest.copies and not nest.kernel.grid.copies else []
    if ways and all(map(lacking, ways)):
        fullest = max((kind for way in ways for kind in Kind if kind in lacking(way)), key=lambda k: used[k] / total[k])
        return Resource(PLURALS[fullest])
    return Resource.TILES if is_widest else Resource.ROUTES if configuration.refusals else None
