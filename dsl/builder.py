"""The graph under construction: one nest for each pattern, in the region that is open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..ir.decisions import Decision
from ..ir.errors import Span
from ..ir.expr import Const, Expr, Read, indices_of
from ..ir.graph import Definition, Nest, Scatter
from ..ir.naming import described
from ..ir.program import Step, View
from ..ir.types import Axis, DType, Names, Tensor
from .limits import Budget, check_rank
from .promotion import element_as
from .values import Number, Operand, any_from_inputs, axes_of, read


@dataclass
class Region:
    """The body of the program or of a loop. Its nests are still lists, because a result may yet join one."""

    steps: list[list[Definition] | Step] = field(default_factory=list)
    producers: dict[str, list[Definition]] = field(default_factory=dict)  # the nest of each pattern's tensor
    finished: set[Tensor] = field(default_factory=set)  # made by a loop or by a nest alone, and claimed by no result

    def close(self) -> tuple[Step, ...]:
        return tuple(Nest(step[0].tensor.name, tuple(step)) if isinstance(step, list) else step for step in self.steps)


class GraphBuilder:
    def __init__(self, declared_axes: Iterable[str], entry: Span) -> None:
        self.names = Names()
        self.budget = Budget()
        self.region = Region()
        self.trip_counts: dict[Expr, int] = {}  # of each `for`, by the read of its counter
        self.remarks: list[Decision] = []
        self.loop_depth = 0
        self.in_scalar_function = False
        self.assigned: list[str] = []  # the variables that the innermost statements under way will bind
        self._declaration_order = {name: position for position, name in enumerate(declared_axes)}
        self._call = entry  # the innermost one under way that is written in the main file

    def place(self, span: Span) -> Span:
        """The graph names only the main file: what an imported function does is put at the call that led there."""
        return span if span.source is self._call.source else self._call

    def tensor(self, name: str, dtype: DType, axes: tuple[Axis, ...], *otherwise: str) -> Tensor:
        """A name that is taken says whose it is: in `k = rotate(...)`, a second `turned` is `k_turned`."""
        qualified = (f"{owner}_{name}" for owner in reversed(self.assigned) if owner not in name.split("_"))
        return Tensor(self.names.fresh(name, *qualified, *otherwise), dtype, axes)

    def _tensor_for(self, name: str | None, result: Operand, is_scatter: bool = False) -> Tensor:
        """A variable that is bound again says how: `scores`, then `scores_masked`."""
        what = described(result.element)
        if is_scatter:
            what = f"{name or what.removesuffix('_picked')}_updated"
        again = [what if what.startswith(f"{name}_") else f"{name}_{what}"] if name else []
        return self.tensor(name or what, result.dtype, result.axes, *again)

    def pattern(self, name: str | None, result: Operand, span: Span) -> Number:
        """Makes `result` a pattern of its own, unless it is a constant or a step of a scalar function."""
        if isinstance(result.element, Const) and not result.axes:
            return result.element.value if result.dtype in (DType.I32, DType.BOOL) else result
        return result if self.in_scalar_function else self.nest([(name, result)], span)[0]

    def nest(self, results: Sequence[tuple[str | None, Operand]], span: Span) -> list[Operand]:
        """Adds one nest that stores the named results, and gives the operands that read them back."""
        self.budget.count_pattern(span)
        definitions: list[Definition] = []
        stored = []
        for name, result in results:
            check_rank(len(result.axes), span)
            tensor = self._tensor_for(name, result)
            definitions.append(Definition(tensor, indices_of(tensor.axes), result.element, self.place(span)))
            self.region.producers[tensor.name] = definitions
            stored.append(read(tensor, result.from_inputs))
        self.region.steps.append(definitions)
        return stored

    def alone(self, name: str | None, result: Operand, span: Span, scatter: Scatter | None = None) -> Read:
        """Adds a nest that no other definition may join, and gives the element that reads its result."""
        self.budget.count_pattern(span)
        tensor = self._tensor_for(name, result, is_scatter=scatter is not None)
        definition = Definition(tensor, indices_of(tensor.axes), result.element, self.place(span))
        self.region.steps.append(Nest(tensor.name, (definition,), scatter))
        self.region.finished.add(tensor)
        return Read(tensor, indices_of(tensor.axes))

    def store(self, tensor: Tensor, value: Number, span: Span) -> None:
        """Defines `tensor` as `value`, converted: in the nest that produces the value if there is one, else a copy."""
        source = whole_tensor(value)
        if source in self.region.finished and (source.dtype, source.axes) == (tensor.dtype, tensor.axes):
            # Nothing may join that nest or loop, but its tensor already holds the right bytes.
            self.region.finished.remove(source)
            self.region.steps.append(View(tensor, source, self.place(span)))
            return
        nest = self.region.producers.get(source.name) if source and len(source.axes) == len(tensor.axes) else None
        body = element_as(value, tensor.dtype, span)
        if nest is None:
            self.region.steps.append([Definition(tensor, indices_of(tensor.axes), body, self.place(span))])
        else:
            nest.append(Definition(tensor, indices_of(tensor.axes), body, nest[0].span))

    def materialise(self, name: str, value: Number, like: Tensor, span: Span) -> Tensor:
        """A real tensor that holds `value`, with exactly the type and layout of `like`."""
        source = whole_tensor(value)
        if source and (source.dtype, source.axes) == (like.dtype, like.axes):
            return source
        tensor = self.tensor(name, like.dtype, like.axes)
        self.store(tensor, value, span)
        return tensor

    def joint_axes(self, operands: Sequence[Number], span: Span) -> tuple[Axis, ...]:
        """Every axis that any operand has, in an order that transposes as little data as it can."""
        tensors = [operand for operand in operands if isinstance(operand, Operand) and operand.axes]
        if all(tensor.axes == tensors[0].axes for tensor in tensors):
            return tensors[0].axes if tensors else ()
        widest_first = sorted(tensors, key=lambda tensor: (-len(tensor.axes), -_weight(tensor)))
        axes = tuple(dict.fromkeys(axis for tensor in widest_first for axis in tensor.axes))
        check_rank(len(axes), span)
        if not any_from_inputs(tensors):
            # A mask such as `index(kv) <= index(seq)` will meet data, which most likely follows the declarations.
            return self.in_declared_order(axes)
        heaviest = max(widest_first, key=_weight).axes
        in_order = iter(heaviest)
        return tuple(next(in_order) if axis in heaviest else axis for axis in axes)

    def in_declared_order(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: self._declaration_order[axis.name]))

    @contextlib.contextmanager
    def inner_region(self, begun: Region | None = None) -> Iterator[Region]:
        outer, self.region = self.region, begun or Region()
        try:
            yield self.region
        finally:
            self.region = outer

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Region]:
        """A region that will not be part of the program, so its names, patterns, calls and remarks do not count."""
        saved = self.names, self.trip_counts, self.remarks, self.budget.patterns, self.budget.calls
        self.names, self.trip_counts, self.remarks = Names(), {}, []
        try:
            with self.inner_region() as region:
                yield region
        finally:
            self.names, self.trip_counts, self.remarks, self.budget.patterns, self.budget.calls = saved

    @contextlib.contextmanager
    def call(self, span: Span) -> Iterator[None]:
        outer, self._call = self._call, self.place(span)
        try:
            yield
        finally:
            self._call = outer

    @contextlib.contextmanager
    def assignment(self, variables: Sequence[str]) -> Iterator[None]:
        outer, self.assigned = self.assigned, [*self.assigned[-2:], *variables]
        try:
            yield
        finally:
            self.assigned = outer

    @contextlib.contextmanager
    def scalar_function(self) -> Iterator[None]:
        """Within it, operators add to the expression of one pattern instead of each becoming a pattern."""
        outer, self.in_scalar_function = self.in_scalar_function, True
        try:
            yield
        finally:
            self.in_scalar_function = outer


def whole_tensor(value: Number) -> Tensor | None:
    """The tensor that `value` is, unless it is a view or a constant."""
    if isinstance(value, Operand) and isinstance(value.element, Read):
        tensor = value.element.tensor
        if axes_of(value) == tensor.axes and value.element.args == indices_of(tensor.axes):
            return tensor
    return None


def _weight(operand: Operand) -> int:
    """How much an operand's layout matters: floats before indices before masks before mere positions."""
    if not operand.from_inputs:
        return 0
    return {DType.BOOL: 1, DType.I32: 2}.get(operand.dtype, 3)
