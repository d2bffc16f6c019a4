"""Steps that a pass writes: the steps so far, and the names and axes that they use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..ir.errors import Span
from ..ir.expr import Const, Expr, Index, Read, apply, indices_of, positions_in, reduce
from ..ir.graph import Definition, Nest, Scatter
from ..ir.program import Carry, Loop, Step, View
from ..ir.types import Axis, DType, Names, Tensor
from ..ir.walk import Substitution, rewrite


def whole(tensor: Tensor) -> Read:
    """An element, at the usual indices."""
    return Read(tensor, indices_of(tensor.axes))


def moved(expr: Expr, old: Iterable[Index], new: Iterable[Expr]) -> Expr:
    """The same value, at other positions."""
    return Substitution()(expr, dict(zip(old, new, strict=True)))


@dataclass
class Tape:
    names: Names
    axes: list[Axis]
    steps: list[Step] = field(default_factory=list)
    axis_names: Names | None = None  # if the program has more axes than these

    def inner(self) -> Tape:
        """For the body of a loop."""
        return Tape(self.names, self.axes, axis_names=self.axis_names)

    def axis(self, name: str, size: int) -> Axis:
        self.axes.append(Axis((self.axis_names or Names(tuple(each.name for each in self.axes))).fresh(name), size))
        return self.axes[-1]

    def tensor(self, name: str, dtype: DType, axes: Iterable[Axis]) -> Tensor:
        return Tensor(self.names.fresh(name), dtype, tuple(axes))

    def store(self, tensor: Tensor, body: Expr, span: Span | None, scatter: Scatter | None = None) -> Tensor:
        """`body` is at the tensor's usual indices."""
        self.steps.append(Nest(tensor.name, (Definition(tensor, indices_of(tensor.axes), body, span),), scatter))
        return tensor

    def pattern(self, name: str, dtype: DType, body: Expr, order: Sequence[Index], span: Span | None) -> Expr:
        """Makes a value a pattern of its own, unless it is only a view, and reads it back. Its axes follow `order`."""
        if isinstance(body, Read | Const):
            return body
        indices = tuple(index for index in dict.fromkeys((*order, *body.free)) if index in body.free)
        tensor = self.tensor(name, dtype, (index.axis for index in indices))
        return Read(self.store(tensor, moved(body, indices, indices_of(tensor.axes)), span), indices)

    def patterns(self, name: str, bodies: Sequence[Expr], order: Sequence[Index], span: Span | None) -> list[Expr]:
        """Likewise for the parts of a tuple, which share a nest, and keep the types that they are computed in."""
        parts = self.inner()
        reads = [parts.pattern(name, each.dtype, each, order, span) for each in bodies]
        if definitions := tuple(each for nest in parts.steps if isinstance(nest, Nest) for each in nest.definitions):
            self.steps.append(Nest(definitions[0].tensor.name, definitions))
        return reads

    def fenced(self, read: Expr, span: Span | None) -> Expr:
        """The same value, which is sure to be stored: `fuse` does not look through a view."""
        if not isinstance(read, Read):
            return read
        self.steps.append(
            View(view := self.tensor(read.tensor.name, read.tensor.dtype, read.tensor.axes), read.tensor, span)
        )
        return Read(view, read.args)

    def summed(
        self, name: str, dtype: DType, terms: Expr, over: Sequence[Index], order: Sequence[Index], span: Span | None
    ) -> Expr:
        """Along an index that the terms do not vary with, their sum is a multiple."""
        if not positions_in(over):
            return Const(0.0)
        if varying := tuple(index for index in over if index in terms.free):
            total = reduce("add", varying, self.pattern(f"{name}_terms", dtype, terms, order, span))
            terms = self.pattern(name, dtype, total, order, span)
        count = positions_in(index for index in over if index not in varying)
        return terms if count == 1 else apply("mul", terms, Const(float(count)))

    def copied(self, steps: Iterable[Step], copies: dict[Tensor, Tensor]) -> list[Step]:
        """The steps with a new tensor for each that they make. `copies` has some already, and is given the others."""

        def made(tensor: Tensor) -> Tensor:
            return copies.get(tensor) or copies.setdefault(tensor, self.tensor(tensor.name, tensor.dtype, tensor.axes))

        def read(node: Expr) -> Expr:
            return Read(copies.get(node.tensor, node.tensor), node.args) if isinstance(node, Read) else node

        def copy(step: Step) -> Step:
            if isinstance(step, View):
                return View(made(step.tensor), copies.get(step.source, step.source), step.span)
            if isinstance(step, Loop):
                control, tensors, body = made(step.control), [*map(made, step.writes)], tuple(map(copy, step.body))
                ends = ((copies.get(one, one) for one in (each.initial, each.next)) for each in step.carried)
                carried = tuple(Carry(tensor, *pair) for tensor, pair in zip(tensors, ends, strict=True))
                return dataclasses.replace(step, control=control, carried=carried, body=body)
            assert isinstance(step, Nest)
            definitions = tuple(dataclasses.replace(each, tensor=made(each.tensor)) for each in step.definitions)
            nest = Nest(definitions[-1].tensor.name, definitions, step.scatter)
            return nest.with_expressions(rewrite(nest.expressions, read))

        return list(map(copy, steps))
