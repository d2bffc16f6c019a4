"""The graph: pure definitions of whole tensors, grouped into the nests that will each become a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from .errors import Span
from .expr import Dot, Expr, Index, Ranked, Read, Reduce, Scan, positions_in
from .packing import packed_indices
from .types import Tensor
from .walk import postorder, reads_in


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

    @property
    def reduces(self) -> bool:
        """Whether an element takes in many of its operands', as a scan's does too."""
        return any(isinstance(node, Reduce | Dot | Scan | Ranked) for node in postorder([self.body]))


SCATTER_OPS = ("add", "mul", "max", "min", "replace")


@dataclass(frozen=True, eq=False)
class Scatter:
    """For each position of `indices`, in row-major order, combines `value` into a tensor at `positions`.

    What falls outside the tensor is dropped. The tensor may take over the memory of the one that it `overwrites`.
    """

    op: str
    indices: tuple[Index, ...]
    positions: tuple[Expr, ...]
    value: Expr
    overwrites: Tensor | None = None


def is_slice(tensor: Tensor, indices: tuple[Index, ...], positions: tuple[Expr, ...]) -> bool:
    """Whether a scatter fills one block at scalar positions. No two of its updates can then meet."""
    moving = [(position, axis) for position, axis in zip(positions, tensor.axes, strict=True) if position.free]
    return moving == [(index, index.axis) for index in indices]


@dataclass(frozen=True, eq=False)
class Nest:
    """Definitions that one kernel computes, producers first. The front end makes one nest for each pattern.

    A nest with a `scatter` stores only its last definition, which gives that tensor's contents before the scatter.
    One that `ranks` has no other definition.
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
    def ranks(self) -> bool:
        return isinstance(self.definitions[-1].body, Ranked)

    @property
    def scatters_a_slice(self) -> bool:
        return self.scatter is not None and is_slice(self.writes[0], self.scatter.indices, self.scatter.positions)

    @property
    def base(self) -> Tensor | None:
        """The tensor whose bytes a scatter starts from, unless it starts from a formula."""
        start = self.definitions[-1]
        if not self.scatter or not isinstance(start.body, Read) or start.body.tensor.dtype is not start.tensor.dtype:
            return None
        source, parts = start.body.tensor, [packed_indices(position) for position in start.body.args]
        is_in_order = tuple(index for each in parts for index in each) == start.indices
        return source if is_in_order and all(parts) and tuple(map(positions_in, parts)) == source.shape else None

    @property
    def overwrites(self) -> Tensor | None:
        return self.scatter.overwrites if self.scatter else None

    @property
    def in_place(self) -> Mapping[Tensor, Tensor]:
        return {self.writes[0]: self.overwrites} if self.overwrites else {}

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
