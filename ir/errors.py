"""Places in a source file, errors for the user to mend, and the refusals of legality checks."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field

_SHOWN_COLUMNS = 160


@dataclass(frozen=True, eq=False)
class Source:
    """A file's name and its text, with `\\n` for every line end."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """A stretch of one line. Lines and columns count from 1."""

    source: Source
    line: int
    column: int
    width: int = 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, and carets under this stretch of it. A very long line is cut around the carets."""
        lines = self.source.text.split("\n")
        text = lines[self.line - 1] if self.line <= len(lines) else ""
        skipped = self.column - _SHOWN_COLUMNS // 2 if self.column > _SHOWN_COLUMNS else 0
        text = text[skipped : skipped + _SHOWN_COLUMNS + 20]
        text = "".join(char if char.isprintable() else " " for char in text)
        indent = self.column - 1 - skipped
        carets = "^" * max(1, min(self.width, len(text) - indent))
        return f"  {self.line} | {text}\n  {' ' * len(str(self.line))} | {' ' * indent}{carets}"


class Error(Exception):
    """Something that the user can mend. Any other exception is a fault of the compiler."""

    def __init__(self, message: str, span: Span | None = None, repair: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.repair = repair

    def __str__(self) -> str:
        if self.span is None:
            return f"error: {self.message}" + (f"\n  {self.repair}" if self.repair else "")
        if not self.span.source.text:
            return f"{self.span}: error: {self.message}" + (f"\n  {self.repair}" if self.repair else "")
        return f"{self.span}: error: {self.message}\n{self.span.excerpt()}" + (f" {self.repair}" if self.repair else "")


class TooFewUnits(Error):
    """A kernel needs more of a chip than there is."""


@dataclass(frozen=True)
class Refusal:
    """Why a legality check said no."""

    reason: str


class Unsupported(Exception):
    """A refusal from deep inside an analysis: the stated limit that keeps a kernel from being generated."""


def located(text: str, span: Span | None) -> str:
    """A line for a list of remarks."""
    return f"{span.source.name}:{span.line}: {text}" if span else text


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """A repair for a misspelt name, if one of the `known` names is close to it."""
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f"did you mean '{close[0]}'?" if close else None
