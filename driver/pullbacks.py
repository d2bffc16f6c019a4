"""The forward and backward passes that train one compiled program, each compiled when it is first asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target
from ..passes.grad import OwnGradient
from ..passes.grad.checkpoints import Checkpoints
from .arguments.arrays import Array
from .caching import Run

_Places = tuple[int, ...]


class Pullbacks:
    """`wrt` is always the places of the inputs whose gradients are wanted."""

    def __init__(
        self, program: Program, target: Target | None, options: Options, build: Callable[[Program, Options], Run]
    ) -> None:
        self.program = program
        self._target = target
        self._options = dataclasses.replace(options, donate=())
        self._build = build
        self._checkpoints: dict[_Places, Checkpoints | OwnGradient] = {}
        self._executables: dict[tuple[_Places, _Places | None], Run] = {}

    def checkpoints(self, wrt: Sequence[int]) -> Checkpoints | OwnGradient:
        if (places := self._floats(wrt)) not in self._checkpoints:
            inputs = [self.program.inputs[each] for each in places]
            self._checkpoints[places] = (
                OwnGradient(self.program, inputs)
                if self.program.own_gradient
                else Checkpoints(self.program, inputs, self._target, self._options.tile)
            )
        return self._checkpoints[places]

    def forward(self, arrays: Sequence[Array], wrt: Sequence[int]) -> Sequence[Array]:
        """The results, and then the further values that are saved."""
        return self._executable(self._floats(wrt), None)(arrays)

    def saved(self, outputs: Sequence[Array], wrt: Sequence[int]) -> list[Array]:
        """Those of the forward pass's that the backward pass takes."""
        return [outputs[each] for each in self.checkpoints(wrt).kept]

    def backward(
        self, arrays: Sequence[Array], saved: Sequence[Array], wrt: Sequence[int], cotangents: Mapping[int, Array]
    ) -> dict[int, Array]:
        """A result that is given no cotangent costs nothing."""
        of = tuple(number for number in sorted(cotangents) if self.program.outputs[number].dtype.is_float)
        if not ((places := self._floats(wrt)) and of):
            return {}
        gradients = self._executable(places, of)([*arrays, *saved, *map(cotangents.get, of)])
        return dict(zip(places, gradients, strict=True))

    def _floats(self, wrt: Sequence[int]) -> _Places:
        return tuple(place for place in wrt if self.program.inputs[place].dtype.is_float)

    def _executable(self, wrt: _Places, of: _Places | None) -> Run:
        if (wrt, of) not in self._executables:
            chosen, results = self.checkpoints(wrt), self.program.outputs
            program = chosen.forward if of is None else chosen.backward([results[each] for each in of])
            self._executables[wrt, of] = self._build(program, self._options)
        return self._executables[wrt, of]
