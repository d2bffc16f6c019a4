"""Lengthens the short axes of a matrix product to what the tensor cores take. The arrays get zeros there, off chip."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ....ir.expr import Dot, Expr, Index, Read, Reduce, Ref, TileEnd
from ....ir.schedule import Buffer, Controller, Kernel, Stage, Statement, Store
from ....ir.types import Axis, Tensor
from ....ir.walk import postorder, reads_in, rebuild_reduction, with_args
from .plan import MATRIX_ROWS
from .transfers import Unsupported

_MULTIPLE = 16


@dataclass(frozen=True)
class Padded:
    kernel: Kernel
    lengths: Mapping[Index, int]  # of each new index, the positions that count
    tensors: Mapping[Tensor, Tensor]  # what each of the original kernel's arrays has become


def padded(kernel: Kernel) -> Padded:
    """An index that fits one tile is padded if a right operand has it. The rows are padded on chip instead."""
    ranges = [each for controller in kernel.controllers for each in controller.ranges]
    cut = {each.index for each in ranges if each.trips > 1}
    dots = [node for stage in kernel.stages for node in postorder(stage.values) if isinstance(node, Dot)]
    tall = [dot for dot in dots if dot.precision.is_narrow and sum(index.axis.size > 1 for index in dot.free) > 1]
    results = [each.indices for nest in kernel.nests for each in nest.stores if each.indices]
    sides = [index for dot in tall for index in dot.over]
    sides += [indices[-1] for dot in tall for indices in results if _has_columns_last(dot, indices)]
    short = [
        index
        for index in sides
        if index not in cut and 1 < index.axis.size < MATRIX_ROWS and index.axis.size % _MULTIPLE
    ]
    longer = {
        index: Index(Axis(index.axis.name, -(-index.axis.size // _MULTIPLE) * _MULTIPLE), index.number)
        for index in short
    }
    tensors = {tensor: tensor for tensor in (*kernel.reads, *kernel.writes)}
    if not longer:
        return Padded(kernel, {}, tensors)

    places = [each.place for nest in kernel.nests for each in nest.stores]
    for place in (*places, *(read for stage in kernel.stages for read in reads_in(stage.values))):
        axes = list(place.tensor.axes)
        for number, position in enumerate(place.args):
            if isinstance(position, Index) and position in longer:
                if position.axis.size != axes[number].size:
                    raise Unsupported(f"it reads a short stretch of '{place.tensor.name}'")
                axes[number] = longer[position].axis
        wanted = dataclasses.replace(place.tensor, axes=tuple(axes))
        if tensors[place.tensor] not in (place.tensor, wanted):
            raise Unsupported(f"'{place.tensor.name}' would need padding in two ways")
        tensors[place.tensor] = wanted
    lengths = {new: old.axis.size for old, new in longer.items()}
    return Padded(kernel.rebuilt(_Lengthener(longer, tensors).controller), lengths, tensors)


def _has_columns_last(dot: Dot, indices: tuple[Index, ...]) -> bool:
    """Whether a result has its last index from one operand of the product, and an earlier one from the other."""
    left, right = (set(arg.free) for arg in dot.args)
    own = [set(indices) & (left - right), set(indices) & (right - left)]
    return all(own) and indices[-1] in own[0] | own[1]


@dataclass(frozen=True)
class _Lengthener:
    longer: Mapping[Index, Index]
    tensors: Mapping[Tensor, Tensor]

    def controller(self, controller: Controller) -> Controller:
        """A range over such an index has one trip, and is dropped."""
        if any(isinstance(node, TileEnd) and node.index in self.longer for node in postorder(controller.bounds)):
            raise Unsupported("a bound depends on an axis that is too short for the tensor cores")
        return dataclasses.replace(
            controller,
            ranges=tuple(each for each in controller.ranges if each.index not in self.longer),
            states=tuple(map(self._buffer, controller.states)),
            buffers=tuple(map(self._buffer, controller.buffers)),
            body=tuple(self._stage(child) if isinstance(child, Stage) else child for child in controller.body),
        )

    def _stage(self, stage: Stage) -> Stage:
        new: dict[Expr, Expr] = {}
        for node in postorder(stage.values):
            args = tuple(new[arg] for arg in node.args)
            match node:
                case Index():
                    new[node] = self.longer.get(node, node)
                case Ref():
                    new[node] = self._ref(node)
                case Read():
                    new[node] = Read(self.tensors[node.tensor], args)
                case Reduce() | Dot():
                    new[node] = rebuild_reduction(node, self._indices(node.over), args)
                case _:
                    new[node] = with_args(node, args)

        def statement(each: Statement) -> Statement:
            if isinstance(each, Store):
                return dataclasses.replace(
                    each, tensor=self.tensors[each.tensor], indices=self._indices(each.indices), value=new[each.value]
                )
            return dataclasses.replace(each, target=self._ref(each.target), value=new[each.value])

        return dataclasses.replace(stage, statements=tuple(map(statement, stage.statements)))

    def _buffer(self, buffer: Buffer) -> Buffer:
        return dataclasses.replace(buffer, ref=self._ref(buffer.ref))

    def _ref(self, ref: Ref) -> Ref:
        return Ref(ref.name, ref.stored, self._indices(ref.indices))

    def _indices(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(self.longer.get(index, index) for index in indices)
