"""The language's types: what mixing them gives, and the conversions that the IR wants spelt out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..ir.errors import Error, Span
from ..ir.expr import Const, Expr, apply, constant
from ..ir.types import DType
from .values import Number, Operand, dtype_of

I32_RANGE = range(-(2**31), 2**31)


def join(dtypes: Iterable[DType]) -> DType:
    """The type that tensors of these types give together."""
    distinct = {dtype.widened for dtype in dtypes}
    if floats := [dtype for dtype in distinct if dtype.is_float]:
        return floats[0] if len(floats) == 1 else DType.F32
    return DType.I32 if DType.I32 in distinct else DType.BOOL


def promote(numbers: Sequence[Number]) -> DType:
    """Like `join`, except that a constant never changes the type of a float tensor."""
    of_tensors = join(number.dtype for number in numbers if isinstance(number, Operand))
    return of_tensors if of_tensors.is_float else join(map(dtype_of, numbers))


def arithmetic_type(dtype: DType) -> DType:
    return dtype if dtype.is_float else DType.I32


def float_type(dtype: DType) -> DType:
    return dtype.widened if dtype.is_float else DType.F32


def wrap(value: int) -> int:
    """The i32 with the same low 32 bits."""
    return (value + 2**31) % 2**32 - 2**31


def convert(element: Expr, dtype: DType) -> Expr:
    """`element` in the type that `dtype` is computed in. Nothing is rounded to a narrow float: storing does that."""
    if element.dtype is dtype.computed:
        return element
    if dtype is DType.BOOL:
        return apply("ne", element, constant(0, element.dtype))
    return apply("to_f32" if dtype.is_float else "to_i32", element)


def element_as(number: Number, dtype: DType, span: Span) -> Expr:
    """One element of a tensor, or a constant, converted to `dtype`.

    A conversion to a quantised type is a cast: it is too coarse to leave to whether the value happens to be stored.
    """
    if dtype.is_quantised and dtype_of(number) is not dtype:
        if dtype.is_float:
            return apply(f"round_{dtype}", element_as(number, DType.F32, span))
        whole = convert(number.element if isinstance(number, Operand) else Const(float(number)), dtype)
        return apply("min", apply("max", whole, Const(int(dtype.limits.min))), Const(int(dtype.limits.max)))
    if isinstance(number, Operand):
        return convert(number.element, dtype)
    if dtype is DType.I32 and int(number) not in I32_RANGE:
        raise Error(f"the constant {number} does not fit in i32", span, f"write it as a float: {float(number)}")
    return constant(number, dtype)


def as_operand(number: Number, span: Span) -> Operand:
    """A constant becomes a scalar of the type that it has on its own."""
    if isinstance(number, Operand):
        return number
    return Operand(dtype_of(number), (), element_as(number, dtype_of(number), span), from_inputs=False)
