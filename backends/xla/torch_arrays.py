"""Hands arrays between PyTorch and JAX, through DLPack."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...ir.types import DType
from ..evaluator import Array

_I32 = torch.iinfo(torch.int32)
_READERS: set[torch.cuda.Stream] = set()  # that have been handed results


def to_jax(tensor: torch.Tensor, wanted: DType) -> Array:
    """JAX has no 64-bit types by default. A position beyond i32 stays out of range."""
    tensor = tensor.detach()
    if tensor.dtype is torch.int64 and not wanted.is_float:
        tensor = tensor.clamp(_I32.min, _I32.max).int()
    elif tensor.dtype in (torch.int64, torch.float64):
        tensor = tensor.float()
    return jnp.from_dlpack(tensor.to("cuda" if jax.default_backend() == "gpu" else "cpu").contiguous())


def from_jax(array: Array) -> Any:
    """Nothing is copied. On a GPU it is PyTorch's current stream that waits for the array, and not the host."""
    array = array if isinstance(array, jax.Array) else jnp.asarray(array)
    tensor = torch.from_dlpack(jax.device_put(array, jax.devices()[0]) if len(array.devices()) > 1 else array)
    if tensor.is_cuda:
        _READERS.add(torch.cuda.current_stream(tensor.device))
    return tensor


def await_readers() -> None:
    """JAX reuses a result's memory as soon as PyTorch drops the tensor, when kernels may still have to read it.

    A call waits for the current stream, as it takes its arguments from there. This has that wait for all the others.
    """
    for stream in tuple(_READERS):
        if (current := torch.cuda.current_stream(stream.device)) != stream:
            current.wait_stream(stream)
