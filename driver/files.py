"""Files of the command line: what `--input` reads, and what `--output` and `--trace` write."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import safetensors

from ..backends.memory import require_memory
from ..backends.protocol import Measurement
from ..ir.errors import Error
from ..ir.source import normal_name, on_disk, similar_file
from ..ir.types import DType
from .arrays import Array
from .binding import parameter_named
from .loading import Loaded
from .trace import dump_trace

_RAW_BYTES = {np.dtype("V2"): DType.BF16, np.dtype("V1"): DType.F8E4M3}  # as NumPy saves these types
_E5M2_HEADER = b"{'descr': '<f1'"  # which NumPy writes, and then refuses to read
_PICKLE_HEADERS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_SAFETENSORS_TYPES = {"F8_E4M3": DType.F8E4M3, "F8_E5M2": DType.F8E5M2}  # which that library cannot hand to NumPy


def read_inputs(loaded: Loaded, flags: Iterable[str]) -> dict[str, Array]:
    """The arrays of all `--input` flags, by parameter. Each flag is `name=file`, or a file that names its arrays."""
    inputs: dict[str, Array] = {}
    origins: dict[str, str] = {}
    for flag in flags:
        for key, array in _read_flag(flag).items():
            name = parameter_named(loaded, key, origin=f"--input {flag} gives '{key}', but ")
            if name in inputs:
                raise Error(f"'{name}' is given twice: by --input {origins[name]} and by --input {flag}")
            inputs[name], origins[name] = array, flag
    return inputs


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
        yield Path(os.path.realpath(path))  # write through a link, not over it
    except OSError as problem:
        raise Error(f"cannot write '{path}': {problem.strerror or problem}") from None


def _portable(array: Array) -> Array:
    """Widens the floats that plain NumPy would read back as raw bytes."""
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _read_flag(flag: str) -> dict[str, Array]:
    name, equals, path = flag.partition("=")
    if not (equals and name.isidentifier()) or os.path.exists(on_disk(flag)):
        contents = _read_file(on_disk(flag))
        if not isinstance(contents, dict):
            raise Error(f"'{flag}' holds one array, without a name", repair=f"write --input NAME={flag}")
        if not contents:
            raise Error(f"'{flag}' holds no arrays")
        return contents
    contents = _read_file(on_disk(os.path.expanduser(path)))  # not every shell expands a ~ that follows a =
    if not isinstance(contents, dict):
        return {name: contents}
    name, contents = normal_name(name), {normal_name(key): array for key, array in contents.items()}
    if name not in contents and len(contents) != 1:
        raise Error(f"'{path}' has no array called '{name}'", repair=f"it holds {', '.join(contents) or 'none'}")
    return {name: contents[name if name in contents else next(iter(contents))]}


def _read_file(path: str) -> Array | dict[str, Array]:
    """The first bytes decide the format, so a misnamed file still loads."""
    try:
        with open(path, "rb") as file:
            head = file.read(9)
        require_memory(os.path.getsize(path), f"reading '{path}'", None)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            with open(path, "rb") as file:
                return _read_npy(file)
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _read_npz(path)
        if head[8:] == b"{":  # a header in JSON, after its length
            return _read_safetensors(path)
    except Error:
        raise
    except FileNotFoundError:
        raise Error(f"cannot read '{path}': there is no such file", repair=similar_file(path)) from None
    except OSError as problem:
        raise Error(f"cannot read '{path}': {problem.strerror or problem}") from None
    except Exception as problem:  # on damaged bytes, these readers raise a dozen unrelated types
        if "allow_pickle" in str(problem):
            raise _pickled(path) from None
        reason = str(problem).partition("\n")[0]
        raise Error(f"cannot read '{path}', which may be damaged or cut short: {reason}") from None
    if head.startswith(_PICKLE_HEADERS):
        raise _pickled(path)
    repair = "load it in Python, and write it with numpy.save"
    raise Error(f"cannot read '{path}': it is not a .npy, .npz or .safetensors file", repair=repair)


def _pickled(path: str) -> Error:
    return Error(f"'{path}' holds a pickle, which could run code", repair="write an array of numbers with numpy.save")


def _read_npy(file: IO[bytes]) -> Array:
    """Reads back the floats that NumPy does not know, much as `jax.numpy.load` does bf16."""
    is_e5m2 = _E5M2_HEADER in file.read(32)
    file.seek(0)
    if is_e5m2:
        file = io.BytesIO(file.read().replace(b"<f1", b"|V1", 1))
    array = np.lib.format.read_array(file, allow_pickle=False)
    dtype = DType.F8E5M2 if is_e5m2 else _RAW_BYTES.get(array.dtype)
    return array.view(dtype.numpy) if dtype else array


def _read_npz(path: str) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()), f"unpacking '{path}'", None)
        for name in archive.namelist():
            if name.endswith(".pkl"):  # as in what torch.save writes
                raise _pickled(path)
            if not name.endswith(".npy"):
                raise Error(f"cannot read '{path}': '{name}' in it is not a NumPy array")
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = _read_npy(member)
    return arrays


def _read_safetensors(path: str) -> dict[str, Array]:
    with safetensors.safe_open(path, framework="numpy") as checked, open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))

        def read(name: str) -> Array:
            if (dtype := _SAFETENSORS_TYPES.get(header[name]["dtype"])) is None:
                return checked.get_tensor(name)
            start, stop = header[name]["data_offsets"]
            raw = np.fromfile(path, np.uint8, stop - start, offset=file.tell() + start)
            return raw.view(dtype.numpy).reshape(header[name]["shape"])

        return {name: read(name) for name in checked.keys()}  # noqa: SIM118  # it is not iterable
