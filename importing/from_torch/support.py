"""Which calls of a graph can be compiled and still give PyTorch's results, found by importing them on trial."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from ...ir.ops import COMPARISONS
from ...ir.types import DType
from ..arrays.bounds import ANY_I32
from ..arrays.graph import Array, ancestors, now
from ..imported import CannotImport, Inputs
from .reader import Reader, type_of
from .recording import Call, Value

_WIDE = "its integers may need 64 bits"
_CHOICES = ("alias", "Gather", "where", "min", "max", "from_end", "Scatter")


def refusals(calls: Sequence[Call], given: Sequence[Value], results: Collection[Value]) -> dict[Call, str]:
    """Each call that must run in PyTorch, and why."""
    trial = _Trial({*results, *(each for call in calls for each in call.operands)})
    trial.declare(given)
    found = {call: reason for call in calls if (reason := trial.refusal(call))}
    # An int64 that was clamped on its way in must not come out again.
    outside = set(results)
    for call in reversed(calls):
        if call not in found and any(each in outside and trial.is_clamped(each) for each in call.results):
            found[call] = f"'{call.name}': {_WIDE}"
        outside.update(call.operands if call in found else ())
    return found


class _Trial:
    def __init__(self, used: set[Value]) -> None:
        self._used = used
        self._inputs = Inputs()
        self._reader = Reader(self._inputs)
        self._clamped: set[Array] = set()  # int64 data, which reaches us clamped to the range of i32

    def declare(self, values: Sequence[Value]) -> None:
        for value in values:
            if dtype := type_of(value.like.dtype, is_input=True):
                array = self._reader.arrays[value] = self._inputs.declare("x", dtype, value.like.shape)
                if value.like.dtype is torch.int64:
                    self._clamped.add(array)

    def is_clamped(self, value: Value) -> bool:
        return self._reader.arrays.get(value) in self._clamped

    def refusal(self, call: Call) -> str | None:
        try:
            self._import(call)
        except CannotImport as failure:
            self.declare(call.results)
            return failure.what
        return None

    def _import(self, call: Call) -> None:
        tensors = [each.like for each in (*call.operands, *call.results)]
        for each in (each for each in call.operands if isinstance(each.like, torch._subclasses.FakeTensor)):
            if not type_of(each.like.dtype, is_input=True) or each.like.layout is not torch.strided:
                raise CannotImport(f"'{call.name}' of type {each.like.dtype}")
        devices = {each.device for each in tensors if each.ndim or each.device.type != "cpu"}
        if len(devices | {each.like.device for each in call.results}) > 1 or any(each.is_meta for each in tensors):
            raise CannotImport(f"'{call.name}' between devices")
        start = now()
        self._reader.read(call)
        results = [self._reader.array(each) for each in call.results if each in self._used]
        is_wide = any(each.dtype is torch.int64 for each in tensors)
        for array in ancestors(results, since=start):
            if is_wide and array.op == "cast" and array.dtype is DType.I32 and array.uses[0].array.dtype.is_float:
                self._clamped.add(array)
            if (is_wide and array.may_wrap and array.op != "from_end") or not self._bears_clamping(array):
                raise CannotImport(f"'{call.name}': {_WIDE}")

    def _bears_clamping(self, array: Array) -> bool:
        """A position that was clamped is out of range either way, and it compares alike with a small number."""
        operands = [each.array for each in array.uses]
        clamped = [each for each in operands if each in self._clamped]
        if not clamped or (array.op == "cast" and array.dtype is DType.BOOL):
            return True
        if array.op in COMPARISONS:
            return any(ANY_I32[0] < each.bounds[0] and each.bounds[1] < ANY_I32[1] for each in operands)
        data = {"Gather": operands[:1], "Scatter": [operands[0], operands[-1]]}.get(array.op, operands)
        if any(each in clamped for each in data):
            self._clamped.add(array)
        return array.op in _CHOICES and not (array in self._clamped and array.args[0] in ("add", "mul"))
