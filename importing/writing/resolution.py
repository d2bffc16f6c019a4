"""From arrays to terms, once the axes are settled: aliases vanish, and views make up for axes that stayed apart."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.errors import Span
from ...ir.types import DType
from ..arrays.dims import Dim, factors_of, matched
from ..arrays.graph import Array, Dims, Over, Use
from .idioms import recognised
from .terms import Argument, Term, Terms, Value, axes_of


class Resolution:
    def __init__(self, arrays: Sequence[Array]) -> None:
        """`arrays` has operands first."""
        self.values: dict[Array, Value] = {}
        self._terms = Terms()
        self._merged: dict[Dims, Dim] = {}
        self._span: Span | None = None
        for array in arrays:
            self._span = array.span
            self.values[array] = self._resolve(array)

    def _resolve(self, array: Array) -> Value:
        if array.value is not None:
            return array.value
        args = [self._argument(each) for each in array.args]
        match array.op, args:
            case "alias", [Term() | int() | float() as same]:
                return same
            case "index", [Over(axes)]:
                return self._position(axes)
            case "variable" | "final", _:
                args = [*(args or [array.number]), Over(factors_of(array.dims))]
            case "for" | "while" | "arm", _:  # a number alone would not keep a quantised type
                args = [
                    self._typed(each, given.array.dtype)
                    if isinstance(given, Use) and given.array.dtype.is_quantised
                    else each
                    for each, given in zip(args, array.args, strict=True)
                ]
            case "cast" | "unpack", _:
                pass
            case _ if array.dtype.is_narrow and not any(_has_type(array.dtype, each) for each in args):
                # Numbers alone would give an f32.
                return self._make("stored_as", array.dtype, self._make(array.op, DType.F32, *args), array.dtype)
        return recognised(self._make(array.op, array.dtype, *args), self._terms)

    def _argument(self, given: Use | Argument) -> Argument:
        if not isinstance(given, Use):
            return Over(factors_of(given.dims)) if isinstance(given, Over) else given
        value = self.values[given.array]
        runs = [
            run for have, want in given.pairs if axes_of(value) for run in matched(factors_of(have), factors_of(want))
        ]
        waiting = []
        for old, new in runs:
            if old != new and not axes_of(value).isdisjoint(old):
                assert isinstance(value, Term)
                if axes_of(value).difference(old).isdisjoint(new):
                    value = self._moved(value, old, new)
                else:  # the new axis is still in use, as in a square's transpose
                    value = self._moved(value, old, spare := (Dim(math.prod(each.size for each in old), True),))
                    waiting.append((spare, new))
        for old, new in waiting:
            assert isinstance(value, Term)
            value = self._moved(value, old, new)
        return self._repeated(value, given.array.dtype, factors_of(given.needs))

    def _moved(self, x: Term, old: Dims, new: Dims) -> Term:
        if x.op == "index" and len(old) == 1 and new:
            return self._position(new)
        whole = self._repeated(x, x.dtype, old)
        if not new:
            return self._make("Gather", x.dtype, whole, 0, Over(old))
        if len(old) > 1 and len(new) > 1:
            merged = self._merged.setdefault(old, Dim(math.prod(each.size for each in old)))
            return self._moved(self._moved(x, old, (merged,)), (merged,), new)
        op = "split" if len(new) > 1 else "merge" if len(old) > 1 else "rename"
        return self._make(op, x.dtype, whole, Over(old), Over(new))

    def _repeated(self, x: Value, dtype: DType, axes: Dims) -> Value:
        missing = tuple(each for each in axes if each not in axes_of(x))
        x = self._typed(x, dtype) if axes and (dtype.is_narrow or dtype.is_quantised) else x
        return self._make("full", dtype, x, Over(missing)) if missing else x

    def _typed(self, x: Argument, dtype: DType) -> Term:
        return x if isinstance(x, Term) else self._make("cast", dtype, x, dtype)

    def _position(self, axes: Dims) -> Term:
        position = self._make("index", DType.I32, Over(axes[:1]))
        for axis in axes[1:]:
            before = self._make("mul", DType.I32, position, axis.size)
            position = self._make("add", DType.I32, before, self._make("index", DType.I32, Over((axis,))))
        return position

    def _make(self, op: str, dtype: DType, *args: Argument) -> Term:
        return self._terms.make(op, args, dtype, self._span)


def _has_type(dtype: DType, argument: Argument) -> bool:
    return isinstance(argument, Term) and argument.dtype.widened is dtype.widened
