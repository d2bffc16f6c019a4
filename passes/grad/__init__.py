"""Reverse-mode differentiation: from a program to the program of its gradients.

before:  inputs x:           e = exp(x);  out0 = sum(e)
after:   inputs x, d_out0:   e = exp(x);  out0 = d_out0 * e

It runs on the graph as written, and gives a graph like any other: one nest for each pattern, of the forward pass and of
the backward pass alike. In training the two run apart, and `checkpoints.py` says what the first saves for the second.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ...ir.program import Program
from ...ir.types import Tensor
from ..simplify.dead_code import live_steps
from .derivation import cotangent_name, derive

__all__ = ["Differentiated", "OwnGradient", "cotangent_name", "differentiate"]


@dataclass(frozen=True, eq=False)
class Differentiated(Program):
    """Both passes in one program, which remembers what it was derived from."""

    source: Program = field(kw_only=True)
    wrt: tuple[Tensor, ...] = field(kw_only=True)


class OwnGradient:
    """Stands in for `Checkpoints` where a program brings its own gradient. That starts again from the inputs."""

    kept: tuple[int, ...] = ()

    def __init__(self, program: Program, wrt: Sequence[Tensor]) -> None:
        self.forward, self.inputs_read = program, set(range(len(program.inputs)))
        self._wrt = [program.inputs.index(each) for each in wrt]

    def backward(self, of: Collection[Tensor]) -> Program:
        program = self.forward
        assert program.own_gradient
        numbers = [number for number, each in enumerate(program.outputs) if each in of and each.dtype.is_float]
        names = [cotangent_name(number, [each.name for each in program.inputs]) for number in numbers]
        return program.own_gradient(self._wrt, numbers, names)


def differentiate(program: Program, wrt: Sequence[Tensor]) -> Program:
    """The gradients for the inputs `wrt`, given a cotangent for each float result."""
    if program.own_gradient:
        return OwnGradient(program, wrt).backward(program.outputs)
    found, name = derive(program, wrt, program.outputs), f"{program.name}_grad"
    inputs, body = (*program.inputs, *found.seeds), live_steps([*found.forward, *found.backward], {*found.gradients})
    return Differentiated(
        name,
        found.axes,
        inputs,
        found.gradients,
        (*body,),
        program.samples,
        span=program.span,
        is_gradient=True,
        source=program,
        wrt=(*wrt,),
    )
