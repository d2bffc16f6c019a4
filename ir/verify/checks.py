"""The checks that nests and kernels share."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import Span
from ..expr import Dot, Expr, Index, Read, Reduce
from ..graph import Scatter
from ..mesh import Collective, Piece, whole_axis
from ..schedule import Combine
from ..types import DType, Tensor


class Invalid(Exception):
    """A broken rule. The parser turns this into an `Error`; after one of our passes, it is a fault of that pass."""

    def __init__(self, message: str, span: Span | None) -> None:
        super().__init__(message)
        self.span = span


def require(holds: object, message: str, span: Span | None) -> None:
    if not holds:
        raise Invalid(message, span)


def are_distinct(items: Iterable[object]) -> bool:
    listed = list(items)
    return len(set(listed)) == len(listed)


def are_alike(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.size_bytes) == (other.dtype, other.size_bytes)


def check_cut_once(tensor: Tensor, span: Span | None) -> None:
    sides = (axis.side for axis in tensor.axes if isinstance(axis, Piece))
    require(are_distinct(sides), f"'{tensor.name}' has two axes on one side of the mesh", span)


def check_collective(collective: Collective, span: Span | None) -> None:
    tensor, source = collective.tensor, collective.source
    shapes = []
    for each, place in ((tensor, collective.scattered), (source, collective.gathered)):
        check_cut_once(each, span)
        shapes.append([whole_axis(axis) if at == place else axis for at, axis in enumerate(each.axes)])
    is_alike = tensor.dtype is source.dtype and shapes[0] == shapes[1]
    require(is_alike, "a collective changes only which axis is cut along its side", span)
    require(collective.gathered is None or tensor.axes != source.axes, "this collective would move nothing", span)
    is_number = tensor.dtype is not DType.BOOL and not tensor.dtype.is_quantised
    require(collective.gathered is not None or is_number, f"devices cannot add up {tensor.dtype}", span)


def check_written(tensor: Tensor, indices: tuple[Index, ...], value: Expr, span: Span | None) -> None:
    has_own_indices = tuple(index.axis for index in indices) == tensor.axes and are_distinct(indices)
    require(has_own_indices, f"'{tensor.name}' must be written at one index for each of its axes", span)
    check_fills(tensor.name, tensor.dtype, indices, value, span)


def check_scatter(tensor: Tensor, scatter: Scatter | Combine, span: Span | None) -> None:
    require(tensor.axes and len(scatter.positions) == len(tensor.axes), "a scatter has a position for each axis", span)
    require(are_distinct(scatter.indices), "a scatter goes over distinct indices", span)
    require(scatter.op == "replace" or tensor.dtype is not DType.BOOL, "bools can only be replaced", span)
    check_fills(tensor.name, tensor.dtype, scatter.indices, scatter.value, span)
    for position in scatter.positions:
        check_fills("a position", DType.I32, scatter.indices, position, span)


def check_fills(name: str, dtype: DType, indices: tuple[Index, ...], value: Expr, span: Span | None) -> None:
    require(value.dtype is dtype.computed, f"'{name}' holds {dtype} but is given {value.dtype}", span)
    for index in value.free:
        require(index in indices, f"the value of '{name}' varies with '{index}', which it does not have", span)


def check_operand(node: Expr, visible: set[Tensor], span: Span | None) -> None:
    if isinstance(node, Read):
        require(node.tensor in visible, f"'{node.tensor.name}' is not available here", span)
    if isinstance(node, Reduce | Dot):
        require(node.over and are_distinct(node.over), "a reduction goes over distinct indices", span)
