"""Shares the chip between the nests of a spatial kernel and the tensors that stay on it."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ..analysis.aliasing import places_in_memory
from ..chip import Chip
from ..errors import Refusal
from ..program import Loop, SpatialKernel, all_steps
from ..schedule import Kernel, Stage
from ..types import Tensor
from .allocate import Allocation, Allocator, units_of
from .engines import ResidentCopyModel, places_of
from .netlist import PLURALS, Kind, Unit


@dataclass(frozen=True)
class Share:
    allocation: Allocation
    copies: int
    firings: Mapping[Stage, int]


@dataclass(frozen=True)
class Shares:
    nests: Mapping[Kernel, Share]
    homes: Mapping[Tensor, tuple[Unit, ...]]  # the PMUs of each resident tensor; none for one that fits a register

    @property
    def units(self) -> Counter[Kind]:
        units = Counter(unit.kind for unit in {unit for home in self.homes.values() for unit in home})
        for share in self.nests.values():
            units.update({kind: count * share.copies for kind, count in share.allocation.units.items()})
        return units


def room_for(chip: Chip, kernel: SpatialKernel) -> Refusal | None:
    needed, available = share_out(kernel, chip).units, units_of(chip)
    kind = max(Kind, key=lambda each: needed[each] / available[each])
    if needed[kind] <= available[kind]:
        return None
    return Refusal(f"together they need {needed[kind]} {PLURALS[kind]}, and the chip has {available[kind]}")


def share_out(kernel: SpatialKernel, chip: Chip, is_frugal: bool = False) -> Shares:
    resident = frozenset(kernel.resident)
    nests = {
        nest: _share(nest, chip, is_frugal, resident.intersection((*nest.reads, *nest.writes))) for nest in kernel.nests
    }
    ports: Counter[Tensor] = Counter()
    for allocation in (share.allocation for share in nests.values()):
        for stage, model in allocation.models.items():
            if isinstance(model, ResidentCopyModel):
                ports |= Counter({place.tensor: allocation.widths[stage][0] for place in places_of(stage)})
    homes: dict[Tensor, tuple[Unit, ...]] = {}
    slots = slots_of(kernel)
    for group in places_in_memory(kernel.body):
        tensors = [tensor for tensor in kernel.resident if tensor in group]
        if not tensors or math.prod(tensors[0].shape) <= chip.pcu.lanes:
            homes |= dict.fromkeys(tensors, ())
            continue
        size_bytes = sum(slots.get(tensor, 0) * tensor.size_bytes for tensor in tensors)
        count = max(math.ceil(size_bytes / chip.pmu.capacity_bytes), *(ports[tensor] for tensor in tensors))
        homes |= dict.fromkeys(tensors, tuple(Unit(Kind.PMU, tensors[0].name, number) for number in range(count)))
    return Shares(nests, homes)


def slots_of(kernel: SpatialKernel) -> dict[Tensor, int]:
    """How many values of each nest's result there is room for: one more for each trip that a loop may carry it."""
    carried = {tensor for step in all_steps(kernel.body) if isinstance(step, Loop) for tensor in step.writes}
    counts = {tensor: len(group & carried) for group in places_in_memory(kernel.body) for tensor in group}
    return {tensor: 1 + counts[tensor] for nest in kernel.nests for tensor in nest.writes}


@functools.lru_cache(maxsize=256)  # `join` asks about each nest in many companies
def _share(nest: Kernel, chip: Chip, is_frugal: bool, resident: frozenset[Tensor]) -> Share:
    allocator = Allocator(nest, chip, is_frugal, resident)
    return Share(*allocator.best(units_of(chip)), allocator.firings)
