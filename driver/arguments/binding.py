"""Matches arguments to the entry's parameters, and their shapes to its axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...dsl import Parameter
from ...ir.errors import Error, did_you_mean
from ...ir.program import Program
from ...ir.text.source import normal_name
from ..loading import Loaded, SavedProgram
from .arrays import shape_of
from .settings import Settings, read_integer


def bind(loaded: Loaded, positional: Sequence[Any], *named: Mapping[str, Any]) -> dict[Parameter, Any]:
    """The value of each parameter that was given one, in the order of the parameters."""
    parameters = {parameter.name: parameter for parameter in loaded.parameters}
    if len(positional) > len(parameters):
        message = f"too many arguments: {_signature(loaded)} was given {len(positional)}"
        raise Error(message, loaded.span)
    values = dict(zip(parameters, positional, strict=False))
    for key, value in (item for mapping in named for item in mapping.items()):
        name = parameter_named(loaded, key)
        if name in values:
            raise Error(f"'{name}' was given twice", parameters[name].span)
        values[name] = value
    return {parameter: values[name] for name, parameter in parameters.items() if name in values}


def parameter_named(loaded: Loaded, given: str, origin: str = "") -> str:
    """The program's own spelling of a parameter's name."""
    name, names = normal_name(given), [parameter.name for parameter in loaded.parameters]
    if name not in names:
        raise Error(f"{origin}{_signature(loaded)} has no parameter '{name}'", loaded.span, did_you_mean(name, names))
    return name


def elaborate(loaded: Loaded, settings: Settings, arguments: Mapping[Parameter, Any]) -> Program:
    """The program at the sizes that the settings and the arguments' shapes give it."""
    shapes = {parameter: shape_of(value, parameter) for parameter, value in arguments.items()}
    for parameter, shape in shapes.items():
        if len(shape) != len(parameter.axes):
            wanted = f"has the axes [{', '.join(parameter.axes)}]" if parameter.axes else "is a scalar"
            raise Error(
                f"wrong rank: '{parameter.name}' {wanted}, but was given an array of shape {shape}", parameter.span
            )
    if isinstance(loaded, SavedProgram):
        _require_saved_shapes(loaded, shapes)
        return loaded.elaborate(settings.sizes, settings.constants, settings.types)
    return loaded.elaborate(_merge_sizes(settings.sizes, shapes), settings.constants, settings.types)


def _merge_sizes(explicit: Mapping[str, int], shapes: Mapping[Parameter, tuple[int, ...]]) -> dict[str, int]:
    sizes = dict(explicit)
    origins = dict.fromkeys(explicit, "the sizes given")
    for parameter, shape in shapes.items():
        origin = f"'{parameter.name}' of shape {shape}"
        for axis, size in zip(parameter.axes, shape, strict=True):
            known = read_integer(f"the size of '{axis}'", sizes.setdefault(axis, size), least=0)
            if known != size:
                raise Error(f"axis '{axis}' is {size} in {origin}, but {known} in {origins[axis]}", parameter.span)
            origins.setdefault(axis, origin)
    return sizes


def _require_saved_shapes(loaded: SavedProgram, shapes: Mapping[Parameter, tuple[int, ...]]) -> None:
    saved = {tensor.name: tensor.shape for tensor in loaded.program.arguments}
    for parameter, shape in shapes.items():
        if shape != saved[parameter.name]:
            message = (
                f"'{parameter.name}' has shape {saved[parameter.name]} in this {loaded.kind}, but was given {shape}"
            )
            raise Error(message, parameter.span, loaded.for_other_sizes)


def _signature(loaded: Loaded) -> str:
    return f"{loaded.name}({', '.join(parameter.name for parameter in loaded.parameters)})"
