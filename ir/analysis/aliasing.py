"""Which tensors share memory, and whether an update in place would destroy a value that is still wanted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import networkx as nx

from ..errors import Refusal
from ..graph import Nest
from ..program import Loop, Program, Release, SpatialKernel, Step, View, all_steps
from ..schedule import Kernel
from ..types import Tensor
from ..walk import reads_in


class Owners(dict[Tensor, Tensor]):
    """The tensor whose memory each one uses: itself, unless it is a view or is updated in place, by a loop or not."""

    def __init__(self, body: Iterable[Step]) -> None:
        super().__init__()
        self._survey(body)

    def __missing__(self, tensor: Tensor) -> Tensor:
        return tensor

    def _survey(self, body: Iterable[Step]) -> None:
        for step in body:
            if isinstance(step, View):
                self[step.tensor] = self[step.source]
            elif isinstance(step, Nest | Kernel) and step.in_place:
                self.update({tensor: self[source] for tensor, source in step.in_place.items()})
            elif isinstance(step, Loop | SpatialKernel):
                self._survey(step.body)
            for carry in step.carried if isinstance(step, Loop) else ():
                if self[carry.next] == carry.tensor:
                    sharing = [carry.tensor, *(tensor for tensor, owner in self.items() if owner == carry.tensor)]
                    self.update(dict.fromkeys(sharing, self[carry.initial]))


def _passed_on(step: Step) -> list[tuple[Tensor, ...]]:
    """Tensors that a step makes of one another without copying. The first of each group may be any of the others."""
    if isinstance(step, Loop):
        return [(carry.tensor, carry.initial, carry.next) for carry in step.carried]
    return [(step.tensor, step.source)] if isinstance(step, View) else []


def places_in_memory(body: Iterable[Step]) -> list[set[Tensor]]:
    """All that the steps define, grouped with whatever is passed on as it: a group is on the chip or off it as one."""
    steps = list(all_steps(body))
    together = nx.utils.UnionFind(_defined_by(steps))
    for tensors in (tensors for step in steps for tensors in _passed_on(step)):
        together.union(*tensors)
    return list(together.to_sets())


def _defined_by(steps: Sequence[Step]) -> list[Tensor]:
    counters = [step.control for step in steps if isinstance(step, Loop) and step.over]
    return [*counters, *(tensor for step in steps for tensor in step.writes)]


def may_be_resident(body: Iterable[Step]) -> list[Tensor]:
    """What the steps define, less what a scatter writes or overwrites: only the DRAM's units can combine updates."""
    steps = list(all_steps(body))
    scatters = [step for step in steps if isinstance(step, Kernel) and step.top.scatters]
    scattered = {tensor for step in scatters for tensor in (*step.writes, *step.in_place.values())}
    return [tensor for tensor in _defined_by(steps) if tensor not in scattered]


def unsafe_overwrites(program: Program) -> dict[Nest | Kernel, Refusal]:
    """The steps that must not overwrite what they say they do."""
    if not any(isinstance(step, Nest | Kernel) and step.in_place for step in all_steps(program.body)):
        return {}
    groups = [group for step in all_steps(program.body) for group in _passed_on(step)]
    sources = nx.DiGraph([(tensor, source) for tensor, *others in groups for source in others])

    def arrays(tensor: Tensor) -> set[Tensor]:
        return {tensor, *(nx.descendants(sources, tensor) if tensor in sources else ())}

    kept = [tensor for tensor in program.inputs if tensor not in program.donated]
    refusals = {}
    for step, source, wanted in _overwrites(program.body, set(program.outputs)):
        destroyed = arrays(source)
        if given := next((tensor for tensor in kept if tensor in destroyed), None):
            refusals[step] = Refusal(f"the input '{given.name}' was not donated")
        elif read := sorted(tensor.name for tensor in wanted if not destroyed.isdisjoint(arrays(tensor))):
            refusals[step] = Refusal(f"'{read[0]}' is read again")
    return refusals


def _overwrites(body: Sequence[Step], afterwards: set[Tensor]) -> Iterator[tuple[Nest | Kernel, Tensor, set[Tensor]]]:
    """Each step that overwrites, what it overwrites, and the older tensors that it or a later step reads."""
    wanted = set(afterwards)
    for step in reversed([step for step in body if not isinstance(step, Release)]):
        if isinstance(step, SpatialKernel):
            yield from _overwrites(step.body, wanted)
        wanted.difference_update(step.writes)
        if isinstance(step, Loop):
            next_trip = set(Loop(step.control, step.over, (), step.body).reads).difference(step.writes)
            yield from _overwrites(step.body, wanted | next_trip | {carry.next for carry in step.carried})
        elif isinstance(step, Nest | Kernel):
            sources = [*step.in_place.values()]
            for place, source in enumerate(sources):
                yield step, source, wanted.union(_operands(step), sources[:place])
        wanted.update(step.reads)


def _operands(step: Nest | Kernel) -> Iterable[Tensor]:
    if isinstance(step, Kernel):
        return step.loads
    start = len(step.definitions) - 1
    return (read.tensor for read in reads_in(step.expressions[:start] + step.expressions[start + 1 :]))
