"""Reductions of a tile that lacks the rows, such as the length of each key in attention.

before:  vector biased:   biased = scores - reduce add(k_tile * k_tile over dim)
after:   vector #0:       #0 = reduce add(k_tile * k_tile over dim)
         vector biased:   biased = scores - #0

No warpgroup holds such a tile among its own rows. In a buffer of its own, the result can be prepared like an operand.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..expr import Dot, Expr, Reduce, Ref, reduce
from ..schedule import Assign, Buffer, Controller, Engine, Kernel, Stage
from ..walk import rebuild_reduction, rewrite
from .tile_shapes import TileShapes


def with_vectors_apart(kernel: Kernel, shapes: TileShapes) -> tuple[Kernel, list[Ref]]:
    """The kernel, and its new buffers."""
    vectors, products = list[Ref](), {*shapes.products, *shapes.crossing.values()}

    def lacks_rows(node: Expr) -> bool:
        if not isinstance(node, Reduce | Dot) or len(span := shapes.span(node)) != 2:
            return False
        return shapes.rows not in span and bool(shapes.wide(node.over)) and node not in products

    def stages_for(stage: Stage) -> Iterator[Stage]:
        assigns: list[Assign] = []

        def set_apart(node: Expr) -> Expr:
            if not (isinstance(node, Reduce | Dot) and lacks_rows(node)):
                return node
            if shapes.wide(node.free):
                vectors.append(Ref(f"#vector{len(vectors)}", node.dtype, node.free))
                assigns.append(Assign(vectors[-1], node))
                return vectors[-1]
            if isinstance(node, Reduce) and not node.combiner.is_builtin:
                return node
            span = shapes.span(node)
            along_rows = rebuild_reduction(node, tuple(each for each in node.over if each is not span[0]), node.args)
            return reduce(node.combiner.name if isinstance(node, Reduce) else "add", span[:1], set_apart(along_rows))

        new = rewrite(stage.values, set_apart)
        for each in assigns:
            yield Stage(f"{stage.name}{each.target.name}", Engine.VECTOR, stage.worker, (each,))
        statements = tuple(dataclasses.replace(each, value=new[each.value]) for each in stage.statements)
        yield dataclasses.replace(stage, statements=statements) if assigns else stage

    def change(loop: Controller) -> Controller:
        known, body = len(vectors), list[Stage | Controller]()
        for child in loop.body:
            body += stages_for(child) if isinstance(child, Stage) else [child]
        buffers = (Buffer(ref, shapes.target.local.name) for ref in vectors[known:])
        return dataclasses.replace(loop, buffers=(*loop.buffers, *buffers), body=tuple(body))

    return kernel.rebuilt(change) if any(map(lacks_rows, shapes.values)) else kernel, vectors
