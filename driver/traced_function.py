"""`jit` of a function of JAX's arrays: it is traced for each set of shapes, and each trace is a program of its own."""

from __future__ import annotations

import dataclasses
import itertools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..importing import places
from ..importing.from_jax import Call, import_call
from ..ir.errors import Error
from .arguments.arrays import is_tracer
from .arguments.settings import read_mapping, require_known
from .function import MOST_SPECIALISATIONS, Function, function_for
from .lowered import Lowered
from .measure.report import Report
from .tracing import is_torch_module, traced_program

_Adapt = Callable[[Function], Callable[..., Any]]

_uses = itertools.count()


@dataclass
class _Trace:
    function: Function
    run: Callable[..., Any]
    results: Any  # the tree that they are the leaves of
    kept: object  # what the key knows only by its identity
    last_use: int


class TracedFunction:
    """Takes and returns what the function does: arrays, or pytrees of them."""

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], adapt: _Adapt = lambda each: each
    ) -> None:
        if is_torch_module(function):
            repair = "use torch.compile(module, backend='headrace'), or hr.trace(module, *examples)"
            raise Error("jit takes a function of JAX's arrays, and this is a module of PyTorch's", repair=repair)
        require_known(options)
        self.__name__ = places.name_of(function)
        self.__wrapped__ = function
        self._options, self._adapt = dict(options), adapt
        self._traces: dict[Hashable, _Trace] = {}

    def __repr__(self) -> str:
        return f"<function {self.__name__}, traced at each new set of shapes>"

    def __get__(self, owner: object, kind: type | None = None) -> Callable[..., Any]:
        """As a method."""
        return self if owner is None else types.MethodType(self, owner)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        trace, arrays = self._traced(positional, named)
        outputs = trace.run(*arrays)
        return trace.results.unflatten(outputs if isinstance(outputs, tuple) else [outputs])

    def lower(self, /, *positional: Any, inputs: Mapping[str, Any] | None = None, **named: Any) -> Lowered:
        """Compiles for the shapes of the arguments, and runs nothing."""
        trace, arrays = self._traced(positional, {**read_mapping("inputs", inputs), **named})
        return trace.function.lower(*arrays)

    def profile(
        self,
        /,
        *positional: Any,
        inputs: Mapping[str, Any] | None = None,
        check: bool = False,
        timing_only: bool = False,
        **named: Any,
    ) -> Report:
        """Runs and measures. The report's `outputs` are the leaves of the result."""
        trace, arrays = self._traced(positional, {**read_mapping("inputs", inputs), **named})
        return trace.function.profile(*arrays, check=check, timing_only=timing_only)

    def _through(self, adapt: _Adapt) -> TracedFunction:
        return TracedFunction(self.__wrapped__, self._options, adapt)

    def _traced(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[_Trace, list[Any]]:
        call = Call(self.__wrapped__, positional, named)
        if not (trace := self._traces.get(key := call.key)):
            imported, results = import_call(call)
            constants = imported.values[len(call.weights) :]  # the weights come with each call
            program = traced_program(dataclasses.replace(imported, values=constants))
            function = function_for(program, self._options)
            trace = _Trace(function, self._adapt(function), results, call.flat(), 0)
            if not any(map(is_tracer, constants)):
                by_age = sorted(self._traces.copy().items(), key=lambda item: item[1].last_use)
                self._traces = dict([*by_age[1 - MOST_SPECIALISATIONS :], (key, trace)])
        trace.last_use = next(_uses)
        return trace, call.arrays
