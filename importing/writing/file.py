"""The whole of a `.hr` file: its axes, the functions that it borrows, and its entry."""

from __future__ import annotations

import functools
import keyword
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from ...dsl.toplevel import prelude_scope
from ...ir.errors import Span
from ...ir.text.source import normal_name
from ...ir.types import DType, Names
from ..arrays.dims import Dim, factors_of
from ..arrays.graph import Array, Constant, ancestors, fresh, use
from .naming import axis_names
from .printer import Line, Printer
from .resolution import Resolution
from .terms import operands_first
from .unification import share_axes, unify_axes

_LONGEST_LINE = 120
_MOST_WRITTEN = 4096  # elements of an array that the function captured
_ALWAYS_TAKEN = (*keyword.kwlist, "axis", "inf", "nan", "pi", "Map", "Zip", "index", "where", *map(str, DType))


@dataclass(frozen=True)
class Input:
    name: str  # as the user's code has it
    array: Array
    captured: Any = None  # the values of a constant


@dataclass(frozen=True)
class File:
    name: str
    axes: dict[Dim, str]
    borrowed: list[str]
    parameters: dict[str, Input]
    results: list[Array]
    body: list[Line]

    def lines(self, with_values: bool) -> list[Line]:
        """With values, a small constant that was captured has them as its sample, so that the text stands alone."""
        heads, samples = [], []
        for name, given in self.parameters.items():
            heads.append(f"{name}: {self._type(given.array)}")
            if with_values and given.captured is not None and given.captured.size <= _MOST_WRITTEN:
                heads[-1] += f" = values_of_{name}()"
                samples.append(self._sample(name, given))
        types = ", ".join(map(self._type, self.results))
        heads[-1:] = ["".join(heads[-1:]) + f") -> {types if len(self.results) == 1 else f'({types})'}:"]
        axes = _filled("axis ", [f"{name} = {axis.size}" for axis, name in self.axes.items()], "axis ", "")
        entry = _filled(f"def {self.name}(", heads, " " * 8, ",")
        body = (each.indented() for each in self.body)
        return [*map(Line, (*axes, *_spaced(self.borrowed), "", *entry)), *body, *map(Line, _spaced(samples))]

    def _type(self, array: Array) -> str:
        axes = ", ".join(self.axes[each] for each in factors_of(array.dims))
        return f"{array.dtype}[{axes}]" if axes else str(array.dtype)

    def _sample(self, name: str, given: Input) -> str:
        offset = "0"
        for axis in factors_of(given.array.dims):
            offset = f"({offset}) * {axis.size} + " * (offset != "0") + f"index({self.axes[axis]})"
        values = np.asarray(given.captured).astype(given.array.dtype.computed.numpy).ravel().tolist()
        text = f"return Map(lambda at: {_choice(values, 0)}, {offset})"
        lines = textwrap.wrap(
            text, _LONGEST_LINE, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
        )
        return "\n".join((f"def values_of_{name}():", *lines))


def file_for(name: str, inputs: Sequence[Input], results: Sequence[Array], span: Span) -> File:
    outputs = [_output(each) for each in results]
    declared = [*(each.array for each in inputs), *outputs]
    arrays = ancestors(declared)
    unify_axes(arrays)
    share_axes(arrays)
    resolved = Resolution(arrays).values
    returned = [resolved[each] for each in outputs]
    terms = operands_first(returned)
    words = {each for term in terms for each in (term.op, *term.args) if isinstance(each, str)}
    borrowed = _library_for(words)

    # The user's own names stay, unless they would hide something that the text needs.
    built_in = {word for scope in prelude_scope().outwards() for word in scope.bindings}
    taken = (*_ALWAYS_TAKEN, *(built_in & words), *borrowed)
    own = Names(taken)
    parameters = {own.fresh(_identifier(each.name)): each for each in inputs}
    name = Names((*taken, *_called_in(borrowed.values()))).fresh(_identifier(name))
    names = Names((*taken, *built_in, *parameters, name))

    axes = axis_names(terms, [factors_of(each.dims) for each in declared], names)
    printer = Printer({resolved[each.array]: name for name, each in parameters.items()}, axes, names, list(borrowed))
    body = printer.body(terms, returned, max(results, key=lambda each: each.number).span or span)
    return File(name, axes, list(borrowed.values()), parameters, outputs, body)


def _output(result: Array) -> Array:
    dims = fresh(result.shape, whole=range(result.rank))
    return Array("alias", (use(result, dims, needs=dims),), result.dtype, dims, result.span)


def _filled(first: str, items: Sequence[str], following: str, line_end: str) -> list[str]:
    lines = [first + item for item in items[:1]]
    for item in items[1:]:
        if len(f"{lines[-1]}, {item}{line_end}") <= _LONGEST_LINE:
            lines[-1] += f", {item}"
        else:
            lines[-1:] = lines[-1] + line_end, following + item
    return lines


def _spaced(functions: Iterable[str]) -> Iterator[str]:
    return (line for each in functions for line in f"\n{each}".split("\n"))


def _choice(values: Sequence[Constant], first: int) -> str:
    if len(set(map(repr, values))) == 1:
        return repr(values[0])
    half = len(values) // 2
    return f"where(at < {first + half}, {_choice(values[:half], first)}, {_choice(values[half:], first + half)})"


def _identifier(name: str) -> str:
    word = "_".join(re.findall(r"\w+", normal_name(name)))
    return next(each for each in (word, f"x_{word}", "x") if each.isidentifier())


@functools.cache
def _library() -> dict[str, str]:
    text = resources.files(__package__).joinpath("library.hr").read_text(encoding="utf-8")
    return {each[len("def ") : each.index("(")]: each for each in text.strip().split("\n\n")[1:]}


def _library_for(ops: set[str]) -> dict[str, str]:
    """With the functions that those call, which come before them."""
    used: dict[str, str] = {}
    for name, text in reversed(_library().items()):
        used = {name: text, **used} if name in ops or name in _called_in(used.values()) else used
    return used


def _called_in(functions: Iterable[str]) -> list[str]:
    return re.findall(r"\w+(?=\()", "".join(functions))
