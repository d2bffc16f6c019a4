"""Hands arrays between PyTorch and JAX, through DLPack."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback

from ...ir.types import DType
from ..evaluator import Array
from .devices import device_at_hand

# PyTorch has no arrays of single 4-bit elements, and gets their values in these types.
TORCH_HOLDS = {DType.I4.numpy: DType.I8.numpy, DType.U4.numpy: DType.U8.numpy, DType.F4E2M1.numpy: DType.BF16.numpy}

_ALIGNMENT_BYTES = 16
_I32 = torch.iinfo(torch.int32)
_READERS: set[tuple[int, int]] = set()  # the streams that have been handed results, by address and GPU


@dataclass(frozen=True)
class _Exported:
    """A tensor on a GPU, as DLPack asks for one. PyTorch's own methods take the host several times as long."""

    tensor: torch.Tensor
    awaited: torch.cuda.Stream | None = None  # JAX is to wait for this stream

    def __dlpack__(self, stream: int, **options: Any) -> Any:
        if self.awaited is not None:
            _wait(_stream_at(stream, self.tensor.get_device()), self.awaited)
        return torch.utils.dlpack.to_dlpack(self.tensor)

    def __dlpack_device__(self) -> tuple[Any, int]:
        return torch.utils.dlpack.DLDeviceType.kDLCUDA, self.tensor.get_device()


def to_jax(given: Iterable[tuple[torch.Tensor, DType]], stays_on_device: bool) -> list[Array]:
    """Each with the type that is wanted of it. On a GPU, JAX's work on them waits for the current stream.

    If they stay on their device, an array is valid only for one call, and for as long as the caller keeps its tensor.
    """
    if device_at_hand().platform != "gpu":
        return [jax.dlpack.from_dlpack(_narrowed(each, dtype).detach().cpu().contiguous()) for each, dtype in given]
    arrays, streams = [], dict[int, torch.cuda.Stream]()
    for original, dtype in given:
        tensor = _dense(_narrowed(original if original.is_cuda else original.cuda(), dtype))
        if (gpu := tensor.get_device()) not in streams:
            _wait(_compute_stream(gpu), streams.setdefault(gpu, _after_readers(gpu)))
        if stays_on_device and tensor is original and tensor.is_floating_point() and dtype.is_float and tensor.numel():
            arrays.append(_view_at(tensor.data_ptr(), tensor.shape, tensor.dtype, gpu))
        else:
            arrays.append(jax.dlpack.from_dlpack(_Exported(tensor, streams[gpu])))
    return arrays


@functools.cache
def _compute_stream(gpu: int) -> torch.cuda.Stream:
    """The one on which XLA runs programs. To have it wait through DLPack takes the host ten times as long."""
    device, addresses = next(each for each in jax.local_devices() if each.local_hardware_id == gpu), list[int]()
    ask = buffer_callback(lambda context, *_: addresses.append(context.stream), jax.ShapeDtypeStruct((), jnp.int32))
    jax.block_until_ready(jax.jit(ask)(jax.device_put(0, device)))
    return _stream_at(addresses[0], gpu)


@functools.lru_cache(maxsize=4096)
def _view_at(address: int, shape: torch.Size, dtype: torch.dtype, gpu: int) -> Array:
    """It does not own its memory. Weights stay where they are, and each step's activations come where the last's were.

    The current stream waits for a call's results, so PyTorch cannot reuse the memory while the call still reads it.
    """
    interface = {"shape": (shape.numel() * dtype.itemsize,), "typestr": "|u1", "data": (address, False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=torch.device("cuda", gpu))
    return jax.dlpack.from_dlpack(_Exported(raw.view(dtype).view(shape)))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """XLA's kernels take their operands to be aligned."""
    return (
        tensor.clone(memory_format=torch.contiguous_format)
        if tensor.data_ptr() % _ALIGNMENT_BYTES
        else tensor.contiguous()
    )


def _narrowed(tensor: torch.Tensor, wanted: DType) -> torch.Tensor:
    """JAX has no 64-bit types by default. A position beyond i32 stays out of range."""
    if tensor.dtype is torch.int64 and not wanted.is_float:
        return tensor.clamp(_I32.min, _I32.max).int()
    return tensor.float() if tensor.dtype in (torch.int64, torch.float64) else tensor


def from_jax(results: Iterable[Array]) -> list[torch.Tensor]:
    """Nothing is copied. On a GPU it is PyTorch's current stream that waits for the arrays, and not the host."""
    tensors, streams = [], dict[Any, int | None]()
    for result in results:
        array: Any = result if isinstance(result, jax.Array) else jnp.asarray(result)
        if array.dtype in TORCH_HOLDS:
            array = array.astype(TORCH_HOLDS[array.dtype])
        device, *others = array.sharding.device_set
        if others:
            array = jax.device_put(array, device := device_at_hand())
        if device not in streams:
            streams[device] = _reading_stream(device.local_hardware_id) if device.platform == "gpu" else None
        tensors.append(torch.from_dlpack(array.__dlpack__(stream=streams[device])))
    return tensors


def _reading_stream(gpu: int) -> int:
    """DLPack calls CUDA's default stream 1."""
    _READERS.add((address := torch._C._cuda_getCurrentRawStream(gpu), gpu))
    return int(address) or 1


def _after_readers(gpu: int) -> torch.cuda.Stream:
    """JAX reuses a result's memory as soon as PyTorch drops the tensor, when kernels may still have to read it.

    A call waits for the current stream, as it takes its arguments from there. This has that wait for all the others.
    """
    current = torch._C._cuda_getCurrentRawStream(gpu), gpu
    for other in _READERS - {current}:
        _wait(_stream_at(*current), _stream_at(*other))
    return _stream_at(*current)


def _wait(stream: torch.cuda.Stream, awaited: torch.cuda.Stream) -> None:
    event = _event_of(awaited)
    event.record(awaited)
    event.wait(stream)


@functools.cache
def _stream_at(address: int, gpu: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(address, gpu) if address else torch.cuda.default_stream(gpu)


@functools.cache
def _event_of(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """A wait is for the latest record at that time, so one event serves again and again."""
    return torch.cuda.Event()
