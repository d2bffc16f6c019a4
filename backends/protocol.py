"""What a back end provides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target


@dataclass(frozen=True)
class Measurement:
    """One profiled run. What a back end cannot measure stays None."""

    outputs: tuple[Any, ...]
    seconds: float | None = None
    compile_seconds: float | None = None
    device_launches: int | None = None
    cycles: int | None = None
    energy_joules: float | None = None
    while_trips: Mapping[str, int] = field(default_factory=dict)  # in all, by the name of each loop's control


class Executable(Protocol):
    """A program that is ready to run. Its arrays come in the order, shapes and types of `program.inputs`."""

    @property
    def program(self) -> Program:
        """The program as it will run, with the back end's own remarks added."""

    @property
    def device(self) -> str: ...

    @property
    def emitters(self) -> Mapping[str, str]:
        """What made the code of each kernel, by the kernel's name."""

    def code(self) -> str: ...

    def __call__(self, arrays: Sequence[Any]) -> tuple[Any, ...]: ...

    def measure(self, arrays: Sequence[Any]) -> Measurement: ...


class Backend(Protocol):
    @property
    def takes_jax_arrays(self) -> bool:
        """Whether JAX arrays and tracers are handed over as they are. All others arrive as NumPy arrays."""

    def target(self, options: Options) -> Target | None:
        """The machine to schedule for, or None to be given the program as it was written."""

    def compile(self, program: Program, options: Options) -> Executable:
        """Prepares the program, and runs nothing."""
