"""Turns a batch of products whose batch axis is the last of its arrays, so that each product's matrices lie together.

before:  nest:  out[i, j, c] = gate[i, j, c] * dot(a[i, k, c], b[j, k, c] over k)
after:   nest:  mm_turned[c, i, j] = dot(a[i, k, c], b[j, k, c] over k)
         nest:  out[i, j, c] = gate[i, j, c] * mm_turned[c, i, j]

The operands are then there to be packed. Unless it is a result, the product is stored as f32, and so is not rounded.
"""

from __future__ import annotations

import dataclasses

from ....ir.expr import Dot, Read
from ....ir.graph import Definition, Nest
from ....ir.types import Names, Tensor
from ....ir.walk import postorder
from .operands import batch_of, without_dead


def turned(nest: Nest, names: Names) -> tuple[Nest, list[Nest]] | None:
    """The product's nest, and then that of the rest. It must be the only one, and share no work with the rest."""
    dots = [node for node in postorder(nest.expressions) if isinstance(node, Dot) and node.is_matrix]
    product = next((each for each in nest.definitions if [each.body] == dots), None)
    batch = batch_of(dots[0]) if product else []
    if not product or not any(each.axes[-1:] == (index.axis,) for each in nest.writes for index in batch):
        return None
    indices = tuple(sorted(product.indices, key=lambda index: index not in batch))
    place = nest.definitions.index(product)
    is_only_copied = all(isinstance(each.body, Read) for each in nest.definitions[place + 1 :])
    dtype = nest.writes[0].dtype if is_only_copied and not nest.writes[1:] else product.body.dtype
    tensor = Tensor(names.fresh(f"{product.tensor.name}_turned"), dtype, tuple(index.axis for index in indices))
    before = (dataclasses.replace(each, stored=False) for each in nest.definitions[:place])
    first = without_dead(Nest(nest.name, (*before, Definition(tensor, indices, product.body, product.span))))
    read = dataclasses.replace(product, body=Read(tensor, indices))
    rest = without_dead(
        Nest(f"turn_{nest.name}", tuple(read if each is product else each for each in nest.definitions))
    )
    is_apart = {each.tensor for each in first.definitions}.isdisjoint(each.tensor for each in rest.definitions)
    return (first, [rest]) if is_apart else None
