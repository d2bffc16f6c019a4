"""`grad`: the program of another's gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from ..dsl import Module, Parameter
from ..ir.errors import Error
from ..ir.program import Program
from ..ir.types import Names
from ..passes.grad import cotangent_name, differentiate
from .arguments.binding import parameter_named
from .loading import Loaded, SavedProgram, WrittenProgram, require_loaded

_NONE: Mapping[str, object] = MappingProxyType({})


def grad(program: Loaded, wrt: str | Iterable[str] | None = None) -> Loaded:
    """The program that gives the gradients of the parameters `wrt`, by default all those of `f32`, `bf16` or `f16`.

    It takes the parameters of `program`, and then `d_out0`, `d_out1`, ...: a cotangent for each float result.
    """
    require_loaded(program)
    places = _places(program, wrt)
    if isinstance(program, SavedProgram):
        _require_floats(program, [each.dtype.is_float for each in program.program.outputs])
        return SavedProgram(
            _differentiated(program.program, places), program.span, program.values, program.examples, program.constants
        )
    _require_floats(program, [each.dtype.is_float for each in program.results])
    parameters = list(program.parameters)
    for number, result in enumerate(program.results):
        if result.dtype.is_float:
            name = cotangent_name(number, [each.name for each in parameters])
            parameters.append(dataclasses.replace(result, name=name))
    names = Names(tuple(each.name for each in parameters))
    results = (dataclasses.replace(parameters[each], name=names.fresh(f"out{at}")) for at, each in enumerate(places))
    inherited = {each.name: getattr(program, each.name) for each in dataclasses.fields(Module)}
    inherited.update(name=f"{program.name}_grad", parameters=tuple(parameters), results=tuple(results))
    return Gradient(**inherited, forward=program, places=places)


@dataclass(frozen=True, eq=False)
class Gradient(WrittenProgram):
    """It is derived for each set of sizes, from the `forward` program's graph."""

    forward: Module = field(repr=False)
    places: tuple[int, ...] = field(repr=False)  # of the parameters that it gives gradients for

    def elaborate(
        self,
        sizes: Mapping[str, object] = _NONE,
        constants: Mapping[str, object] = _NONE,
        types: Mapping[str, object] = _NONE,
    ) -> Program:
        """`types` names the forward program's parameters and results. Cotangents and gradients follow those."""
        program = self.forward.elaborate(sizes, constants, types)
        declared = (*self.forward.results, *(self.parameters[place] for place in self.places))
        actual = (*program.outputs, *(program.inputs[place] for place in self.places))
        for parameter, tensor in zip(declared, actual, strict=True):
            if parameter.dtype.is_float != tensor.dtype.is_float:
                message = f"as {tensor.dtype}, '{parameter.name}' would change which gradients there are"
                raise Error(message, parameter.span, "change the declaration")
        return _differentiated(program, self.places)


def _differentiated(program: Program, places: Iterable[int]) -> Program:
    return differentiate(program, [program.inputs[place] for place in places])


def _require_floats(program: Loaded, are_floats: list[bool]) -> None:
    if not any(are_floats):
        raise Error(f"'{program.name}' has no float result to differentiate", program.span)


def _places(program: Loaded, wrt: object) -> tuple[int, ...]:
    parameters: tuple[Parameter, ...] = program.parameters
    if wrt is None:
        own = (
            each for each in parameters if not (isinstance(program, SavedProgram) and each.name in program.constants)
        )
        wrt = [each.name for each in own if each.dtype.is_float and not each.dtype.is_quantised]
        if not wrt:
            raise Error(f"'{program.name}' has no parameter of f32, bf16 or f16 to differentiate for", program.span)
    given = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Iterable) else []
    if not given or not all(isinstance(each, str) for each in given):
        raise Error(f"wrt must be names of parameters, not {wrt!r}", repair="write wrt=('q', 'k')")
    names = [parameter_named(program, each) for each in given]
    places = tuple([each.name for each in parameters].index(name) for name in names)
    for parameter in (parameters[place] for place in places):
        if not parameter.dtype.is_float:
            raise Error(f"'{parameter.name}' is {parameter.dtype}, and only a float has a gradient", parameter.span)
        if names.count(parameter.name) > 1:
            raise Error(f"wrt names '{parameter.name}' twice", parameter.span)
    return places
