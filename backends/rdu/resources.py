"""What a kernel can be short of, and how a chip gets more of it."""

from __future__ import annotations

import enum
import operator

from ...ir.chip import Chip

Settings = dict[str, object]


class Resource(enum.StrEnum):
    PCUS = "PCUs"
    PMUS = "PMUs"
    ADDRESS_GENERATORS = "address generators"
    CHANNELS = "channels"
    COALESCING_UNITS = "coalescing units"
    BANKS = "banks"
    STREAM_WIDTH = "stream width"
    ROUTES = "routes"
    LINKS = "faster links"
    TILES = "larger tiles"  # which no chip gives


_KEYS = {
    Resource.PCUS: "pcu.count",
    Resource.PMUS: "pmu.count",
    Resource.ADDRESS_GENERATORS: "dram.address_generators",
    Resource.CHANNELS: "dram.channels",
    Resource.COALESCING_UNITS: "dram.coalescing_units",
    Resource.BANKS: "pmu.banks",
    Resource.STREAM_WIDTH: "network.link_words",
    Resource.ROUTES: "network.links",
}


def remedies(resource: Resource, chip: Chip) -> dict[str, Settings]:
    """Each change that would give the chip more of it, by its name."""
    if resource is Resource.LINKS:
        return {
            "twice the links' bandwidth": {"link.gigabytes_per_second": 2 * chip.link.gigabytes_per_second},
            "half the links' latency": {"link.latency_cycles": chip.link.latency_cycles // 2},
        }
    return {f"twice the {resource}": doubled(chip, resource)} if resource in _KEYS else {}


def doubled(chip: Chip, *resources: Resource) -> Settings:
    """With the room in the grid, or the width of a stream, that they then need."""
    values: dict[str, int] = {_KEYS[each]: 2 * operator.attrgetter(_KEYS[each])(chip) for each in resources}
    rows, columns = chip.grid.rows, chip.grid.columns
    if max(values.get("pcu.count", 0), values.get("pmu.count", 0)) > rows * columns // 2:
        values |= {"grid.rows": 2 * rows} if rows <= columns else {"grid.columns": 2 * columns}
    if values.get("pmu.banks", 0) > chip.network.link_words:
        values["network.link_words"] = values["pmu.banks"]
    return dict(values)
