"""Hands arrays between PyTorch and JAX, through DLPack."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import torch

from ...ir.types import DType
from ..evaluator import Array
from .devices import device_at_hand

_I32 = torch.iinfo(torch.int32)
_READERS: set[torch.cuda.Stream] = set()  # that have been handed results


@dataclass(frozen=True)
class _Exported:
    """A tensor on a GPU, as DLPack asks for one. PyTorch's own methods take the host several times as long."""

    tensor: torch.Tensor
    awaited: torch.cuda.Stream | None  # JAX is to wait for this stream; None if it has been made to already

    def __dlpack__(self, stream: int, **options: Any) -> Any:
        if self.awaited is not None:
            _stream_at(stream, self.tensor.device).wait_stream(self.awaited)
        return torch.utils.dlpack.to_dlpack(self.tensor)

    def __dlpack_device__(self) -> tuple[Any, int]:
        return torch.utils.dlpack.DLDeviceType.kDLCUDA, self.tensor.device.index


_stream_at = functools.cache(torch.cuda.ExternalStream)


def to_jax(given: Iterable[tuple[torch.Tensor, DType]]) -> list[Array]:
    """Each with the type that is wanted of it. On a GPU, one wait for the current stream serves them all."""
    tensors = [_narrowed(each, dtype) for each, dtype in given]
    if device_at_hand().platform != "gpu":
        return [jnp.from_dlpack(each.detach().cpu().contiguous()) for each in tensors]
    tensors = [(each if each.is_cuda else each.cuda()).contiguous() for each in tensors]
    streams = {device: _after_readers(device) for device in {each.device for each in tensors}}
    return [jax.dlpack.from_dlpack(_Exported(each, streams.pop(each.device, None))) for each in tensors]


def _narrowed(tensor: torch.Tensor, wanted: DType) -> torch.Tensor:
    """JAX has no 64-bit types by default. A position beyond i32 stays out of range."""
    if tensor.dtype is torch.int64 and not wanted.is_float:
        return tensor.clamp(_I32.min, _I32.max).int()
    return tensor.float() if tensor.dtype in (torch.int64, torch.float64) else tensor


def from_jax(results: Iterable[Array]) -> list[torch.Tensor]:
    """Nothing is copied. On a GPU it is PyTorch's current stream that waits for the arrays, and not the host."""
    tensors, streams = [], dict[Any, int | None]()
    for result in results:
        array = result if isinstance(result, jax.Array) else jnp.asarray(result)
        device, *others = array.sharding.device_set
        if others:
            array = jax.device_put(array, device := device_at_hand())
        if device not in streams:
            streams[device] = _reading_stream(device.local_hardware_id) if device.platform == "gpu" else None
        tensors.append(torch.from_dlpack(array.__dlpack__(stream=streams[device])))
    return tensors


def _reading_stream(gpu: int) -> int:
    """DLPack calls CUDA's default stream 1."""
    _READERS.add(stream := torch.cuda.current_stream(gpu))
    return int(stream.cuda_stream) or 1


def _after_readers(device: torch.device) -> torch.cuda.Stream:
    """JAX reuses a result's memory as soon as PyTorch drops the tensor, when kernels may still have to read it.

    A call waits for the current stream, as it takes its arguments from there. This has that wait for all the others.
    """
    current = torch.cuda.current_stream(device.index)
    for stream in _READERS - {current}:
        current.wait_stream(stream)
    return current
