"""A nest without its names. The layers of a model are alike but for those, and need to be tiled on trial only once."""

from __future__ import annotations

from collections.abc import Hashable

from ...ir.expr import Apply, Dot, Expr, Index, Read, Reduce, Scan
from ...ir.graph import Nest
from ...ir.types import Axis, Tensor
from ...ir.walk import postorder


def outline(nest: Nest) -> Hashable:
    """Each axis, tensor and node is known by the order in which it first appears."""
    numbers: dict[Axis | Tensor | Expr, int] = {}

    def number(thing: Axis | Tensor | Expr) -> int:
        return numbers.setdefault(thing, len(numbers))

    def axis(given: Axis) -> Hashable:
        return number(given), given.size

    def tensor(given: Tensor) -> Hashable:
        return number(given), given.dtype, *map(axis, given.axes)

    def node(given: Expr) -> Hashable:
        match given:
            case Index():
                return axis(given.axis), given.number
            case Read():
                return tensor(given.tensor)
            case Apply():
                return given.op
            case Dot():
                return given.precision, *map(node, given.over)
            case Reduce():
                return given.combiner, given.part, *map(node, given.over)
            case Scan():
                return given.combiner, given.part, given.is_backward
        return given

    nodes = tuple((number(each), node(each), *map(number, each.args)) for each in postorder(nest.expressions))
    definitions = tuple((tensor(each.tensor), each.stored, *map(node, each.indices)) for each in nest.definitions)
    scatter = nest.scatter and (nest.scatter.op, *map(node, nest.scatter.indices))
    return nodes, definitions, scatter, *map(number, nest.expressions)
