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
    I32 = "i32"
    BOOL = "bool"

    def __str__(self) -> str:
        return self.value

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in (DType.BF16, DType.F8E4M3, DType.F8E5M2):
            import ml_dtypes  # it takes as long to import as all the rest, and counting cycles has no need of it

            kind: type[np.generic] = getattr(ml_dtypes, _FORMATS[self][0])
            return np.dtype(kind)
        return np.dtype(_FORMATS[self][0])

    @functools.cached_property
    def size_bytes(self) -> int:
        return _FORMATS[self][1]

    @property
    def limits(self) -> Any:
        """NumPy's `finfo` or `iinfo`."""
        if not self.is_narrow:
            return np.finfo(self.numpy) if self.is_float else np.iinfo(self.numpy)
        import ml_dtypes

        describe: Any = ml_dtypes.finfo
        return describe(self.numpy)

    @property
    def is_float(self) -> bool:
        return self not in (DType.I32, DType.BOOL)

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float of 16 bits or of 8."""
        return self.is_float and self is not DType.F32

    @property
    def is_eight_bit(self) -> bool:
        return self in (DType.F8E4M3, DType.F8E5M2)

    @property
    def widened(self) -> DType:
        """The type that it counts as in promotion. Every 8-bit float is exactly a bf16."""
        return DType.BF16 if self.is_eight_bit else self

    @property
    def computed(self) -> DType:
        """The type that a value of this format has once it is read."""
        return DType.F32 if self.is_float else self


_FORMATS = {  # NumPy's name, and the bytes
    DType.F32: ("float32", 4),
    DType.BF16: ("bfloat16", 2),
    DType.F16: ("float16", 2),
    DType.F8E4M3: ("float8_e4m3fn", 1),
    DType.F8E5M2: ("float8_e5m2", 1),
    DType.I32: ("int32", 4),
    DType.BOOL: ("bool", 1),
}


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
        return math.prod(self.shape) * self.dtype.size_bytes


class Names:
    """Hands out distinct names that stay close to the wanted ones: `total`, `total_2`, `total_3`."""

    def __init__(self, taken: tuple[str, ...] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name
