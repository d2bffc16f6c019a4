"""From whatever the user passes to an array of the declared type.

JAX and PyTorch are looked up, never imported: whoever holds one of their arrays has imported them already.
"""

from __future__ import annotations

import functools
import numbers
import sys
from typing import Any, TypeAlias

import numpy as np

from ...dsl import Parameter
from ...ir.errors import Error
from ...ir.types import DType

Array: TypeAlias = Any  # a NumPy array, a JAX array or a JAX tracer

VIEW_AS_BYTES = "pass its .view(torch.uint8) for a parameter of u8, and call unpack"
_PACKED = "pass one value for each element; for packed ones, declare u8 or i32 and call unpack"


def shape_of(value: object, parameter: Parameter) -> tuple[int, ...]:
    """Anything with a `shape` will do, so that a program can be lowered for arrays that do not exist."""
    shape = getattr(value, "shape", None)
    return tuple(as_array(value, parameter).shape if shape is None else shape)


def as_array(value: Any, parameter: Parameter) -> Array:
    """`value` as a NumPy or JAX array, of whatever type it has."""
    if type(value) is np.ndarray:
        return value
    if _is_jax(value):
        if not is_tracer(value) and value.is_deleted():
            message = f"the array for '{parameter.name}' is gone: it was donated to an earlier call, or deleted"
            raise Error(message, parameter.span, "pass the array that that call returned")
        return value
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        message = f"'{parameter.name}' was given a masked array, and its mask would be lost"
        raise Error(message, parameter.span, "pass its .filled(0), or pass the mask as a parameter of its own")
    try:
        array = _from_torch(value) if _is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as problem:
        reason = str(problem).partition("\n")[0]
        raise Error(f"cannot make an array for '{parameter.name}': {reason}", parameter.span) from None
    if array.dtype.kind in "OSU" and not array.shape and not isinstance(value, numbers.Real):
        raise Error(f"'{parameter.name}' takes an array or a number, not {type(value).__name__}", parameter.span)
    return array


def convert(array: Array, dtype: DType, parameter: Parameter, keep_jax: bool) -> Array:
    """`array` in the type `dtype`. With `keep_jax`, a JAX array stays on its device, and a tracer in its trace."""
    if not keep_jax:
        if is_tracer(array):
            message = f"'{parameter.name}' is traced by JAX, and this back end needs its values"
            raise Error(message, parameter.span, "call it outside jax.jit, or use backend='xla'")
        array = np.asarray(array)
    if array.dtype == dtype.numpy:
        return array
    _check_convertible(array, dtype, parameter)
    if is_tracer(array) and dtype.is_quantised and not dtype.is_float:  # its range is unknown, so it clamps as a cast
        array = array.astype(np.int32).clip(*_range_of(dtype))
    if not isinstance(array, np.ndarray):
        return array.astype(dtype.numpy)
    with np.errstate(over="ignore", invalid="ignore"):  # a float that is too large rounds to infinity, as IEEE has it
        return array.astype(dtype.numpy, order="C")


def _check_convertible(array: Array, dtype: DType, parameter: Parameter) -> None:
    if array.size == 0:  # NumPy takes [] for floats
        return
    if array.dtype == np.uint8 and dtype in (DType.F8E8M0, DType.F4E2M1):
        message = f"'{parameter.name}' is {dtype}, but was given bytes, which could be its bits or its values"
        repair = _PACKED if dtype.bits < 8 else f"pass floats, or view the bits as {dtype.numpy}"
        raise Error(message, parameter.span, repair)
    if _holds(array, numbers.Integral, np.int64):
        if dtype is not DType.BOOL and not is_tracer(array):
            _check_range(np.asarray(array), dtype, parameter)
    elif not _holds(array, numbers.Real, np.float64):
        raise Error(f"'{parameter.name}' takes real numbers, not an array of {array.dtype}", parameter.span)
    elif dtype.computed is DType.I32:
        raise Error(f"'{parameter.name}' is {dtype}, but was given floats", parameter.span, "convert them to integers")


def _holds(array: Array, kind: type, widest: type) -> bool:
    """Whether the elements are numbers of that kind. Python integers past 64 bits make an array of objects."""
    if array.dtype == object:
        return all(isinstance(element, kind) for element in array.flat)
    return isinstance(array.dtype, np.dtype) and np.can_cast(array.dtype, widest, "same_kind")


def _check_range(integers: np.ndarray[Any, Any], dtype: DType, parameter: Parameter) -> None:
    lowest, highest = _range_of(dtype)
    for extreme in (int(integers.min()), int(integers.max())):
        if not lowest <= extreme <= highest:
            shown = extreme if extreme.bit_length() <= 256 else "an integer"
            message = f"'{parameter.name}' was given {shown}, which does not fit in {dtype}"
            raise Error(message, parameter.span, _PACKED if dtype.bits < 8 else None)


@functools.cache
def _range_of(dtype: DType) -> tuple[int, int]:
    limits = dtype.limits
    return int(float(limits.min)), int(float(limits.max))  # before 0.7, ml_dtypes would convert through an int64


def default_device() -> object:
    """What `jax.default_device` has set, if anything."""
    return sys.modules["jax"].config.jax_default_device if "jax" in sys.modules else None


@functools.cache
def opaque_torch_types() -> frozenset[Any]:
    """PyTorch has names for these, but cannot convert them."""
    torch = sys.modules["torch"]
    return frozenset((torch.float4_e2m1fn_x2, torch.int4, torch.uint4))


def wants_gradient(value: Any) -> bool:
    return _is_torch(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def _from_torch(tensor: Any) -> Array:
    if tensor.element_size() == 1 and tensor.dtype in opaque_torch_types():
        raise TypeError(f"PyTorch cannot read a {tensor.dtype}; {VIEW_AS_BYTES}")
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.detach().float()  # PyTorch cannot hand bf16 or 8-bit floats to NumPy; widening is exact
    return tensor.numpy(force=True)


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_jax(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_tracer(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)
