"""Scores an answer: right values first, and then the lesson's measure."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..driver.arguments.inputs import make_inputs
from ..driver.jit import jit
from ..driver.loading import Loaded, load
from ..driver.measure.agreement import tolerance, worst_error
from ..dsl import read_source
from ..ir.errors import Error, Source
from ..ir.program import Program
from ..ir.text.source import start_of
from ..ir.types import Tensor
from .catalogue import Lesson
from .command import read_command

FULL_POINTS = 100


@dataclass(frozen=True)
class Score:
    lesson: str
    answer: str
    points: int
    measure: str
    value: int | None  # None unless the values are right
    goal: int
    mistake: str | None  # why the answer was refused, or what is wrong with its values


def score(lesson: Lesson, answer: str) -> Score:
    """Points grow evenly from the lesson's baseline to its goal. A mistake in the answer earns none."""
    unscored = Score(lesson.name, answer, 0, lesson.measure, None, lesson.goal, None)
    problem = load(lesson.folder / "problem.hr")
    try:
        value = _measure(lesson, problem, read_source(answer))
    except Error as mistake:
        return dataclasses.replace(unscored, mistake=str(mistake))
    except SystemExit:  # or a pass could choose the scorer's exit status
        return dataclasses.replace(unscored, mistake=str(Error("the answer ended the process", start_of(answer))))
    points = FULL_POINTS * (lesson.baseline - value) // (lesson.baseline - lesson.goal)
    return dataclasses.replace(unscored, points=min(max(points, 0), FULL_POINTS), value=value)


def _measure(lesson: Lesson, problem: Loaded, answer: Source) -> int:
    common, options = read_command(lesson, answer)
    loaded = load(common.file, common.entry)
    if common.file == answer.name:
        _require_same_task(loaded, load(lesson.starter))
    if (rules := lesson.folder / "rules.py").is_file():
        runpy.run_path(str(rules))["check"](_as_written(loaded), options)
    function, meaning, values = jit(loaded, **options), jit(problem, "numpy"), []
    for description, inputs in _trials(problem, answer):
        report = function.profile(inputs=inputs)
        error = worst_error(report.outputs or (), meaning.profile(inputs=inputs).outputs or ())
        if not error <= tolerance(_as_written(problem)):
            how = "infinities or NaN are in other places" if math.isinf(error) else f"the error is {error:.1e}"
            raise Error(f"on {description}, the values are not those of problem.hr: {how}", start_of(answer.name))
        values.append(getattr(report, lesson.measure))
    if None in values:
        raise Error(f"this run has no '{lesson.measure}' to score", start_of(answer.name))
    return int(max(values))


def _trials(problem: Loaded, answer: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """The answer's own text seeds the random inputs: so it always gets the same ones, but cannot hold their results."""
    seed = int.from_bytes(hashlib.sha256(answer.text.encode()).digest()[:8])
    program = _as_written(problem)
    trials = {"random inputs": dataclasses.replace(program, samples=())}
    if program.samples:
        trials["the sample inputs"] = program
    for description, each in trials.items():
        arrays = make_inputs(problem, each, problem.parameters, seed)
        yield description, {parameter.name: array for parameter, array in arrays.items()}


def _require_same_task(answer: Loaded, starter: Loaded) -> None:
    given, wanted = _as_written(answer), _as_written(starter)
    if (type(answer), given.after) != (type(starter), wanted.after):
        form = f"IR after '{wanted.after}'" if starter.span.source.name.endswith(".hrir") else "in the language"
        raise Error(f"the answer must be {form}, as the starter is", answer.span)
    if _signature(given) != _signature(wanted):
        raise Error("the inputs and the results must stay as they are", answer.span, f"that is {_signature(wanted)}")


def _signature(program: Program) -> str:
    def typed(tensor: Tensor) -> str:
        return f"{tensor.dtype}{list(tensor.shape)}"

    inputs = ", ".join(f"{tensor.name}: {typed(tensor)}" for tensor in program.inputs)
    return f"({inputs}) -> {', '.join(map(typed, program.outputs))}"


def _as_written(loaded: Loaded) -> Program:
    return loaded.elaborate({}, {}, {})
