"""The memories of a mesh's devices, in NumPy: dealing the inputs out, collectives, and putting results together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...ir.mesh import Collective, Piece, Side, whole_of
from ...ir.program import Program, View, all_steps
from ...ir.types import Tensor
from ..evaluator import Array
from .tiles import poisoned

Tensors = dict[Tensor, Array]  # what one device holds; an array is None when only the time is wanted


class Devices:
    """A program without a mesh has one."""

    def __init__(self, program: Program, arrays: Sequence[Array]) -> None:
        self._program = program
        self._held: list[Tensors] = []
        for ranks in itertools.product(*(range(side.devices) for side in program.mesh)):
            tensors: Tensors = {
                tensor: np.asarray(rank, np.int32) for tensor, rank in zip(program.ranks, ranks, strict=True)
            }
            for tensor, array in zip(program.inputs, arrays, strict=True):
                array = None if array is None else _own_part(array, tensor, tensors)
                # A donated input is copied to the chip, as it were: the caller's may be read-only, or passed twice.
                is_copied = tensor in program.donated and array is not None
                tensors[tensor] = np.array(array, order="C") if is_copied else array
            self._held.append(tensors)

    def __iter__(self) -> Iterator[Tensors]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, number: int) -> Tensors:
        return self._held[number]

    def results(self) -> tuple[Array, ...]:
        """What a loop hands on may be the very array of an input or of another result, so a view is copied."""
        views = {step.tensor for step in all_steps(self._program.body) if isinstance(step, View)}
        wholes = {tensor: self._whole(tensor) for tensor in self._program.outputs}
        return tuple(np.array(array) if tensor in views else array for tensor, array in wholes.items())

    def exchanged(self, collective: Collective, sources: Sequence[Array]) -> list[Array]:
        """What each device gets, given the source of each."""
        received: dict[int, Array] = {}
        for group in self._groups(collective.side):
            parts = [sources[number] for number in group]
            if (place := collective.gathered) is None:
                wide = np.float32 if collective.source.dtype.is_narrow else None
                whole = functools.reduce(np.add, (np.asarray(part, wide) for part in parts)).astype(parts[0].dtype)
            else:
                whole = np.concatenate(parts, place).take(range(whole_of(collective.source).shape[place]), place)
            for rank, number in enumerate(group):
                place = collective.scattered
                received[number] = whole if place is None else _piece(whole, collective.tensor, place, rank)
        return [received[number] for number in range(len(self))]

    def _groups(self, side: Side) -> list[list[int]]:
        """The devices that differ only in their rank along the side."""
        mesh = self._program.mesh
        numbers = np.arange(len(self)).reshape([each.devices for each in mesh])
        return [list(row) for row in np.moveaxis(numbers, mesh.index(side), -1).reshape(-1, side.devices)]

    def _whole(self, tensor: Tensor) -> Array:
        if whole_of(tensor) == tensor:
            return self[0][tensor]
        whole = np.empty(whole_of(tensor).shape, self[0][tensor].dtype)
        for tensors in reversed(self._held):
            stretches: list[Any] = [slice(None)] * len(tensor.axes)
            for place, rank in _cuts(tensor, tensors):
                stretches[place] = slice(rank * tensor.shape[place], (rank + 1) * tensor.shape[place])
            target = whole[tuple(stretches)]
            target[...] = tensors[tensor][tuple(map(slice, target.shape))]
        return whole


def _cuts(tensor: Tensor, tensors: Tensors) -> list[tuple[int, int]]:
    """Each axis that is cut, and which piece of it a device has."""
    return [(place, int(tensors[axis.side.rank])) for place, axis in enumerate(tensor.axes) if isinstance(axis, Piece)]


def _own_part(array: Array, tensor: Tensor, tensors: Tensors) -> Array:
    for place, rank in _cuts(tensor, tensors):
        array = _piece(array, tensor, place, rank)
    return array


def _piece(array: Array, tensor: Tensor, place: int, rank: int) -> Array:
    length = tensor.shape[place]
    piece = array[(*[slice(None)] * place, slice(rank * length, (rank + 1) * length))]
    if not (missing := length - piece.shape[place]):
        return piece
    padding = poisoned((*piece.shape[:place], missing, *piece.shape[place + 1 :]), tensor.dtype)
    return np.concatenate([piece, padding.astype(piece.dtype)], place)
