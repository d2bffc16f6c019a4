"""Writes results, traces and pictures, so that a failure leaves the old file as it was."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...backends.evaluator import Array
from ...backends.protocol import Measurement
from ...ir.errors import Error
from ..interrupts import unwinding_on_interrupt
from .trace import dump_trace


def require_writable(path: str, suffix: str) -> None:
    """Refuses a place that could not be written, before the run that it would waste.

    Asking for the suffix also keeps a slip of the hand from overwriting a program.
    """
    with _writing(path) as place:
        if place.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if not path.endswith(suffix):
            raise Error(f"cannot write '{path}': it would be saved as {suffix}", repair=f"end the name with {suffix}")
        if place.exists() and not (place.is_file() and os.access(place, os.W_OK)):
            raise PermissionError(errno.EACCES, "it is not a file that may be changed")
        tempfile.TemporaryFile(dir=place.parent).close()


def write_outputs(path: str, outputs: Sequence[Array]) -> None:
    """Saves `out0`, `out1`, ..."""
    arrays = {f"out{number}": _portable(np.asarray(output)) for number, output in enumerate(outputs)}
    with _drafting(path) as draft:
        np.savez(draft, **arrays)


def write_trace(path: str, measurement: Measurement) -> None:
    with _drafting(path) as draft, draft.open("w", encoding="utf-8") as file:
        dump_trace(measurement, file)


def write_bytes(path: str, contents: bytes) -> None:
    with _drafting(path) as draft:
        draft.write_bytes(contents)


@contextlib.contextmanager
def _drafting(path: str) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`: so that appears whole or not at all."""
    # The draft is beside its place because a rename is atomic only within one file system.
    with _writing(path) as place, tempfile.TemporaryDirectory(dir=place.parent, prefix=".headrace-") as folder:
        draft = Path(folder, Path(path).name)
        yield draft
        if place.exists():
            shutil.copymode(place, draft)
        draft.replace(place)


@contextlib.contextmanager
def _writing(path: str) -> Iterator[Path]:
    try:
        with unwinding_on_interrupt():
            yield Path(os.path.realpath(path))  # write through a link, not over it
    except OSError as problem:
        raise Error(f"cannot write '{path}': {problem.strerror or problem}") from None


def _portable(array: Array) -> Array:
    """Widens the types that plain NumPy would read back as raw bytes."""
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype(np.int8 if np.can_cast(array.dtype, np.int8) else np.float32)
