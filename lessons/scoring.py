"""Scores an answer: right values first, and then the lesson's measure."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import runpy
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from ..driver.arguments.inputs import make_inputs
from ..driver.jit import jit
from ..driver.loading import Loaded, load
from ..driver.measure.agreement import tolerance, worst_error
from ..dsl import read_source
from ..ir.errors import Error, Source
from ..ir.options import Options
from ..ir.program import Program
from ..ir.text.source import start_of
from ..ir.types import Tensor
from ..passes.custom import Pass, name_of, run_custom
from .bench import MACHINE, Bench
from .catalogue import CHECKS, Lesson
from .command import read_command
from .labs import Outcome, Verdict, run_checks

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
    checks: tuple[Outcome, ...] = ()  # of a lab

    @property
    def hint(self) -> str | None:
        """What the first check that failed says."""
        return next((each.message for each in self.checks if each.message), None)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "checks"}
        return fields | {"hint": self.hint} if self.measure == CHECKS else fields


def score(lesson: Lesson, answer: str, seed: int = 0) -> Score:
    """A mistake in the answer earns no points. The seed chooses the programs that are generated for a pass."""
    unscored = Score(lesson.name, answer, 0, lesson.measure, None, lesson.goal, None)
    problem = None if lesson.is_lab else load(lesson.folder / "problem.hr")
    try:
        source = read_source(answer)
        if not any(line.partition("#")[0].strip() for line in source.text.split("\n")):
            raise Error("the answer is empty", start_of(answer))
        if problem is None:
            return _by_checks(unscored, tuple(run_checks(lesson, source, seed)))
        value = _measure(lesson, problem, source, seed)
    except Error as mistake:
        return dataclasses.replace(unscored, mistake=str(mistake))
    except SystemExit:  # or a pass could choose the scorer's exit status
        return dataclasses.replace(unscored, mistake=str(Error("the answer ended the process", start_of(answer))))
    points = FULL_POINTS * (lesson.baseline - value) // (lesson.baseline - lesson.goal)
    return dataclasses.replace(unscored, points=min(max(points, 0), FULL_POINTS), value=value)


def _by_checks(unscored: Score, checks: tuple[Outcome, ...]) -> Score:
    unscored = dataclasses.replace(unscored, goal=len(checks), checks=checks)
    for wrong in (each for each in checks if each.verdict is Verdict.WRONG):
        return dataclasses.replace(unscored, mistake=wrong.message)
    passed = sum(each.verdict is Verdict.PASSED for each in checks)
    return dataclasses.replace(unscored, points=FULL_POINTS * passed // len(checks), value=passed)


def _measure(lesson: Lesson, problem: Loaded, answer: Source, seed: int) -> int:
    common, options = read_command(lesson, answer)
    loaded = load(common.file, common.entry)
    if common.file == answer.name:
        _require_same_task(loaded, load(lesson.starter))
    rules = runpy.run_path(str(path)) if (path := lesson.folder / "rules.py").is_file() else {}
    if "check" in rules:
        rules["check"](_as_written(loaded), options)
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
    for text in rules["programs"](Random(seed)) if "programs" in rules else ():
        _require_meaning_kept(text, options["passes"], Bench(answer.name, seed))
    return int(max(values))


def _require_meaning_kept(text: str, passes: Sequence[Pass], bench: Bench) -> None:
    changed = program = bench.graph(text)
    try:
        for each in passes:
            changed = run_custom(name_of(each), each, changed, MACHINE, Options())
        bench.require_meaning(changed, program, "a rule must hold for all operands that it matches")
    except Error as mistake:
        shown = textwrap.indent(text.strip(), "    ")
        message = f"the answer is right on problem.hr, but not on this program:\n\n{shown}\n\n{mistake.message}"
        raise Error(message, start_of(bench.answer), mistake.repair) from None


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
