"""Hands arrays between PyTorch and JAX, through DLPack."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...ir.types import DType
from ..evaluator import Array

_I32 = torch.iinfo(torch.int32)


def to_jax(tensor: torch.Tensor, wanted: DType) -> Array:
    """JAX has no 64-bit types by default. A position beyond i32 stays out of range."""
    tensor = tensor.detach()
    if tensor.dtype is torch.int64 and not wanted.is_float:
        tensor = tensor.clamp(_I32.min, _I32.max).int()
    elif tensor.dtype in (torch.int64, torch.float64):
        tensor = tensor.float()
    return jnp.from_dlpack(tensor.to("cuda" if jax.default_backend() == "gpu" else "cpu").contiguous())


def from_jax(array: Array) -> Any:
    """A GPU's tensor is copied, since JAX would reuse its memory without waiting for PyTorch's stream."""
    array = jnp.asarray(array)
    tensor = torch.from_dlpack(jax.device_put(array, jax.devices()[0]) if len(array.devices()) > 1 else array)
    if not tensor.is_cuda:
        return tensor
    copy = tensor.clone()
    torch.cuda.current_stream(tensor.device).synchronize()
    return copy
