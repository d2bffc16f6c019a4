"""A parsed file with its entry chosen. It becomes a graph once its sizes, constants and types are settled."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np

from ..ir.errors import Error, Source, Span, did_you_mean
from ..ir.program import Program
from ..ir.text.source import normal_name
from ..ir.types import LARGEST_SIZE
from .callgraph import check_call_count
from .calls import SizeError
from .constants import checked
from .entry import elaborate_entry
from .linking import File, link
from .signature import Parameter, dtype_named, find_entry, parameters_of, refuse_constants_as_axes, results_of
from .text import syntax
from .values import Constant

_NONE: Mapping[str, object] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    source: Source
    span: Span = field(repr=False)
    axis_spans: Mapping[str, Span] = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)
    results: tuple[Parameter, ...] = field(repr=False)
    file: File = field(repr=False)
    entry: syntax.Function = field(repr=False)

    def elaborate(
        self,
        sizes: Mapping[str, object] = _NONE,
        constants: Mapping[str, object] = _NONE,
        types: Mapping[str, object] = _NONE,
    ) -> Program:
        """The graph, with the file's own values wherever none is given. `types` names parameters and results."""
        given_sizes = {
            name: _size(name, value, span) for name, value, span in self._given("axis", sizes, self.axis_spans)
        }
        given_constants = {
            name: _constant(name, value, span)
            for name, value, span in self._given("constant", constants, self._constant_spans)
        }
        typed = {declared.name: declared.span for declared in (*self.parameters, *self.results)}
        dtypes = {
            name: dtype_named(str(value), span)
            for name, value, span in self._given("parameter or result", types, typed)
        }
        if not (given_sizes or given_constants or dtypes):
            return self._with_defaults

        def retyped(declared: tuple[Parameter, ...]) -> list[Parameter]:
            return [dataclasses.replace(each, dtype=dtypes.get(each.name, each.dtype)) for each in declared]

        parameters, results = retyped(self.parameters), retyped(self.results)
        return elaborate_entry(self.file, self.entry, parameters, results, given_sizes, given_constants)

    @functools.cached_property
    def _with_defaults(self) -> Program:
        return elaborate_entry(self.file, self.entry, self.parameters, self.results, {}, {})

    @functools.cached_property
    def _constant_spans(self) -> dict[str, Span]:
        return {name: each.declaration.span for name, each in self.file.of_kind(syntax.Assign).items()}

    def _given(
        self, kind: str, given: Mapping[str, object], known: Mapping[str, Span]
    ) -> Iterator[tuple[str, object, Span]]:
        """Each given name and value, with the place where the file declares the name."""
        if not isinstance(given, Mapping):
            raise Error(f"expected a mapping from each {kind} to its value, not {type(given).__name__}", self.span)
        for key, value in given.items():
            name = normal_name(str(key))
            if name not in known:
                raise Error(f"unknown {kind} '{name}'", self.span, self._repair(name, known))
            yield name, value, known[name]

    def _repair(self, name: str, known: Mapping[str, Span]) -> str:
        if name in self.axis_spans:
            return f"'{name}' is an axis: give it as a size"
        if name in self._constant_spans:
            return f"'{name}' is a constant: give it as one"
        return did_you_mean(name, known) or f"the file has {', '.join(known) or 'none'}"


def parse(source: Source, entry: str | None = None, kind: type[Module] = Module, folder: str | None = None) -> Module:
    """Parses and checks a file, and those in `folder` that it imports from.

    The entry is the last `def` with a result annotation, unless one is named.
    """
    file = link(source, folder)
    function, visible = find_entry(file.declarations, entry, source), file.of_kind(syntax.AxisDeclaration)
    refuse_constants_as_axes(function, file.declarations)
    parameters, results = parameters_of(function, visible), results_of(function, visible)
    check_call_count(file.declarations, function)
    axes = {name: declaration.span for declaration, name in file.axis_names().items()}
    module = kind(function.name, source, function.span, axes, parameters, results, file, function)
    with contextlib.suppress(SizeError):  # the sizes that the program is run with may be fine
        module.elaborate()
    return module


def _size(name: str, value: object, span: Span) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise Error(f"the size given for '{name}' must be an integer, not {value!r}", span)
    size = checked(int(value), span)
    if not 0 <= size <= LARGEST_SIZE:
        raise Error(f"the size given for '{name}' is {size}, and sizes go from 0 to {LARGEST_SIZE}", span)
    return size


def _constant(name: str, value: object, span: Span) -> Constant:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return checked(int(value), span)
    if isinstance(value, float | np.floating):
        return float(value)
    raise Error(f"the value given for '{name}' must be a number or a bool, not {value!r}", span)
