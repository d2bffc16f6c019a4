"""Files of the command line: what `--input` reads, and what `--output` and `--trace` write."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..backends.protocol import Measurement
from ..dsl import Parameter
from ..dsl.signature import dtype_named
from ..ir.errors import Error
from ..ir.source import normal_name, on_disk
from .array_files import StoredArray, list_arrays
from .arrays import Array
from .binding import parameter_named
from .interrupts import unwinding_on_interrupt
from .loading import Loaded
from .trace import dump_trace


def read_inputs(loaded: Loaded, flags: Iterable[str], types: Mapping[str, str] | None = None) -> dict[str, Array]:
    """The arrays of all `--input` flags, by parameter. Each flag is `name=file`, or a file that names its arrays."""
    wanted: dict[str, StoredArray] = {}
    origins: dict[str, str] = {}
    for flag in flags:
        for key, stored in _named_by(flag).items():
            name = parameter_named(loaded, key, origin=f"--input {flag} gives '{key}', but ")
            if name in wanted:
                raise Error(f"'{name}' is given twice: by --input {origins[name]} and by --input {flag}")
            wanted[name], origins[name] = stored, flag
    parameters = _retyped(loaded, types or {})
    return {name: stored.read_for(parameters[name]) for name, stored in wanted.items()}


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
    """Widens the floats that plain NumPy would read back as raw bytes."""
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _named_by(flag: str) -> dict[str, StoredArray]:
    name, equals, path = flag.partition("=")
    if not (equals and name.isidentifier()) or os.path.exists(on_disk(flag)):
        contents = list_arrays(on_disk(flag))
        if not isinstance(contents, dict):
            raise Error(f"'{flag}' holds one array, without a name", repair=f"write --input NAME={flag}")
        if not contents:
            raise Error(f"'{flag}' holds no arrays")
        return contents
    contents = list_arrays(on_disk(os.path.expanduser(path)))  # not every shell expands a ~ that follows a =
    if not isinstance(contents, dict):
        return {name: contents}
    name, contents = normal_name(name), {normal_name(key): array for key, array in contents.items()}
    if name not in contents and len(contents) != 1:
        raise Error(f"'{path}' has no array called '{name}'", repair=f"it holds {', '.join(contents) or 'none'}")
    return {name: contents[name if name in contents else next(iter(contents))]}


def _retyped(loaded: Loaded, types: Mapping[str, str]) -> dict[str, Parameter]:
    """The parameters by name, with the types that `--type` gives them."""
    parameters = {parameter.name: parameter for parameter in loaded.parameters}
    for key, text in types.items():
        if parameter := parameters.get(normal_name(key)):
            parameters[parameter.name] = dataclasses.replace(parameter, dtype=dtype_named(text, parameter.span))
    return parameters
