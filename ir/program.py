"""A whole program, at any point of the pipeline: its steps are nests until `tile` has run, and kernels after it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

from .decisions import Decision
from .errors import Span
from .graph import Definition, Nest
from .mesh import Collective, Side, whole_of
from .schedule import Kernel
from .types import Axis, Names, Tensor


@dataclass(frozen=True)
class Carry:
    """`tensor` starts as `initial`, becomes `next` after each trip, and keeps its last value after the loop."""

    tensor: Tensor
    initial: Tensor
    next: Tensor


@dataclass(frozen=True, eq=False)
class Loop:
    """A region that runs again and again. Only its carried tensors outlive it.

    With an axis to go `over`, the i32 scalar `control` counts along it. Without one, `control` is a carried bool
    scalar, and the loop goes on while it is true. A *branch* stops after one trip in any case.
    """

    control: Tensor
    over: Axis | None
    carried: tuple[Carry, ...]
    body: tuple[Step, ...]
    span: Span | None = None
    is_branch: bool = False

    @property
    def keyword(self) -> str:
        return "for" if self.over else "if" if self.is_branch else "while"

    @property
    def trips(self) -> Iterable[int]:
        """The numbers of those that it makes, unless its condition stops it."""
        return range(self.over.size) if self.over else range(1) if self.is_branch else itertools.count()

    @property
    def reads(self) -> tuple[Tensor, ...]:
        own = {self.control, *self.writes, *(tensor for step in self.body for tensor in step.writes)}
        read = [tensor for step in self.body for tensor in step.reads] + [carry.next for carry in self.carried]
        initial = [carry.initial for carry in self.carried]
        return tuple(dict.fromkeys(initial + [tensor for tensor in read if tensor not in own]))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(carry.tensor for carry in self.carried)


@dataclass(frozen=True, eq=False)
class Release:
    """Gives back the memory of temporaries that nothing reads again."""

    tensors: tuple[Tensor, ...]
    span: Span | None = None

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.tensors

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class View:
    """`tensor` is the bytes of `source` in another shape. It launches nothing, and takes no memory of its own."""

    tensor: Tensor
    source: Tensor
    span: Span | None = None

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (self.tensor,)


@dataclass(frozen=True, eq=False)
class SpatialKernel:
    """One launch of several tiled nests, each on units of its own, and of the loops around them.

    Its `resident` tensors stay in the chip's memory, and end with it. If it `is_overlapped`, a nest waits only where it
    needs another's result, so its other loads run ahead. Otherwise the nests take turns.
    """

    name: str
    body: tuple[Step, ...]
    resident: tuple[Tensor, ...] = ()
    is_overlapped: bool = True

    @property
    def nests(self) -> list[Kernel]:
        return [step for step in all_steps(self.body) if isinstance(step, Kernel)]

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(span for nest in self.nests for span in nest.spans)

    @property
    def span(self) -> Span | None:
        return self.spans[-1] if self.spans else None

    @property
    def reads(self) -> tuple[Tensor, ...]:
        own = {tensor for step in self.body for tensor in step.writes}
        return tuple(dict.fromkeys(tensor for step in self.body for tensor in step.reads if tensor not in own))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(tensor for step in self.body for tensor in step.writes if tensor not in self.resident)


Step: TypeAlias = Nest | Kernel | SpatialKernel | Loop | View | Release | Collective
Launch: TypeAlias = Kernel | SpatialKernel


@dataclass(frozen=True, eq=False)
class Program:
    """Steps that compute the outputs from the inputs: nests at first, and kernels after `tile`."""

    name: str
    axes: tuple[Axis, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # distinct, and each defined outside any loop
    body: tuple[Step, ...]
    samples: tuple[Definition, ...] = ()  # default values of inputs; their bodies read no tensor
    after: str = "parse"  # the last pass that has run
    target: str | None = None  # the name of the target, once a pass has looked at it
    decisions: tuple[Decision, ...] = ()
    span: Span | None = None
    donated: tuple[Tensor, ...] = ()  # the inputs whose memory the caller gives up
    mesh: tuple[Side, ...] = ()  # with one, this is the program of each device, and its tensors are that device's
    version: int = 1  # of the text form: 2 once a pass has had a say in the order of tiles and stages
    is_gradient: bool = False  # if it is derived as one, its sums may add their parts in any order
    # For an imported function with a derivative of its own. From the places of some inputs, those of some results, and
    # names for their cotangents, it gives a program like that of `grad`.
    own_gradient: Callable[[Sequence[int], Sequence[int], Sequence[str]], Program] | None = None

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The inputs as the caller gives them: whole, whatever the mesh."""
        return tuple(map(whole_of, self.inputs))

    @property
    def remarks(self) -> list[Decision]:
        return [each for each in self.decisions if each.is_remark]

    @property
    def ranks(self) -> tuple[Tensor, ...]:
        return tuple(side.rank for side in self.mesh)

    @property
    def nests(self) -> list[Nest]:
        return [step for step in all_steps(self.body) if isinstance(step, Nest)]

    @property
    def kernels(self) -> list[Kernel]:
        """Every tiled nest, those inside spatial kernels too."""
        return [step for step in all_steps(self.body) if isinstance(step, Kernel)]

    @property
    def launches(self) -> list[Launch]:
        spatial = [step for step in all_steps(self.body) if isinstance(step, SpatialKernel)]
        held = {nest for kernel in spatial for nest in kernel.nests}
        return [step for step in all_steps(self.body) if isinstance(step, Kernel | SpatialKernel) and step not in held]

    @property
    def resident(self) -> set[Tensor]:
        return {tensor for step in all_steps(self.body) if isinstance(step, SpatialKernel) for tensor in step.resident}

    def unused_names(self) -> Names:
        """A source of names for new tensors."""
        tensors = [*self.inputs, *self.ranks, *(each.tensor for nest in self.nests for each in nest.definitions)]
        for step in all_steps(self.body):
            tensors += (*step.writes, step.control) if isinstance(step, Loop) else step.writes
        return Names(tuple(tensor.name for tensor in tensors))

    def with_body(self, body: Iterable[Step], decisions: Iterable[Decision] = ()) -> Program:
        recorded = tuple(dict.fromkeys((*self.decisions, *decisions)))
        return dataclasses.replace(self, body=tuple(body), decisions=recorded)


def nests_of(launch: Launch) -> list[Kernel]:
    return [launch] if isinstance(launch, Kernel) else launch.nests


def is_plain_nest(step: Step) -> TypeGuard[Nest]:
    """Whether the step is only definitions, which can be regrouped and rewritten one by one."""
    return isinstance(step, Nest) and step.scatter is None and not step.ranks


def all_steps(body: Iterable[Step]) -> Iterator[Step]:
    """Every step in order, those inside loops and spatial kernels too."""
    for step in body:
        yield step
        if isinstance(step, Loop | SpatialKernel):
            yield from all_steps(step.body)


def map_steps(body: Iterable[Step], change: Callable[[Step], Step]) -> tuple[Step, ...]:
    """The same regions, with `change` applied to every step that is not a loop."""
    return tuple(
        dataclasses.replace(step, body=map_steps(step.body, change)) if isinstance(step, Loop) else change(step)
        for step in body
    )


def map_kernels(program: Program, change: Callable[[Kernel], tuple[Kernel, Iterable[Decision]]]) -> Program:
    """Changes every tiled nest, those inside spatial kernels too, and records what was decided of each."""
    decisions: list[Decision] = []

    def changed(step: Step) -> Step:
        if isinstance(step, SpatialKernel):
            return dataclasses.replace(step, body=map_steps(step.body, changed))
        if isinstance(step, Kernel):
            step, more = change(step)
            decisions.extend(more)
        return step

    return program.with_body(map_steps(program.body, changed), decisions)


def prepared(body: Iterable[Step], prepare: Callable[[Launch], Launch | None]) -> tuple[Step, ...]:
    """The steps with each launch as a back end will run it. Of a spatial kernel that it cannot, the nests go alone."""
    steps: list[Step] = []
    for step in body:
        if isinstance(step, Loop):
            steps.append(dataclasses.replace(step, body=prepared(step.body, prepare)))
        elif not isinstance(step, Kernel | SpatialKernel):
            steps.append(step)
        elif ready := prepare(step):
            steps.append(ready)
        elif isinstance(step, SpatialKernel):
            steps += prepared(step.body, prepare)
    return tuple(steps)


def map_regions(
    body: Iterable[Step], results: Iterable[Tensor], change: Callable[[list[Step], set[Tensor]], Iterable[Step]]
) -> tuple[Step, ...]:
    """Applies `change` to each region's steps and the tensors that must outlive them, inner regions first."""
    steps = [
        dataclasses.replace(step, body=map_regions(step.body, (carry.next for carry in step.carried), change))
        if isinstance(step, Loop)
        else step
        for step in body
    ]
    return tuple(change(steps, set(results)))
