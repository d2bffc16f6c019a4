"""Turns the allocation of one nest into units and the streams between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ...ir.schedule import Engine, Stage
from ...ir.types import Tensor
from .allocate import Allocation
from .chip import Chip
from .engines import ResidentCopyModel, places_of
from .netlist import Kind, Net, Netlist, Unit
from .route import Layout


class Wiring:
    """`prefix` keeps the units of one nest apart from another's. `homes` has the PMUs of the resident tensors."""

    def __init__(
        self, allocation: Allocation, copies: int, prefix: str, homes: Mapping[Tensor, Sequence[Unit]]
    ) -> None:
        self._prefix = prefix
        self._homes = homes
        self._allocation = allocation
        self._units: dict[Unit, None] = {}
        self._nets: dict[Net, None] = {}
        # For each stage and copy, the routes into it, along it and out of it. A route is nets in series.
        self._routes: defaultdict[tuple[Stage, int], dict[str, list[list[Net]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for copy in range(copies):
            self._wire(copy)
        self.netlist = Netlist(tuple(self._units), tuple(self._nets))

    def latencies(self, layout: Layout, chip: Chip) -> dict[tuple[Stage, int], int]:
        def hops(routes: list[list[Net]]) -> int:
            return max((sum(layout.hops[net] for net in route) for route in routes), default=0)

        return {
            (stage, copy): self._allocation.models[stage].depth_cycles
            + chip.network.hop_cycles * sum(map(hops, parts.values()))
            for (stage, copy), parts in self._routes.items()
        }

    def _wire(self, copy: int) -> None:
        allocation = self._allocation

        def own(stage: Stage, numbers: Sequence[int]) -> tuple[Unit, ...]:
            if isinstance(allocation.models[stage], ResidentCopyModel):
                home = self._homes[places_of(stage)[0].tensor]
                return tuple(home[number] for number in numbers if home)
            return tuple(Unit(allocation.models[stage].kind, self._prefix + stage.name, each, copy) for each in numbers)

        for stage, model in allocation.models.items():
            width, routes = allocation.widths[stage], self._routes[stage, copy]
            self._units.update(dict.fromkeys(own(stage, range(model.units(width)))))
            self._units.update({unit: None for place in places_of(stage) for unit in self._homes.get(place.tensor, ())})
            chains: defaultdict[int, list[Net]] = defaultdict(list)
            for source, sink in model.links(width):
                chains[source // model.chain] += self._connect(own(stage, [source]), own(stage, [sink]))
            routes["along"] += chains.values()

            for place in places_of(stage) if stage.engine is Engine.LINK else ():
                routes["out"].append(self._connect(own(stage, [0]), tuple(self._homes.get(place.tensor, ()))))

            for storage in (allocation.storage[ref] for ref in stage.produces):
                banks, first = [], 0
                for bank in storage.banks:
                    name = self._prefix + storage.buffer.ref.name
                    banks.append([Unit(Kind.PMU, name, first + number, copy) for number in range(bank.pmus)])
                    first += bank.pmus
                self._units.update(dict.fromkeys(unit for pmus in banks for unit in pmus))
                for _, port in storage.writers if banks else ():
                    shares = zip(*(_dealt(pmus, len(port.groups)) for pmus in banks), strict=True)
                    for group, share in zip(port.groups, shares, strict=True):
                        sinks = tuple(unit for pmus in share for unit in pmus)
                        routes["out"].append(self._connect(own(stage, group), sinks))
                for bank, pmus in zip(storage.banks, banks, strict=True):
                    for reader, port in bank.readers:
                        for group, sources in zip(port.groups, _dealt(pmus, len(port.groups)), strict=True):
                            self._routes[reader.stage, copy]["in"].append(
                                self._connect(sources, own(reader.stage, group))
                            )

    def _connect(self, sources: tuple[Unit, ...], sinks: tuple[Unit, ...]) -> list[Net]:
        """A stream from many units to many is gathered at one PMU, and broadcast from there."""
        if not sources or not sinks:  # a register, which the scalar network reaches
            return []
        if len(sources) == 1 or len(sinks) == 1:
            nets = [Net(sources, sinks)]
        elif sinks[0].kind is Kind.PMU:
            nets = [Net(sources, sinks[:1]), Net(sinks[:1], sinks[1:])]
        else:
            nets = [Net(sources[1:], sources[:1]), Net(sources[:1], sinks)]
        self._nets.update(dict.fromkeys(nets))
        return nets


def _dealt(pmus: Sequence[Unit], streams: int) -> Iterator[tuple[Unit, ...]]:
    """The PMUs at the far end of each stream. With fewer PMUs than streams, neighbouring streams share one."""
    for stream in range(streams):
        start = stream * len(pmus) // streams
        yield tuple(pmus[start : max((stream + 1) * len(pmus) // streams, start + 1)])
