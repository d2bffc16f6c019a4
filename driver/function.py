"""A program as a Python function, compiled once for each set of shapes."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ..backends import get_backend
from ..backends.protocol import Request
from ..dsl import Parameter
from ..ir.program import Program
from ..ir.types import DType
from .arguments.arrays import Array, as_array, convert, default_device, shape_of, wants_gradient
from .arguments.binding import bind, elaborate
from .arguments.inputs import make_inputs
from .arguments.routing import require_capable, require_suitable
from .arguments.settings import Settings, read_mapping, read_settings, read_switch
from .caching import Run, cached
from .compilation import Compilation, compile_program, pullbacks_of
from .loading import Loaded, SavedProgram, require_loaded
from .lowered import Lowered
from .measure.profiling import profile
from .measure.report import Report
from .pullbacks import Pullbacks

MOST_SPECIALISATIONS = 64  # each holds compiled code, about a megabyte even for a small program
_MOST_DIRECT_CALLS = 4 * MOST_SPECIALISATIONS  # one set of shapes has several of JAX's types: weak, or sharded

_uses = itertools.count()


def function_for(program: Loaded, options: Mapping[str, Any]) -> Function:
    require_loaded(program)
    settings = read_settings(program, options)
    require_suitable(settings.backend, program, settings.options)
    return Function(program, settings)


@dataclass
class _Specialisation:
    """All that a call needs once its shapes have been seen, in the order of the parameters."""

    executable: Run
    pullback: Pullbacks
    dtypes: tuple[DType, ...]
    samples: tuple[Array | None, ...]  # for the arguments that such a call leaves out
    last_use: int  # a stamp rather than a place in a queue, so that a warm call from any thread needs no lock


class Function:
    """Takes arrays by position or name, and returns an array, or a tuple of them for several results."""

    def __init__(self, program: Loaded, settings: Settings) -> None:
        self.__name__ = program.name  # JAX's transformations name their traces after it
        self._program = program
        self._parameters = program.parameters
        self._settings = settings
        self._keep_jax = get_backend(settings.backend).takes_jax_arrays
        is_sharded = settings.options.shard or (isinstance(program, SavedProgram) and program.program.mesh)
        self._stays_on_device = self._keep_jax and not is_sharded  # an argument is read only where it lies
        self._specialisations: dict[tuple[object, ...], _Specialisation] = {}  # by the shapes, and the default device
        self._latest: tuple[object, Compilation] | None = None
        self._has_warned = False
        # By JAX's types of arguments that need no conversion.
        self._direct: dict[tuple[object, ...], _Specialisation] = {}

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self._parameters)
        return f"<function {self.__name__}({names}) on {self._settings.backend}>"

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        known, arrays = self._prepared(positional, named)
        try:
            outputs = known.executable(arrays)
        except (ValueError, RuntimeError):
            self._arrays_in_order(positional, named)  # says which array is gone, if that is the cause
            raise
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def lower(
        self,
        /,
        *positional: Any,
        inputs: Mapping[str, Any] | None = None,
        sizes: Mapping[str, int] | None = None,
        **named: Any,
    ) -> Lowered:
        """Compiles for the shapes of the arguments, or for `sizes`, and runs nothing."""
        arguments = bind(self._program, positional, read_mapping("inputs", inputs), named)
        return Lowered(self._compile(arguments, sizes))

    def profile(
        self,
        /,
        *positional: Any,
        inputs: Mapping[str, Any] | None = None,
        sizes: Mapping[str, int] | None = None,
        check: bool = False,
        timing_only: bool = False,
        **named: Any,
    ) -> Report:
        """Runs and measures. Samples, or else seeded random values, stand in for missing arguments.

        With `check`, the report's `error` is the distance from the `numpy` back end's result. With `timing_only`,
        a back end that simulates counts the cycles and computes no results, so the arrays need not fit in memory.
        """
        request = Request(timing_only=read_switch("timing_only", timing_only))
        require_capable(self._settings.backend, request)
        arguments = bind(self._program, positional, read_mapping("inputs", inputs), named)
        return profile(self._program, self._compile(arguments, sizes), arguments, request, seed=0, check=check)[0]

    def _pullback(self, shapes: Mapping[str, tuple[int, ...]]) -> Pullbacks:
        """For arguments of these shapes, by name."""
        if known := self._specialisations.get(
            (*(shapes.get(each.name) for each in self._parameters), default_device())
        ):
            return known.pullback
        arguments = bind(self._program, (), {name: SimpleNamespace(shape=shape) for name, shape in shapes.items()})
        settings = self._settings
        return pullbacks_of(elaborate(self._program, settings, arguments), settings.backend, settings.options)

    def _without_donations(self) -> Function:
        options = dataclasses.replace(self._settings.options, donate=())
        return Function(self._program, dataclasses.replace(self._settings, options=options))

    def _warn_of_lost_gradients(self, values: Iterable[Any]) -> None:
        if not self._has_warned and any(map(wants_gradient, values)):
            self._has_warned = True
            warnings.warn(
                f"no gradient flows back to a tensor through '{self.__name__}': use hr.to_torch", stacklevel=4
            )

    def _compile(self, arguments: Mapping[Parameter, Any], sizes: Mapping[str, int] | None) -> Compilation:
        settings = dataclasses.replace(self._settings, sizes={**self._settings.sizes, **read_mapping("sizes", sizes)})
        return self._compiled(elaborate(self._program, settings, arguments), settings, arguments)

    def _compiled(self, program: Program, settings: Settings, arguments: Mapping[Parameter, Any]) -> Compilation:
        """The latest is kept, since people look at a program and then run it."""
        shapes = {each: shape_of(value, each) for each, value in arguments.items()}
        key, latest = (settings.sizes, shapes, default_device()), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, compile_program(program, settings.backend, settings.options)
        return latest[1]

    def _prepared(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[_Specialisation, Sequence[Array]]:
        """What to run for these arguments, and the arrays to give it."""
        types = (*[getattr(value, "aval", None) for value in positional], default_device())
        if not named and (known := self._direct.get(types)):
            known.last_use = next(_uses)
            return known, positional
        self._warn_of_lost_gradients((*positional, *named.values()))
        known, arrays = self._converted(positional, named)
        if len(arrays) == len(positional) and None not in types[:-1] and all(map(operator.is_, arrays, positional)):
            if len(self._direct) >= _MOST_DIRECT_CALLS:
                self._direct.clear()
            self._direct[types] = known
        return known, arrays

    def _converted(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[_Specialisation, list[Array]]:
        arrays = self._arrays_in_order(positional, named)
        shapes = (*[None if array is None else array.shape for array in arrays], default_device())
        known = self._specialisations.get(shapes)
        if known is None:
            known = self._specialisations[shapes] = self._specialise(arrays)
            self._forget_least_recently_used()
        known.last_use = next(_uses)
        slots = zip(arrays, known.samples, known.dtypes, self._parameters, strict=True)
        return known, [
            sample if array is None else convert(array, dtype, parameter, self._keep_jax)
            for array, sample, dtype, parameter in slots
        ]

    def _forget_least_recently_used(self) -> None:
        by_age = sorted(self._specialisations.copy().items(), key=lambda item: item[1].last_use)
        for shapes, _ in by_age[:-MOST_SPECIALISATIONS]:
            self._specialisations.pop(shapes, None)
            self._direct.clear()  # or it would keep the code alive; the next calls fill it again without compiling

    def _arrays_in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Array | None]:
        """None for a parameter that was left out. Warm calls come this way too, so a right one is spared `bind`."""
        rest = self._parameters[len(positional) :]
        if len(positional) > len(self._parameters) or (named and not named.keys() <= {each.name for each in rest}):
            named = {each.name: value for each, value in bind(self._program, positional, named).items()}
        arrays = list(map(as_array, positional, self._parameters))
        return arrays + [as_array(named[each.name], each) if each.name in named else None for each in rest]

    def _specialise(self, arrays: Sequence[Array | None]) -> _Specialisation:
        arguments = {each: array for each, array in zip(self._parameters, arrays, strict=True) if array is not None}
        program = elaborate(self._program, self._settings, arguments)
        missing = [each for each in self._parameters if each not in arguments]
        samples = make_inputs(self._program, program, missing, None, self._keep_jax)
        settings, shapes = (
            self._settings,
            {each: SimpleNamespace(shape=array.shape) for each, array in arguments.items()},
        )
        return _Specialisation(
            cached(
                program,
                settings.backend,
                settings.options,
                lambda: self._compiled(program, settings, shapes).executable,
            ),
            pullbacks_of(program, settings.backend, settings.options),
            tuple(tensor.dtype for tensor in program.inputs),
            tuple(samples.get(parameter) for parameter in self._parameters),
            next(_uses),
        )
