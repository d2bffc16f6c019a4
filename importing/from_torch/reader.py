"""Reads recorded calls into arrays: by a rule where there is one, and else by PyTorch's own decomposition."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from ...ir.ops import COMPARISONS
from ...ir.types import DType
from .. import places
from ..arrays.graph import Array
from ..arrays.scalars import stop_gradient
from ..arrays.views import reshape
from ..imported import CannotImport, Inputs, type_named
from . import movement, ordered, pointwise, reductions
from .functional import functional
from .recording import Call, Recording, Value, blank, needed, record, values_in
from .rules import RULES, Wanted, typed

__all__ = ["movement", "ordered", "pointwise", "reductions"]  # they fill `RULES`

_MOST_NESTED = 12  # decompositions: two of them may each be written in terms of the other


def type_of(dtype: torch.dtype, is_input: bool = False) -> DType | None:
    """An int64 is an i32 here. PyTorch's int4 and uint4 are only names, which no operator takes."""
    if dtype in (torch.int4, torch.uint4):
        return None
    return DType.I32 if dtype is torch.int64 else type_named(str(dtype).removeprefix("torch."), is_input)


class Reader:
    def __init__(self, inputs: Inputs) -> None:
        self.arrays: dict[Value, Array] = {}
        self.checks: list[Array] = []
        self._inputs = inputs

    def array(self, value: Value) -> Array:
        if value not in self.arrays:
            if isinstance(value.like, torch._subclasses.FakeTensor):
                raise CannotImport("a result that PyTorch makes for its own backward pass")
            self.arrays[value] = _captured(self._inputs, value.like)
        return self.arrays[value]

    def read(self, call: Call, depth: int = 0) -> None:
        is_cut_off = not call.has_gradient and any(each.wants_gradient for each in call.operands)
        with places.at(call.span):
            for value, array in zip(call.results, self._results(call, depth), strict=False):
                if array and (dtype := type_of(value.like.dtype)):
                    array = reshape(typed(array, dtype), value.like.shape)
                    self.arrays[value] = stop_gradient(array) if is_cut_off else array

    def _results(self, call: Call, depth: int) -> Sequence[Array | None]:
        if torch.Tag.nondeterministic_seeded in call.op.tags and "attention" not in call.name:
            raise CannotImport(f"'{call.name}', which draws random numbers", "draw them outside, and pass them in")
        if call.op._schema.is_mutable or not call.results:
            raise CannotImport(f"'{call.name}', which {'writes in place' if call.results else 'gives no result'}")
        first = call.results[0].like
        if not (dtype := type_of(first.dtype)) or first.layout is not torch.strided:
            raise CannotImport(
                f"'{call.name}' of type {first.dtype}" if not dtype else f"'{call.name}' of a sparse tensor"
            )
        meaning = (lambda value: None) if call.reads_only_shapes else self.array
        positional, named = pytree.tree_map_only(Value, meaning, call.arguments)
        rule = RULES.get(call.name)
        if rule and _accepts(rule, len(positional), tuple(named)):
            wanted = Wanted(dtype, tuple(first.shape), _promoted(call) or dtype, self.checks)
            found = rule(wanted, *positional, **named)
            return [found] if isinstance(found, Array) else found
        try:
            if depth == _MOST_NESTED or not (expansion := _expansion(call)):
                raise CannotImport(f"'{call.name}'")
            self.arrays |= {
                inner: self.array(outer) for inner, outer in zip(expansion.inputs, call.operands, strict=True)
            }
            for each in needed(expansion.calls, values_in(expansion.returned), lambda each: each.op._schema.is_mutable):
                self.read(each, depth + 1)
        except CannotImport as failure:
            inner = failure.what.rpartition("which needs ")[2]
            what = f"'{call.name}'" + f", which needs {inner}" * (inner != f"'{call.name}'")
            raise CannotImport(what, failure.repair) from None
        return [self.array(each) for each in values_in(expansion.returned)]


@functools.cache
def _accepts(rule: Callable[..., Any], count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(*range(count + 1), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _promoted(call: Call) -> DType | None:
    """For a comparison. PyTorch would wrap a number that a narrow integer cannot hold."""
    if call.name not in COMPARISONS:
        return None
    common = call.applied(torch.result_type, lambda value: value.like)
    if dtype := type_of(common, is_input=True):
        numbers = [each for each in call.arguments[0] if isinstance(each, int) and dtype.computed is DType.I32]
        if all(torch.iinfo(common).min <= each <= torch.iinfo(common).max for each in numbers):
            return dtype
    raise CannotImport(f"'{call.name}' of type {common}")


def _expansion(call: Call) -> Recording | None:
    """A decomposition is a function in simpler operators. It is recorded in the mode of the call's fake tensors."""
    decomposition = decomposition_table.get(call.op, call.op.decompose if call.op.namespace == "aten" else None)

    def decomposed(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return call.applied(decomposition, lambda value: next(given))

    if not decomposition or call.reads_only_shapes:
        return None
    with call.results[0].like.fake_mode, torch.enable_grad(), torch._C._DisableAutocast():
        stand_ins = list(map(blank, call.operands))
        try:
            recording = functional(record(decomposed, stand_ins))
        except Exception:  # they refuse a case with every kind
            return None
    return recording if len(values_in(recording.returned)) == len(call.results) else None


def _captured(inputs: Inputs, tensor: torch.Tensor) -> Array:
    dtype = type_of(torch.float32 if tensor.dtype is torch.float64 and not tensor.ndim else tensor.dtype, is_input=True)
    if not dtype or (tensor.dtype is torch.int64 and tensor.numel() and tensor.abs().max() >= 2**31):
        raise CannotImport(f"a constant of type {tensor.dtype}")
    return inputs.capture(to_numpy(tensor), dtype)


def to_numpy(tensor: torch.Tensor) -> Any:
    """A copy, in the type that the program has for it."""
    dtype = type_of(tensor.dtype, is_input=True)
    return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True), dtype and dtype.numpy)
