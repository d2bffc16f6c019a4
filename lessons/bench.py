"""What a lab's `checks.py` works with: the student's answer, small programs, a small machine, and verdicts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from ..backends.hosted import one_processor
from ..backends.reference.interpreter import interpret
from ..backends.reference.meaning import evaluate
from ..driver.cli.plugins import run_plugin
from ..driver.loading import parse
from ..driver.measure.agreement import relative_error, tolerance
from ..ir.errors import Error
from ..ir.graph import Nest
from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target
from ..passes.custom import Pass, replaced_by
from ..passes.stand_ins import run_stand_ins

MACHINE = one_processor("lab", capacity_bytes=16 * 1024)

Check = tuple[str, Callable[["Bench"], None]]  # a title, and what raises an `Error` unless the answer passes


class Miscompiled(Error):
    """The answer gave a program that runs, and computes other values. That costs all points, and not just a check's."""


class Bench:
    def __init__(self, answer: str, seed: int) -> None:
        self.answer = answer
        self.text = ""  # of the program that is being tried
        self._seed = seed

    @functools.cached_property
    def names(self) -> Mapping[str, Any]:
        """What the answer defines."""
        return run_plugin(self.answer)

    def graph(self, text: str) -> Program:
        """With a nest for each pattern."""
        self.text = text
        return parse(text).elaborate({}, {}, {})

    def nest(self, text: str) -> Program:
        """With all patterns in one nest."""
        program = self.graph(text)
        definitions = (each for nest in program.nests for each in nest.definitions)
        fused = (dataclasses.replace(each, stored=each.tensor in program.outputs) for each in definitions)
        return program.with_body([Nest(program.name, tuple(fused))])

    def stand_ins(self, ours: str) -> tuple[Pass, ...]:
        """The answer's passes that take the place of one of ours."""
        if not (found := tuple(dict.fromkeys(each for each in self.names.values() if replaced_by(each) == ours))):
            raise Error(f"the answer has no pass in the place of '{ours}'", repair=f'mark it with @replaces("{ours}")')
        return found

    def run(self, ours: str, program: Program, target: Target = MACHINE, **options: Any) -> Program:
        return run_stand_ins(ours, program, target, Options(passes=self.stand_ins(ours), **options))

    def inputs(self, program: Program) -> list[Any]:
        generator = np.random.default_rng(self._seed)
        return [generator.standard_normal(each.shape).astype(each.dtype.numpy) for each in program.inputs]

    def require_meaning(self, changed: Program, program: Program, advice: str, names: Sequence[str] = ()) -> None:
        """Runs what a pass has made in the interpreter, where padding is NaN."""
        with np.errstate(all="ignore"):
            self.require_values(interpret(changed, self.inputs(program))[0], program, advice, names)

    def require_values(self, outputs: Sequence[Any], program: Program, advice: str, names: Sequence[str] = ()) -> None:
        """`advice` says what is the likeliest cause of wrong ones."""
        expected = evaluate(program, self.inputs(program))
        for tensor, name, ours, theirs in zip(
            program.outputs, names or _results(program), expected, outputs, strict=True
        ):
            if not relative_error(theirs, ours) <= tolerance(program):
                ours, theirs = (np.asarray(each).astype(np.float64) for each in (ours, theirs))
                is_wrong = ~np.isclose(theirs, ours, rtol=tolerance(program), atol=1e-6, equal_nan=True)
                place = np.unravel_index(np.argmax(is_wrong), tensor.shape)
                where = ", ".join(f"{axis.name} = {at}" for axis, at in zip(tensor.axes, place, strict=True))
                first = f"{f'at {where}, ' * bool(where)}it is {theirs[place]:.6g} and should be {ours[place]:.6g}"
                count = f"{is_wrong.sum():,} of its {math.prod(tensor.shape):,} elements"
                raise Miscompiled(f"{name} is wrong in {count}: {first}", repair=f"one thing to check: {advice}")


def _results(program: Program) -> list[str]:
    return [f"result {number + 1}" for number in range(len(program.outputs))] if program.outputs[1:] else ["the result"]


def prime(random: Random, least: int, most: int) -> int:
    """As a size, it makes the last tile ragged whatever the tiles are."""
    return random.choice([n for n in range(least, most + 1) if all(n % each for each in range(2, math.isqrt(n) + 1))])
