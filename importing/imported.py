"""What both importers give, and what both need on the way."""

from __future__ import annotations

from collections.abc import Sequence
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

_WIDENED = dict.fromkeys(("int8", "uint8", "int16", "uint16"), DType.I32)  # for a parameter: an i32 holds each value


class CannotImport(Error):
    """It is made at the line that is being imported."""

    def __init__(self, what: str, repair: str | None = None) -> None:
        super().__init__(f"cannot import {what}", places.current(), repair)
        self.what = what


@dataclass(frozen=True)
class Imported:
    written: Written
    values: Sequence[Any]  # of the last parameters: a module's weights, and then the constants that were captured
    constants: int  # how many of those are constants


def type_named(name: str, is_input: bool = False) -> DType | None:
    """From NumPy's name for it."""
    known = {each.numpy.name: each for each in DType}
    return known.get(name) or (_WIDENED.get(name) if is_input else None)


class Inputs:
    """The parameters of a program, and the constants that become more of them."""

    def __init__(self) -> None:
        self.given: list[Input] = []
        self._captured: dict[int, tuple[Array, Input | None, Any]] = {}

    def declare(self, name: str, dtype: DType, shape: Shape) -> Array:
        self.given.append(Input(name, parameter(dtype, shape)))
        return loosened(self.given[-1].array)

    def capture(self, values: Any, dtype: DType, is_known: bool = True) -> Array:
        if id(values) not in self._captured:
            can_look = is_known and values.size <= MOST_EXAMINED
            found = formula_for(np.asarray(values), dtype) if can_look else None
            own = None if found else Input("captured", parameter(dtype, values.shape), values)
            self._captured[id(values)] = (loosened(own.array) if own else found), own, values  # type: ignore[assignment]
        return self._captured[id(values)][0]

    def imported(self, name: str, results: Sequence[Array], span: Span, weights: Sequence[Any] = ()) -> Imported:
        live = set(ancestors(results))
        captured = [own for _, own, _ in self._captured.values() if own and own.array in live]
        written = write(name, [*self.given, *captured], results, span)
        return Imported(written, [*weights, *(each.captured for each in captured)], len(captured))
