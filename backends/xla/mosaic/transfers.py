"""The loads and stores of a kernel, as slices of its arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ....ir.expr import Expr, Index, Read, Ref
from ....ir.schedule import Assign, Control, Controller, Engine, Kernel, Stage, Store
from ....ir.types import Tensor
from ..targets import HOPPER


class Unsupported(Exception):
    """The reason that a kernel cannot be generated."""


@dataclass(frozen=True, eq=False)
class Transfer:
    """One load or store: the buffer, and where its tile lies in the array."""

    ref: Ref
    tensor: Tensor
    positions: tuple[Expr, ...]
    dims: tuple[Index, ...]  # the tile's, in the array's order
    slots: int
    is_shared: bool
    is_repeated: bool  # whether it happens more than once in a block
    is_sliced: bool  # if not, each element is loaded from an address of its own
    is_early: bool = False  # whether the loading warpgroup does it

    @property
    def pitch(self) -> int:
        """The length of the array's contiguous axis."""
        return next((size for size in reversed(self.tensor.shape) if size > 1), 1)

    @property
    def is_contiguous(self) -> bool:
        """Whether the tile's last dimension is the array's, axes of size 1 aside."""
        spanning = [position for position, axis in zip(self.positions, self.tensor.axes, strict=True) if axis.size > 1]
        return bool(self.dims) and spanning[-1] is self.dims[-1]

    @property
    def has_aligned_pairs(self) -> bool:
        """In the tensor cores' layout a thread moves two neighbours at once, from an address that must be aligned."""
        return self.pitch % 2 == 0 and self.dims[-1].axis.size % 2 == 0


def loads_of(kernel: Kernel, extents: Mapping[Index, int]) -> Iterator[Transfer]:
    computing = {stage.worker for stage in kernel.stages if stage.engine is not Engine.COPY}
    for stage, around in _copies(kernel):
        can_run_ahead = stage.worker not in computing and around[-1].control is Control.METAPIPE
        for each in stage.statements:
            if isinstance(each, Assign) and isinstance(each.value, Read):
                load = _transfer(kernel, extents, around, each.target, each.value)
                yield dataclasses.replace(load, is_early=load.is_shared and can_run_ahead)


def stores_of(kernel: Kernel, extents: Mapping[Index, int]) -> Iterator[Transfer]:
    for stage, around in _copies(kernel):
        for each in stage.statements:
            if isinstance(each, Store) and isinstance(each.value, Ref):
                yield _transfer(kernel, extents, around, each.value, each.place)


def _copies(kernel: Kernel) -> list[tuple[Stage, tuple[Controller, ...]]]:
    return [(node, around) for node, around in kernel.walk() if isinstance(node, Stage) and node.engine is Engine.COPY]


def _transfer(
    kernel: Kernel, extents: Mapping[Index, int], around: tuple[Controller, ...], ref: Ref, place: Read
) -> Transfer:
    tensor, buffer, top = place.tensor, kernel.buffers[ref], around[0]
    dims = [index for index in place.free if extents[index] > 1]
    varying = [
        (each, axis) for each, axis in zip(place.args, tensor.axes, strict=True) if not set(dims).isdisjoint(each.free)
    ]
    is_sliced = [
        each for each, axis in varying if isinstance(each, Index) and each.axis.size <= axis.size
    ] == dims and len(varying) == len(dims)
    if ref.stored is not tensor.dtype or set(dims) != {index for index in ref.indices if extents[index] > 1}:
        raise Unsupported(f"the copy between '{ref.name}' and '{tensor.name}' converts or broadcasts")
    is_shared = buffer.space == HOPPER.staging.name and len(dims) == 2 and is_sliced
    is_once = len(around) == 1 and top.control is Control.PARALLEL and not any(each.is_ragged for each in top.ranges)
    return Transfer(ref, tensor, place.args, tuple(dims), buffer.slots, is_shared, not is_once, is_sliced)
