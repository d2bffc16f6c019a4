"""Names for the axes, from what the program does along them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...ir.types import Names
from ..arrays.dims import Dim
from ..arrays.graph import Dims, Over
from .terms import Term, axes_of


def axis_names(terms: Sequence[Term], declared: Sequence[Dims], names: Names) -> dict[Dim, str]:
    """In the order of their first appearance. `declared` has the axes of each parameter and result."""
    roles: dict[Dim, str] = {}
    mentioned = (axis for term in terms for each in term.args if isinstance(each, Over) for axis in each.dims)
    order = dict.fromkeys([*(axis for axes in declared for axis in axes), *mentioned])
    for axes, role in _roles(terms, declared, list(order)):
        roles |= {axis: role for axis in axes if axis not in roles}
    return {axis: names.fresh(roles.get(axis, "part") if axis.size != 1 else "one") for axis in order}


def _roles(terms: Sequence[Term], declared: Sequence[Dims], order: list[Dim]) -> Iterator[tuple[Iterable[Dim], str]]:
    """The most telling come first."""
    products = [each for each in terms if each.op == "MM"]
    tables = {axis: each.axes for each in terms if each.op.endswith("softmax") for axis in each.over}
    yield from ((each.over, "step") for each in terms if each.op == "for")
    for product in (each for each in products if tables.keys() & {*each.over}):
        table = next(tables[axis] for axis in product.over if axis in tables)
        weights, values = sorted(map(axes_of, product.args[:2]), key=lambda axes: axes != table)
        yield product.over, "kv"
        shared = sorted((weights & values).difference(product.over), key=order.index)
        yield shared[: len(shared) > 1], "batch"
        yield weights & values, "head"
        yield sorted(weights - values, key=lambda each: (each.size, order.index(each)))[-1:], "seq"
        yield weights - values, "group"
        yield values - weights, "dim"
    yield from ((each.over, "step") for each in terms if each.op == "Scan" and each.args[0] == "affine_step")
    yield from ((each.over, "inner") for each in products)
    yield from ((each.axes - axes_of(each.args[0]), "rank") for each in terms if each.op == "TopK")
    yield from ((each.over, "entry") for each in terms if each.op == "Gather" and each.operands[1:])
    for axes in declared:
        yield from ((axes[-1:], "cols"), (axes[-2:-1], "rows"), (axes, "batch"))
    yield from ((each.over, "whole") for each in terms if each.op == "split")
