"""Hands arrays between PyTorch and JAX, through DLPack."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...ir.types import DType
from ..evaluator import Array

_I32 = torch.iinfo(torch.int32)
_READERS: set[torch.cuda.Stream] = set()  # that have been handed results


@dataclass(frozen=True)
class _Ordered:
    """A tensor on a GPU whose stream JAX has been made to wait for already. DLPack's stream of -1 means no wait."""

    tensor: torch.Tensor
    device: tuple[Any, int]

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options | {"stream": -1})

    def __dlpack_device__(self) -> tuple[Any, int]:
        return self.device


def to_jax(given: Iterable[tuple[torch.Tensor, DType]]) -> list[Array]:
    """Each with the type that is wanted of it. On a GPU, one wait for the current stream serves them all."""
    is_gpu = jax.default_backend() == "gpu"
    tensors = [_narrowed(each.detach(), dtype).to("cuda" if is_gpu else "cpu").contiguous() for each, dtype in given]
    if not (is_gpu and tensors):
        return list(map(jnp.from_dlpack, tensors))
    _await_readers(tensors[0].device)
    device = tensors[0].__dlpack_device__()
    others = (_Ordered(each, device) if each.device == tensors[0].device else each for each in tensors[1:])
    return list(map(jnp.from_dlpack, (tensors[0], *others)))


def _narrowed(tensor: torch.Tensor, wanted: DType) -> torch.Tensor:
    """JAX has no 64-bit types by default. A position beyond i32 stays out of range."""
    if tensor.dtype is torch.int64 and not wanted.is_float:
        return tensor.clamp(_I32.min, _I32.max).int()
    return tensor.float() if tensor.dtype in (torch.int64, torch.float64) else tensor


def from_jax(results: Iterable[Array]) -> list[torch.Tensor]:
    """Nothing is copied. On a GPU it is PyTorch's current stream that waits for the arrays, and not the host."""
    arrays = (each if isinstance(each, jax.Array) else jnp.asarray(each) for each in results)
    tensors = [torch.from_dlpack(jax.device_put(a, jax.devices()[0]) if len(a.devices()) > 1 else a) for a in arrays]
    _READERS.update(map(torch.cuda.current_stream, {each.device for each in tensors if each.is_cuda}))
    return tensors


def _await_readers(device: torch.device) -> None:
    """JAX reuses a result's memory as soon as PyTorch drops the tensor, when kernels may still have to read it.

    A call waits for the current stream, as it takes its arguments from there. This has that wait for all the others.
    """
    current = torch.cuda.current_stream(device)
    for stream in _READERS - {current}:
        current.wait_stream(stream)
