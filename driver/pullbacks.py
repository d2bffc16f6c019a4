"""The backward passes of one compiled program, each compiled when it is first asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ..backends.protocol import Executable
from ..ir.options import Options
from ..ir.program import Program
from ..passes.grad import differentiate
from .arguments.arrays import Array


class Pullbacks:
    def __init__(self, program: Program, options: Options, build: Callable[[Program, Options], Executable]) -> None:
        self._program = program
        self._options = dataclasses.replace(options, donate=())
        self._build = build
        self._executables: dict[tuple[tuple[int, ...], tuple[int, ...]], Executable] = {}

    def __call__(
        self, arrays: Sequence[Array], wrt: Sequence[int], cotangents: Mapping[int, Array]
    ) -> dict[int, Array]:
        """The gradients of the inputs at the places `wrt`. A result that is given no cotangent costs nothing."""
        inputs, outputs = self._program.inputs, self._program.outputs
        wrt = tuple(place for place in wrt if inputs[place].dtype.is_float)
        of = tuple(number for number in sorted(cotangents) if outputs[number].dtype.is_float)
        if not (wrt and of):
            return {}
        if (wrt, of) not in self._executables:
            backward = differentiate(self._program, [inputs[each] for each in wrt], [outputs[each] for each in of])
            self._executables[wrt, of] = self._build(backward, self._options)
        return dict(zip(wrt, self._executables[wrt, of]([*arrays, *map(cotangents.get, of)]), strict=True))
