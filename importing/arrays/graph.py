"""An array is one operation of the language, with the operands that it reads and the axes that it reads them along."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ...ir.errors import Span
from ...ir.types import DType
from .. import places
from .bounds import ANY_I32, Bounds, range_of
from .dims import Dim, keep_apart

Constant: TypeAlias = bool | int | float
Dims: TypeAlias = tuple[Dim, ...]
Shape: TypeAlias = Sequence[int]

_numbers = itertools.count()


@dataclass(frozen=True)
class Use:
    """An edge. Each pair has some axes of the operand, and the reader's own that hold the same elements."""

    array: Array
    pairs: tuple[tuple[Dims, Dims], ...]
    needs: Dims = ()  # a broadcast repeats nothing until a reader needs the axis, as a sum along it does


@dataclass(frozen=True)
class Over:
    dims: Dims


@dataclass(eq=False)
class Array:
    """`op` is an operator's name in the IR or a function's in the language. Those below are neither.

    "alias" is its operand along other axes, and "constant" repeats `value`. A "variable" is a parameter, or what a loop
    counts or carries. A "for" or a "while" is a whole loop, an "if" has two of "arm", and a "final" is a result of any
    of the three. "entered" is its operand, as an arm sees it. A "Scan" or a "TopK" is the last of its results.
    """

    op: str
    args: tuple[Use | Over | Constant | DType | str, ...]
    dtype: DType
    dims: Dims
    span: Span | None = field(default_factory=places.current)
    number: int = field(default_factory=lambda: next(_numbers))  # an operand's is less than its reader's
    value: Constant | None = None  # of every element, if that is known
    bounds: Bounds = ANY_I32  # of an integer or a bool
    may_wrap: bool = False
    ramp: Dim | None = None  # each element is its position along this
    slices: tuple[int, Sequence[Array]] | None = None  # an axis, and what was stacked along it
    has_data: bool = False  # or it is made of positions and constants alone

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def uses(self) -> list[Use]:
        return [each for each in self.args if isinstance(each, Use)]


def fresh(shape: Shape, whole: Collection[int] = ()) -> Dims:
    """The axes of a new operation."""
    dims = tuple(Dim(size, place in whole) for place, size in enumerate(shape))
    keep_apart(dims)
    return dims


def use(array: Array, dims: Sequence[Dim], needs: Iterable[Dim] = ()) -> Use:
    """It is broadcast to `dims`, as in NumPy."""
    ends = zip(array.dims, dims[len(dims) - array.rank :], strict=True)
    return Use(array, tuple(((have,), (want,)) for have, want in ends if have.size == want.size), tuple(needs))


def constant(value: Constant, dtype: DType, shape: Shape = ()) -> Array:
    known = float(value) if dtype.is_float else bool(value) if dtype is DType.BOOL else int(value)
    bounds = ANY_I32 if dtype.is_float else (int(known), int(known))
    return Array("constant", (), dtype, fresh(shape), value=known, bounds=bounds)


def operation(
    op: str, args: Iterable[Use | Over | Constant | DType | str], dtype: DType, dims: Dims, bounds: Bounds = ANY_I32
) -> Array:
    array = Array(op, tuple(args), dtype, dims)
    array.has_data = op == "variable" or any(each.array.has_data for each in array.uses)
    if not dtype.is_float:
        low, high = (0, 1) if dtype is DType.BOOL and not 0 <= bounds[0] <= bounds[1] <= 1 else bounds
        array.may_wrap, (least, most) = low < ANY_I32[0] or high > ANY_I32[1], range_of(dtype)
        array.bounds = (least, most) if array.may_wrap else (max(low, least), min(high, most))
    is_known = not dtype.is_float and array.bounds[0] == array.bounds[1]
    if op != "variable" and (is_known or not math.prod(array.shape)):
        return constant(array.bounds[0] if is_known else 0, dtype, array.shape)
    return array


def ancestors(results: Iterable[Array], since: int = 0) -> list[Array]:
    """The arrays that the results depend on and the results, operands first. Those older than `since` are left out."""
    found, waiting = set(), list(results)
    while waiting:
        if (array := waiting.pop()) not in found and array.number >= since:
            found.add(array)
            waiting += (each.array for each in array.uses)
    return sorted(found, key=lambda each: each.number)


def now() -> int:
    """For `since`."""
    return next(_numbers)
