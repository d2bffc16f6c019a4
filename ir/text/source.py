"""From a file, however its editor saved it, to clean text. Programs and chip files are both read here."""

from __future__ import annotations

import codecs
import os
import re
import unicodedata
from pathlib import Path

from ..errors import Error, Source, Span, did_you_mean

_SAVE_AS_UTF8 = "save the file as UTF-8"
_OTHER_SPACES = re.compile("[\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]")


def read_file(path: str | os.PathLike[str], max_bytes: int) -> Source | None:
    """The text of a UTF-8 file, or of a UTF-16 one that starts with a byte-order mark. None if it is too large."""
    name = os.fspath(path)
    data = _read_bytes(name, max_bytes + 1)  # one byte more is enough to know that it is too large
    if len(data) > max_bytes:
        return None
    encoding = "UTF-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "UTF-8"
    source = Source(name, clean(data.decode(encoding, errors="replace")))
    if "\0" in source.text:
        place = _just_after(source.text.partition("\0")[0], source)
        raise Error("the file holds a zero byte: it is binary, or UTF-16 with no byte-order mark", place, _SAVE_AS_UTF8)
    if source.text.startswith("{\\rtf"):
        raise Error("the file is rich text (RTF)", Span(source, 1, 1), "save it as plain text")
    try:
        data.decode(encoding)
    except UnicodeDecodeError as fault:
        place = _just_after(clean(data[: fault.start].decode(encoding, errors="replace")), source)
        cause = "it may be in Windows-1252 (ANSI) or another code page" if encoding == "UTF-8" else "it is damaged"
        message = f"the file is not valid {encoding}: byte 0x{data[fault.start]:02X} cannot be here, so {cause}"
        raise Error(message, place, _SAVE_AS_UTF8) from None
    return source


def _read_bytes(name: str, count: int) -> bytes:
    if os.path.isdir(name):
        raise Error(f"'{name}' is a directory, not a file", start_of(name), "name a file inside it")
    try:
        with open(on_disk(name), "rb") as file:
            return file.read(count)
    except FileNotFoundError:
        raise Error(f"no such file: '{name}'", start_of(name), similar_file(name)) from None
    except OSError as fault:
        raise Error(f"cannot read '{name}': {fault.strerror}", start_of(name)) from None
    except ValueError as fault:
        raise Error(f"{name!r} is not a file name: {fault}", start_of(ascii(name))) from None


def on_disk(name: str) -> str:
    """The path as the disk spells it. A file from a Mac may have `é` as two characters, where a keyboard gives one."""
    if name.isascii() or os.path.lexists(name):
        return name
    found = Path()
    for part in Path(name).parts:
        spellings = (found / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        found = next(filter(os.path.lexists, (found / part, *spellings)), found / part)
    return str(found)


def similar_file(name: str) -> str | None:
    folder, file = os.path.split(name)
    try:
        return did_you_mean(file, os.listdir(folder or "."))
    except (OSError, ValueError):
        return None


def clean(text: str) -> str:
    """`text` without its byte-order mark, and with one kind of line end, of space, and of accented letter."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", _OTHER_SPACES.sub(" ", text))


def normal_name(text: str) -> str:
    """Spellings that look alike are one name, as in Python."""
    return unicodedata.normalize("NFKC", text)


def _just_after(prefix: str, source: Source) -> Span:
    return Span(source, prefix.count("\n") + 1, len(prefix) - prefix.rfind("\n"))


def start_of(name: str) -> Span:
    """The place for an error about a file whose text is not at hand."""
    return Span(Source(name, ""), 1, 1)
