"""From a file, however its editor saved it, to clean text."""

from __future__ import annotations

import codecs
import os

from ..ir.errors import Error, Source, Span, did_you_mean
from .limits import MAX_SOURCE_BYTES

_SAVE_AS_UTF8 = "save the file as UTF-8"


def make_source(name: str, text: str) -> Source:
    """`text` without its byte-order mark, and with `\\n` for every line end."""
    if not isinstance(text, str):
        raise Error(f"a program is text, not {type(text).__name__}", _start_of(name))
    if len(text) > MAX_SOURCE_BYTES or len(text.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise _too_large(name)
    return Source(name, _clean(text))


def read_source(path: str | os.PathLike[str]) -> Source:
    """The text of a UTF-8 file, or of a UTF-16 one that starts with a byte-order mark."""
    name = os.fspath(path)
    data = _read_bytes(name)
    if len(data) > MAX_SOURCE_BYTES:
        raise _too_large(name)
    encoding = "UTF-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "UTF-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as fault:
        source = Source(name, _clean(data.decode(encoding, errors="replace")))
        place = _just_after(_clean(data[: fault.start].decode(encoding, errors="replace")), source)
        message = f"the file is not valid {encoding}: byte 0x{data[fault.start]:02X} cannot be here"
        raise Error(message, place, _SAVE_AS_UTF8) from None
    source = Source(name, _clean(text))
    if "\0" in text:
        place = _just_after(source.text.partition("\0")[0], source)
        raise Error("the file holds a zero byte: it is binary, or UTF-16 with no byte-order mark", place, _SAVE_AS_UTF8)
    return source


def _read_bytes(name: str) -> bytes:
    if os.path.isdir(name):
        raise Error(f"'{name}' is a directory, not a file", _start_of(name), "name a file inside it")
    try:
        with open(name, "rb") as file:
            return file.read(MAX_SOURCE_BYTES + 1)  # one byte more is enough to know that it is too large
    except FileNotFoundError:
        raise Error(f"no such file: '{name}'", _start_of(name), _similar_file(name)) from None
    except OSError as fault:
        raise Error(f"cannot read '{name}': {fault.strerror}", _start_of(name)) from None
    except ValueError as fault:
        raise Error(f"{name!r} is not a file name: {fault}", _start_of(ascii(name))) from None


def _similar_file(name: str) -> str | None:
    folder, file = os.path.split(name)
    try:
        return did_you_mean(file, os.listdir(folder or "."))
    except OSError:
        return None


def _clean(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _just_after(prefix: str, source: Source) -> Span:
    return Span(source, prefix.count("\n") + 1, len(prefix) - prefix.rfind("\n"))


def _start_of(name: str) -> Span:
    return Span(Source(name, ""), 1, 1)


def _too_large(name: str) -> Error:
    return Error("the source is over the limit of 1 MB", _start_of(name), "pass data as inputs, not as program text")
