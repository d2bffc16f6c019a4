"""Places in the user's Python: which line an operation came from, and what that line calls its result."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

from ..ir.errors import Source, Span
from ..ir.text.source import start_of

# People build models from these, and would rather be shown their own line than one of these packages'.
_LIBRARIES = {"jax", "jaxlib", "flax", "equinox", "jaxtyping", "einops", "numpy", "torch"}
_OURS = tuple(str(PurePath(__file__).parents[1] / each) + os.sep for each in ("importing", "driver", "backends"))

_CURRENT = ContextVar[Span | None]("place", default=None)


@contextlib.contextmanager
def at(span: Span | None) -> Iterator[None]:
    """The operations that are made within it come from there. None leaves the place as it is."""
    token = _CURRENT.set(span or _CURRENT.get())
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current() -> Span | None:
    return _CURRENT.get()


def users_line(frames: Iterable[tuple[str, int]], or_else_outermost: bool = False) -> Span | None:
    """From the files and lines of a stack, the innermost first."""
    frame = None
    for frame in frames:
        if not is_library(frame[0]):
            return line_of(*frame)
    return line_of(*frame) if frame and or_else_outermost else None


def raised_at(failure: BaseException) -> Span | None:
    frames = reversed(traceback.extract_tb(failure.__traceback__))
    return users_line((each.filename, each.lineno or 1) for each in frames)


def definition_of(function: object) -> Span:
    """Where a function begins, or the method that a module runs. For a library's, the line that gave it to us."""
    while isinstance(function, functools.partial):
        function = function.func
    for each in (getattr(function, "forward", None), function, type(function).__call__):
        if code := getattr(inspect.unwrap(each) if callable(each) else None, "__code__", None):
            stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
            own = code.co_filename, code.co_firstlineno
            return users_line((own, *stack)) or line_of(*own)
    return start_of(f"<{type(function).__name__}>")


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) and name.isidentifier() else "f" if name else type(function).__name__


def parameter_names(function: Any, count: int) -> list[str]:
    """Of its first positional arguments."""
    names, rest = [], "x"
    with contextlib.suppress(ValueError, TypeError):  # a built-in function has no signature
        for each in inspect.signature(getattr(function, "forward", function)).parameters.values():
            names += [each.name] * (each.kind <= each.POSITIONAL_OR_KEYWORD)
            rest = each.name if each.kind is each.VAR_POSITIONAL else rest
    return [*names, *(f"{rest}_{number}" for number in range(count))][:count]


@functools.cache
def is_library(file: str) -> bool:
    parts = PurePath(file).parts
    installed = [place for place, part in enumerate(parts[:-1]) if part.endswith("-packages")]
    if file.startswith((*_OURS, "<frozen", "<eval_with_key")):
        return True
    return parts[installed[-1] + 1] in _LIBRARIES if installed else file.startswith(sysconfig.get_path("stdlib"))


def assigned_name(span: Span | None) -> str | None:
    """For a line of `scores = q @ k.T`, "scores"."""
    return _targets(span.source).get(span.line) if span else None


def line_of(file: str, number: int) -> Span:
    lines = linecache.getlines(file)
    text = lines[number - 1].rstrip() if 0 < number <= len(lines) else ""
    indent = len(text) - len(text.lstrip())
    return Span(_source(file, tuple(lines)), number, indent + 1, max(len(text) - indent, 1))


@functools.lru_cache(maxsize=64)
def _source(file: str, lines: tuple[str, ...]) -> Source:
    nearby = file.removeprefix(os.getcwd() + os.sep)
    return Source(nearby, "".join(lines))


@functools.lru_cache(maxsize=64)
def _targets(source: Source) -> dict[int, str]:
    names: dict[int, str] = {}
    with contextlib.suppress(SyntaxError):  # a notebook's cell need not be Python
        for node in ast.walk(ast.parse(source.text)):
            match node:
                case ast.Assign(targets=[ast.Name(name)]) | ast.AugAssign(target=ast.Name(name)):
                    names |= dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), name)
    return names
