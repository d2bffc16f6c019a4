"""Imports a function of JAX's arrays, through its jaxpr."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...ir.errors import Error, Span
from ...ir.program import Program
from .. import places
from ..imported import Imported, Inputs
from .arguments import Call, type_of_parameter
from .jaxprs import Reader, Value, wrong_type

__all__ = ["Call", "import_call"]

_Arguments = Sequence[tuple[str, Any]]  # their names and types


def import_call(call: Call) -> tuple[Imported, Any]:
    """The program, and the tree that its results are the leaves of."""
    name, span = places.name_of(call.function), places.definition_of(call.function)
    return _import(call.flat(), name, call.traced, span, call.weights, {})


def _import(
    function: Callable[..., Any],
    name: str,
    arguments: _Arguments,
    span: Span,
    weights: Sequence[Any],
    passed: Mapping[int, Any],
) -> tuple[Imported, Any]:
    """The arguments at the places in `passed` stand for those constants, wherever the function has captured them."""
    inputs, operands = Inputs(_kept), list[Value]()
    with places.at(span):
        for place, (own, given) in enumerate(arguments):
            if dtype := type_of_parameter(given):
                operands.append(inputs.declare(own, dtype, given.shape, passed.get(place)))
            else:
                operands.append(wrong_type(f"the argument '{own}'", given))
        closed, shapes = _traced(function, [given for _, given in arguments], span)
        reader = Reader(inputs)
        imported = inputs.imported(name, reader.results(closed, operands), span, weights)
    if reader.has_own_derivative:
        program = imported.written.program
        own_gradient = functools.partial(_gradient, program, closed, arguments, imported.constants)
        written = dataclasses.replace(imported.written, program=dataclasses.replace(program, own_gradient=own_gradient))
        imported = dataclasses.replace(imported, written=written)
    return imported, jax.tree.structure(shapes)


def _kept(constant: Any) -> Any:
    """A NumPy array could change, and would go to the device again at each call."""
    with jax.ensure_compile_time_eval():
        return constant if isinstance(constant, jax.Array) else jnp.array(constant)


def _traced(function: Callable[..., Any], types: Sequence[Any], span: Span) -> Any:
    try:
        return jax.make_jaxpr(function, return_shape=True)(*types)
    except (TypeError, jax.errors.JAXIndexError) as failure:
        if type(failure) is TypeError and "static_argnums" not in str(failure):
            raise
        place = places.raised_at(failure) or span
        reason = str(failure).strip().partition("\n")[0].rstrip(".")
        raise Error(f"JAX cannot trace this: {reason}", place, "bind what is fixed with functools.partial") from failure


def _gradient(
    program: Program,
    closed: Any,
    arguments: _Arguments,
    constants: Sequence[Any],
    wrt: Sequence[int],
    of: Sequence[int],
    names: Sequence[str],
) -> Program:
    """A custom derivative is Python that only JAX can run. So JAX differentiates the function, and we import that."""
    tensors, span = (
        (*program.inputs[len(program.inputs) - len(constants) :], *(program.outputs[each] for each in of)),
        program.span,
    )
    added = [jax.ShapeDtypeStruct(each.shape, each.dtype.numpy) for each in tensors]
    everything = [*arguments, *zip([*(each.name for each in tensors[: len(constants)]), *names], added, strict=True)]
    parameters = [place for place, (_, given) in enumerate(everything) if type_of_parameter(given)]
    varying, passed = [parameters[each] for each in wrt], dict(enumerate(constants, len(arguments)))

    def backward(*arrays: Any) -> Any:
        def forward(*varied: Any) -> list[Any]:
            given = dict(enumerate(arrays)) | dict(zip(varying, varied, strict=True))
            captured = {id(each): given[place] for place, each in passed.items()}
            consts = [captured.get(id(each), each) for each in closed.consts]
            results = jax.core.eval_jaxpr(closed.jaxpr, consts, *map(given.get, range(len(arguments))))
            return [results[each] for each in of]

        return jax.vjp(forward, *(arrays[each] for each in varying))[1](list(arrays[-len(of) :]))

    assert span
    imported, _ = _import(backward, f"{program.name}_grad", everything, span, (), passed)
    if imported.values:
        raise Error("cannot import a custom derivative that captures an array", span, "pass that array as an argument")
    return dataclasses.replace(imported.written.program, is_gradient=True)
