"""Where the arrays lie in DRAM, and which of their bytes a copy touches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from ....ir.analysis.aliasing import Owners
from ....ir.chip import Chip
from ....ir.errors import Error
from ....ir.expr import Index, Read, free_in
from ....ir.program import Loop, Program, Release, SpatialKernel, Step
from ....ir.types import Tensor
from ...evaluator import Array
from ...reference.tiles import Point
from ..dram.bursts import Block

_ALIGNMENT_BYTES = 2**13


def lay_out(program: Program, chip: Chip) -> Mapping[Tensor, int]:
    """Each array's first byte. It goes in the lowest gap that holds it, and `release` makes gaps."""
    bases: dict[Tensor, int] = {}
    live: dict[Tensor, tuple[int, int]] = {}
    owners, resident = Owners(program.body), program.resident

    def add(tensors: Iterable[Tensor]) -> None:
        for tensor in (each for each in tensors if each not in resident):
            if owners[tensor] != tensor:
                bases[tensor] = bases[owners[tensor]]
                continue
            size, start = math.ceil(tensor.size_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES, 0
            for taken_start, taken_stop in sorted(live.values()):
                if taken_start - start >= size:
                    break
                start = max(start, taken_stop)
            if start + tensor.size_bytes > chip.dram.capacity_bytes:
                message = (
                    f"'{tensor.name}' would end at byte {start + tensor.size_bytes:,} of the DRAM of '{chip.name}'"
                )
                repair = "use smaller sizes, or set dram.capacity_bytes"
                raise Error(f"{message}, which holds {chip.dram.capacity_bytes:,}", program.span, repair)
            bases[tensor], live[tensor] = start, (start, start + size)

    def region(body: Iterable[Step]) -> None:
        for step in body:
            if isinstance(step, SpatialKernel):
                region(step.body)
                continue
            add(step.writes)
            if isinstance(step, Release):
                for tensor in step.tensors:
                    live.pop(tensor, None)
            elif isinstance(step, Loop):
                outside = dict(live)
                add([step.control] if step.over else [])
                region(step.body)
                for tensor in live.keys() - outside.keys():
                    del live[tensor]

    add((*program.inputs, *program.ranks))
    region(program.body)
    return bases


def touched(place: Read, base: int, here: Point, burst_bytes: int) -> Block | Array:
    """A strided block where the index map is a slice, and otherwise addresses: at least one in each burst, in order."""
    tensor = place.tensor
    element_bytes = tensor.dtype.size_bytes
    strides, dims = _strides(tensor.shape, element_bytes), here.dims(place.free)
    if 0 in tensor.shape:
        return np.zeros(0, np.int64)
    if all(isinstance(arg, Index) or not here.dims(arg.free) for arg in place.args):
        start: float = base
        steps = dict.fromkeys(dims, 0.0)
        for arg, stride, size in zip(place.args, strides, tensor.shape, strict=True):
            first = here.window(arg).start if isinstance(arg, Index) else int(here.evaluate([arg])[0].array)
            start += stride * min(max(first, 0), size - 1)
            if isinstance(arg, Index) and arg in steps:
                steps[arg] += stride
        return Block(start, tuple(map(here.count, dims)), tuple(steps.values()), element_bytes)
    # A whole row that is gathered needs only an address for each of its bursts.
    *others, last = place.args
    is_row = dims[-1] is last and last not in free_in(others) and dims[-1].axis.size <= tensor.shape[-1]
    positions, row = (others, dims[-1]) if is_row else (place.args, None)
    dims, addresses = tuple(each for each in dims if each is not row), np.int64(base)
    for tile, stride, size in zip(here.evaluate(positions), strides, tensor.shape, strict=False):
        position = np.clip(here.spread(tile, dims)[here.inside(dims)], 0, size - 1)
        addresses = addresses + stride * position.astype(np.int64)
    if row:
        first, length = here.window(row).start * element_bytes, (here.count(row) - 1) * element_bytes
        addresses = np.add.outer(addresses, first + np.append(np.arange(0, length, burst_bytes), length))
    return np.ravel(addresses).astype(np.int64, copy=False)


@functools.lru_cache
def _strides(shape: tuple[int, ...], element_bytes: float) -> list[float]:
    return [element_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
