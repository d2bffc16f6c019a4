"""Arrays in .npy, .npz and .safetensors files. A file is listed first, so that only the wanted arrays are read."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import safetensors

from ...backends.memory import require_memory
from ...dsl import Parameter
from ...ir.errors import Error
from ...ir.text.source import similar_file
from ...ir.types import DType
from ..arguments.arrays import Array

_PICKLE_HEADERS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_NPY_PREAMBLE_BYTES = 10
_MOST_NPY_HEADER_BYTES = 10_000  # NumPy's own limit

# What `np.save` writes for the types of ml_dtypes. Most of them are only so many raw bytes: `V1` stands for over a
# dozen, from int4 to float8_e4m3fn. NumPy refuses to read the other codes back.
_FOREIGN_CODE = re.compile(rb"""['"]descr['"]: *['"]([<>|=](?:V\d+|f1|c4))['"]""")
_UNAMBIGUOUS_CODES = {"<V2": DType.BF16, ">V2": DType.BF16, "<f1": DType.F8E5M2, ">f1": DType.F8E5M2}

_SAFETENSORS_FOR_NUMPY = ("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL")
# That library cannot hand these to NumPy.
_SAFETENSORS_AS_BYTES = {"F8_E4M3": DType.F8E4M3, "F8_E5M2": DType.F8E5M2, "F8_E8M0": DType.F8E8M0, "F4": DType.F4E2M1}


@dataclass(frozen=True)
class StoredArray:
    """An array that has not been read yet."""

    path: str
    size_bytes: int
    decode: Callable[[Parameter], Array]

    def read_for(self, parameter: Parameter) -> Array:
        """The array, in the file's own type. The parameter's counts only where the file does not record one."""
        require_memory(self.size_bytes, f"reading '{self.path}'", None)
        with _reading(self.path):
            array = self.decode(parameter)
        are_bits = array.dtype == np.uint8 and parameter.dtype is DType.F8E8M0  # as checkpoints of MXFP4 hold scales
        return array.view(parameter.dtype.numpy) if are_bits else array


def list_arrays(path: str) -> StoredArray | dict[str, StoredArray]:
    """A file's one array, or its arrays by name. The first bytes decide the format, so a misnamed file still loads."""
    with _reading(path):
        with open(path, "rb") as file:
            head = file.read(9)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return StoredArray(path, os.path.getsize(path), functools.partial(_read_npy, path))
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _list_npz(path)
        if head[8:] == b"{":  # a header in JSON, after its length
            return _list_safetensors(path)
    if head.startswith(_PICKLE_HEADERS):
        raise _pickled(path)
    repair = "load it in Python, and write it with numpy.save"
    raise Error(f"cannot read '{path}': it is not a .npy, .npz or .safetensors file", repair=repair)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    """Blames the file for what goes wrong inside."""
    try:
        yield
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


def _pickled(path: str) -> Error:
    return Error(f"'{path}' holds a pickle, which could run code", repair="write an array of numbers with numpy.save")


def _list_npz(path: str) -> dict[str, StoredArray]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename
            if name.endswith(".pkl"):  # as in what torch.save writes
                raise _pickled(path)
            if not name.endswith(".npy"):
                raise Error(f"cannot read '{path}': '{name}' in it is not a NumPy array")
            with archive.open(member) as file:
                if b"'|O'" in _npy_header(file):
                    raise _pickled(path)
            read = functools.partial(_read_member, path, name)
            arrays[name.removesuffix(".npy")] = StoredArray(path, member.file_size, read)
    return arrays


def _read_member(path: str, name: str, parameter: Parameter) -> Array:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        return _decode_npy(file, path, parameter)


def _read_npy(path: str, parameter: Parameter) -> Array:
    with open(path, "rb") as file:
        return _decode_npy(file, path, parameter)


def _npy_header(file: IO[bytes]) -> bytes:
    """As text, since NumPy's parser forgets the byte order of raw elements, and fails on some other codes."""
    file.read(_NPY_PREAMBLE_BYTES)
    header = file.readline(_MOST_NPY_HEADER_BYTES)
    file.seek(0)
    return header


def _decode_npy(file: IO[bytes], path: str, parameter: Parameter) -> Array:
    foreign = _FOREIGN_CODE.search(_npy_header(file))
    if foreign is None:
        return np.lib.format.read_array(file, allow_pickle=False)
    code = foreign[1].decode()
    dtype = _UNAMBIGUOUS_CODES.get(code) or _declared_type(code, path, parameter)
    if "V" not in code:
        file = io.BytesIO(file.read().replace(foreign[1], b"|V1", 1))
    bits = np.lib.format.read_array(file, allow_pickle=False).view(f"u{dtype.numpy.itemsize}")
    # NumPy gives each element of 4 bits a byte, with zeros in its other half.
    if dtype.bits < 8 and (largest := int(bits.max(initial=0))) >> dtype.bits:
        message = f"'{path}' holds the raw byte {largest:#x}, which is no {dtype}, the type of '{parameter.name}'"
        raise Error(message, parameter.span, "declare the type that it was saved from")
    return (bits.byteswap() if code.startswith(">") else bits).view(dtype.numpy)


def _declared_type(code: str, path: str, parameter: Parameter) -> DType:
    """Raw bytes are taken for the parameter's type only if NumPy would have saved that type so."""
    candidates = [dtype for dtype in DType if dtype.numpy.str[1:] == code[1:]]
    if parameter.dtype in candidates:
        return parameter.dtype
    repair = "save the array as float32"
    if candidates:
        names = " or ".join(f"{dtype} ({dtype.numpy})" for dtype in candidates)
        repair = f"declare its type if it is {names}, or else {repair}"
    message = f"'{path}' holds raw bytes ({code}) of an unknown type, and '{parameter.name}' is {parameter.dtype}"
    raise Error(message, parameter.span, repair)


def _list_safetensors(path: str) -> dict[str, StoredArray]:
    with safetensors.safe_open(path, framework="numpy") as checked, open(path, "rb") as file:
        names = checked.keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    def stored(name: str) -> StoredArray:
        code, (start, stop) = header[name]["dtype"], header[name]["data_offsets"]

        def decode(parameter: Parameter) -> Array:
            if dtype := _SAFETENSORS_AS_BYTES.get(code):
                raw = np.fromfile(path, np.uint8, stop - start, offset=data_start + start)
                if dtype.bits < 8:  # two to a byte, the lower half first
                    raw = np.stack([raw & 0xF, raw >> 4], axis=-1)
                return raw.view(dtype.numpy).reshape(header[name]["shape"])
            if code not in _SAFETENSORS_FOR_NUMPY:
                message = f"'{name}' in '{path}' has the type {code}, which is not supported"
                raise Error(message, parameter.span, "save it as F32")
            with safetensors.safe_open(path, framework="numpy") as tensors:
                return tensors.get_tensor(name)

        return StoredArray(path, max(stop - start, math.prod(header[name]["shape"])), decode)

    return {name: stored(name) for name in names}
