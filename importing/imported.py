"""What both importers give, and what both need on the way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.errors import Error, Span
from ..ir.types import DType
from . import places
from .arrays.constants import MOST_EXAMINED, formula_for
from .arrays.graph import Array, Shape, ancestors
from .arrays.views import loosened, parameter
from .writing import Written, write
from .writing.file import Input

_WIDENED = dict.fromkeys(("int16", "uint16"), DType.I32)  # for a parameter: an i32 holds each value


class CannotImport(Error):
    """It is made at the line that is being imported."""

    def __init__(self, what: str, repair: str | None = None) -> None:
        super().__init__(f"cannot import {what}", places.current(), repair)
        self.what = what


@dataclass(frozen=True)
class Imported:
    written: Written
    values: Sequence[Any]  # of the last parameters: a module's weights, and then the constants that were captured
    constants: Sequence[Any]  # those constants, as the function has them


def type_named(name: str, is_input: bool = False) -> DType | None:
    """From NumPy's name for it."""
    return _by_name().get(name) or (_WIDENED.get(name) if is_input else None)


@functools.cache
def _by_name() -> dict[str, DType]:
    return {each.numpy.name: each for each in DType}


class Inputs:
    """The parameters of a program, and the constants that become more of them."""

    def __init__(self, keep: Callable[[Any], Any] = lambda values: values) -> None:
        """`keep` makes the copy of a constant that the program holds."""
        self._keep = keep
        self._given: list[Input] = []
        self._captured: list[tuple[Input, Any]] = []
        self._arrays: dict[int, tuple[Array, Any]] = {}  # by the identity of a constant, which they keep alive

    def declare(self, name: str, dtype: DType, shape: Shape, constant: Any = None) -> Array:
        """It may stand for a `constant`."""
        self._given.append(Input(name, parameter(dtype, shape)))
        array = loosened(self._given[-1].array)
        self._arrays[id(constant)] = array, constant
        return array

    def capture(self, values: Any, dtype: DType, is_known: bool = True) -> Array:
        if id(values) not in self._arrays:
            found = formula_for(np.asarray(values), dtype) if is_known and values.size <= MOST_EXAMINED else None
            if not found:
                self._captured.append(
                    (own := Input("captured", parameter(dtype, values.shape), self._keep(values)), values)
                )
                found = loosened(own.array)
            self._arrays[id(values)] = found, values
        return self._arrays[id(values)][0]

    def imported(self, name: str, results: Sequence[Array], span: Span, weights: Sequence[Any] = ()) -> Imported:
        live = set(ancestors(results))
        used = [(own, values) for own, values in self._captured if own.array in live]
        written = write(name, [*self._given, *(own for own, _ in used)], results, span)
        return Imported(written, [*weights, *(own.captured for own, _ in used)], [values for _, values in used])
