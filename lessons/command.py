"""The command that measures an answer: the lesson's `run`, with the student's file or flags put in."""

from __future__ import annotations

import re
from typing import Any

import typer

from ..driver.cli.flags import Common
from ..ir.errors import Error, Source, Span
from ..ir.text.source import start_of
from .catalogue import Lesson

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it


def read_command(lesson: Lesson, answer: Source) -> tuple[Common, dict[str, Any]]:
    """The flags, and the options for `jit` that they make. It is the command line's own parser that reads them."""
    # Every other file is the lesson's own, whatever became of the student's copy.
    files = {path.name: str(path) for path in lesson.folder.iterdir()} | {lesson.answer_name: answer.name}
    words = [files.get(word, word) for word in lesson.run.split()]
    parser = typer.Typer(add_completion=False)
    parser.command()(Common)
    try:
        common: Common = parser([*words, *_flags_in(answer, lesson.flags)], standalone_mode=False)
        return common, common.options()
    except _UsageError as problem:
        culprit = answer.name if lesson.flags else str(lesson.folder)
        raise Error(problem.format_message(), start_of(culprit)) from None


def _flags_in(answer: Source, allowed: tuple[str, ...]) -> list[str]:
    if not allowed:
        return []
    words = []
    for number, line in enumerate(answer.text.split("\n"), 1):
        for word in re.finditer(r"\S+", line.partition("#")[0]):
            flag = word[0].partition("=")[0]
            if flag.startswith("-") and flag not in allowed:
                place = Span(answer, number, word.start() + 1, len(flag))
                raise Error(f"this lesson does not allow '{flag}'", place, f"use only {', '.join(allowed)}")
            words.append(word[0])
    return words
