"""Shares the chip between the nests of a spatial kernel and the tensors that stay on it."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ..analysis.aliasing import places_in_memory
from ..analysis.counts import runs_of
from ..chip import Chip
from ..errors import Refusal
from ..program import Loop, SpatialKernel, all_steps
from ..schedule import Kernel, Stage
from ..types import Tensor
from .allocate import Allocator, Share
from .allocation import units_of
from .engines import ResidentCopyModel, places_of
from .netlist import PLURALS, Kind, Unit

_SLACK = 1 / 4  # of the launch that sharing the chip saves a nest: so much longer may it take, for want of units


@dataclass(frozen=True)
class Shares:
    nests: Mapping[Kernel, Share]
    homes: Mapping[Tensor, tuple[Unit, ...]]  # the PMUs of each resident tensor; none for one that fits a register
    held: Collection[Tensor] = ()  # those whose home is the buffer of their one reader

    @property
    def units(self) -> Counter[Kind]:
        own = (home for tensor, home in self.homes.items() if tensor not in self.held)
        units = Counter(unit.kind for unit in {unit for home in own for unit in home})
        for share in self.nests.values():
            units.update({kind: count * share.copies for kind, count in share.allocation.units.items()})
        return units


def room_for(chip: Chip, kernel: SpatialKernel) -> Refusal | None:
    needed, available = share_out(kernel, chip).units, units_of(chip)
    kind = max(Kind, key=lambda each: needed[each] / available[each])
    if needed[kind] <= available[kind]:
        return None
    return Refusal(f"together they need {needed[kind]} {PLURALS[kind]}, and the chip has {available[kind]}")


def with_spare_units(kernel: SpatialKernel, chip: Chip) -> Iterator[Shares]:
    """With no slack, if there is room for that, and if it is not the DRAM that takes most of the kernel's time."""
    lean, runs = share_out(kernel, chip).nests, dict(runs_of([kernel]))
    waiting = sum(runs[nest] * each.estimator.dram_cycles for nest, each in lean.items())
    if 2 * waiting < sum(runs[nest] * each.cycles for nest, each in lean.items()):
        shares = share_out(kernel, chip, slack=0)
        yield from [shares] if all(shares.units[kind] <= count for kind, count in units_of(chip).items()) else []


def share_out(kernel: SpatialKernel, chip: Chip, is_frugal: bool = False, slack: float = _SLACK) -> Shares:
    resident, held = frozenset(kernel.resident), dict(_held_loads(kernel, chip))
    nests = {}
    for nest in kernel.nests:
        own = resident.intersection((*nest.reads, *nest.writes))
        nests[nest] = _share(nest, chip, is_frugal, own, tuple(each for each in nest.stages if each in held), slack)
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
    for nest, share in nests.items():
        for stage in (each for each in nest.stages if each in held):
            owner, count = prefix_of(nest) + stage.produces[0].name, share.allocation.storage[stage.produces[0]].pmus
            home = tuple(Unit(Kind.PMU, owner, number) for number in range(count))
            homes |= dict.fromkeys(next(each for each in places_in_memory(kernel.body) if held[stage] in each), home)
    return Shares(nests, homes, [tensor for tensor in homes if homes[tensor] in map(homes.get, held.values())])


def prefix_of(nest: Kernel) -> str:
    """It keeps the units of one nest apart from another's."""
    return f"{nest.name}."


def _held_loads(kernel: SpatialKernel, chip: Chip) -> Iterator[tuple[Stage, Tensor]]:
    """A resident tensor that one stage loads, whole and once a run, needs no PMUs beside that stage's buffer."""
    loads = [(nest, stage, place) for nest in kernel.nests for stage in nest.stages for place in places_of(stage)]
    loads = [(nest, stage, place) for nest, stage, place in loads if stage.produces]
    slots = slots_of(kernel)
    for nest, stage, place in loads:
        if (tensor := place.tensor) not in kernel.resident or slots.get(tensor) != 1 or stage not in nest.top.body:
            continue
        group = next(each for each in places_in_memory(kernel.body) if tensor in each)
        is_only = sum(other.tensor in group for _, _, other in loads) == len(stage.statements) == nest.top.trips == 1
        is_whole = place.args == place.free and tuple(index.axis for index in place.free) == tensor.axes
        yield from [(stage, tensor)] if is_only and is_whole and tensor.size_bytes > chip.pmu.capacity_bytes else []


def slots_of(kernel: SpatialKernel) -> dict[Tensor, int]:
    """How many values of each nest's result there is room for: one more for each trip that a loop may carry it."""
    carried = {tensor for step in all_steps(kernel.body) if isinstance(step, Loop) for tensor in step.writes}
    counts = {tensor: len(group & carried) for group in places_in_memory(kernel.body) for tensor in group}
    return {tensor: 1 + counts[tensor] for nest in kernel.nests for tensor in nest.writes}


@functools.lru_cache(maxsize=256)  # `join` asks about each nest in many companies
def _share(
    nest: Kernel, chip: Chip, is_frugal: bool, resident: frozenset[Tensor], held: tuple[Stage, ...], slack: float
) -> Share:
    return Allocator(nest, chip, is_frugal, resident, held, slack * chip.launch_cycles).best(units_of(chip))
