"""Lengthens the axes of a product that would leave an array's rows unaligned, and so out of the copy engine's reach.

before:  nest:  out[m, n] = dot(a[m, k], b[k, n] over k)                                  k = 1001, n = 2003
after:   nest:  local a2[m, k2] = where(k2 < 1001, a[m, k2], 0);  local b2 likewise       k2 = 1024, n2 = 2048
                out2[m, n2] = dot(a2[m, k2], b2[k2, n2] over k2)
         nest:  out[m, n] = out2[m, n]

The new operands are then there to be packed. Padding that is summed is 0, and the rest is never looked at.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from ....ir.expr import Const, Dot, Expr, Index, Read, Reduce, apply, apply_all, free_in
from ....ir.graph import Definition, Nest
from ....ir.target import Role, Target
from ....ir.types import Axis, Names, Tensor
from ....ir.walk import postorder, reads_in, rebuild_reduction, replace, with_args
from ..views import MergedAxis


def padded(
    nest: Nest, target: Target, names: Names, new_axis: MergedAxis, tiled: Collection[str]
) -> tuple[Nest, list[Nest]] | None:
    """The nest over longer axes, and those that cut its results back. The user has `tiled` some, which stay."""
    multiple, longer = target.rule(Role.COLUMNS).multiple, dict[Axis, Axis]()
    for axis in _unaligned(nest, target):
        size = -(-axis.size // multiple) * multiple
        if axis.name not in tiled and (new := new_axis((Axis(f"{axis.name}_padded", size),))):
            longer[axis] = new
    if not longer:
        return None
    padding, trims = _Padding(longer, names), []
    for each in nest.definitions:
        if (tensor := padding.add(each)) != each.tensor and each.stored:
            trims.append(
                Nest(f"trim_{each.tensor.name}", (dataclasses.replace(each, body=Read(tensor, each.indices)),))
            )
    return Nest(nest.name, tuple(padding.definitions)), trims


def _unaligned(nest: Nest, target: Target) -> list[Axis]:
    """The sides of its products along which some matrix lies. Only a product may reduce them."""
    nodes = list(postorder(nest.expressions))
    dots = [node for node in nodes if isinstance(node, Dot) and _is_matrix(node)]
    sides = {index.axis for dot in dots for index in free_in(dot.args)}
    sides -= {
        index.axis for node in nodes if isinstance(node, Reduce | Dot) and node not in dots for index in node.over
    }
    sizes = {each: each.dtype.size_bytes for each in (*nest.reads, *nest.writes)}
    sizes |= {each.tensor: min(sizes[each.tensor], 2) for each in reads_in(dots) if each.tensor in sizes}  # once packed
    matrices = [each for each in sizes if sum(size > 1 for size in each.shape) > 1]
    odd = (each for each in matrices if each.shape[-1] * sizes[each] % target.staging.row_alignment_bytes)
    return list(dict.fromkeys(each.axes[-1] for each in odd if each.axes[-1] in sides and each.shape[-1] > 1))


def _is_matrix(dot: Dot) -> bool:
    return dot.precision.is_float and dot.is_matrix


class _Padding:
    def __init__(self, longer: Mapping[Axis, Axis], names: Names) -> None:
        self.definitions: list[Definition] = []
        self._longer = longer
        self._lengths = {new: old.size for old, new in longer.items()}
        self._names = names
        self._tensors: dict[Tensor, Tensor] = {}

    def add(self, definition: Definition) -> Tensor:
        new: dict[Expr, Expr] = {}
        for node in postorder([definition.body]):
            new[node] = self._node(node, [new[arg] for arg in node.args], definition)
        tensor, indices = definition.tensor, tuple(map(self._index, definition.indices))
        if indices != definition.indices:
            tensor = self._like(tensor, indices)
        self._tensors[definition.tensor] = tensor
        self.definitions.append(
            dataclasses.replace(definition, tensor=tensor, indices=indices, body=new[definition.body])
        )
        return tensor

    def _node(self, node: Expr, args: list[Expr], home: Definition) -> Expr:
        match node:
            case Index():
                return self._index(node)
            case Read(tensor) if tensor in self._tensors:
                return Read(self._tensors[tensor], tuple(args))
            case Read(tensor):
                inside: dict[Expr, Expr] = {
                    each: apply("min", each, Const(length - 1)) for each, length in self._padded(free_in(args))
                }
                return Read(tensor, tuple(map(replace(args, inside).__getitem__, args)))
            case Dot() if _is_matrix(node):
                over = tuple(map(self._index, node.over))
                return rebuild_reduction(node, over, (self._operand(arg, over, home) for arg in args))
        return with_args(node, args)

    def _operand(self, value: Expr, over: tuple[Index, ...], home: Definition) -> Expr:
        counts = [apply("lt", each, Const(length)) for each, length in self._padded(over)]
        body = apply("where", apply_all("and", counts), value, Const(0.0)) if counts else value
        if not (isinstance(value, Read) and self._padded(body.free)):
            return body
        tensor = self._like(value.tensor, indices := free_in([value, body]))
        self.definitions.append(Definition(tensor, indices, body, home.span, stored=False))
        return Read(tensor, indices)

    def _padded(self, indices: tuple[Index, ...]) -> list[tuple[Index, int]]:
        """Those of them that are, with their lengths before."""
        return [(each, self._lengths[each.axis]) for each in indices if each.axis in self._lengths]

    def _index(self, index: Index) -> Index:
        return Index(self._longer.get(index.axis, index.axis), index.number)

    def _like(self, tensor: Tensor, indices: tuple[Index, ...]) -> Tensor:
        return Tensor(self._names.fresh(f"{tensor.name}_padded"), tensor.dtype, tuple(each.axis for each in indices))
