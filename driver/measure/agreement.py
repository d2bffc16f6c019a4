"""When a result agrees with the meaning of its program."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...ir.errors import Error
from ...ir.expr import Apply, Dot, Ref
from ...ir.options import Options
from ...ir.program import Program
from ...ir.types import DType
from ...ir.walk import postorder
from ..arguments.arrays import Array
from ..compilation import Compilation, compile_program

_TOLERANCE = 2e-4
_NARROW_TOLERANCE = 3e-2
_WRONG = "the values are first wrong"
_ROUNDINGS = {f"round_{dtype}": dtype for dtype in DType}


def reference_outputs(program: Program, arrays: Sequence[Array]) -> tuple[Array, ...]:
    return compile_program(program, "numpy", Options()).executable([np.asarray(array) for array in arrays])


def worst_error(outputs: Sequence[Array], reference: Sequence[Array]) -> float:
    return max(relative_error(output, expected) for output, expected in zip(outputs, reference, strict=True))


def relative_error(output: Array, reference: Array) -> float:
    """The error in the 2-norm, over the reference's norm unless that is 0.

    It is infinite unless both have the same infinities and NaN in the same places.
    """
    actual, expected = (np.asarray(array).astype(np.float64) for array in (output, reference))
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual[~finite] = expected[~finite] = 0
    actual -= expected
    return float(np.linalg.norm(actual) / (np.linalg.norm(expected) or 1.0))


def tolerance(program: Program) -> float:
    """The largest error that still agrees."""
    return _NARROW_TOLERANCE if any(dtype.is_narrow for dtype in _types_in(program)) else _TOLERANCE


def require_agreement(program: Program, error: float, culprit: str | None) -> None:
    allowed = tolerance(program)
    if error > allowed:
        misplaced = "infinities or NaN are in other places"
        reason = misplaced if math.isinf(error) else f"the error is {error:.2e}, and {allowed:.0e} is allowed"
        raise Error(f"the results do not agree with the numpy back end: {reason}", program.span, culprit)


def blame(compilation: Compilation, arrays: Sequence[Array], reference: Sequence[Array]) -> str:
    """For results that do not agree: interprets the program after each pass, to find where they went wrong."""
    allowed, (_, *stages) = tolerance(compilation.first), compilation.stages.items()
    for name, program in stages:
        try:
            is_right = worst_error(reference_outputs(program, arrays), reference) <= allowed
        except Error as cause:
            return f"{_WRONG} by the pass '{name}', after which the program does not run: {cause.message}"
        if not is_right:
            return f"{_WRONG} after the pass '{name}'"
    return f"{_WRONG} on the back end '{compilation.backend}': they are right after every pass"


def _types_in(program: Program) -> Iterator[DType]:
    """The types of its tensors, and those that only appear inside an expression."""
    definitions = [definition for nest in program.nests for definition in nest.definitions]
    tensors = [*program.inputs, *(definition.tensor for definition in definitions)]
    roots = [expression for nest in program.nests for expression in nest.expressions]
    for kernel in program.kernels:
        tensors += kernel.writes
        roots += [value for stage in kernel.stages for value in stage.values]
    yield from (tensor.dtype for tensor in tensors)
    for node in postorder(roots):
        match node:
            case Apply(op=op) if op in _ROUNDINGS:
                yield _ROUNDINGS[op]
            case Dot(precision=dtype) | Ref(stored=dtype):
                yield dtype
