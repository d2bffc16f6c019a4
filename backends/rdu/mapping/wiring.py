"""Turns the allocation of one nest into units and the streams between them."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ....ir.chip import Chip
from ....ir.fabric.allocation import Allocation
from ....ir.fabric.engines import ResidentCopyModel, places_of
from ....ir.fabric.memories import Storage
from ....ir.fabric.netlist import Kind, Net, Netlist, Unit
from ....ir.schedule import Engine, Stage
from ....ir.types import Tensor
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
            (stage, copy): self._allocation.depth_cycles(stage)
            + chip.network.hop_cycles * sum(map(hops, parts.values()))
            for (stage, copy), parts in self._routes.items()
        }

    def _wire(self, copy: int) -> None:
        for stage, model in self._allocation.models.items():
            width, routes = self._allocation.widths[stage], self._routes[stage, copy]
            own = functools.partial(self._units_of, stage, copy)
            self._units.update(dict.fromkeys(own(range(model.units(width)))))
            self._units.update({unit: None for place in places_of(stage) for unit in self._homes.get(place.tensor, ())})
            for chain in (each for each in model.chains(width) if len(each) > 1):
                pairs = itertools.pairwise(own(chain))
                routes["along"].append([net for source, sink in pairs for net in self._connect((source,), (sink,))])

            for place in places_of(stage) if stage.engine is Engine.LINK else ():
                routes["out"].append(self._connect(own([0]), tuple(self._homes.get(place.tensor, ()))))
            for ref in stage.produces:
                self._wire_buffer(self._allocation.storage[ref], stage, copy)

    def _wire_buffer(self, storage: Storage, writer: Stage, copy: int) -> None:
        """Each stream of the writer goes to all the banks, and each reader has one bank."""
        name, numbers = self._prefix + storage.buffer.ref.name, itertools.count()
        banks = [[Unit(Kind.PMU, name, next(numbers), copy) for _ in range(bank.pmus)] for bank in storage.banks]
        self._units.update(dict.fromkeys(unit for pmus in banks for unit in pmus))
        for _, port in storage.writers if banks else ():
            shares = zip(*(_dealt(pmus, len(port.groups)) for pmus in banks), strict=True)
            for group, share in zip(port.groups, shares, strict=True):
                sinks = tuple(unit for pmus in share for unit in pmus)
                self._routes[writer, copy]["out"].append(self._connect(self._units_of(writer, copy, group), sinks))
        for bank, pmus in zip(storage.banks, banks, strict=True):
            for reader, port in bank.readers:
                for group, sources in zip(port.groups, _dealt(pmus, len(port.groups)), strict=True):
                    sinks = self._units_of(reader.stage, copy, group)
                    self._routes[reader.stage, copy]["in"].append(self._connect(sources, sinks))

    def _units_of(self, stage: Stage, copy: int, numbers: Sequence[int]) -> tuple[Unit, ...]:
        model = self._allocation.models[stage]
        if isinstance(model, ResidentCopyModel):
            home = self._homes[places_of(stage)[0].tensor]
            return tuple(home[number % len(home)] for number in numbers if home)
        return tuple(Unit(model.kind, self._prefix + stage.name, each, copy) for each in numbers)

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
