"""Operators and scalar functions. On tensors each is one pattern, and on constants it folds."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...ir.errors import Error, Span
from ...ir.expr import Expr, apply
from ...ir.ops import OPS
from ...ir.types import Axis, DType
from .. import advice
from ..calls import Call
from ..constants import fold
from ..promotion import I32_RANGE, arithmetic_type, convert, element_as, float_type, promote, wrap
from ..values import Builtin, Number, Operand, any_from_inputs, axes_of, describe, dtype_of

_FLOAT_FUNCTIONS = ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor")
_FUNCTIONS = ("add", "mul", "max", "min", "abs", "round", *_FLOAT_FUNCTIONS)
_OPERATORS = (*(name for name, op in OPS.items() if op.symbol), "pow", "neg", "not")

# The low 32 bits of these results depend only on the low 32 bits of the operands, so a large constant may wrap first.
_MODULAR = ("add", "sub", "mul", "and", "or", "xor")
_SHIFTS = ("shl", "shr")


def _operation(call: Call) -> Number:
    op = call.name
    for argument in call.arguments.values():
        if isinstance(argument.value, Axis) and (repair := advice.for_misused(op)):
            raise Error(f"'{op}' compares two values, and does not reduce along an axis", argument.span, repair)
    operands = [call[parameter].number() for parameter in _parameters(op)]
    promoted = promote(operands)
    working = _working_type(op, promoted, call.span)
    keeps_bool = promoted is DType.BOOL and op in ("max", "min")
    dtype = DType.BOOL if keeps_bool else OPS[op].result or working

    constants = [operand for operand in operands if not isinstance(operand, Operand)]
    if len(constants) == len(operands):
        folded = fold(op, constants, working, call.span)
        return bool(folded) if keeps_bool else folded
    if working is DType.I32 and op in _MODULAR:
        operands = [wrap(operand) if isinstance(operand, int) else operand for operand in operands]
    if op in _SHIFTS and isinstance(operands[1], int):
        operands[1] = min(max(operands[1], -1), DType.I32.bits)
    element = apply(op, *(element_as(operand, working, call.span) for operand in operands))
    return elementwise(call, operands, dtype, convert(element, dtype))


def _working_type(op: str, promoted: DType, span: Span) -> DType:
    """The type that the operands are brought to."""
    accepted = OPS[op].accepts
    if promoted.computed in accepted:
        return promoted
    if promoted.is_float and op in _SHIFTS:
        raise Error(f"'{OPS[op].symbol}' takes integers, not {promoted}", span, "scale a float with x * 2 ** n")
    if promoted.is_float:
        repair = "put comparisons in brackets, as in (a < b) & (c < d)" + "; a power is written **" * (op == "xor")
        raise Error(f"'{OPS[op].symbol or '~'}' takes bools or integers, not {promoted}", span, repair)
    return arithmetic_type(promoted) if DType.I32 in accepted else DType.F32


def _where(call: Call) -> Number:
    condition, chosen, other = (call[parameter].number() for parameter in ("condition", "x", "y"))
    if dtype_of(condition).is_float:
        message = f"a condition is a bool, not {describe(condition)}"
        raise Error(message, call["condition"].span, "compare it with something, as in x != 0")
    dtype = promote([chosen, other])
    if not (isinstance(condition, Operand) or isinstance(chosen, Operand) or isinstance(other, Operand)):
        value = chosen if condition else other
        return float(value) if dtype.is_float else int(value) if dtype is DType.I32 else value
    branches = (element_as(branch, dtype, call.span) for branch in (chosen, other))
    element = apply("where", element_as(condition, DType.BOOL, call.span), *branches)
    return elementwise(call, [chosen, other, condition], dtype, element)


def _cast(call: Call) -> Number:
    x, dtype = call["x"].number(), call["type"].dtype()
    if dtype is DType.I32 and isinstance(x, int):
        return min(max(int(x), I32_RANGE[0]), I32_RANGE[-1])
    if dtype.is_quantised and not dtype.is_float:
        return elementwise(call, [x], dtype, element_as(x, dtype, call.span))
    element = convert(element_as(x, DType.F32, call.span) if not isinstance(x, Operand) else x.element, dtype)
    return elementwise(call, [x], dtype, apply(f"round_{dtype}", element) if dtype.is_float else element)


def _stored_as(call: Call) -> Operand:
    """A view that changes a float's type and not its value. It lets a function keep wide sums of narrow operands."""
    x, like = call["x"].number(), call["like"]
    dtype = float_type(like.value if isinstance(like.value, DType) else dtype_of(like.number()))
    return Operand(dtype, axes_of(x), element_as(x, dtype, call.span), any_from_inputs([x]))


def _stop_gradient(call: Call) -> Number:
    x = call["x"].number()
    if not (isinstance(x, Operand) and x.dtype.is_float):
        return x
    return dataclasses.replace(x, element=apply("stop_gradient", x.element))


def elementwise(call: Call, operands: Sequence[Number], dtype: DType, element: Expr) -> Number:
    """The pattern that computes `element` over every axis of the operands."""
    result = Operand(dtype, call.graph.joint_axes(operands, call.span), element, any_from_inputs(operands))
    return call.graph.pattern(call.result_name(), result, call.span)


def _parameters(op: str) -> tuple[str, ...]:
    return ("x", "y")[: OPS[op].arity]


OPERATIONS = {op: Builtin(op, _parameters(op), _operation, is_scalar=True) for op in (*_OPERATORS, *_FUNCTIONS)}

SCALAR_FUNCTIONS = (
    *(OPERATIONS[name] for name in _FUNCTIONS),
    Builtin("where", ("condition", "x", "y"), _where, is_scalar=True),
    Builtin("cast", ("x", "type"), _cast, is_scalar=True),
    Builtin("stored_as", ("x", "like"), _stored_as, is_scalar=True, is_view=True),
    Builtin("stop_gradient", ("x",), _stop_gradient, is_scalar=True, is_view=True),
)
