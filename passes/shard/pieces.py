"""The new axes of a sharded program, and the arithmetic between a device's positions and those of the whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ...ir.expr import Const, Dot, Expr, Index, Read, Reduction, apply, apply_all, combiner_of, constant
from ...ir.mesh import Piece, Side, whole_axis
from ...ir.types import Axis, Names, Tensor
from ...ir.walk import rebuild_reduction


class Pieces:
    def __init__(self, axes: Iterable[Axis]) -> None:
        self.axes = list(axes)
        self._names = Names(tuple(axis.name for axis in self.axes))
        self._pieces: dict[tuple[Axis, Side], Piece] = {}
        self._across: dict[Side, Axis] = {}

    def of(self, whole: Axis, side: Side) -> Piece:
        if (whole, side) not in self._pieces:
            self._pieces[whole, side] = Piece.of(whole, side, self._names.fresh(f"{whole.name}_own"))
            self.axes.append(self._pieces[whole, side])
        return self._pieces[whole, side]

    def across(self, side: Side) -> Axis:
        """An axis with a position for each device."""
        if side not in self._across:
            self._across[side] = Axis(self._names.fresh(f"{side.name}s"), side.devices)
            self.axes.append(self._across[side])
        return self._across[side]

    def recut(self, tensor: Tensor, side: Side, place: int | None) -> Tensor:
        """The tensor with this axis cut along the side, and no other."""
        axes = [whole_axis(axis) if isinstance(axis, Piece) and axis.side == side else axis for axis in tensor.axes]
        if place is not None:
            axes[place] = self.of(axes[place], side)
        return dataclasses.replace(tensor, axes=tuple(axes))


def start_of(piece: Piece) -> Expr:
    return apply("mul", Read(piece.side.rank, ()), Const(piece.size))


def position_in_whole(index: Index) -> Expr:
    return apply("add", start_of(index.axis), index) if isinstance(index.axis, Piece) else index


def without_padding(reduction: Reduction) -> Reduction:
    """A reduction over pieces, made to skip the positions past the end of their axes."""
    inside = [
        apply("lt", index, apply("sub", Const(index.axis.whole.size), start_of(index.axis)))
        for index in reduction.over
        if isinstance(index.axis, Piece) and index.axis.is_ragged
    ]
    if not inside:
        return reduction
    # Padding may hold NaN, so a product needs the zero on both sides.
    fills = [constant(0, reduction.dtype)] * 2 if isinstance(reduction, Dot) else combiner_of(reduction).identity
    args = (apply("where", apply_all("and", inside), *pair) for pair in zip(reduction.args, fills, strict=True))
    return rebuild_reduction(reduction, reduction.over, args)
