"""The `numpy` back end: what a program means."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...ir.options import Options
from ...ir.program import Program
from ...ir.text.printer import format_program
from ...ir.types import Tensor
from ..evaluator import Array
from ..protocol import Measurement, Request
from .interpreter import interpret


@dataclass(frozen=True)
class _Interpreted:
    program: Program
    device: str = "cpu"

    @property
    def emitters(self) -> Mapping[str, str]:
        return {kernel.name: "numpy" for kernel in self.program.kernels}

    @property
    def timing_inputs(self) -> tuple[Tensor, ...]:
        return self.program.inputs

    def code(self) -> str:
        """Nothing is generated: the program itself is what runs."""
        return format_program(self.program)

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return interpret(self.program, arrays)[0]

    def measure(self, arrays: Sequence[Array], request: Request) -> Measurement:
        start = time.perf_counter()
        outputs, counts = interpret(self.program, arrays)
        return Measurement(outputs, seconds=time.perf_counter() - start, while_trips=counts.while_trips)


class Reference:
    takes_jax_arrays = False
    simulates = False

    def target(self, options: Options) -> None:
        return None

    def compile(self, program: Program, options: Options) -> _Interpreted:
        return _Interpreted(program)
