"""The units that one copy of a kernel's pipeline takes, for a given width of each stage."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..chip import Chip
from ..expr import Ref
from ..schedule import Buffer, Stage
from .engines import Count, EngineModel, Width
from .memories import Storage, store_buffer
from .netlist import Kind

Budget = Mapping[Kind, int]


def units_of(chip: Chip) -> Budget:
    return {Kind.PCU: chip.pcu.count, Kind.PMU: chip.pmu.count, Kind.ADDRESS_GENERATOR: chip.dram.address_generators}


class Parts:
    """A kernel's stages and buffers. A search meets each at the same widths many times, so this remembers them."""

    def __init__(self, models: Mapping[Stage, EngineModel], buffers: Mapping[Ref, Buffer], is_frugal: bool) -> None:
        self.models = models
        self._buffers = buffers
        self._is_frugal = is_frugal
        self.users: defaultdict[Ref, list[Stage]] = defaultdict(list)
        for stage in models:
            for ref in dict.fromkeys([*stage.consumes, *stage.produces]):
                self.users[ref].append(stage)
        self.steps = functools.cache(lambda stage, width: models[stage].steps(width, models[stage].extent))
        self.wider = functools.cache(self._wider)
        self.storage = functools.cache(self._storage)
        self._ports = functools.cache(lambda stage, width: models[stage].ports(width))
        self.least = Allocation(self, {stage: model.of_units(stage.units or 1) for stage, model in models.items()})
        self.step_cycles = dict.fromkeys(models, 1.0)  # set by a stage's slowest port, however many of them it has
        for (model, _), cycles in (pair for each in self.least.storage.values() for pair in each.step_cycles.items()):
            self.step_cycles[model.stage] = max(self.step_cycles[model.stage], cycles)

    def _storage(self, ref: Ref, widths: tuple[Width, ...]) -> Storage:
        """With those of its users."""
        users = zip(self.users[ref], widths, strict=True)
        ports = [(self.models[stage], port) for stage, width in users for port in self._ports(stage, width)]
        accesses = [(model, port) for model, port in ports if port.ref is ref]
        return store_buffer(self._buffers[ref], accesses, accesses[0][0].chip, self._is_frugal)

    def _wider(self, stage: Stage, width: Width) -> list[tuple[Width, int]]:
        """The next widths that are faster, with the units that each adds. The best bargain comes first."""
        model, steps = self.models[stage], self.steps(stage, width)

        def merit(wider: Width) -> tuple[float, int]:
            waste = self.steps(stage, wider) * math.prod(wider) / (steps * math.prod(width))
            return waste * (wider.rows + wider.columns) ** 0.5, model.units(wider)  # a squarer array needs fewer ports

        candidates = model.wider(width) if steps > model.depth_cycles(width) else ()
        faster = sorted((each for each in candidates if self.steps(stage, each) < steps), key=merit)
        return [(each, model.units(each) - model.units(width)) for each in faster]


@dataclass(frozen=True)
class Allocation:
    parts: Parts
    widths: Mapping[Stage, Width]

    @property
    def models(self) -> Mapping[Stage, EngineModel]:
        return self.parts.models

    @functools.cached_property
    def storage(self) -> dict[Ref, Storage]:
        users, width = self.parts.users.items(), self.widths.__getitem__
        return {ref: self.parts.storage(ref, tuple(map(width, stages))) for ref, stages in users}

    @functools.cached_property
    def units(self) -> dict[Kind, int]:
        units = dict.fromkeys(Kind, 0) | {Kind.PMU: sum(each.pmus for each in self.storage.values())}
        for stage, model in self.models.items():
            units[model.kind] += model.units(self.widths[stage])
        return units

    def work_cycles(self, stage: Stage, count: Count | None = None) -> int:
        """One firing without its latency, by default on a whole tile."""
        width = self.widths[stage]
        steps = self.models[stage].steps(width, count) if count else self.parts.steps(stage, width)
        return math.ceil(steps * self.parts.step_cycles[stage])

    def depth_cycles(self, stage: Stage) -> int:
        return self.models[stage].depth_cycles(self.widths[stage])

    def fits(self, budget: Budget) -> bool:
        return all(self.units[kind] <= count for kind, count in budget.items())

    def widened(self, stage: Stage, room: float = math.inf) -> Iterator[tuple[Allocation, int]]:
        """With that stage faster, for at most so many more units of its own; and how many."""
        for width, added in self.parts.wider(stage, self.widths[stage]):
            if added <= room:
                yield Allocation(self.parts, {**self.widths, stage: width}), added
