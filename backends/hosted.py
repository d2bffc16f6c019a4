"""The base of a plug-in's back end, which runs single kernels. All that happens between them is done here."""

from __future__ import annotations

import abc
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..ir.errors import Error
from ..ir.graph import Nest
from ..ir.options import Options
from ..ir.program import Launch, Program
from ..ir.schedule import Engine, Kernel
from ..ir.target import Space, Target
from ..ir.text.printer import format_program
from ..ir.types import Tensor
from .evaluator import Array
from .protocol import Executable, Measurement, Request
from .reference.devices import Devices
from .reference.regions import run_steps
from .reference.tiles import fresh_arrays

Launcher = Callable[[Mapping[Tensor, Array]], None]


def one_processor(name: str, capacity_bytes: int) -> Target:
    sram = Space("sram", capacity_bytes)
    return Target(  # the rates are round figures, which only rank one choice against another
        name=name,
        local=sram,
        staging=sram,
        workers={Engine.COPY: "loader", Engine.MATRIX: "compute", Engine.VECTOR: "compute"},
        parallel_units=1,
        dram_bytes_per_second=10e9,
        matrix_flops_per_second=100e9,
        vector_flops_per_second=10e9,
        launch_seconds=10e-6,
        trip_seconds=10e-6,
        burst_bytes=64,
        widest_tile=256,
    )


class HostedBackend(abc.ABC):
    """A machine with one processor, and one on-chip memory of `capacity_bytes`. Its schedules carry its `name`."""

    name: str
    capacity_bytes: int

    takes_jax_arrays = False
    simulates = False

    @abc.abstractmethod
    def prepare(self, kernel: Kernel) -> Launcher:
        """A function that runs the kernel. It is given a NumPy array for each tensor, and stores into them."""

    def target(self, options: Options) -> Target:
        if options.target not in (None, self.name):
            raise Error(f"the back end '{self.name}' cannot run a schedule for '{options.target}'")
        return one_processor(self.name, self.capacity_bytes)

    def compile(self, program: Program, options: Options) -> Executable:
        for controller in (each for kernel in program.kernels for each in kernel.controllers):
            if any(each.part for each in controller.ranges):
                raise Error(f"'{self.name}' has one processor, so no loop can be dealt into parts", controller.span)
        return _Hosted(program, self.name, {kernel: self.prepare(kernel) for kernel in program.kernels})


class _Hosted:
    def __init__(self, program: Program, name: str, launchers: Mapping[Kernel, Launcher]) -> None:
        self.program = program
        self.device = name
        self.emitters = {kernel.name: name for kernel in launchers}
        self.timing_inputs = program.inputs
        self._launchers = launchers

    def code(self) -> str:
        return format_program(self.program)

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return self.measure(arrays, Request()).outputs or ()

    def measure(self, arrays: Sequence[Array], request: Request) -> Measurement:
        devices, trips, start = Devices(self.program, arrays), Counter[str](), time.perf_counter()

        def launch(kernel: Nest | Launch) -> None:
            assert isinstance(kernel, Kernel)
            for tensors in devices:
                tensors.update(fresh_arrays(kernel, tensors, kernel.writes))
                self._launchers[kernel]({tensor: tensors[tensor] for tensor in (*kernel.loads, *kernel.writes)})

        with np.errstate(all="ignore"):
            run_steps(self.program.body, devices, launch, trips)
        return Measurement(devices.results(), seconds=time.perf_counter() - start, while_trips=trips)
