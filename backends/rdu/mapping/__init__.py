"""Maps a kernel onto the chip: allocates units, wires them up, places and routes them, and tries again with fewer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ....ir.chip import Chip
from ....ir.errors import Error, Refusal
from ....ir.fabric.allocate import Allocator
from ....ir.fabric.allocation import Allocation, units_of
from ....ir.fabric.dealing import Cells
from ....ir.fabric.links import runs_in_turn
from ....ir.fabric.netlist import Kind, Netlist, Unit
from ....ir.fabric.sharing import Shares, prefix_of, share_out, with_spare_units
from ....ir.program import Launch, SpatialKernel, nests_of
from ....ir.schedule import Kernel, Stage
from ....ir.types import Tensor
from .route import Layout, place_and_route
from .wiring import Wiring

_RETRY_SHARE = 0.8  # of the units that did not route


@dataclass(frozen=True)
class Mapped:
    """One nest, on the chip."""

    kernel: Kernel
    allocation: Allocation
    copies: int
    cells: Cells
    latency_cycles: Mapping[tuple[Stage, int], int]  # of each stage in each copy: hops in, its depth, and hops out
    firings: int  # of all stages in one run; an upper bound if tiles are skipped at run time
    prefix: str  # of the owners of its units


@dataclass(frozen=True)
class Configuration:
    """What one launch loads the chip with."""

    launch: Launch
    nests: Mapping[Kernel, Mapped]
    homes: Mapping[Tensor, tuple[Unit, ...]]  # the PMUs of each resident tensor
    layout: Layout
    refusals: tuple[Refusal, ...]  # why the earlier, larger attempts failed


def configure(launch: Launch, chip: Chip) -> Configuration | Refusal:
    for nest in nests_of(launch):
        _require_owned_states(nest)
    refusals: list[Refusal] = []
    for shares in _attempts_alone(launch, chip) if isinstance(launch, Kernel) else _attempts_together(launch, chip):
        prefixes = {nest: "" if nest is launch else prefix_of(nest) for nest in shares.nests}
        wirings = {
            nest: Wiring(each.allocation, each.copies, prefixes[nest], shares.homes)
            for nest, each in shares.nests.items()
        }
        netlist = Netlist(
            tuple(dict.fromkeys(unit for each in wirings.values() for unit in each.netlist.units)),
            tuple(net for each in wirings.values() for net in each.netlist.nets),
        )
        layout = place_and_route(netlist, chip, room=2 if refusals else 1)
        if isinstance(layout, Layout):
            nests = {
                nest: Mapped(
                    nest,
                    each.allocation,
                    each.copies,
                    each.cells,
                    wirings[nest].latencies(layout, chip),
                    sum(each.estimator.firings[stage] for stage in nest.stages),
                    prefixes[nest],
                )
                for nest, each in shares.nests.items()
            }
            return Configuration(launch, nests, shares.homes, layout, tuple(refusals))
        refusals.append(layout)
    return refusals[-1]


def _attempts_alone(kernel: Kernel, chip: Chip) -> Iterator[Shares]:
    for is_frugal in (False, True):
        allocator, budget = Allocator(kernel, chip, is_frugal), units_of(chip)
        while True:
            allocation, copies, *_ = share = allocator.best(budget)
            yield Shares({kernel: share}, homes={})
            if allocation is allocator.least and copies == (kernel.grid.copies or 1):
                break
            least = allocator.least.units
            budget = {kind: max(int(_RETRY_SHARE * copies * allocation.units[kind]), least[kind]) for kind in Kind}


def _attempts_together(kernel: SpatialKernel, chip: Chip) -> Iterator[Shares]:
    """Once the nests have no more than they need, a further attempt only spreads them out."""
    yield from with_spare_units(kernel, chip)
    yield from (share_out(kernel, chip, is_frugal) for is_frugal in (False, False, True))


def _require_owned_states(kernel: Kernel) -> None:
    """Stages are at different iterations at one time, so only the one that updates a state knows its value."""
    for controller in (each for each in kernel.controllers if not runs_in_turn(each)):
        for child, ref in controller.foreign_reads:
            message = f"on this chip, only the stage that updates '{ref.name}' can read it inside a pipeline"
            raise Error(message, child.span or kernel.span, "pass it on through a buffer")
