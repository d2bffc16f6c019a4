"""Element types, axes and off-chip tensors."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

LARGEST_SIZE = 2**31 - 1


class DType(enum.Enum):
    """A storage format. Arithmetic happens only in `F32`, `I32` and `BOOL`."""

    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    F8E4M3 = "f8e4m3"
    F8E5M2 = "f8e5m2"
    F8E8M0 = "f8e8m0"
    F4E2M1 = "f4e2m1"
    I32 = "i32"
    I8 = "i8"
    U8 = "u8"
    I4 = "i4"
    U4 = "u4"
    BOOL = "bool"

    def __str__(self) -> str:
        return self.value

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, name := _FORMATS[self][0]):
            return np.dtype(name)
        import ml_dtypes  # it takes as long to import as all the rest, and counting cycles has no need of it

        kind: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(kind)

    @functools.cached_property
    def bits(self) -> int:
        return _FORMATS[self][1]

    @functools.cached_property
    def size_bytes(self) -> float:
        return self.bits // 8 or self.bits / 8

    def bytes_for(self, elements: int) -> int:
        """Two of 4 bits share a byte."""
        return -(-elements * self.bits // 8)

    def elements_in(self, size_bytes: int) -> int:
        return size_bytes * 8 // self.bits

    @property
    def limits(self) -> Any:
        """As NumPy's `finfo` or `iinfo`."""
        import ml_dtypes

        describe: Any = ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo
        return describe(self.numpy)

    @functools.cached_property
    def is_float(self) -> bool:
        return "float" in _FORMATS[self][0]

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float of fewer than 32 bits."""
        return self.is_float and self is not DType.F32

    @property
    def is_quantised(self) -> bool:
        """Whether it is a number of 8 bits or fewer. Only a cast makes one, and arithmetic gives a wider type."""
        return self.bits <= 8 and self is not DType.BOOL

    @property
    def is_fp8(self) -> bool:
        """`F8E8M0` is not: it has no sign or fraction, and serves only as a scale."""
        return self in (DType.F8E4M3, DType.F8E5M2)

    @property
    def widened(self) -> DType:
        """The type that it counts as in promotion. Every quantised float is exactly a bf16."""
        return self if not self.is_quantised else DType.BF16 if self.is_float else DType.I32

    @functools.cached_property
    def computed(self) -> DType:
        """The type that a value of this format has once it is read."""
        return DType.F32 if self.is_float else self.widened


_FORMATS = {  # NumPy's name, and the bits that one takes in memory
    DType.F32: ("float32", 32),
    DType.BF16: ("bfloat16", 16),
    DType.F16: ("float16", 16),
    DType.F8E4M3: ("float8_e4m3fn", 8),
    DType.F8E5M2: ("float8_e5m2", 8),
    DType.F8E8M0: ("float8_e8m0fnu", 8),
    DType.F4E2M1: ("float4_e2m1fn", 4),
    DType.I32: ("int32", 32),
    DType.I8: ("int8", 8),
    DType.U8: ("uint8", 8),
    DType.I4: ("int4", 4),
    DType.U4: ("uint4", 4),
    DType.BOOL: ("bool", 8),
}
NARROW_FLOATS = tuple(dtype for dtype in DType if dtype.is_narrow)


@dataclass(frozen=True)
class Axis:
    """The type of an index: a name and a static size."""

    name: str
    size: int

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Tensor:
    """A named, immutable value, laid out row-major when it is stored."""

    name: str
    dtype: DType
    axes: tuple[Axis, ...]

    def __hash__(self) -> int:
        """Names hardly ever repeat, and tensors are keys everywhere."""
        return hash(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size_bytes(self) -> int:
        return self.dtype.bytes_for(math.prod(self.shape))


class Names:
    """Hands out distinct names that stay close to the wanted ones: `total`, `total_2`, `total_3`."""

    def __init__(self, taken: tuple[str, ...] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)
        self._wanted: dict[str, str] = {}

    def fresh(self, wanted: str, *otherwise: str) -> str:
        """The first of these that is free, or else the wanted one with a number."""
        name = next((each for each in (wanted, *otherwise) if each not in self._uses), wanted)
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name], self._wanted[name] = 1, wanted
        return name

    def wanted(self, name: str) -> str:
        """What was asked for when this name was handed out."""
        return self._wanted.get(name, name)
