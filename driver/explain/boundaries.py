"""Why a kernel ends where it does: what it sends off chip, and what parts it from the kernel before.

The passes record the boundaries that they chose. The others were nobody's to choose, and follow from the program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...ir.decisions import Decision, Topic
from ...ir.errors import Span
from ...ir.mesh import Collective
from ...ir.program import Loop, SpatialKernel, Step, View, nests_of
from ...ir.schedule import Kernel, Store
from ...ir.types import Tensor
from ..compilation import Compilation
from .outline import Point, quoted


class Boundaries:
    def __init__(self, compilation: Compilation) -> None:
        program = compilation.last
        self._compilation = compilation
        self._sources: dict[Tensor, Tensor] = {}  # of each view, the tensor that it looks at
        self._readers: defaultdict[Tensor, list[Kernel]] = defaultdict(list)
        self._sent: set[Tensor] = set()  # to other devices
        self._carried: dict[Tensor, Loop] = {}
        self._loops: dict[Kernel, Loop | None] = {}  # the innermost one around each kernel
        self._survey(program.body, None)
        self._results = set(map(self._owner, program.outputs))
        self._spans = {each.tensor.name: each.span for nest in compilation.untiled.nests for each in nest.definitions}
        self._ranked = {nest.writes[0].name for nest in compilation.untiled.nests if nest.ranks}
        self._resident = program.resident
        self._launches = {nest: launch for launch in program.launches for nest in nests_of(launch)}

    def _survey(self, steps: Iterable[Step], loop: Loop | None) -> None:
        for step in steps:
            if isinstance(step, View):
                self._sources[step.tensor] = self._owner(step.source)
            elif isinstance(step, Kernel):
                self._loops[step] = loop
                self._sent.update(self._reads(step) if step.only_relays else ())
                for tensor in self._reads(step):
                    self._readers[tensor].append(step)
            elif isinstance(step, Collective):
                self._sent.add(self._owner(step.source))
            elif isinstance(step, SpatialKernel):
                self._survey(step.body, loop)
            elif isinstance(step, Loop):
                self._survey(step.body, step)
                ends = (each for carry in step.carried for each in (carry.initial, carry.next))
                self._carried |= dict.fromkeys(map(self._owner, ends), step)

    def names(self, tensor: Tensor) -> list[str]:
        """Its own, and those of its views. A flattened kernel writes the tensor that a decision knows as a view."""
        return [each.name for each in (tensor, *self._sources) if tensor in (each, self._owner(each))]

    def explain(self, kernel: Kernel, previous: Kernel | None, decisions: Sequence[Decision]) -> Point:
        points = [Point(each.text, each.span) for each in decisions if each.topic is Topic.APART]
        if previous and self._launches[previous] is not self._launches[kernel]:
            points += self._parting(previous, kernel)
        for tensor in kernel.writes:
            names = self.names(tensor)
            reasons = [each.reason for each in decisions if each.topic is Topic.STORED and each.subject in names]
            reasons = ["it is a result"] if tensor in self._results else reasons
            text = f"'{tensor.name}' goes off chip: {'; '.join(reasons) or self._necessity(tensor, kernel)}"
            if tensor in self._resident:
                text = f"'{tensor.name}' stays on chip"
            elif kernel.overwrites:
                text = f"'{tensor.name}' updates '{kernel.overwrites.name}' in place"
            if readers := [each.name for each in self._readers[tensor] if each is not kernel]:
                text += f" (read by {quoted(readers)})"
            points.append(Point(text, self._span(tensor, kernel)))
        return Point("Boundaries", details=points)

    def _necessity(self, tensor: Tensor, kernel: Kernel) -> str:
        if tensor in self._sent or any(send.tensor == tensor for send in kernel.sends):
            return "it crosses the links"
        if loop := self._carried.get(tensor):
            return "an 'if' passes it on" if loop.is_branch else "a loop carries it from trip to trip"
        if kernel.top.scatters:
            return "a scatter writes it, so no element is final until the kernel ends"
        if self._ranked.intersection(self.names(tensor)):
            return "a TopK writes it, so no position is final until the kernel ends"
        return self._settled() or "the pass that stored it gave no reason"

    def _parting(self, previous: Kernel, kernel: Kernel) -> Iterator[Point]:
        """Where a value passes between the two, that value's line says why they are apart."""
        loops = self._loops[previous], self._loops[kernel]
        region = "an 'if'" if any(each and each.is_branch for each in loops) else "a loop"
        reasons = {
            f"{region} begins or ends between them": loops[0] is not loops[1],
            self._settled(): True,
            "a collective lies between them": not self._sent.isdisjoint(previous.writes),
            "overlap is switched off": (previous.sends or kernel.sends) and not self._compilation.options.overlap,
            "they share nothing": set(self._reads(kernel)).isdisjoint(self._reads(previous)),
            "a scatter shares its kernel with no other result": previous.top.scatters or kernel.top.scatters,
        }
        reason = next((reason for reason, holds in reasons.items() if reason and holds), None)
        if reason and set(previous.writes).isdisjoint(self._reads(kernel)):
            yield Point(f"apart from kernel '{previous.name}': {reason}", kernel.span)

    def _settled(self) -> str | None:
        """Why `fuse` had no say, if it had none."""
        if not self._compilation.reached("fuse"):
            return "the file was already past 'fuse'"
        return None if self._compilation.options.fuse else "fusion is switched off"

    def _span(self, tensor: Tensor, kernel: Kernel) -> Span | None:
        storing = (
            stage.span
            for stage in kernel.stages
            if any(isinstance(each, Store) and each.tensor == tensor for each in stage.statements)
        )
        return self._spans.get(tensor.name) or next(storing, None) or kernel.span

    def _reads(self, kernel: Kernel) -> list[Tensor]:
        return list(dict.fromkeys(map(self._owner, kernel.reads)))

    def _owner(self, tensor: Tensor) -> Tensor:
        return self._sources.get(tensor, tensor)
