"""Fills in the inputs that the user left out: from the program's samples, or else with seeded random values."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ...backends.memory import require_memory
from ...backends.reference import meaning
from ...dsl import Parameter
from ...ir.errors import Error
from ...ir.program import Program
from ...ir.types import DType, Tensor
from ..loading import Loaded, SavedProgram
from .arrays import Array, as_array, convert

_WIDEST_ELEMENT_BYTES = 8


def complete_inputs(
    loaded: Loaded,
    program: Program,
    arguments: Mapping[Parameter, Any],
    needed: Collection[str],
    keep_jax: bool,
    seed: int,
) -> list[Array | None]:
    """An array of the declared type for each `needed` input, and None for the others, which take no memory."""
    inputs = dict(zip(loaded.parameters, program.arguments, strict=True))
    wanted = [parameter for parameter, tensor in inputs.items() if tensor.name in needed]
    arrays = make_inputs(
        loaded, program, [parameter for parameter in wanted if parameter not in arguments], seed, keep_jax
    )
    for parameter in wanted:
        if parameter in arguments:
            given = as_array(arguments[parameter], parameter)
            arrays[parameter] = convert(given, inputs[parameter].dtype, parameter, keep_jax)
    return [arrays.get(parameter) for parameter in inputs]


def make_inputs(
    loaded: Loaded, program: Program, parameters: Collection[Parameter], seed: int | None, keep_jax: bool = False
) -> dict[Parameter, Array]:
    """Arrays for some of the parameters. With no `seed`, one that has no sample is an error."""
    inputs = dict(zip(loaded.parameters, program.arguments, strict=True))
    held = (
        {**(loaded.examples if seed is not None else {}), **loaded.values} if isinstance(loaded, SavedProgram) else {}
    )
    made = {
        each: convert(as_array(held[each.name], each), inputs[each].dtype, each, keep_jax)
        for each in parameters
        if each.name in held
    }
    missing = {parameter: inputs[parameter] for parameter in parameters if parameter not in made}
    samples = {definition.tensor: definition for definition in program.samples}
    for parameter, tensor in missing.items():
        if seed is None and tensor not in samples:
            raise Error(f"no array was given for '{parameter.name}', and it has no sample", parameter.span)
    _require_room(missing)
    for parameter, tensor in missing.items():
        if tensor in samples:
            values = meaning.sample(samples[tensor])
        else:
            # A stream for each input, so that giving one input does not change what is drawn for the others.
            values = draw(tensor, np.random.default_rng([seed or 0, program.arguments.index(tensor)]))
        made[parameter] = np.asarray(values).astype(tensor.dtype.numpy, copy=False)
    return made


def _require_room(missing: Mapping[Parameter, Tensor]) -> None:
    if missing:
        largest = max(missing, key=lambda parameter: missing[parameter].size_bytes)
        # One array at a time also exists in a wider type, before it is rounded.
        scratch_bytes = math.prod(missing[largest].shape) * _WIDEST_ELEMENT_BYTES
        needed_bytes = sum(math.prod(each.shape) * each.dtype.numpy.itemsize for each in missing.values())
        require_memory(needed_bytes + scratch_bytes, "making the sample inputs", largest.span)


def draw(tensor: Tensor, generator: np.random.Generator) -> Array:
    """An i32 is small, as it is often a position. A narrow integer is often packed bits, so it fills its range."""
    dtype = tensor.dtype
    if dtype is DType.F8E8M0:  # it has no sign
        return np.exp2(generator.integers(-3, 1, tensor.shape, dtype=np.int8, endpoint=True), dtype=np.float32)
    if dtype.is_float:
        return generator.standard_normal(tensor.shape, dtype=np.float32)
    if dtype.is_quantised:
        return generator.integers(dtype.limits.min, dtype.limits.max, tensor.shape, dtype=np.int32, endpoint=True)
    return generator.integers(0, 2 if dtype is DType.BOOL else 10, tensor.shape, dtype=np.int32)
