"""The text of a program, from a string or a file."""

from __future__ import annotations

import os

from ...ir.errors import Error, Source
from ...ir.text.source import clean, read_file, start_of
from ..limits import MAX_SOURCE_BYTES


def make_source(name: str, text: str) -> Source:
    """A program that was given as a string, cleaned as a file's text is."""
    if not isinstance(text, str):
        raise Error(f"a program is text, not {type(text).__name__}", start_of(name))
    if len(text) > MAX_SOURCE_BYTES or len(text.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise _too_large(name)
    return Source(name, clean(text))


def read_source(path: str | os.PathLike[str]) -> Source:
    """The text of a UTF-8 file, or of a UTF-16 one that starts with a byte-order mark."""
    source = read_file(path, MAX_SOURCE_BYTES)
    if source is None:
        raise _too_large(os.fspath(path))
    return source


def _too_large(name: str) -> Error:
    return Error("the source is over the limit of 1 MB", start_of(name), "pass data as inputs, not as program text")
