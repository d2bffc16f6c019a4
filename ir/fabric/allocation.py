"""The units that one copy of a kernel's pipeline takes, for a given width of each stage."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..chip import Chip
from ..expr import Ref
from ..schedule import Buffer, Stage
from .engines import Count, EngineModel, Port, Width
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
        self.refs = {stage: list(dict.fromkeys([*stage.consumes, *stage.produces])) for stage in models}
        for stage, ref in ((stage, ref) for stage, refs in self.refs.items() for ref in refs):
            self.users[ref].append(stage)
        self.steps = functools.cache(lambda stage, width: models[stage].steps(width, models[stage].extent))
        self.step_cycles: dict[Stage, float] = {}
        self.wider = functools.cache(self._wider)
        self._ports = functools.lru_cache(maxsize=4 * len(models))(self._ports_of)

    def storage(self, ref: Ref, widths: Mapping[Stage, Width]) -> Storage:
        ports = ((stage, port) for stage in self.users[ref] for port in self._ports(stage, widths[stage]))
        accesses = [(self.models[stage], port) for stage, port in ports if port.ref is ref]
        return store_buffer(self._buffers[ref], accesses, accesses[0][0].chip, self._is_frugal)

    def _ports_of(self, stage: Stage, width: Width) -> list[Port]:
        return self.models[stage].ports(width)

    def _wider(self, stage: Stage, width: Width) -> list[Width]:
        """The next widths that are faster, by their gain for the units they take. A squarer array needs fewer ports."""
        model, steps = self.models[stage], self.steps(stage, width)

        def merit(wider: Width) -> tuple[float, int]:
            waste = self.steps(stage, wider) * math.prod(wider) / (steps * math.prod(width))
            return waste * (wider.rows + wider.columns) ** 0.5, model.units(wider)

        candidates = model.wider(width) if steps > model.depth_cycles(width) else ()
        return sorted((each for each in candidates if self.steps(stage, each) < steps), key=merit)


@dataclass(frozen=True)
class Allocation:
    parts: Parts
    widths: Mapping[Stage, Width]
    storage: Mapping[Ref, Storage]
    units: Mapping[Kind, int]
    _next: dict[tuple[Stage, Width], Allocation] = field(
        default_factory=dict
    )  # each budget grows the same way at first

    @classmethod
    def least(cls, parts: Parts) -> Allocation:
        """One unit or chain for each stage, unless the schedule pins more."""
        widths = {stage: model.of_units(stage.units or 1) for stage, model in parts.models.items()}
        storage = {ref: parts.storage(ref, widths) for ref in parts.users}
        units = dict.fromkeys(Kind, 0) | {Kind.PMU: sum(each.pmus for each in storage.values())}
        for stage, model in parts.models.items():
            units[model.kind] += model.units(widths[stage])
        return cls(parts, widths, storage, units)

    @property
    def models(self) -> Mapping[Stage, EngineModel]:
        return self.parts.models

    def step_cycles(self, stage: Stage) -> float:
        """Set by the stage's slowest port, however many of them it has."""
        if stage not in self.parts.step_cycles:
            ports = (each for ref in self.parts.refs[stage] for each in self.storage[ref].step_cycles.items())
            self.parts.step_cycles[stage] = max(
                [1.0, *(cycles for (model, _), cycles in ports if model.stage is stage)]
            )
        return self.parts.step_cycles[stage]

    def work_cycles(self, stage: Stage, count: Count | None = None) -> int:
        """One firing without its latency, by default on a whole tile."""
        width = self.widths[stage]
        steps = self.models[stage].steps(width, count) if count else self.parts.steps(stage, width)
        return math.ceil(steps * self.step_cycles(stage))

    def depth_cycles(self, stage: Stage) -> int:
        return self.models[stage].depth_cycles(self.widths[stage])

    def fits(self, budget: Budget) -> bool:
        return all(self.units[kind] <= count for kind, count in budget.items())

    def widened(self, stage: Stage, budget: Budget | None = None) -> Iterator[Allocation]:
        """With that stage faster, the best bargain first. With a `budget`, only those that fit it."""
        model, width = self.models[stage], self.widths[stage]
        room = budget[model.kind] - self.units[model.kind] + model.units(width) if budget else math.inf
        for wider in (each for each in self.parts.wider(stage, width) if model.units(each) <= room):
            if (stage, wider) not in self._next:
                self._next[stage, wider] = self._with(stage, wider)
            if not budget or self._next[stage, wider].fits(budget):
                yield self._next[stage, wider]

    def _with(self, stage: Stage, width: Width) -> Allocation:
        model, widths, units = self.models[stage], {**self.widths, stage: width}, dict(self.units)
        storage = {ref: self.parts.storage(ref, widths) for ref in self.parts.refs[stage]}
        units[model.kind] += model.units(width) - model.units(self.widths[stage])
        units[Kind.PMU] += sum(each.pmus - self.storage[ref].pmus for ref, each in storage.items())
        return Allocation(self.parts, widths, {**self.storage, **storage}, units)
