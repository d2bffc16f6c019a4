"""Scalar expressions: what a pattern or a stage computes for one element.

Expressions are interned: building the same one twice gives the same object. So they compare and hash by identity in
constant time, and common subexpressions are shared without a pass that looks for them. Give constructors their
fields by position.

Every expression has `args`, its operands; `dtype`, the type it is computed in; and `free`, the indices it varies with.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from .ops import OPS, result_type
from .types import Axis, DType, Tensor

_INTERNED: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


class _Interning(type):
    if not TYPE_CHECKING:

        def __call__(cls, *fields):
            # Python's equality confuses 0.0 with -0.0 and 1 with True, and keeps NaNs apart; their reprs do not.
            key = (cls, *(repr(part) if isinstance(part, int | float) else part for part in fields))
            node = _INTERNED.get(key)
            return node if node is not None else _INTERNED.setdefault(key, super().__call__(*fields))


@dataclass(frozen=True, eq=False, repr=False)
class _Node(metaclass=_Interning):
    dtype: DType = field(init=False)
    free: tuple[Index, ...] = field(init=False)

    def _derive(self, dtype: DType, free: Iterable[Index]) -> None:
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "free", tuple(dict.fromkeys(free)))


class _Leaf(_Node):
    args: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Const(_Leaf):
    """A `bool`, an `int` in the range of i32, or a `float`, which keeps float64 precision until a kernel holds it."""

    value: bool | int | float

    def __post_init__(self) -> None:
        self._derive({bool: DType.BOOL, int: DType.I32, float: DType.F32}[type(self.value)], ())


@dataclass(frozen=True, eq=False)
class Index(_Leaf):
    """A position along an axis. The number tells apart the indices of one axis that are in scope together."""

    axis: Axis
    number: int

    def __post_init__(self) -> None:
        self._derive(DType.I32, (self,))

    def __str__(self) -> str:
        return self.axis.name + "'" * self.number


@dataclass(frozen=True, eq=False)
class Ref(_Leaf):
    """An element of an on-chip tile. A tile is always read at the indices it was written at."""

    name: str
    stored: DType
    indices: tuple[Index, ...]

    def __post_init__(self) -> None:
        self._derive(self.stored.computed, self.indices)


@dataclass(frozen=True, eq=False)
class TileEnd(_Leaf):
    """The first or the last position of an index's current tile: what loop bounds are made of.

    A ragged tile counts as the full one that ends where the axis does, since a back end may slide it there.
    """

    index: Index
    last: bool

    def __post_init__(self) -> None:
        self._derive(DType.I32, ())


@dataclass(frozen=True, eq=False, repr=False)
class Read(_Node):
    """An operand: a tensor and an index map, one expression per axis. Out of range, the value is undefined."""

    tensor: Tensor
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        if [arg.dtype for arg in self.args] != [DType.I32] * len(self.tensor.axes):
            raise TypeError(f"'{self.tensor.name}' takes {len(self.tensor.axes)} i32 positions")
        self._derive(self.tensor.dtype.computed, free_in(self.args))

    @property
    def guard(self) -> Expr:
        """Whether its positions that are marked `or_zero` are in range. If not, the value is 0."""
        pairs = zip(self.args, self.tensor.shape, strict=True)
        marked = ((each, size) for each, size in pairs if is_one_of(each, "or_zero"))
        return apply_all("and", [Const(True), *(is_in_range(each.args[0], size) for each, size in marked)])

    @property
    def is_guarded(self) -> bool:
        return any(is_one_of(each, "or_zero") for each in self.args)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(_Node):
    """One of the scalar operations in `ops.OPS`."""

    op: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        # The widest operand sets the order of the indices, so that broadcasting into it transposes nothing.
        widest_first = sorted(self.args, key=lambda arg: -len(arg.free))
        self._derive(result_type(self.op, tuple(arg.dtype for arg in self.args)), free_in(widest_first))


@dataclass(frozen=True)
class Combiner:
    """An associative way to merge two tuples, written in `side(0, …)` and `side(1, …)`. A `Reduce`'s also commutes."""

    name: str
    identity: tuple[Const, ...]
    merged: tuple[Expr, ...]

    @property
    def is_builtin(self) -> bool:
        return self.name in BUILTIN_COMBINERS

    @property
    def is_predefined(self) -> bool:
        """By the language, and not by a function of the user's."""
        return self.is_builtin or self.name in ("argmax", "argmin")

    def operation(self, part: int) -> str | None:
        """The one operation that merges this part of two tuples, if that is all that happens to it."""
        merged = self.merged[part]
        sides = {side(which, part, merged.dtype) for which in (0, 1)}
        return merged.op if isinstance(merged, Apply) and set(merged.args) == sides else None

    @property
    def parameters(self) -> tuple[Ref, ...]:
        """The parts of the left tuple, and then those of the right."""
        return tuple(side(which, part, each.dtype) for which in (0, 1) for part, each in enumerate(self.identity))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(_Node):
    """One part of the tuple that `combiner` makes of `args`, over all positions of the indices that it binds."""

    combiner: Combiner
    over: tuple[Index, ...]
    args: tuple[Expr, ...]
    part: int

    def __post_init__(self) -> None:
        wanted = [identity.dtype for identity in self.combiner.identity]
        if [arg.dtype for arg in self.args] != wanted or not 0 <= self.part < len(wanted):
            raise TypeError(f"'{self.combiner.name}' reduces ({', '.join(map(str, wanted))})")
        self._derive(wanted[self.part], (index for index in free_in(self.args) if index not in self.over))


@dataclass(frozen=True, eq=False, repr=False)
class Dot(_Node):
    """A sum of products, for the matrix engine. Both operands may be rounded to `precision` first."""

    precision: DType
    over: tuple[Index, ...]
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        if self.precision is DType.BOOL or [arg.dtype for arg in self.args] != [self.precision.computed] * 2:
            raise TypeError(f"a {self.precision} dot takes two numbers of type {self.precision.computed}")
        self._derive(self.precision.computed, (index for index in free_in(self.args) if index not in self.over))

    @property
    def is_matrix(self) -> bool:
        """Whether each operand has an index that the other lacks. Its tiles may still be vectors."""
        ours, theirs = (set(arg.free) for arg in self.args)
        return bool(ours - theirs and theirs - ours)

    @property
    def formats(self) -> list[DType]:
        """In which the operands are kept."""
        kept = (
            each.stored if isinstance(each, Ref) else each.tensor.dtype
            for each in self.args
            if isinstance(each, Ref | Read)
        )
        return formats if len(formats := [*kept]) == 2 else [self.precision] * 2

    @property
    def is_eight_bit(self) -> bool:
        """Whether both are fp8, or both i8. Their products are exact in its precision."""
        is_fp8 = self.precision.is_narrow and all(each.is_fp8 for each in self.formats)
        return is_fp8 or (self.precision is DType.I32 and self.formats == [DType.I8] * 2)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(_Node):
    """One part of the tuple that `combiner` makes of all the elements so far, in order, and this one.

    Its `args` are the parts of an element, and then the index that it runs along. It keeps that index, so nothing but
    another index can take its place.
    """

    combiner: Combiner
    args: tuple[Expr, ...]
    part: int
    is_backward: bool

    def __post_init__(self) -> None:
        wanted = [identity.dtype for identity in self.combiner.identity]
        if [arg.dtype for arg in self.elements] != wanted or not 0 <= self.part < len(wanted):
            raise TypeError(f"'{self.combiner.name}' scans ({', '.join(map(str, wanted))})")
        if not isinstance(self.args[-1], Index):
            raise TypeError("a scan runs along an index")
        self._derive(wanted[self.part], free_in(sorted(self.args, key=lambda arg: -len(arg.free))))

    @property
    def elements(self) -> tuple[Expr, ...]:
        return self.args[:-1]

    @property
    def along(self) -> Index:
        return cast(Index, self.args[-1])

    @property
    def parts(self) -> list[Scan]:
        return [Scan(self.combiner, self.args, part, self.is_backward) for part in range(len(self.elements))]


@dataclass(frozen=True, eq=False, repr=False)
class Ranked(_Node):
    """The position, along the one index that it binds, of the key that has a given rank. Its `args` are those two.

    Rank 0 is the greatest. A NaN comes before every number, and of equal keys the lowest position comes first.
    """

    over: tuple[Index, ...]
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        dtypes = [arg.dtype for arg in self.args]
        if len(self.over) != 1 or dtypes not in ([DType.F32, DType.I32], [DType.I32, DType.I32]):
            raise TypeError("'ranked' takes a number and an i32, over one index")
        self._derive(DType.I32, (index for index in free_in(self.args) if index not in self.over))


Expr: TypeAlias = Const | Index | Ref | TileEnd | Read | Apply | Reduce | Dot | Scan | Ranked
Reduction: TypeAlias = Reduce | Dot

BUILTIN_COMBINERS = ("add", "mul", "max", "min")


def free_in(exprs: Iterable[Expr]) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(index for expr in exprs for index in expr.free))


def positions_in(indices: Iterable[Index]) -> int:
    return math.prod(index.axis.size for index in indices)


def indices_of(axes: Iterable[Axis]) -> tuple[Index, ...]:
    """The usual index of each axis. One that comes again gets the next number."""
    listed = list(axes)
    return tuple(Index(axis, listed[:place].count(axis)) for place, axis in enumerate(listed))


def constant(value: bool | int | float, dtype: DType) -> Const:
    """`value` in the type that `dtype` is computed in."""
    return Const(float(value) if dtype.is_float else bool(value) if dtype is DType.BOOL else int(value))


def apply(op: str, *args: Expr) -> Expr:
    """`Apply`, folded when every operand is a constant (in float64 or wrapping i32) or a condition is one."""
    node = Apply(op, args)
    constants = [arg for arg in args if isinstance(arg, Const)]
    if op == "where" and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    if op in ("and", "or") and node.dtype is DType.BOOL and constants:
        other = args[1] if args[0] is constants[0] else args[0]
        return other if constants[0].value == (op == "and") else constants[0]
    if len(constants) < len(args):
        return node
    with np.errstate(all="ignore"):
        values = [np.asarray(arg.value, np.int32 if arg.dtype is DType.I32 else None) for arg in constants]
        return constant(OPS[op].meaning(*values).item(), node.dtype)


def apply_all(op: str, operands: Iterable[Expr]) -> Expr:
    """A binary operation over one or more operands, from the left."""
    return functools.reduce(lambda left, right: apply(op, left, right), operands)


def is_one_of(node: Expr, *ops: str) -> TypeGuard[Apply]:
    return isinstance(node, Apply) and node.op in ops


def is_in_range(position: Expr, size: int) -> Expr:
    """As a `Gather` tests it."""
    return apply("and", apply("ge", position, Const(0)), apply("lt", position, Const(size)))


def side(which: int, part: int, dtype: DType) -> Ref:
    """A parameter of a `Combiner`: one part of its left (0) or right (1) tuple."""
    return Ref(f"{'ab'[which]}{part}", dtype, ())


def builtin_combiner(op: str, dtype: DType) -> Combiner:
    """`add`, `mul`, `max` or `min`, on f32 or i32."""
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (-(2**31), 2**31 - 1)
    identity = {"add": 0, "mul": 1, "max": lowest, "min": highest}[op]
    return Combiner(op, (constant(identity, dtype),), (Apply(op, (side(0, 0, dtype), side(1, 0, dtype))),))


def reduce(op: str, over: tuple[Index, ...], arg: Expr) -> Reduce:
    """A `Reduce` by one of the built-in combiners."""
    return Reduce(builtin_combiner(op, arg.dtype), over, (arg,), 0)


def scan(op: str, along: Index, arg: Expr, is_backward: bool = False) -> Scan:
    """A `Scan` by one of the built-in combiners."""
    return Scan(builtin_combiner(op, arg.dtype), (arg, along), 0, is_backward)


def affine_combiner() -> Combiner:
    """Composes the maps h -> a * h + b, so that the second part of its scan is the recurrence h = a * h + b."""
    first_a, first_b, a, b = (side(which, part, DType.F32) for which in (0, 1) for part in (0, 1))
    merged = apply("mul", first_a, a), apply("add", apply("mul", a, first_b), b)
    return Combiner("recurrence", (Const(1.0), Const(0.0)), merged)


def recurrence(gate: Expr, addend: Expr, along: Index, is_backward: bool = False) -> Scan:
    """h = gate * h + addend, from h = 0."""
    if gate is Const(1.0):
        return scan("add", along, addend, is_backward)
    return Scan(affine_combiner(), (gate, addend, along), 1, is_backward)


def combiner_of(reduction: Reduction) -> Combiner:
    return reduction.combiner if isinstance(reduction, Reduce) else builtin_combiner("add", reduction.dtype)
