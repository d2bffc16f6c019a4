"""A folder of byte strings by key. It is bounded, and any number of processes may share it.

An entry is a checksum and the bytes. It appears whole or not at all, and one that is damaged counts as missing. Nothing
that goes wrong here may fail a call.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MOST_BYTES = 2**30
MOST_ENTRIES = 2048
_SUFFIX = ".hrcache"


def folder() -> Path | None:
    """None if the cache is switched off."""
    if (chosen := os.environ.get("HEADRACE_CACHE_DIR")) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headrace")


def read(home: Path, key: str) -> bytes | None:
    path = _path(home, key)
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= MOST_BYTES:
            entry, length = path.read_bytes(), hashlib.sha256().digest_size
            if entry[:length] == _checksum(key, data := entry[length:]):
                with contextlib.suppress(OSError):
                    path.touch()  # the least recently used go first
                return data
    return None


def write(home: Path, key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=home, suffix=_SUFFIX, delete=False) as unfinished:
            unfinished.write(_checksum(key, data) + data)
        os.replace(unfinished.name, _path(home, key))
    with contextlib.suppress(OSError):
        _trim(home)


def _trim(home: Path) -> None:
    entries = []
    for path in home.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            entries.append((path.stat(), path))
    total = 0
    for count, (status, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime_ns), 1):
        if (total := total + status.st_size) > MOST_BYTES or count > MOST_ENTRIES:
            path.unlink(missing_ok=True)


def _path(home: Path, key: str) -> Path:
    return home / f"{hashlib.sha256(key.encode()).hexdigest()}{_SUFFIX}"


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
