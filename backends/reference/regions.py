"""Runs the steps of a program in order, for both the graph's evaluator and the schedule's interpreter."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import assert_never

import numpy as np

from ...ir.graph import Nest
from ...ir.program import Loop, Release, Step, View
from ...ir.schedule import Kernel
from ...ir.types import Tensor
from ..evaluator import Array


def run_steps(
    body: Iterable[Step], tensors: dict[Tensor, Array], launch: Callable[[Nest | Kernel], None], trips: Counter[str]
) -> None:
    """`launch` adds what one step writes to `tensors`; `trips` counts the trips of each `while`."""
    for step in body:
        match step:
            case Nest() | Kernel():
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
