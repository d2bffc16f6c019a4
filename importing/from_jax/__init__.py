"""Imports a function of JAX's arrays, through its jaxpr."""

from __future__ import annotations

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ...ir.errors import Error, Span
from ...ir.program import Program
from .. import places
from ..imported import Imported, Inputs, type_named
from .arguments import Call
from .jaxprs import Reader, wrong_type

__all__ = ["Call", "import_call"]


def import_call(call: Call) -> tuple[Imported, Any]:
    """The program, and the tree that its results are the leaves of."""
    name, span = places.name_of(call.function), places.definition_of(call.function)
    weights = call.arrays[len(call.arrays) - call.weights :]
    return _import(call.without_arrays(), name, call.names, call.types, span, weights)


def _import(
    function: Callable[..., Any],
    name: str,
    names: Sequence[str],
    types: Sequence[Any],
    span: Span,
    weights: Sequence[Any] = (),
) -> tuple[Imported, Any]:
    inputs, parameters = Inputs(), []
    with places.at(span):
        for own, given in zip(names, types, strict=True):
            if not (dtype := type_named(str(given.dtype), is_input=True)):
                raise wrong_type(f"the argument '{own}'", given)
            parameters.append(inputs.declare(own, dtype, given.shape))
        closed, shapes = _traced(function, types, span)
        reader = Reader(inputs)
        imported = inputs.imported(name, reader.results(closed, parameters), span, weights)
    if reader.has_own_derivative:
        constants = imported.values[len(weights) :]
        program = imported.written.program
        own_gradient = functools.partial(_gradient, program, closed, types, constants)
        written = dataclasses.replace(imported.written, program=dataclasses.replace(program, own_gradient=own_gradient))
        imported = dataclasses.replace(imported, written=written)
    return imported, jax.tree.structure(shapes)


def _traced(function: Callable[..., Any], types: Sequence[Any], span: Span) -> Any:
    try:
        return jax.make_jaxpr(function, return_shape=True)(*types)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as failure:
        frames = reversed(traceback.extract_tb(failure.__traceback__))
        place = places.users_line((each.filename, each.lineno or 1) for each in frames)
        reason = str(failure).strip().partition("\n")[0].rstrip(".")
        raise Error(
            f"JAX cannot trace this: {reason}", place or span, "bind what is fixed with functools.partial"
        ) from failure


def _gradient(
    program: Program,
    closed: Any,
    types: Sequence[Any],
    constants: Sequence[Any],
    wrt: Sequence[int],
    of: Sequence[int],
    names: Sequence[str],
) -> Program:
    """A custom derivative is Python that only JAX can run. So JAX differentiates the function, and we import that."""
    count, span = len(program.inputs), program.span
    assert span

    def backward(*arrays: Any) -> Any:
        def forward(*varied: Any) -> list[Any]:
            given = list((dict(enumerate(arrays[:count])) | dict(zip(wrt, varied, strict=True))).values())
            captured = dict(zip(map(id, constants), given[len(types) :], strict=True))
            consts = [captured.get(id(each), each) for each in closed.consts]
            results = jax.core.eval_jaxpr(closed.jaxpr, consts, *given[: len(types)])
            return [results[each] for each in of]

        return jax.vjp(forward, *(arrays[each] for each in wrt))[1](list(arrays[count:]))

    tensors = (*program.inputs[len(types) :], *(program.outputs[each] for each in of))
    all_types = [*types, *(jax.ShapeDtypeStruct(each.shape, each.dtype.numpy) for each in tensors)]
    all_names = [*(each.name for each in program.inputs), *names]
    imported, _ = _import(backward, f"{program.name}_grad", all_names, all_types, span)
    if imported.values:
        raise Error("cannot import a custom derivative that captures an array", span, "pass that array as an argument")
    return dataclasses.replace(imported.written.program, is_gradient=True)
