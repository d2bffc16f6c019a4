"""Arguments: matching them to parameters, and checking that each is the kind of value that is wanted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ..ir.errors import Error, Span, did_you_mean
from ..ir.types import Axis, DType
from . import advice
from .builder import GraphBuilder
from .limits import check_rank
from .tasks import Task
from .text import syntax
from .values import Builtin, Closure, Number, Operand, Scope, Value, describe, format_axes


class SizeError(Error):
    """An error that other sizes might not cause, so `parse` leaves it until the sizes are known."""


class NotAnAxisError(Error):
    """Keeps the offending value, so that a caller can tell whether it came from a variable that hides an axis."""

    def __init__(self, value: Value, span: Span, choices: str | None = None) -> None:
        repair = choices or "name an axis that an 'axis' line declares"
        if isinstance(value, int):
            repair = f"axes go by name, not by number: {repair}"
        elif isinstance(value, Operand) and value.axes:
            repair = f"name one of its axes, {format_axes(value.axes)}"
        super().__init__(f"expected an axis, not {describe(value)}", span, repair)
        self.value = value


@dataclass(frozen=True, slots=True)
class Argument:
    """A value and where it was written."""

    value: Value
    span: Span
    keyword: syntax.Name | None = None

    def parts(self) -> list[Argument]:
        """The items of a tuple; any other value is its own only part."""
        return [Argument(item, self.span) for item in self.value] if isinstance(self.value, tuple) else [self]

    def number(self) -> Number:
        if isinstance(self.value, Operand | int | float):
            return self.value
        repair = None
        if isinstance(self.value, Axis):
            repair = f"write size({self.value.name}) for its size, or index({self.value.name}) for its positions"
        elif isinstance(self.value, Closure | Builtin):
            repair = f"call it: {self.value.name}(...)"
        elif isinstance(self.value, tuple):
            repair = "unpack it first: a, b = ..."
        raise Error(f"expected a tensor or a number, not {describe(self.value)}", self.span, repair)

    def axis(self) -> Axis:
        if not isinstance(self.value, Axis):
            raise NotAnAxisError(self.value, self.span)
        return self.value

    def axes(self) -> tuple[Axis, ...]:
        """One axis, or a tuple of distinct ones."""
        axes = tuple(part.axis() for part in self.parts())
        check_rank(len(axes), self.span)
        for position, axis in enumerate(axes):
            if axis in axes[:position]:
                raise Error(f"the axis '{axis.name}' appears twice", self.span, "name it once")
        return axes

    def axes_among(self, present: tuple[Axis, ...], owner: str = "the operand") -> tuple[Axis, ...]:
        axes = self.axes()
        for axis in axes:
            if axis not in present:
                repair = f"its axes are {format_axes(present)}" if present else "it is a scalar"
                raise Error(f"{owner} has no axis '{axis.name}'", self.span, repair)
        return axes

    def dtype(self) -> DType:
        if not isinstance(self.value, DType):
            repair = f"the types are {', '.join(map(str, DType))}"
            raise Error(f"expected a type, not {describe(self.value)}", self.span, repair)
        return self.value

    def function(self) -> Closure | Builtin:
        if not isinstance(self.value, Closure | Builtin):
            repair = "the function comes first: a name such as exp, or a lambda"
            raise Error(f"expected a function, not {describe(self.value)}", self.span, repair)
        return self.value


@dataclass(frozen=True, slots=True)
class Call:
    """All that a built-in function is given."""

    name: str
    arguments: Mapping[str, Argument]
    graph: GraphBuilder
    span: Span
    target: syntax.Expression | None  # what the result is about to be assigned to
    invoke: Callable[[Closure | Builtin, Sequence[Argument], Span], Task[Value]]

    def __getitem__(self, parameter: str) -> Argument:
        return self.arguments[parameter]

    def result_name(self, part: int | None = None) -> str | None:
        """What the source calls the result, or one part of a tuple of results."""
        target = self.target
        if part is not None and isinstance(target, syntax.Tuple) and part < len(target.items):
            target = target.items[part]
        return target.text if isinstance(target, syntax.Name) else None


def match_arguments(
    name: str, parameters: Sequence[str], optional: Collection[str], arguments: Sequence[Argument], span: Span
) -> dict[str, Argument]:
    """The argument for each parameter that was given one, by Python's rules. A `*rest` parameter gets a tuple."""
    by_position = [argument for argument in arguments if argument.keyword is None]
    if parameters and parameters[-1].startswith("*") and (rest := by_position[len(parameters) - 1 :]):
        by_position[len(parameters) - 1 :] = [Argument(tuple(argument.value for argument in rest), span)]

    def usage() -> str:
        return advice.for_misused(name) or f"write {name}({', '.join(parameters)})"

    if len(by_position) > len(parameters):
        count = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
        repair = "Zip(f, x, y) takes several operands" if name == "Map" else usage()
        raise Error(f"'{name}' takes {count}, not {len(by_position)}", by_position[len(parameters)].span, repair)
    matched = dict(zip(parameters, by_position, strict=False))
    known = set(parameters)
    for argument in arguments:
        if keyword := argument.keyword:
            if keyword.text not in known:
                habit = advice.for_misused(name) or advice.for_keyword(keyword.text)
                if not habit and "over" in known and keyword.text in advice.AXIS_KEYWORDS:
                    habit = _choices_for_over(name, arguments)
                repair = habit or did_you_mean(keyword.text, parameters) or usage()
                raise Error(f"'{name}' has no parameter '{keyword.text}'", keyword.span, repair)
            if keyword.text in matched:
                raise Error(f"'{name}' is given '{keyword.text}' twice", keyword.span, usage())
            matched[keyword.text] = argument
    for parameter in parameters:
        if parameter not in matched and parameter not in optional:
            repair = _choices_for_over(name, arguments) if parameter == "over" else usage()
            raise Error(f"'{name}' needs an argument for '{parameter.lstrip('*')}'", span, repair)
    return matched


def refuse_numbered_axis(name: str, over: Argument, arguments: Sequence[Argument]) -> None:
    """Checks `over` at the user's own call, where the operand's axes are at hand to be offered."""
    for part in over.parts():
        if isinstance(part.value, int):
            raise NotAnAxisError(part.value, over.span, _choices_for_over(name, arguments))


def _choices_for_over(name: str, arguments: Sequence[Argument]) -> str:
    """Offers every axis, and picks none: only an entry's parameters have an order for a number to refer to."""
    operands = [argument.value for argument in arguments if isinstance(argument.value, Operand)]
    needing = operands if name == "MM" else operands[:1]
    axes = [axis for each in needing[:1] for axis in each.axes if all(axis in other.axes for other in needing)]
    if not axes or name == "full":
        return "write over=, with the name of an axis"
    return "write " + " or ".join(f"over={axis.name}" for axis in axes)


def hidden_axis(error: Error, written: Sequence[syntax.Expression], scope: Scope) -> Error | None:
    """A better error, if the value that was no axis came from one of these expressions naming a hidden axis."""
    if not isinstance(error, NotAnAxisError):
        return None
    for name in (item for node in written for item in (node.items if isinstance(node, syntax.Tuple) else [node])):
        if isinstance(name, syntax.Name) and (binding := scope.find(name.text)) and binding.value is error.value:
            for hidden in scope.hidden_by(name.text):
                if isinstance(hidden.value, Axis):
                    message = f"the variable '{name.text}' at {binding.span} hides the axis declared at {hidden.span}"
                    return Error(message, name.span, "rename the variable or the axis")
    return None
