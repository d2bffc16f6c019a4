"""The graph: pure definitions of whole tensors, grouped into the nests that will each become a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from .errors import Span
from .expr import Expr, Index
from .types import Tensor
from .walk import reads_in


@dataclass(frozen=True, eq=False)
class Definition:
    """`tensor[indices] = body`, at every position. One that is not `stored` exists only inside its nest."""

    tensor: Tensor
    indices: tuple[Index, ...]
    body: Expr
    span: Span | None = None
    stored: bool = True

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(read.tensor for read in reads_in([self.body])))


SCATTER_OPS = ("add", "mul", "max", "min", "replace")


@dataclass(frozen=True, eq=False)
class Scatter:
    """For each position of `indices`, in row-major order, combines `value` into a tensor at `positions`.

    What falls outside the tensor is dropped.
    """

    op: str
    indices: tuple[Index, ...]
    positions: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, eq=False)
class Nest:
    """Definitions that one kernel computes, producers first. The front end makes one nest for each pattern.

    A nest with a `scatter` has one definition, which gives its tensor's contents before the scatter.
    """

    name: str
    definitions: tuple[Definition, ...]
    scatter: Scatter | None = None

    @property
    def expressions(self) -> list[Expr]:
        scattered = [*self.scatter.positions, self.scatter.value] if self.scatter else []
        return [*(definition.body for definition in self.definitions), *scattered]

    def with_expressions(self, new: Mapping[Expr, Expr]) -> Nest:
        definitions = tuple(dataclasses.replace(each, body=new[each.body]) for each in self.definitions)
        scatter = self.scatter and dataclasses.replace(
            self.scatter, positions=tuple(new[each] for each in self.scatter.positions), value=new[self.scatter.value]
        )
        return Nest(self.name, definitions, scatter)

    @property
    def span(self) -> Span | None:
        return self.definitions[-1].span

    @property
    def reads(self) -> tuple[Tensor, ...]:
        own = {definition.tensor for definition in self.definitions}
        read = (each.tensor for each in reads_in(self.expressions))
        return tuple(tensor for tensor in dict.fromkeys(read) if tensor not in own)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(definition.tensor for definition in self.definitions if definition.stored)
