"""Several devices that all run the same program, each on its own piece of some axes.

A tensor's type says where it lives. With a `Piece` among its axes, each device along that side of the mesh holds
another stretch of it. Without one they all hold the same, but for the terms of a sum that is still to be added up.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass

from .errors import Span
from .types import Axis, DType, Tensor

MOST_DEVICES = 4096


@dataclass(frozen=True)
class Side:
    """One dimension of the mesh."""

    name: str
    devices: int

    @property
    def rank(self) -> Tensor:
        """A device's position along the side, which it can read like any scalar."""
        return Tensor(self.name, DType.I32, ())


@dataclass(frozen=True)
class Piece(Axis):
    """One device's stretch of the `whole` axis. The last ones may hang over its end, and are undefined there."""

    whole: Axis
    side: Side

    @staticmethod
    def of(whole: Axis, side: Side, name: str) -> Piece:
        return Piece(name, -(-whole.size // side.devices), whole, side)

    @property
    def is_ragged(self) -> bool:
        return self.size * self.side.devices != self.whole.size


def devices_in(mesh: Iterable[Side]) -> int:
    return math.prod(side.devices for side in mesh)


def whole_axis(axis: Axis) -> Axis:
    return axis.whole if isinstance(axis, Piece) else axis


def whole_of(tensor: Tensor) -> Tensor:
    """The tensor as the caller sees it."""
    return dataclasses.replace(tensor, axes=tuple(map(whole_axis, tensor.axes)))


def place_on(side: Side, tensor: Tensor) -> int | None:
    """Which of its axes is cut along this side."""
    return next(
        (place for place, axis in enumerate(tensor.axes) if isinstance(axis, Piece) and axis.side == side), None
    )


class Exchange(enum.Enum):
    ALL_REDUCE = "all_reduce"  # each device gets the sum of what all of them hold
    REDUCE_SCATTER = "reduce_scatter"  # each gets its own piece of that sum
    ALL_GATHER = "all_gather"  # each gets all the pieces
    ALL_TO_ALL = "all_to_all"  # each trades a piece of one axis for a piece of another

    def __str__(self) -> str:
        return self.value.replace("_", "-")


@dataclass(frozen=True, eq=False)
class Collective:
    """The devices along one side make `tensor` out of their `source`s. The two types say how."""

    tensor: Tensor
    source: Tensor
    side: Side
    reason: str = ""
    span: Span | None = None

    @property
    def gathered(self) -> int | None:
        """The axis whose pieces are put together. Without one, the sources are added up."""
        return place_on(self.side, self.source)

    @property
    def scattered(self) -> int | None:
        """The axis of which each device keeps only its own piece."""
        return place_on(self.side, self.tensor)

    @property
    def kind(self) -> Exchange:
        if self.gathered is None:
            return Exchange.ALL_REDUCE if self.scattered is None else Exchange.REDUCE_SCATTER
        return Exchange.ALL_GATHER if self.scattered is None else Exchange.ALL_TO_ALL

    @property
    def hops(self) -> int:
        """An all-reduce is a reduce-scatter and then an all-gather."""
        return 2 if self.kind is Exchange.ALL_REDUCE else 1

    @property
    def link_bytes(self) -> int:
        """What each device sends, which is also what it receives."""
        others, size_bytes = self.side.devices - 1, self.source.size_bytes
        if self.kind is Exchange.ALL_GATHER:
            return others * size_bytes
        return -(-self.hops * others * size_bytes // self.side.devices)

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (self.tensor,)
