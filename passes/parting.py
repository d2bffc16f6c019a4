"""Parts a fused nest between its reductions, where its kernel would be slow or would fall back.

before:  nest:  local h[t, n] = gelu(MM(x, up));  out[t, m] = MM(h, down)       each tile of m computes all of h
after:   nest:  h[t, n] = gelu(MM(x, up))                                       nest:  out[t, m] = MM(h, down)

`grouping.py` judges one value at a time, and has to guess the tiles. Where the hardware takes only some, a wrong
guess is dear: work is repeated, a few units do it all, or the emitter refuses. So here each nest is tiled on trial.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..ir.errors import Refusal
from ..ir.graph import Nest
from ..ir.program import Step
from ..ir.target import Target
from ..ir.types import Tensor
from .cuts import last_narrow_points
from .prices import bytes_read, computing_seconds
from .tiling.estimates import Estimate, estimate

# The model is rough, and fusing also saves memory, so a cut must gain much.
_LEAST_GAIN = 2  # of all the cuts in a nest
_LEAST_GAIN_OF_ONE = 1.25
_MOST_GROWTH = 4  # no value is stored that is over this many times all that the nest reads and writes

_Members = tuple[tuple[Tensor, bool], ...]  # of a nest, and whether it stores each


class Parting:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._estimates: dict[_Members, Estimate] = {}

    def cuts(self, steps: Iterable[Step]) -> dict[Tensor, Refusal]:
        """A nest with a copy of a value that is cut is about to change, so it is left for the next call."""
        cuts: dict[Tensor, Refusal] = {}
        for nest in (step for step in steps if self._target.tiles_on_trial and isinstance(step, Nest)):
            if not nest.scatter and all(each.tensor not in cuts for each in nest.definitions):
                cuts |= self._cuts_in(nest)
        return cuts

    def _cuts_in(self, nest: Nest) -> dict[Tensor, Refusal]:
        """Starts from storing every candidate, and takes back the one that gains least, while that gains little."""
        if not (stored := _candidates(nest)):
            return {}
        reads = {each.tensor: each.reads for each in nest.definitions}

        def parted_at(values: Collection[Tensor]) -> Estimate:
            parts = (self._estimate(nest, _members(reads, [each], values)) for each in values)
            return sum(parts, start=self._estimate(nest, _members(reads, nest.writes, values)))

        whole = parted_at(())
        if not whole.falls_back and whole.seconds < _LEAST_GAIN * self._least_seconds(nest):
            return {}
        while stored:
            fewer = min(itertools.combinations(stored, len(stored) - 1), key=parted_at)
            if parted_at(stored).beats(parted_at(fewer), _LEAST_GAIN_OF_ONE):
                break
            stored = fewer
        parted = parted_at(stored)
        if whole.falls_back and not parted.falls_back:
            reason = "one kernel would fall back, since its products could not share their rows"
        else:
            reason = f"one kernel would take about {whole.seconds / parted.seconds:.0f} times as long"
        return dict.fromkeys(stored, Refusal(reason)) if parted.beats(whole, _LEAST_GAIN) else {}

    def _least_seconds(self, nest: Nest) -> float:
        """No two kernels can be faster than this."""
        target = self._target
        computing = sum(computing_seconds(each, target) for each in nest.definitions)
        return max(computing, _traffic_bytes(nest) / target.dram_bytes_per_second) + 2 * target.launch_seconds

    def _estimate(self, nest: Nest, members: _Members) -> Estimate:
        if members not in self._estimates:
            definitions = {each.tensor: each for each in nest.definitions}
            part = tuple(dataclasses.replace(definitions[tensor], stored=stored) for tensor, stored in members)
            self._estimates[members] = estimate(Nest(nest.name, part), self._target)
        return self._estimates[members]


def _members(
    reads: Mapping[Tensor, Sequence[Tensor]], results: Collection[Tensor], loaded: Collection[Tensor]
) -> _Members:
    """The results, and all that they come from, as far back as the `loaded` values."""
    wanted = set(results)
    for tensor in reversed(list(reads)):
        if tensor in wanted:
            wanted.update(each for each in reads[tensor] if each not in loaded)
    return tuple((tensor, tensor in results) for tensor in reads if tensor in wanted)


def _candidates(nest: Nest) -> tuple[Tensor, ...]:
    """Each reduction that feeds another, or better the end of the elementwise work that follows it."""
    feeding: set[Tensor] = set()
    for definition in reversed(nest.definitions):
        if definition.reduces or definition.tensor in feeding:
            feeding.update(definition.reads)
    inner = [each.tensor for each in nest.definitions if each.reduces and not each.stored and each.tensor in feeding]
    later = last_narrow_points([nest], inner)
    values = dict.fromkeys(later.get(each, each) for each in inner)
    most_bytes = _MOST_GROWTH * _traffic_bytes(nest) if values else 0
    return tuple(each for each in values if each.size_bytes <= most_bytes)


def _traffic_bytes(nest: Nest) -> int:
    """If each operand were read only once."""
    operands: Counter[Tensor] = Counter()
    for definition in nest.definitions:
        operands |= Counter(bytes_read(definition))
    return sum(operands[each] for each in nest.reads) + sum(each.size_bytes for each in nest.writes)
