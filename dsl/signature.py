"""Which function is the entry, and what its annotations say. None of this depends on sizes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..ir.errors import Error, Source, Span, did_you_mean
from ..ir.text.source import normal_name
from ..ir.types import DType, Names
from . import advice
from .limits import check_rank
from .text import syntax
from .values import unknown_axis

_TYPES = {dtype.value: dtype for dtype in DType}


@dataclass(frozen=True)
class Parameter:
    """An input or a result of the entry, as it is declared."""

    name: str
    dtype: DType
    axes: tuple[str, ...]
    span: Span


def find_entry(declarations: Sequence[syntax.Declaration], name: str | None, source: Source) -> syntax.Function:
    functions = [declaration for declaration in declarations if isinstance(declaration, syntax.Function)]
    place = functions[-1].span if functions else Span(source, 1, 1)
    repair = "annotate its parameters and result, as in: def f(x: f32[rows]) -> f32[rows]:"
    if name is None:
        entries = [function for function in functions if function.result is not None]
        if not entries:
            raise Error("the file has no entry: no 'def' has a result annotation", place, repair)
        return entries[-1]
    by_name = {function.name: function for function in functions}
    entry = by_name.get(normal_name(str(name)))
    if entry is None:
        entries = [function for function in by_name.values() if function.result is not None]
        choices = f"the entries are {', '.join(function.name for function in entries)}" if entries else None
        raise Error(f"the file has no function '{name}'", place, did_you_mean(str(name), by_name) or choices)
    if entry.result is None:
        raise Error(f"'{entry.name}' cannot be the entry: it has no result annotation", entry.span, repair)
    return entry


def refuse_constants_as_axes(entry: syntax.Function, declarations: Sequence[syntax.Declaration]) -> None:
    """`n = 4` and then `f32[n]`, which is how a shape is given in NumPy."""
    assignments = (each for each in declarations if isinstance(each, syntax.Assign))
    constants = {name.text: name.span for each in assignments for name in syntax.names_bound(each)}
    for axis in (axis for parameter in entry.parameters if parameter.type for axis in parameter.type.axes):
        if place := constants.get(axis.text):
            repair = f"start line {place.line} with 'axis', and write size({axis.text}) where you mean the number"
            raise Error(f"'{axis.text}' is a constant, not an axis", axis.span, repair)


def parameters_of(entry: syntax.Function, axes: Collection[str]) -> tuple[Parameter, ...]:
    parameters = []
    for parameter in entry.parameters:
        name = parameter.name
        if parameter.type is None:
            repair = f"write {name.text}: f32[rows, cols], or {name.text}: f32 for a scalar"
            raise Error(f"the entry's parameter '{name.text}' needs a type", name.span, repair)
        parameters.append(_declared(name.text, parameter.type, axes, name.span))
    return tuple(parameters)


def results_of(entry: syntax.Function, axes: Collection[str]) -> tuple[Parameter, ...]:
    """The results, called `out0`, `out1` and so on, unless a parameter has taken such a name."""
    assert entry.result is not None
    names = Names(tuple(parameter.name.text for parameter in entry.parameters))
    types = entry.result if isinstance(entry.result, tuple) else (entry.result,)
    return tuple(_declared(names.fresh(f"out{at}"), type_, axes, type_.dtype.span) for at, type_ in enumerate(types))


def dtype_named(name: str, span: Span) -> DType:
    if name in _TYPES:
        return _TYPES[name]
    if name.lower() == "tuple":
        raise Error(f"unknown type '{name}'", span, "write several results in brackets: -> (f32[rows], i32)")
    repair = f"write {advice.TYPES[name]}" if name in advice.TYPES else f"the types are {', '.join(_TYPES)}"
    raise Error(f"unknown type '{name}'", span, repair)


def _declared(name: str, type_: syntax.Type, axes: Collection[str], span: Span) -> Parameter:
    dtype = dtype_named(type_.dtype.text, type_.dtype.span)
    check_rank(len(type_.axes), type_.dtype.span)
    names = tuple(axis.text for axis in type_.axes)
    for position, axis in enumerate(type_.axes):
        if axis.text not in axes:
            raise unknown_axis(axis, list(axes))
        if axis.text in names[:position]:
            repair = f"declare a second axis of the same size: axis {axis.text}2 = {axis.text}"
            raise Error(f"the axis '{axis.text}' appears twice in one type", axis.span, repair)
    return Parameter(name, dtype, names, span)
