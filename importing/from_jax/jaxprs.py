"""Reads a jaxpr, equation by equation. Calls are inlined, and control flow becomes the language's own."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Literal

from ...ir.types import DType
from .. import places
from ..arrays import loops
from ..arrays.branches import switch
from ..arrays.graph import Array, constant
from ..arrays.scalars import apply, cast
from ..imported import CannotImport, Inputs, type_named
from .primitives import RULES
from .recurrences import as_scans

Value: TypeAlias = Array | CannotImport  # which is raised only if a result depends on it

_JAX = os.path.dirname(jax.__file__) + os.sep
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "remat",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
)
# Functions of JAX's that are one word in the language, and many equations in a jaxpr.
_WORDS = {"relu": "relu", "floor_divide": "floordiv", "remainder": "mod"}
_MOVES = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "rev", "concatenate", "copy")
# Their derivatives are what we derive from their formulas.
_PLAIN = ("relu", "logaddexp", "_logaddexp", "_softmax", "_logsumexp_impl")
_REPAIRS = {
    "random": "draw the numbers outside the function, and pass them in",
    "callback": "take it out of the function",
}


class Reader:
    def __init__(self, inputs: Inputs) -> None:
        self.has_own_derivative = False
        self._inputs = inputs
        self._is_in_library = False  # JAX traces its own functions once, so their stacks are those of the first call

    def results(self, jaxpr: Any, operands: Sequence[Value]) -> list[Array]:
        results = list(map(_required, self._run(jaxpr, operands)))
        for aval in (each for each in jaxpr.out_avals if not type_named(str(each.dtype))):
            raise wrong_type("a result", aval)
        return results

    def _run(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values: dict[Any, Value] = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {
            variable: self._known(each, variable.aval) for variable, each in zip(jaxpr.constvars, consts, strict=True)
        }

        def read(atom: Any) -> Value:
            return self._known(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            stack = None if self._is_in_library else equation.source_info.traceback
            with places.at(stack and places.users_line((each.file_name, each.line_num) for each in stack.frames)):
                try:
                    results: Sequence[Value] = self._equation(equation, list(map(read, equation.invars)))
                except CannotImport as failure:
                    if equation.effects:
                        raise
                    results = [failure] * len(equation.outvars)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _known(self, values: Any, aval: Any) -> Value:
        if not (dtype := type_named(str(aval.dtype), is_input=True)):
            return wrong_type("a constant", aval)
        if isinstance(values, jax.core.Tracer):
            return self._inputs.capture(values, dtype, is_known=False)
        return self._inputs.capture(values, dtype) if aval.shape else constant(np.asarray(values).item(), dtype)

    def _equation(self, equation: Any, given: list[Value]) -> Sequence[Value]:
        name, params, avals = equation.primitive.name, equation.params, [each.aval for each in equation.outvars]
        if name in _CALLS:
            return self._call(name, params.get("jaxpr") or params["call_jaxpr"], given, avals)
        if name == "call_hi_primitive":  # it can write itself out in simpler ones
            primitive, types = params["_prim"], [each.aval for each in equation.invars]
            expanded = jax.make_jaxpr(lambda *flat: primitive.expand(*primitive.in_tree.unflatten(flat)))(*types)
            self.has_own_derivative |= any(jax.numpy.issubdtype(each.dtype, np.floating) for each in avals)
            return self._run(expanded, given)
        controls: dict[str, Callable[..., list[Array]]] = {"scan": self._scan, "while": self._while, "cond": self._cond}
        if not (name in controls or name in RULES):
            raise CannotImport(f"'{name}'", next((text for word, text in _REPAIRS.items() if word in name), None))
        operands = list(map(_required, given))
        if wrong := next((each for each in avals if not _may_give(name, each)), None):
            raise wrong_type(f"'{name}'", wrong)
        if name in controls:
            return controls[name](operands, avals, **params)
        results = RULES[name](_type_of(avals[0]), avals[0].shape, *operands, **params) if avals else []
        results = [results] if isinstance(results, Array) else results
        assert [(each.dtype, each.shape) for each in results] == [(_type_of(each), each.shape) for each in avals], name
        return results

    def _call(self, primitive: str, closed: Any, operands: list[Value], avals: Sequence[Any]) -> Sequence[Value]:
        info = getattr(closed, "jaxpr", closed).debug_info
        is_jax_own = f" at {_JAX}" in (info.func_src_info or "")
        dtype = type_named(str(avals[0].dtype)) if avals else None
        if is_jax_own and dtype and info.func_name in _WORDS:
            return [apply(_WORDS[info.func_name], *(cast(_required(each), dtype) for each in operands))]
        self.has_own_derivative |= primitive.startswith("custom") and not (is_jax_own and info.func_name in _PLAIN)
        before, self._is_in_library = self._is_in_library, self._is_in_library or is_jax_own
        try:
            return self._run(closed, operands)
        finally:
            self._is_in_library = before

    def _function(self, closed: Any, bound: Sequence[Array]) -> Callable[[list[Array]], list[Array]]:
        return lambda operands: self.results(closed, [*bound, *operands])

    def _scan(
        self, operands: list[Array], avals: Sequence[Any], *, jaxpr: Any, length: int, reverse: bool, **params: Any
    ) -> list[Array]:
        if "ft_in" in params:
            bound, initial, xs = map(list, params["ft_in"].update(operands).unpack())
        else:  # before JAX 0.11
            first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
            bound, initial, xs = operands[:first], operands[first:last], operands[last:]
        if found := as_scans(self.results, getattr(jaxpr, "jaxpr", jaxpr), bound, initial, xs, length, reverse):
            return found
        stacked = [constant(0, _type_of(each), each.shape) for each in avals[len(initial) :]]
        return loops.scan(self._function(jaxpr, bound), initial, xs, stacked, length, reverse)

    def _while(self, operands: list[Array], avals: Sequence[Any], **params: Any) -> list[Array]:
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        condition = self._function(params["cond_jaxpr"], operands[:first])
        if params["cond_jaxpr"].out_avals[0].shape:
            raise CannotImport("a 'while_loop' under 'vmap'", "put vmap around the compiled function")
        body = self._function(params["body_jaxpr"], operands[first:last])
        return loops.while_loop(lambda carried: condition(carried)[0], body, operands[last:])

    def _cond(
        self, operands: list[Array], avals: Sequence[Any], *, branches: Sequence[Any], **params: Any
    ) -> list[Array]:
        return switch(operands[0], [self._function(each, ()) for each in branches], operands[1:])


def _required(value: Value) -> Array:
    if isinstance(value, CannotImport):
        raise value
    return value


def _may_give(name: str, aval: Any) -> bool:
    """The derivative of a sort has positions of uint32. Nothing else can make that type, so an i32 holds them."""
    if aval.dtype == np.uint32:
        return name in (*_MOVES, "iota", "sort")
    return bool(type_named(str(aval.dtype), name in _MOVES))


def _type_of(aval: Any) -> DType:
    dtype = DType.I32 if aval.dtype == np.uint32 else type_named(str(aval.dtype), is_input=True)
    assert dtype
    return dtype


def wrong_type(what: str, aval: Any) -> CannotImport:
    is_key = jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return CannotImport(
        f"{what} of type {aval.dtype}", _REPAIRS["random"] if is_key else f"the types are {', '.join(map(str, DType))}"
    )
