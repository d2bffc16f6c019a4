"""Takes the total of a product's result in two steps, so that `fission.py` can put a boundary between them.

before:  total = sum(f(scores) over i, j)
after:   local total_rows[i] = sum(f(scores) over j);  total = sum(total_rows over i)

A block whose rows must meet in one number has a single worker for them all, and cannot keep the matrix engine busy.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from ...ir.expr import Dot, Expr, Read, Reduce, positions_in
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.types import Axis, Names, Tensor
from ...ir.walk import postorder, rebuild_reduction, rewrite


def with_totals_by_rows(steps: list[Step], names: Names) -> Iterator[Step]:
    of_products: set[Tensor] = set()
    shapes: list[set[Axis]] = []  # of the products' results

    def in_two(node: Expr, home: Definition, made: list[Definition]) -> Expr:
        if not (isinstance(node, Reduce) and node.combiner.is_builtin and not node.free and node.dtype.is_float):
            return node
        rows, columns = node.over[:-1], node.over[-1:]
        is_of_product = not of_products.isdisjoint(home.reads) and {index.axis for index in node.over} in shapes
        if not is_of_product or min(positions_in(rows), positions_in(columns)) < 2:
            return node
        tensor = Tensor(names.fresh(f"{home.tensor.name}_rows"), node.dtype, tuple(index.axis for index in rows))
        made.append(Definition(tensor, rows, rebuild_reduction(node, columns, node.args), home.span, stored=False))
        return rebuild_reduction(node, rows, [Read(tensor, rows)])

    for step in steps:
        made: list[Definition] = []
        for each in step.definitions if is_plain_nest(step) else ():
            body = rewrite([each.body], functools.partial(in_two, home=each, made=made))[each.body]
            made.append(each if body is each.body else dataclasses.replace(each, body=body))
            products = [node for node in postorder([body]) if isinstance(node, Dot)]
            shapes += ({index.axis for index in node.free} for node in products)
            of_products.update([each.tensor] if products or not of_products.isdisjoint(each.reads) else [])
        yield Nest(step.name, tuple(made)) if is_plain_nest(step) and len(made) > len(step.definitions) else step
