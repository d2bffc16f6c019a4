"""Stores a narrow value as f32, so that a cut which was made only for speed leaves the result as exact as it was.

On the chip a narrow float is computed as f32. It is rounded there only by a cast, or to be the operand of a product.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from ..ir.expr import Apply, Dot, Expr, Read
from ..ir.graph import Nest
from ..ir.types import DType, Tensor
from ..ir.walk import postorder, rewrite


def wider_tensors(nests: Sequence[Nest], values: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """An f32 tensor for each of the values that would lose something in its own type."""
    bodies = {each.tensor: each.body for nest in nests for each in nest.definitions}
    roots = [expression for nest in nests for expression in nest.expressions]
    read_exactly = {each.tensor for each in roots if isinstance(each, Read)}
    for node in postorder(roots):
        rounds_to = node.precision if isinstance(node, Dot) else None
        read_exactly |= {arg.tensor for arg in node.args if isinstance(arg, Read) and arg.tensor.dtype is not rounds_to}
    return {
        each: dataclasses.replace(each, dtype=DType.F32)
        for each in values
        if each.dtype.is_narrow and each in read_exactly and not _is_cast_to(each.dtype, bodies[each])
    }


def unrounded(nest: Nest, wider: Mapping[Tensor, Tensor]) -> Nest:
    def retyped(node: Expr) -> Expr:
        return Read(wider[node.tensor], node.args) if isinstance(node, Read) and node.tensor in wider else node

    nest = nest.with_expressions(rewrite(nest.expressions, retyped))
    definitions = (dataclasses.replace(each, tensor=wider.get(each.tensor, each.tensor)) for each in nest.definitions)
    return dataclasses.replace(nest, definitions=tuple(definitions))


def _is_cast_to(dtype: DType, body: Expr) -> bool:
    return isinstance(body, Apply) and body.op == f"round_{dtype}"
