"""Scores the answer to a lab: its checks run in turn, the small ones first."""

from __future__ import annotations

import ast
import enum
import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from ..ir.errors import Error, Source, Span
from .bench import Bench, Miscompiled
from .catalogue import Lesson


class Verdict(enum.Enum):
    PASSED = "ok"
    FAILED = "not yet"
    WRONG = "WRONG"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Outcome:
    title: str
    verdict: Verdict
    message: str = ""  # with the program that was tried


def run_checks(lesson: Lesson, answer: Source, seed: int) -> Iterator[Outcome]:
    """None runs after one that finds wrong values. An answer that cannot be loaded is an `Error`."""
    _require_public_imports(answer)
    bench, is_wrong = Bench(answer.name, seed), False
    _ = bench.names
    for title, check in runpy.run_path(str(lesson.folder / "checks.py"))["checks"](Random(seed)):
        try:
            if not is_wrong:
                check(bench)
            yield Outcome(title, Verdict.NOT_RUN if is_wrong else Verdict.PASSED)
        except Error as mistake:
            is_wrong = isinstance(mistake, Miscompiled)
            program = "".join(f"    {line}\n" for line in bench.text.strip().split("\n"))
            message = f"In the check '{title}', on this program:\n\n{program}\n{mistake}"
            yield Outcome(title, Verdict.WRONG if is_wrong else Verdict.FAILED, message)


def _require_public_imports(answer: Source) -> None:
    """Or an answer could just call the pass whose place it takes."""
    try:
        tree = ast.parse(answer.text)
    except (SyntaxError, ValueError):
        return  # loading it says where
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.Import | ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for parts in (f"{prefix}{each.name}".split(".") for each in node.names):
            is_public = parts[1:2] == ["plugin"] and len(parts) <= 2 + bool(prefix)
            if parts[0] == "headrace" and not is_public:
                place = Span(answer, node.lineno, node.col_offset + 1)
                raise Error("of Headrace, an answer may import only headrace.plugin", place)
