"""Maps a kernel onto the chip: allocates units, wires them up, places and routes them, and tries again with fewer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...ir.errors import Error, Refusal
from ...ir.schedule import Controller, Kernel, Stage
from .allocate import Allocation, Allocator, runs_in_turn, units_of
from .chip import Chip
from .netlist import Kind, Net, Netlist, Unit
from .route import Layout, place_and_route

_RETRY_SHARE = 0.8  # of the units that did not route


@dataclass(frozen=True)
class Mapped:
    kernel: Kernel
    allocation: Allocation
    copies: int
    layout: Layout
    latency_cycles: Mapping[tuple[Stage, int], int]  # of each stage in each copy: hops in, its depth, and hops out
    firings: Mapping[Stage, int]  # in one call; an upper bound if tiles are skipped at run time
    refusals: tuple[Refusal, ...]  # why the earlier, larger attempts failed


def map_kernel(kernel: Kernel, chip: Chip) -> Mapped:
    _require_owned_states(kernel)
    refusals: list[Refusal] = []
    for is_frugal in (False, True):
        allocator, budget = Allocator(kernel, chip, is_frugal), units_of(chip)
        while True:
            allocation, copies = allocator.best(budget)
            wiring = _Wiring(allocation, copies)
            layout = place_and_route(wiring.netlist, chip, room=2 if refusals else 1)
            if isinstance(layout, Layout):
                latencies = wiring.latencies(layout, chip)
                return Mapped(kernel, allocation, copies, layout, latencies, allocator.firings, tuple(refusals))
            refusals.append(layout)
            if allocation is allocator.least and copies == 1:
                break
            least = allocator.least.units
            budget = {kind: max(int(_RETRY_SHARE * copies * allocation.units[kind]), least[kind]) for kind in Kind}
    message = f"kernel '{kernel.name}' does not fit on '{chip.name}': {refusals[-1].reason}"
    raise Error(message, kernel.span, "use a larger chip, smaller tiles, or no fusion")


def _require_owned_states(kernel: Kernel) -> None:
    """Stages are at different iterations at one time, so only the one that updates a state knows its value."""
    for controller in (each for each in kernel.controllers if not runs_in_turn(each)):
        for child in controller.body:
            for ref in set(controller.produces).intersection(child.consumes):
                if isinstance(child, Controller) or ref not in child.produces:
                    message = f"on this chip, only the stage that updates '{ref.name}' can read it inside a pipeline"
                    raise Error(message, child.span or kernel.span, "pass it on through a buffer")


class _Wiring:
    def __init__(self, allocation: Allocation, copies: int) -> None:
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
            return tuple(Unit(allocation.models[stage].kind, stage.name, number, copy) for number in numbers)

        for stage, model in allocation.models.items():
            width, routes = allocation.widths[stage], self._routes[stage, copy]
            self._units.update(dict.fromkeys(own(stage, range(model.units(width)))))
            chains: defaultdict[int, list[Net]] = defaultdict(list)
            for source, sink in model.links(width):
                chains[source // model.chain] += self._connect(own(stage, [source]), own(stage, [sink]))
            routes["along"] += chains.values()

            for storage in (allocation.storage[ref] for ref in stage.produces):
                banks, first = [], 0
                for bank in storage.banks:
                    name = storage.buffer.ref.name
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
