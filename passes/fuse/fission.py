"""Fission: parts a fused nest between its reductions, where its kernel would be slow or would fall back.

before:  nest:  local h[t, n] = gelu(MM(x, up));  out[t, m] = MM(h, down)       each tile of m computes all of h
after:   nest:  h[t, n] = gelu(MM(x, up))                                       nest:  out[t, m] = MM(h, down)

`grouping.py` judges one value at a time, and has to guess the tiles. Where the hardware takes only some, a wrong
guess is dear: work is repeated, a few units do it all, or the kernel is beyond the target's limits. So here each
nest is tiled on trial.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable

from ...ir.analysis.lineage import Lineage
from ...ir.errors import Refusal
from ...ir.graph import Definition, Nest
from ...ir.program import Program, Step
from ...ir.target import Target
from ...ir.types import DType, Tensor
from ...ir.verify.rounding import Roundings
from ..cost.recomputation import bytes_read, computing_seconds
from ..tile.estimates import Estimate, estimate
from ..tile.split_reduction import is_short
from .materialisation import last_narrow_points
from .rounding import retyped

# The model is rough, and fusing also saves memory, so a cut must gain much.
_LEAST_GAIN = 2  # of all the cuts in a nest
_LEAST_GAIN_OF_ONE = 1.25
_LEAST_GAIN_OF_MUCH = 3  # of the cuts that store much, over those that store little

# As shares of all that the nest reads and writes.
_LITTLE = 1 / 8
_MOST_STORED = 4

_Members = tuple[tuple[Tensor, bool], ...]  # of a nest, and whether it stores each


class Fission:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._estimates: dict[_Members, Estimate] = {}

    def cuts(self, steps: Iterable[Step]) -> dict[Tensor, Refusal]:
        """A nest with a copy of a value that is cut is about to change, so it is left for the next call."""
        cuts: dict[Tensor, Refusal] = {}
        for nest in (step for step in steps if self._target.limits and isinstance(step, Nest)):
            if all(each.tensor not in cuts for each in nest.definitions):
                plain = _without_scatter(nest)
                if candidates := _candidates(plain):
                    cuts |= _Trial(plain, candidates, self._target, self._estimates).cuts()
        return cuts


class _Trial:
    """One nest, parted in several ways. `estimates` keeps the parts that have been tiled."""

    def __init__(
        self, nest: Nest, candidates: list[Tensor], target: Target, estimates: dict[_Members, Estimate]
    ) -> None:
        wider = _wider(nest, candidates)
        self._nest = retyped(nest, wider)
        self._candidates = {wider.get(each, each): each for each in candidates}  # by how each would be stored
        self._target = target
        self._estimates = estimates
        self._reads = {each.tensor: each.reads for each in self._nest.definitions}
        self._traffic_bytes = _traffic_bytes(nest)

    def cuts(self) -> dict[Tensor, Refusal]:
        whole = self._parted_at(())
        is_quick = is_short(whole.seconds - self._target.launch_seconds, self._target)
        if not whole.falls_back and (is_quick or whole.seconds < _LEAST_GAIN * self._least_seconds()):
            return {}
        stored, generous = self._best_within(_LITTLE), self._best_within(_MOST_STORED)
        is_affordable = sum(each.size_bytes for each in generous) <= _MOST_STORED * self._traffic_bytes
        if is_affordable and self._parted_at(generous).beats(self._parted_at(stored), _LEAST_GAIN_OF_MUCH):
            stored = generous
        if not self._parted_at(stored).beats(whole, _LEAST_GAIN):
            return {}
        return {self._candidates[each]: self._refusal(each, stored) for each in stored}

    def _best_within(self, share: float) -> tuple[Tensor, ...]:
        """Starts from storing all values of up to that size, and takes back the least useful while it gains little."""
        stored = tuple(each for each in self._candidates if each.size_bytes <= share * self._traffic_bytes)
        while stored:
            alone = ((each,) for each in stored if len(stored) > 2)  # some values pay only if all of them go
            fewer = min((*itertools.combinations(stored, len(stored) - 1), *alone), key=self._parted_at)
            if self._parted_at(stored).beats(self._parted_at(fewer), _LEAST_GAIN_OF_ONE):
                break
            stored = fewer
        return stored

    def _refusal(self, value: Tensor, stored: Collection[Tensor]) -> Refusal:
        without = self._parted_at([each for each in stored if each != value])
        times = float(f"{without.seconds / self._parted_at(stored).seconds:.2g}")
        outcome = "fall back" if without.falls_back else f"take about {times:,g} times as long"
        return Refusal(f"computed where it is read, the work would {outcome}")

    def _least_seconds(self) -> float:
        """No two kernels can be faster than this."""
        target = self._target
        computing = sum(computing_seconds(each, target) for each in self._nest.definitions)
        return max(computing, self._traffic_bytes / target.dram_bytes_per_second) + 2 * target.launch_seconds

    def _parted_at(self, values: Collection[Tensor]) -> Estimate:
        """Of one kernel for each of these values, and one for the rest."""
        parts = (self._part([each], loaded=values) for each in values)
        return sum(parts, start=self._part(self._nest.writes, loaded=values))

    def _part(self, results: Collection[Tensor], loaded: Collection[Tensor]) -> Estimate:
        wanted = set(results)
        for tensor in reversed(self._reads):
            if tensor in wanted:
                wanted.update(each for each in self._reads[tensor] if each not in loaded)
        members = tuple((tensor, tensor in results) for tensor in self._reads if tensor in wanted)
        if members not in self._estimates:
            kept = (each for each in self._nest.definitions if each.tensor in wanted)
            definitions = tuple(dataclasses.replace(each, stored=each.tensor in results) for each in kept)
            self._estimates[members] = estimate(Nest(self._nest.name, definitions), self._target)
        return self._estimates[members]


def _without_scatter(nest: Nest) -> Nest:
    """The same work, with a scatter's updates as a result."""
    if (scatter := nest.scatter) is None:
        return nest
    updates = dataclasses.replace(nest.writes[0], axes=tuple(index.axis for index in scatter.indices))
    return Nest(nest.name, (*nest.definitions[:-1], Definition(updates, scatter.indices, scatter.value)))


def _candidates(nest: Nest) -> list[Tensor]:
    """Each reduction that feeds another, or better the end of the elementwise work that follows it."""
    feeding: set[Tensor] = set()
    for definition in reversed(nest.definitions):
        if definition.reduces or definition.tensor in feeding:
            feeding.update(definition.reads)
    inner = [each.tensor for each in nest.definitions if each.reduces and not each.stored and each.tensor in feeding]
    later = last_narrow_points([nest], inner)
    return list(dict.fromkeys(later.get(each, each) for each in inner))


def _wider(nest: Nest, values: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """A cut that is made for speed must cost no accuracy, so a value that its type would change is stored as f32."""
    lineage = Lineage(Program(nest.name, (), nest.reads, nest.writes, (nest,)))
    roundings = Roundings(lineage)
    changed = (value.tensor for value in lineage.among(roundings.seen & roundings.inexact(rounded=0)))
    return {each: dataclasses.replace(each, dtype=DType.F32) for each in changed if each in values}


def _traffic_bytes(nest: Nest) -> int:
    """If each operand were read only once."""
    operands: Counter[Tensor] = Counter()
    for definition in nest.definitions:
        operands |= Counter(bytes_read(definition))
    return sum(operands[each] for each in nest.reads) + sum(each.size_bytes for each in nest.writes)
