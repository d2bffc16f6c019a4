"""`Map`, `Zip` and `MM`."""

from __future__ import annotations

import math

from ...ir.errors import Error
from ...ir.expr import Dot, apply, indices_of
from ...ir.types import Axis, DType
from ..calls import Argument, Call
from ..promotion import arithmetic_type, as_operand, element_as, join
from ..tasks import Task
from ..values import Builtin, Number, Operand, Value, any_from_inputs, axes_of, describe
from .scalars import elementwise


def _map(call: Call) -> Task[Value]:
    return _across(call, [call["x"]])


def _zip(call: Call) -> Task[Value]:
    return _across(call, call["*operands"].parts())


def _across(call: Call, arguments: list[Argument]) -> Task[Value]:
    """Calls `f` once, on whole operands, while the builder gathers its operations into one expression."""
    function, place = call["f"].function(), call["f"].span
    operands = [argument.number() for argument in arguments]
    with call.graph.scalar_function():
        result = yield call.invoke(function, [Argument(operand, place) for operand in operands], place)
    if not isinstance(result, Operand | int | float):
        repair = f"write one {call.name} for each result" if isinstance(result, tuple) else None
        raise Error(f"the function of a {call.name} gives one number, not {describe(result)}", place, repair)
    if not any(isinstance(number, Operand) for number in (*operands, result)):
        return result
    result = as_operand(result, place)
    # The result brings the axes of any tensor that the function named from outside.
    return elementwise(call, [*operands, result], result.dtype, result.element)


def _matrix_multiply(call: Call) -> Number:
    left, right = (as_operand(call[parameter].number(), call.span) for parameter in ("x", "y"))
    call["over"].axes_among(axes_of(left), "the first operand")
    over = call["over"].axes_among(axes_of(right), "the second operand")
    batch = [axis for axis in left.axes if axis in right.axes]
    axes = tuple(
        axis for axis in dict.fromkeys((*batch, *_rows(left.axes, batch, over), *right.axes)) if axis not in over
    )
    precision = _precision(left.dtype, right.dtype)
    factors = tuple(element_as(operand, precision, call.span) for operand in (left, right))
    # The result lacks the summed axes, so their usual indices are free to be bound.
    element = Dot(precision, indices_of(over), factors) if over else apply("mul", *factors)
    result = Operand(precision, axes, element, any_from_inputs([left, right]))
    return call.graph.pattern(call.result_name(), result, call.span)


def _rows(axes: tuple[Axis, ...], batch: list[Axis], over: tuple[Axis, ...]) -> list[Axis]:
    """From [seq, head, group], `group` moves forward with `head`, so that the rows of a tall matrix stay together."""
    last = max((axes.index(axis) for axis in batch if axis not in over), default=0)
    tall = [axis for axis in axes[:last] if axis.size > math.prod(each.size for each in over)]
    return sorted(axes, key=tall.__contains__)


def _precision(left: DType, right: DType) -> DType:
    """Unlike elsewhere, a 16-bit float wins over f32: that keeps the product on the matrix engine."""
    narrow = [dtype for dtype in (left, right) if dtype.is_narrow]
    return arithmetic_type(join(narrow or [left, right]))


PATTERNS = (
    Builtin("Map", ("f", "x"), _map, is_scalar=True),
    Builtin("Zip", ("f", "*operands"), _zip, is_scalar=True),
    Builtin("MM", ("x", "y", "over"), _matrix_multiply),
)
