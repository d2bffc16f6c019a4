"""Runs the steps of a program in order, for both the graph's evaluator and the schedule's interpreter."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import assert_never

import numpy as np

from ...ir.graph import Nest
from ...ir.program import Launch, Loop, Program, Release, SpatialKernel, Step, View, all_steps
from ...ir.schedule import Kernel
from ...ir.types import Tensor
from ..evaluator import Array


def given(program: Program, arrays: Sequence[Array]) -> dict[Tensor, Array]:
    """The inputs. A donated one is copied to the chip, as it were: the caller's may be read-only, or passed twice."""
    return {
        tensor: np.array(array, order="C") if tensor in program.donated and array is not None else array
        for tensor, array in zip(program.inputs, arrays, strict=True)
    }


def results(program: Program, tensors: Mapping[Tensor, Array]) -> tuple[Array, ...]:
    """What a loop hands on may be the very array of an input or of another result, so a view is copied."""
    views = {step.tensor for step in all_steps(program.body) if isinstance(step, View)}
    return tuple(np.array(tensors[each]) if each in views else tensors[each] for each in program.outputs)


def run_steps(
    body: Iterable[Step], tensors: dict[Tensor, Array], launch: Callable[[Nest | Launch], None], trips: Counter[str]
) -> None:
    """`launch` adds what one step writes to `tensors`; `trips` counts the trips of each `while`."""
    for step in body:
        match step:
            case Nest() | Kernel() | SpatialKernel():
                launch(step)
            case View():
                source = tensors[step.source]  # None when only the time is wanted
                tensors[step.tensor] = None if source is None else source.reshape(step.tensor.shape)
            case Release():
                for tensor in step.tensors:
                    del tensors[tensor]
            case Loop():
                tensors.update({carry.tensor: tensors[carry.initial] for carry in step.carried})
                for trip in range(step.over.size) if step.over else itertools.count():
                    if step.over:
                        tensors[step.control] = np.asarray(trip, np.int32)
                    elif tensors[step.control]:
                        trips[step.control.name] += 1
                    else:
                        break
                    run_steps(step.body, tensors, launch, trips)
                    tensors.update({carry.tensor: tensors[carry.next] for carry in step.carried})
            case _:
                assert_never(step)
