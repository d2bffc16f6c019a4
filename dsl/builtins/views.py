"""The forms that launch nothing, and `Gather`, which is one of them at a scalar position.

Each only rewrites the expression for an element: a reshape, for one, puts arithmetic on the new indices in the place
of the old ones.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping

from ...ir.errors import Error
from ...ir.expr import Const, Expr, Index, apply, constant
from ...ir.types import Axis, DType
from ...ir.walk import postorder, with_args
from .. import advice
from ..calls import Argument, Call, SizeError
from ..constants import checked
from ..limits import check_rank
from ..promotion import I32_RANGE, as_operand, wrap
from ..values import Builtin, Number, Operand, any_from_inputs, describe, dtype_of

_GOLDEN_RATIO = Const(wrap(0x9E3779B9))
_STEPS_PER_NODE = 5  # rebuilding an expression node takes about as long as this many steps of the evaluator


def _size(call: Call) -> int:
    return checked(math.prod(axis.size for axis in call["a"].axes()), call.span)


def _index(call: Call) -> Operand:
    axis = call["a"].axis()
    return Operand(DType.I32, (axis,), Index(axis, 0), from_inputs=False)


def _full(call: Call) -> Operand:
    if isinstance(call["value"].value, tuple | Axis):
        raise Error("'full' takes the value first, and then the axes", call["value"].span, advice.for_name("full"))
    value = as_operand(call["value"].number(), call["value"].span)
    return dataclasses.replace(value, axes=_widened(value, call))


def _uniform(call: Call) -> Operand:
    given = _integer(call["seed"], "a seed")
    seed = as_operand(wrap(given) if isinstance(given, int) else given, call.span)
    state = apply("mix", apply("mix", apply("add", seed.element, _GOLDEN_RATIO)))
    for axis in call["over"].axes():
        state = apply("mix", apply("xor", state, apply("mix", apply("add", Index(axis, 0), _GOLDEN_RATIO))))
    return Operand(DType.F32, _widened(seed, call), apply("unit", state), from_inputs=False)


def _widened(operand: Operand, call: Call) -> tuple[Axis, ...]:
    over = call["over"].axes()
    axes = (*(axis for axis in operand.axes if axis not in over), *over)
    check_rank(len(axes), call.span)
    return axes


def _rename(call: Call) -> Operand:
    return _reshape(call, _one_axis(call["a"]), _one_axis(call["b"]))


def _split(call: Call) -> Operand:
    return _reshape(call, _one_axis(call["a"]), call["parts"])


def _merge(call: Call) -> Operand:
    return _reshape(call, call["parts"], _one_axis(call["a"]))


def _unpack(call: Call) -> Operand:
    x, dtype, into = as_operand(call["x"].number(), call.span), call["type"].dtype(), call["into"].axis()
    if x.dtype.widened is not DType.I32:
        raise Error(f"'unpack' takes the bits of integers, not of {describe(x)}", call["x"].span)
    if dtype is DType.BOOL or dtype.bits >= x.dtype.bits:
        repair = "cast(x, type) converts a value, and (x >> index(a)) & 1 gives single bits"
        raise Error(f"'unpack' takes a type of numbers that is narrower than {x.dtype}", call["type"].span, repair)
    _refuse_present(into, x.axes, call["into"])
    if into.size != (count := x.dtype.bits // dtype.bits):
        message = f"one {x.dtype} holds {count} of {dtype}, but '{into.name}' is {into.size}"
        raise SizeError(message, call["into"].span, f"declare 'axis {into.name} = {count}'")
    check_rank(len(x.axes) + 1, call.span)
    lowest = apply("mul", Index(into, 0), Const(dtype.bits))
    if dtype.is_float:
        element = apply(f"as_{dtype}", apply("shr", x.element, lowest))
    elif dtype.limits.min == 0:
        element = apply("and", apply("shr", x.element, lowest), Const(2**dtype.bits - 1))
    else:  # by way of the top, from where the sign spreads
        spare = Const(DType.I32.bits - dtype.bits)
        element = apply("shr", apply("shl", x.element, apply("sub", spare, lowest)), spare)
    return dataclasses.replace(x, dtype=dtype, axes=(*x.axes, into), element=element)


def _refuse_present(axis: Axis, present: Collection[Axis], argument: Argument) -> None:
    if axis in present:
        raise Error(f"the operand already has the axis '{axis.name}'", argument.span, "declare another axis for it")


def _one_axis(argument: Argument) -> Argument:
    return Argument(argument.axis(), argument.span)


def _reshape(call: Call, before: Argument, after: Argument) -> Operand:
    """The same elements in row-major order, along the axes `after` instead of the axes `before`."""
    x = as_operand(call["x"].number(), call.span)
    old, new = before.axes_among(x.axes), after.axes()
    for axis in new:
        _refuse_present(axis, {*x.axes} - {*old}, after)
    count = math.prod(axis.size for axis in old)
    if count != math.prod(axis.size for axis in new):
        message = f"'{call.name}' needs equal sizes, but {_sizes(old)} and {_sizes(new)}"
        raise SizeError(message, call.span, "declare one size in terms of the others")
    positions = _positions(old, row_major_offset(new)) if count else dict.fromkeys(old, Const(0))
    axes = _in_place_of(old, new, x.axes)
    check_rank(len(axes), call.span)
    return dataclasses.replace(x, axes=axes, element=element_at(x, positions, call))


def _sizes(axes: tuple[Axis, ...]) -> str:
    names = " * ".join(axis.name for axis in axes) or "()"
    return f"'{names}' is {math.prod(axis.size for axis in axes)}"


def row_major_offset(axes: tuple[Axis, ...]) -> Expr:
    """How many elements come before the current one, in row-major order."""
    offset: Expr = Index(axes[0], 0) if axes else Const(0)
    for axis in axes[1:]:
        offset = apply("add", apply("mul", offset, Const(axis.size)), Index(axis, 0))
    return offset


def _positions(axes: tuple[Axis, ...], offset: Expr) -> dict[Axis, Expr]:
    """The inverse of `row_major_offset`."""
    positions = {}
    for axis in reversed(axes[1:]):
        positions[axis] = apply("mod", offset, Const(axis.size))
        offset = apply("floordiv", offset, Const(axis.size))
    return positions | dict.fromkeys(axes[:1], offset)


def _gather(call: Call) -> Number:
    x = as_operand(call["x"].number(), call.span)
    over = call["over"].axes_among(x.axes)
    indices = given_positions(call, over, "Gather(x, (i, j), over=(a, b))")
    positions = {axis: index.element for axis, index in zip(over, indices, strict=True)}

    element: Expr = constant(0, x.dtype)
    if not any(_never_in_range(position, axis) for axis, position in positions.items()):
        tests = [test for axis, position in positions.items() for test in _range_tests(position, axis, call)]
        found = element_at(x, positions, call)
        element = apply("where", _all(tests), found, element) if tests else found

    index_axes = call.graph.joint_axes(indices, call.span)
    brought = tuple(axis for axis in index_axes if axis in over or axis not in x.axes)
    dtype = x.dtype.widened if x.dtype is DType.F8E8M0 else x.dtype  # which has no 0
    result = Operand(dtype, _in_place_of(over, brought, x.axes), element, any_from_inputs([x, *indices]))
    return call.graph.pattern(call.result_name(), result, call.span) if index_axes else result


def given_positions(call: Call, over: tuple[Axis, ...], usage: str) -> list[Operand]:
    """The argument `i` of a `Gather` or a `Scatter`: one position for each axis."""
    given = [_integer(part, "a position") for part in call["i"].parts()]
    if len(given) != len(over):
        message = f"{call.name} takes one position for each axis, and here has {len(given)} for {len(over)}"
        raise Error(message, call["i"].span, f"write {usage}")
    # A constant too large for i32 is out of range, just as -1 is.
    return [as_operand(-1 if isinstance(i, int) and i not in I32_RANGE else i, call.span) for i in given]


def _all(tests: list[Expr]) -> Expr:
    return functools.reduce(lambda left, right: apply("and", left, right), tests)


def _never_in_range(position: Expr, axis: Axis) -> bool:
    return axis.size == 0 or (isinstance(position, Const) and not 0 <= position.value < axis.size)


def _range_tests(position: Expr, axis: Axis, call: Call) -> list[Expr]:
    """What is left to test at run time, for a position that may be in range."""
    count = position.axis.size if isinstance(position, Index) else call.graph.trip_counts.get(position)
    if isinstance(position, Const) or (count is not None and count <= axis.size):
        return []
    return [apply("ge", position, Const(0)), apply("lt", position, Const(axis.size))]


def _integer(argument: Argument, what: str) -> Number:
    number = argument.number()
    if dtype_of(number).widened is not DType.I32:
        raise Error(f"{what} is an i32, not {describe(number)}", argument.span, "convert it with cast(..., i32)")
    return number


def _in_place_of(old: tuple[Axis, ...], new: tuple[Axis, ...], axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """`axes` without `old`, and with `new` where the first of those stood."""
    first = min((axes.index(axis) for axis in old), default=len(axes))
    return (*axes[:first], *new, *(axis for axis in axes[first:] if axis not in old))


def element_at(x: Operand, positions: Mapping[Axis, Expr], call: Call) -> Expr:
    """The element of `x` at other positions along some axes. Elements hold no reduction, so nothing is captured."""
    moved = {Index(axis, 0) for axis in positions}
    new: dict[Expr, Expr] = {Index(axis, 0): position for axis, position in positions.items()}
    for node in postorder([x.element], skip=lambda node: node in moved or moved.isdisjoint(node.free)):
        call.graph.budget.count_steps(_STEPS_PER_NODE, call.span)
        new[node] = with_args(node, [new.get(arg, arg) for arg in node.args])
    return new.get(x.element, x.element)


VIEWS = (
    Builtin("size", ("a",), _size, is_scalar=True),
    Builtin("index", ("a",), _index, is_scalar=True),
    Builtin("full", ("value", "over"), _full, is_scalar=True),
    Builtin("uniform", ("seed", "over"), _uniform, is_scalar=True),
    Builtin("rename", ("x", "a", "b"), _rename),
    Builtin("split", ("x", "a", "parts"), _split),
    Builtin("merge", ("x", "parts", "a"), _merge),
    Builtin("unpack", ("x", "type", "into"), _unpack),
    Builtin("Gather", ("x", "i", "over"), _gather),
)
