"""Im2col: a product over several axes becomes one over a single axis, whose length suits the matrix engine.

before:  out[p, d] = dot(a[c, 14 * p + i], w[d, c, i] over c, i)
after:   local a2[p, k] = where(k < 42, a[k // 14, 14 * p + k % 14], 0);  local w2 likewise        k = 64
         out[p, d] = dot(a2[p, k], w2[d, k] over k)

The new operands are then there to be packed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ....ir.expr import Const, Dot, Expr, Index, Read, apply, positions_in
from ....ir.graph import Definition, Nest
from ....ir.target import Role, Target
from ....ir.types import Axis, Names, Tensor
from ....ir.walk import rebuild_reduction, replace, rewrite
from ..views import MergedAxis
from .operands import unmerged


def with_one_depth(
    nest: Nest, target: Target, names: Names, new_axis: MergedAxis, tiled: Collection[str]
) -> Nest | None:
    """Only where packing the operands as they are would leave their rows unaligned, or their positions computed."""
    multiple, definitions = target.rule(Role.DEPTH).multiple, list[Definition]()

    def product(node: Expr) -> Expr:
        if not (isinstance(node, Dot) and node.is_matrix and node.precision.is_float and len(node.over) > 1):
            return node
        reads, length = [each for each in node.args if isinstance(each, Read)], positions_in(node.over)
        is_plain = all(isinstance(position, Index) for each in reads for position in each.args)
        is_aligned = length * node.precision.size_bytes % target.staging.row_alignment_bytes == 0
        is_free = all(index.axis.name not in tiled and index in each.free for index in node.over for each in reads)
        if len(reads) < 2 or (is_plain and is_aligned) or not is_free:
            return node
        over = tuple(each for each in max(reads, key=lambda each: positions_in(each.free)).free if each in node.over)
        name = "_".join(each.axis.name for each in over)
        if not (axis := new_axis((Axis(f"{name}_padded", -(-length // multiple) * multiple),))):
            return node
        depth = Index(axis, 0)
        digits = dict[Expr, Expr](zip(over, unmerged(depth, tuple(each.axis for each in over)), strict=True))
        operands = []
        for read in reads:
            indices, value = (*(each for each in read.free if each not in over), depth), replace([read], digits)[read]
            body = apply("where", apply("lt", depth, Const(length)), value, Const(0.0))
            tensor = Tensor(names.fresh(f"{read.tensor.name}_rows"), read.tensor.dtype, tuple(i.axis for i in indices))
            definitions.append(Definition(tensor, indices, body, nest.span, stored=False))
            operands.append(Read(tensor, indices))
        return rebuild_reduction(node, (depth,), operands)

    for each in nest.definitions:
        body = rewrite([each.body], product)[each.body]
        definitions.append(dataclasses.replace(each, body=body))
    return Nest(nest.name, tuple(definitions)) if len(definitions) > len(nest.definitions) else None
