"""What an expression can stand for at compile time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias, assert_never

from ..ir.expr import Const, Expr, Read, indices_of
from ..ir.types import Axis, DType, Tensor
from . import syntax
from .tasks import Task

if TYPE_CHECKING:
    from .calls import Call
    from .scope import Scope


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the language: a type, and an expression for its element at `indices_of(axes)`.

    For a pattern's result the element is a plain `Read`. For a view it is any expression, which each consumer takes
    into its own body. That is why views launch nothing.
    """

    dtype: DType
    axes: tuple[Axis, ...]
    element: Expr
    from_inputs: bool = True  # False for what is made of positions and constants alone, and so has no layout to keep

    def __str__(self) -> str:
        return format_type(self.dtype, self.axes)


@dataclass(frozen=True, eq=False)
class Closure:
    """A user's or the prelude's function, with the scope that it was written in."""

    function: syntax.Function
    scope: Scope
    defaults: Mapping[str, Value] = field(default_factory=dict)  # any that are missing are evaluated at each call

    @property
    def name(self) -> str:
        return self.function.name


@dataclass(frozen=True, eq=False)
class Builtin:
    """A function that the compiler provides. A last parameter that starts with `*` takes the remaining arguments."""

    name: str
    parameters: tuple[str, ...]
    run: Callable[[Call], Value | Task[Value]]
    optional: tuple[str, ...] = ()
    is_scalar: bool = False  # whether the function of a `Map`, `Zip` or `Reduce` may use it


Constant: TypeAlias = bool | int | float
Number: TypeAlias = Constant | Operand
Value: TypeAlias = Number | Axis | DType | Closure | Builtin | tuple["Value", ...]


def read(tensor: Tensor, from_inputs: bool = True) -> Operand:
    return Operand(tensor.dtype, tensor.axes, Read(tensor, indices_of(tensor.axes)), from_inputs)


def dtype_of(number: Number) -> DType:
    """The type of a tensor, or the one that a constant has on its own."""
    if isinstance(number, Operand):
        return number.dtype
    return DType.BOOL if isinstance(number, bool) else DType.I32 if isinstance(number, int) else DType.F32


def axes_of(number: Number) -> tuple[Axis, ...]:
    return number.axes if isinstance(number, Operand) else ()


def constant_in(value: Value) -> Constant | None:
    """The number, if the compiler knows it. `cast(1, bf16)` is known, though it has a type as tensors do."""
    match value:
        case bool() | int() | float():
            return value
        case Operand(axes=(), element=Const(value=known)):
            return known
    return None


def any_from_inputs(numbers: Iterable[Number]) -> bool:
    return any(isinstance(number, Operand) and number.from_inputs for number in numbers)


def format_axes(axes: Iterable[Axis]) -> str:
    return f"[{', '.join(axis.name for axis in axes)}]"


def format_type(dtype: DType, axes: tuple[Axis, ...]) -> str:
    return f"{dtype}{format_axes(axes) if axes else ''}"


def describe(value: Value) -> str:
    """The value, as a phrase in a message."""
    match value:
        case bool() | int() | float():
            return f"the constant {value}"
        case Operand():
            return f"a tensor {value}" if value.axes else f"a scalar {value}"
        case Axis():
            return f"the axis '{value.name}'"
        case DType():
            return f"the type {value}"
        case Closure() | Builtin():
            return f"the function '{value.name}'"
        case tuple():
            return f"a tuple of {len(value)}"
        case _:
            assert_never(value)
