"""Runs the steps of a program in order, on all devices in step, for every back end that computes with NumPy."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import assert_never

import numpy as np

from ...ir.graph import Nest
from ...ir.mesh import Collective
from ...ir.program import Launch, Loop, Release, SpatialKernel, Step, View
from ...ir.schedule import Kernel
from ...ir.types import Tensor
from .devices import Devices, Tensors


def run_steps(
    body: Iterable[Step], devices: Devices, launch: Callable[[Nest | Launch], None], trips: Counter[str]
) -> None:
    """`launch` adds what one step writes to every device; `trips` counts the trips of each `while`."""
    for step in body:
        match step:
            case Nest() | Kernel() | SpatialKernel():
                launch(step)
            case Collective():
                received = devices.exchanged(step, [tensors[step.source] for tensors in devices])
                for tensors, array in zip(devices, received, strict=True):
                    tensors[step.tensor] = np.array(array, order="C")
            case View():
                pass_on(devices, {step.tensor: step.source})
            case Release():
                for tensors, tensor in itertools.product(devices, step.tensors):
                    del tensors[tensor]
            case Loop():
                pass_on(devices, {carry.tensor: carry.initial for carry in step.carried})
                for trip in step.trips:
                    if step.over:
                        set_counter(devices, step, trip)
                    elif devices[0][step.control]:
                        trips[step.control.name] += 1
                    else:
                        break
                    run_steps(step.body, devices, launch, trips)
                    pass_on(devices, {carry.tensor: carry.next for carry in step.carried})
            case _:
                assert_never(step)


def pass_on(devices: Iterable[Tensors], sources: Mapping[Tensor, Tensor]) -> None:
    """Gives each tensor the array of its source, all at once."""
    for tensors in devices:
        arrays = {tensor: tensors[source] for tensor, source in sources.items()}
        tensors.update({each: None if array is None else array.reshape(each.shape) for each, array in arrays.items()})


def set_counter(devices: Iterable[Tensors], loop: Loop, trip: int) -> None:
    for tensors in devices:
        tensors[loop.control] = np.asarray(trip, np.int32)


def deliver(devices: Devices, kernel: Kernel, held: Sequence[Tensors]) -> None:
    """Completes the collectives of a kernel that every device has run, on the arrays that each `held` for it."""
    for collective in (send.collective for send in kernel.sends if held[0][send.tensor] is not None):
        received = devices.exchanged(collective, [arrays[collective.source] for arrays in held])
        for arrays, array in zip(held, received, strict=True):
            arrays[collective.tensor][...] = array
