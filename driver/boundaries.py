"""Why a kernel ends where it does: what it sends off chip, and what parts it from the kernel before.

`fuse` remarks on the boundaries that it chose. The others were never its to choose, and follow from the program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..ir.errors import Remark, Span
from ..ir.mesh import Collective
from ..ir.program import Loop, SpatialKernel, Step, View, all_steps, nests_of
from ..ir.schedule import Kernel, Store
from ..ir.target import Target
from ..ir.types import Tensor
from .compilation import Compilation
from .outline import Point, quoted


class Boundaries:
    def __init__(self, compilation: Compilation, target: Target) -> None:
        program = compilation.last
        self._may_join = target.spatial and compilation.reached("join")
        self._compilation = compilation
        self._sources: dict[Tensor, Tensor] = {}  # of each view, the tensor that it looks at
        self._readers: defaultdict[Tensor, list[Kernel]] = defaultdict(list)
        self._sent: set[Tensor] = set()  # to other devices
        self._carried: set[Tensor] = set()
        self._loops: dict[Kernel, Loop | None] = {}  # the innermost one around each kernel
        self._survey(program.body, None)
        self._results = set(map(self._owner, program.outputs))

        nests = compilation.untiled.nests
        self._spans = {each.tensor.name: each.span for nest in nests for each in nest.definitions}
        self._viewed = {step.source.name for step in all_steps(compilation.untiled.body) if isinstance(step, View)}
        self._remarks = {remark.stored: remark for remark in program.remarks}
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
                self._carried |= {self._owner(each) for carry in step.carried for each in (carry.initial, carry.next)}

    def remark_on(self, tensor: Tensor) -> Remark | None:
        return self._remarks.get(tensor.name)

    def explain(self, kernel: Kernel, previous: Kernel | None) -> Point:
        is_apart = previous and self._launches[previous] is not self._launches[kernel]
        points = list(self._parting(previous, kernel)) if previous and is_apart else []
        for tensor in kernel.writes:
            remark = self.remark_on(tensor)
            text = remark.text if remark else f"'{tensor.name}' goes off chip: {self._reason(tensor, kernel)}"
            if tensor in self._resident:
                text = f"'{tensor.name}' stays on chip"
            elif kernel.overwrites:
                text = f"'{tensor.name}' updates '{kernel.overwrites.name}' in place"
            if readers := [each.name for each in self._readers[tensor] if each is not kernel]:
                text += f" (read by {quoted(readers)})"
            points.append(Point(text, self._span(tensor, kernel)))
        return Point("Boundaries", details=points)

    def _reason(self, tensor: Tensor, kernel: Kernel) -> str:
        readers = self._readers[tensor]
        if tensor in self._results:
            return "it is a result"
        if tensor in self._sent or any(send.tensor == tensor for send in kernel.sends):
            return "it crosses the links"
        if tensor in self._carried:
            is_inside = self._may_join and any(
                step is self._loops[kernel] for step in all_steps([self._launches[kernel]])
            )
            return "a loop carries it from trip to trip" + ", and its first or last value is off chip" * is_inside
        if any(self._loops[reader] is not self._loops[kernel] for reader in readers):
            return "it is made once, and a loop reads it on every trip"
        if kernel.top.scatters:
            return "a scatter writes it, so no element is final until the kernel ends"
        if self._compilation.reached("tile") and tensor.name not in self._spans:
            return "it holds the partial states of a split sweep"
        if settled := self._settled():
            return settled
        if any(reader.top.scatters for reader in readers):
            return "a scatter reads it"
        if readers and all(self._launches[reader] is self._launches[kernel] for reader in readers):
            return "it is too large to stay on chip beside the tiles"
        if tensor.name in self._viewed:
            return "it is read in another shape, through a view"
        return "'fuse' left it between two kernels, and gave no reason"

    def _parting(self, previous: Kernel, kernel: Kernel) -> Iterator[Point]:
        """Where a value passes between the two, that value's line says why they are apart."""
        if not set(previous.writes).isdisjoint(self._reads(kernel)):
            return
        shared = [tensor.name for tensor in self._reads(kernel) if tensor in self._reads(previous)]
        if self._loops[previous] is not self._loops[kernel]:
            reason = "a loop begins or ends between them"
        elif settled := self._settled():
            reason = settled
        elif not self._sent.isdisjoint(previous.writes) and not self._may_join:
            reason = "a collective lies between them"
        elif (previous.sends or kernel.sends) and not self._compilation.options.overlap:
            reason = "overlap is switched off"
        elif self._may_join:
            reason = "the chip has no room for both"
        elif not shared:
            reason = "they share nothing, so joining them would save no traffic"
        elif previous.top.scatters or kernel.top.scatters:
            reason = "a scatter shares its kernel with no other result"
        else:
            mine, theirs = ({axis for each in one.writes for axis in each.axes} for one in (kernel, previous))
            nested = mine <= theirs or theirs <= mine
            obstacle = "'fuse' did not join them" if nested else "each has a result with an axis that the other lacks"
            reason = f"both read {quoted(shared)}, but {obstacle}"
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
