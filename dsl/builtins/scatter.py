"""`Scatter`: the one pattern that chooses where it writes."""

from __future__ import annotations

from typing import NoReturn

from ...ir.decisions import Decision
from ...ir.errors import Error
from ...ir.expr import (
    Combiner,
    Const,
    Expr,
    Index,
    Reduce,
    apply,
    apply_all,
    builtin_combiner,
    constant,
    indices_of,
    reduce,
    side,
)
from ...ir.graph import SCATTER_OPS, Definition, Scatter
from ...ir.types import Axis, DType
from ..calls import Argument, Call
from ..limits import check_rank
from ..promotion import arithmetic_type, as_operand, convert, element_as
from ..values import Builtin, Number, Operand, any_from_inputs, axes_of, describe
from .views import given_positions, row_major_offset


def _scatter(call: Call) -> Operand:
    op = _operation(call["op"])
    base = as_operand(call["base"].number(), call["base"].span)
    over = call["over"].axes_among(base.axes, "the base")
    places = given_positions(call, over, "Scatter(op, base, (i, j), updates, over=(a, b))")
    updates = call["updates"].number()
    for place in places:
        _refuse_scattered_axis(place, over, "the position has", call["i"])
    _refuse_scattered_axis(updates, over, "the updates have", call["updates"])

    brought = {axis for operand in (*places, updates) for axis in axes_of(operand)}
    looped = call.graph.in_declared_order(brought.difference(base.axes))
    indices = indices_of([*(axis for axis in base.axes if axis not in over), *looped])
    check_rank(len(indices), call.span)
    moved = {axis: place.element for axis, place in zip(over, places, strict=True)}
    positions = tuple(moved.get(axis, Index(axis, 0)) for axis in base.axes)

    dtype = arithmetic_type(base.dtype.widened) if op in ("add", "mul") else base.dtype
    stored = _stored_type(op, dtype, may_collide=bool(looped))
    # A float constant becomes an integer as `cast` would make it one: truncated, and saturated.
    updates = as_operand(updates, call.span) if isinstance(updates, float) else updates
    scatter = Scatter(op, indices, positions, convert(element_as(updates, dtype, call["updates"].span), stored))
    start = Operand(stored, base.axes, convert(base.element, stored))
    result = call.graph.alone(call.result_name(), start, call.span, scatter)
    if stored is not base.dtype and base.from_inputs:
        name, reason = result.tensor.name, f"its updates are combined in {stored}, and its base is {base.dtype}"
        call.graph.remarks.append(Decision(f"'{name}' starts as a copy", reason, call.span, subject=name))
    return Operand(dtype, base.axes, convert(result, dtype), any_from_inputs([base, *places, updates]))


def _operation(argument: Argument) -> str:
    op = argument.value
    if isinstance(op, Builtin) and op.name in SCATTER_OPS:
        return op.name
    repair = f"the first argument is one of the built-in {', '.join(SCATTER_OPS)}"
    raise Error(f"a Scatter cannot combine by {describe(op)}", argument.span, repair)


def _refuse_scattered_axis(operand: Number, over: tuple[Axis, ...], subject: str, argument: Argument) -> None:
    for axis in axes_of(operand):
        if axis in over:
            name = axis.name
            repair = f"declare 'axis {name}2 = {name}', and pass rename(..., {name}, {name}2)"
            raise Error(f"{subject} the axis '{name}', which is scattered along", argument.span, repair)


def _stored_type(op: str, dtype: DType, may_collide: bool) -> DType:
    """The tensor holds partial results while updates land on it, and those of a narrow float must be f32."""
    if dtype.is_narrow and op in ("add", "mul") and may_collide:
        return DType.F32
    return dtype if op == "replace" else arithmetic_type(dtype)


def as_reduction(start: Definition, scatter: Scatter) -> Expr:
    """An element of a scatter's result, found by trying every update. That is slow, but a sample is one expression."""
    looped = tuple(index for index in scatter.indices if index not in start.indices)
    tests = [apply("eq", *pair) for pair in zip(start.indices, scatter.positions, strict=True)]
    lands = apply_all("and", [Const(True), *tests])
    if not looped:
        combined = scatter.value if scatter.op == "replace" else apply(scatter.op, start.body, scatter.value)
        return apply("where", lands, combined, start.body)
    if scatter.op != "replace":
        (identity,) = builtin_combiner(scatter.op, scatter.value.dtype).identity
        return apply(scatter.op, start.body, reduce(scatter.op, looped, apply("where", lands, scatter.value, identity)))
    turn = apply("where", lands, row_major_offset(tuple(index.axis for index in looped)), Const(-1))
    last_turn, last_value = (Reduce(_latest(scatter.value.dtype), looped, (turn, scatter.value), at) for at in (0, 1))
    return apply("where", apply("ge", last_turn, Const(0)), last_value, start.body)


def _latest(dtype: DType) -> Combiner:
    """Keeps the later of two (turn, value) pairs."""
    a_turn, a, b_turn, b = (side(which, *part) for which in (0, 1) for part in enumerate((DType.I32, dtype)))
    merged = (apply("max", a_turn, b_turn), apply("where", apply("gt", a_turn, b_turn), a, b))
    return Combiner(f"latest_{dtype}", (Const(-1), constant(0, dtype)), merged)


def _only_in_scatter(call: Call) -> NoReturn:
    repair = "write Scatter(replace, base, i, updates, over=axis), or where(condition, new, old)"
    raise Error("'replace' is an operation of Scatter, not a function", call.span, repair)


SCATTERS = (
    Builtin("Scatter", ("op", "base", "i", "updates", "over"), _scatter),
    Builtin("replace", ("*operands",), _only_in_scatter, optional=("*operands",), is_scalar=True),
)
