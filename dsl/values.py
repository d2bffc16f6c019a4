"""What an expression can stand for at compile time, and the scopes that give names to such values.

Scopes chain outwards: local, file, prelude, built-in. A function holds the one that it was written in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, assert_never

from ..ir.errors import Error, Span, did_you_mean
from ..ir.expr import Const, Expr, Read, indices_of
from ..ir.types import Axis, DType, Tensor
from . import advice
from .tasks import Task
from .text import syntax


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
    run: Callable[[Any], Value | Task[Value]]  # is given a `Call`
    optional: tuple[str, ...] = ()
    is_scalar: bool = False  # whether the function of a `Map`, `Zip` or `Reduce` may use it
    is_view: bool = False  # whether it gives its first argument back with no pattern, which so takes the result's name


Constant: TypeAlias = bool | int | float
Number: TypeAlias = Constant | Operand
Value: TypeAlias = Number | Axis | DType | Closure | Builtin | tuple["Value", ...]


@dataclass(frozen=True)
class Deferred:
    """A name with no value yet, as on a top-level line that has not been evaluated. A use `settle`s it, or fails."""

    settle: Callable[[Span], Task[None]]


@dataclass(frozen=True)
class Binding:
    value: Value | Deferred
    span: Span | None  # built-in names have none


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    bindings: dict[str, Binding] = field(default_factory=dict)
    absent: dict[str, tuple[str, str]] = field(default_factory=dict)  # why a name is not here, and the repair
    site: Span | None = None  # in a function of the prelude: the user's call that led there
    axes_are_sizes: bool = False  # on an `axis` line, `dim // 2` means `size(dim) // 2`

    def bind(self, name: syntax.Name, value: Value | Deferred) -> None:
        self.bindings[name.text] = Binding(value, name.span)

    def find(self, name: str) -> Binding | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.bindings:
            scope = scope.parent
        return scope.bindings[name] if scope else None

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def hidden_by(self, name: str) -> list[Binding]:
        """The outer bindings of a name, which its innermost one hides."""
        return [scope.bindings[name] for scope in self.outwards() if name in scope.bindings][1:]

    def unknown(self, name: syntax.Name, wants_axis: bool) -> Error:
        """The error for a name that `find` did not find."""
        for scope in self.outwards():
            if name.text in scope.absent:
                message, repair = scope.absent[name.text]
                return Error(message, name.span, repair)
        visible = {text: binding for scope in self.outwards() for text, binding in scope.bindings.items()}
        if wants_axis:
            return unknown_axis(name, [text for text, binding in visible.items() if isinstance(binding.value, Axis)])
        same_letters = [text for text in visible if text.lower() == name.text.lower()]
        suggestion = f"did you mean '{same_letters[0]}'?" if same_letters else None
        suggestion = suggestion or advice.for_name(name.text) or did_you_mean(name.text, visible)
        return Error(f"unknown name '{name.text}'", name.span, suggestion)


def unknown_axis(name: syntax.Name, axes: list[str]) -> Error:
    repair = did_you_mean(name.text, axes) or f"declare it at the top level: axis {name.text} = 8"
    return Error(f"unknown axis '{name.text}'", name.span, repair)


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
