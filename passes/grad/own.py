"""The gradient of a program that brings its own, as an imported function with a custom derivative does."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir.program import Program
from ...ir.types import Tensor
from .derivation import cotangent_name


class OwnGradient:
    """It stands in for `Checkpoints`. Nothing is saved: the backward pass starts from the inputs."""

    kept: tuple[int, ...] = ()

    def __init__(self, program: Program, wrt: Sequence[Tensor]) -> None:
        self.forward = program
        self._wrt = [program.inputs.index(each) for each in wrt]

    def backward(self, of: Collection[Tensor]) -> Program:
        program = self.forward
        assert program.own_gradient
        numbers = [number for number, each in enumerate(program.outputs) if each in of and each.dtype.is_float]
        names = [cotangent_name(number, [each.name for each in program.inputs]) for number in numbers]
        return program.own_gradient(self._wrt, numbers, names)
