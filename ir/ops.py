"""The scalar operations: their types, and their meaning in NumPy.

Operands never mix types: the front end has already inserted the conversions. The meanings keep the width of the
floats they are given, so one table serves the float64 reference and the float32 interpreter.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .types import NARROW_FLOATS, DType

LARGEST_FLOAT = float(np.finfo(np.float32).max)
SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)

_FLOAT = (DType.F32,)
_INTEGER = (DType.I32,)
_NUMBER = (DType.F32, DType.I32)
_BITS = (DType.I32, DType.BOOL)
_ANY = (DType.F32, DType.I32, DType.BOOL)


@dataclass(frozen=True)
class Op:
    arity: int
    accepts: tuple[DType, ...]
    meaning: Callable[..., Any]
    result: DType | None = None  # None: the type of the operands
    symbol: str | None = None  # for the operations that print between their operands
    flops: int = 0  # for each float element; moving, comparing and converting are free


def _integer_power(base: Any, exponent: Any) -> Any:
    return np.where(exponent < 0, np.int32(0), np.power(base, np.maximum(exponent, 0)))


def _power(base: Any, exponent: Any) -> Any:
    return _integer_power(base, exponent) if base.dtype.kind == "i" else _in_double(np.power)(base, exponent)


def _in_double(function: np.ufunc) -> Callable[..., Any]:
    """NumPy's vectorised float32 functions can miss a result that is representable."""
    return lambda *operands: function(*operands, dtype=np.float64).astype(np.result_type(*operands))


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    """The product of two f32 is exact in float64."""
    return (np.multiply(a, b, dtype=np.float64) + c).astype(np.result_type(a, b, c))


def _binade(x: Any) -> Any:
    """The greatest power of two that is at most x, within a range in which its reciprocal is a normal f32 too."""
    _, exponent = np.frexp(np.clip(x, SMALLEST_NORMAL, 1 / SMALLEST_NORMAL))
    return np.ldexp(np.ones_like(x), exponent - 1)


def _ordinal(x: Any) -> Any:
    bits = np.asarray(x, np.float32).view(np.int32)
    return np.where(x != x, np.int32(2**31 - 1), np.where(bits < 0, -(bits & (2**31 - 1)), bits))


def _erf(x: Any) -> Any:
    from scipy.special import erf  # slow to import, and few programs need it

    return erf(x)


def _to_i32(x: Any) -> Any:
    return np.clip(np.nan_to_num(x.astype(np.float64), nan=0.0), -(2**31), 2**31 - 1).astype(np.int32)


def _round_to(dtype: DType) -> Callable[[Any], Any]:
    return lambda x: x.astype(dtype.numpy).astype(x.dtype)


def _from_bits(dtype: DType) -> Callable[[Any], Any]:
    return lambda x: (x & (2**dtype.bits - 1)).astype(f"u{dtype.bytes_for(1)}").view(dtype.numpy).astype(np.float64)


def _mix(x: Any) -> Any:
    """MurmurHash3's 32-bit finaliser."""
    bits = x.astype(np.uint32)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return (bits ^ (bits >> 16)).astype(np.int32)


def _function(meaning: Callable[[Any], Any]) -> Op:
    return Op(1, _FLOAT, meaning, flops=1)


OPS: dict[str, Op] = {
    "add": Op(2, _NUMBER, np.add, symbol="+", flops=1),
    "sub": Op(2, _NUMBER, np.subtract, symbol="-", flops=1),
    "mul": Op(2, _NUMBER, np.multiply, symbol="*", flops=1),
    "fma": Op(3, _FLOAT, _multiply_add, flops=2),  # a * b + c, rounded once where the machine can
    "div": Op(2, _FLOAT, np.divide, symbol="/", flops=1),
    "floordiv": Op(2, _NUMBER, np.floor_divide, symbol="//", flops=1),
    "mod": Op(2, _NUMBER, np.mod, symbol="%", flops=1),
    "pow": Op(2, _NUMBER, _power, flops=1),
    "neg": Op(1, _NUMBER, np.negative, flops=1),
    "abs": Op(1, _NUMBER, np.abs, flops=1),
    "max": Op(2, _NUMBER, np.maximum, flops=1),
    "min": Op(2, _NUMBER, np.minimum, flops=1),
    "lt": Op(2, _NUMBER, np.less, DType.BOOL, "<"),
    "le": Op(2, _NUMBER, np.less_equal, DType.BOOL, "<="),
    "gt": Op(2, _NUMBER, np.greater, DType.BOOL, ">"),
    "ge": Op(2, _NUMBER, np.greater_equal, DType.BOOL, ">="),
    "eq": Op(2, _ANY, np.equal, DType.BOOL, "=="),
    "ne": Op(2, _ANY, np.not_equal, DType.BOOL, "!="),
    "and": Op(2, _BITS, np.bitwise_and, symbol="&"),
    "or": Op(2, _BITS, np.bitwise_or, symbol="|"),
    "xor": Op(2, _BITS, np.bitwise_xor, symbol="^"),
    "shl": Op(2, _INTEGER, np.left_shift, symbol="<<"),  # a count outside 0 to 31 shifts every bit out
    "shr": Op(2, _INTEGER, np.right_shift, symbol=">>"),  # it keeps the sign
    "not": Op(1, _BITS, np.invert),
    "where": Op(3, _ANY, np.where),  # the first operand is always a bool
    "exp": _function(np.exp),
    "exp2": _function(_in_double(np.exp2)),
    "log": _function(np.log),
    "log2": _function(_in_double(np.log2)),
    "log1p": _function(np.log1p),
    "sqrt": _function(np.sqrt),
    "rsqrt": _function(lambda x: 1 / np.sqrt(x)),
    "tanh": _function(np.tanh),
    "rough_tanh": _function(np.tanh),  # a GPU may give only eleven good bits, but the same in every kernel
    "erf": _function(_erf),
    "sin": _function(np.sin),
    "cos": _function(np.cos),
    "floor": _function(np.floor),
    "round": _function(np.rint),
    "to_f32": Op(1, _BITS, lambda x: x.astype(np.float64), DType.F32),
    "to_i32": Op(1, (DType.F32, DType.BOOL), _to_i32, DType.I32),
    **{f"round_{dtype}": Op(1, _FLOAT, _round_to(dtype)) for dtype in (DType.F32, *NARROW_FLOATS)},
    **{f"as_{dtype}": Op(1, _INTEGER, _from_bits(dtype), DType.F32) for dtype in NARROW_FLOATS},  # of the lowest bits
    "finite": Op(1, _FLOAT, lambda x: np.clip(x, -LARGEST_FLOAT, LARGEST_FLOAT), flops=2),  # NaN stays NaN
    "binade": Op(1, _FLOAT, _binade, flops=2),
    "strict": Op(1, _FLOAT, lambda x: x),  # its operand's operation is done so that every kernel gets the same bits
    "stop_gradient": Op(1, _FLOAT, lambda x: x),  # no gradient passes; `simplify` drops it
    "among": Op(2, _INTEGER, lambda position, terms: position + 0 * terms),  # about so many go to a scatter's position
    "or_zero": Op(1, _INTEGER, lambda position: position),  # as a position of a load, it reads 0 out of range
    "ordinal": Op(1, _FLOAT, _ordinal, DType.I32),  # in the order of the floats, with one zero, and NaN the greatest
    "mix": Op(1, _INTEGER, _mix),
    "unit": Op(1, _INTEGER, lambda x: (x.astype(np.uint32) >> 8) / 2.0**24, DType.F32),  # the top 24 bits, in [0, 1)
    "edge": Op(1, (DType.BOOL,), lambda x: x),  # a condition that holds throughout its loop's interior
}

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ROUNDINGS = tuple(op for op in OPS if op.startswith("round_"))
DECODINGS = tuple(op for op in OPS if op.startswith("as_"))
# A last bit can change these wholly.
STEP_FUNCTIONS = (*COMPARISONS, "floor", "round", "to_i32", "floordiv", "mod", "ordinal")


def result_type(op: str, operands: tuple[DType, ...]) -> DType:
    """The type of `op` on such operands, or a `TypeError` that says what does not fit."""
    signature = OPS[op]
    if len(operands) != signature.arity:
        raise TypeError(f"'{op}' takes {signature.arity} operands, not {len(operands)}")
    alike = operands[1:] if op == "where" and operands[0] is DType.BOOL else operands
    if len(set(alike)) > 1 or alike[0] not in signature.accepts or (op == "where" and operands[0] is not DType.BOOL):
        raise TypeError(f"'{op}' does not take ({', '.join(map(str, operands))})")
    return signature.result or alike[0]
