"""Runs one device's program on a mesh, through `jax.shard_map` and JAX's collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ...ir.errors import Error
from ...ir.mesh import Collective, Exchange, Piece, Side, devices_in, whole_of
from ...ir.program import Program
from ...ir.types import Tensor
from ..evaluator import Array
from .devices import device_at_hand
from .meshes import callers_mesh

Traced = Callable[..., tuple[tuple[Array, ...], Any]]  # from the inputs to the results, and what all devices agree on

_CALLERS_NAMES = ContextVar[Mapping[str, tuple[str, ...]]]("names", default=MappingProxyType({}))


class Spread:
    """Without enough devices, the program can still be traced and shown."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._count = devices_in(program.mesh)
        sizes, names = tuple(side.devices for side in program.mesh), tuple(side.name for side in program.mesh)
        devices, types = jax.devices(device_at_hand().platform)[: self._count], (AxisType.Auto,) * len(names)
        self._mesh: Any = AbstractMesh(sizes, names, axis_types=types)
        if len(devices) == self._count:
            self._mesh = Mesh(np.array(devices).reshape(sizes), names, axis_types=types)

    def require_devices(self) -> None:
        if isinstance(self._mesh, AbstractMesh):
            found = jax.device_count(platform := device_at_hand().platform)
            hint = f" (JAX_NUM_CPU_DEVICES={self._count} would give it that many)" if platform == "cpu" else ""
            message = f"this program is sharded over {self._count} devices, but JAX has {found}{hint}"
            raise Error(message, self._program.span, "shard it over fewer")

    def on_wholes(self, on_pieces: Traced) -> Traced:
        inputs, outputs = self._program.inputs, self._program.outputs

        def traced(*arrays: Array) -> tuple[tuple[Array, ...], Any]:
            padded = [_resized(each, _padded(tensor)) for each, tensor in zip(arrays, inputs, strict=True)]
            names = self._names_in(theirs := callers_mesh(arrays))
            token = _CALLERS_NAMES.set(names or {})
            try:
                specs = {
                    "in_specs": tuple(map(_spec, inputs)),
                    "out_specs": (tuple(map(_spec, outputs)), PartitionSpec()),
                }
                mapped = jax.shard_map(on_pieces, mesh=theirs if names else self._mesh, check_vma=False, **specs)  # type: ignore[call-overload]
                results, agreed = mapped(*padded)
            finally:
                _CALLERS_NAMES.reset(token)
            return tuple(
                _resized(each, whole_of(tensor).shape) for each, tensor in zip(results, outputs, strict=True)
            ), agreed

        return traced

    def placed(self, arrays: Sequence[Array]) -> list[Array]:
        """Each device gets only its piece. An axis that they do not divide goes to all, and is cut there."""
        self.require_devices()
        theirs, is_set = callers_mesh(arrays), not jax.sharding.get_abstract_mesh().empty
        if theirs != self._mesh.abstract_mesh or is_set:
            if self._names_in(theirs):
                return list(arrays)
            if is_set or (theirs and any(isinstance(each, jax.core.Tracer) for each in arrays)):
                ours = " by ".join(str(side.devices) for side in self._program.mesh)
                is_open = theirs and not theirs.manual_axes
                place = f"on a mesh of {' by '.join(map(str, theirs.axis_sizes))}" if is_open else "inside a shard_map"
                message = f"this program is sharded over {ours} devices, but is called {place}"
                raise Error(message, self._program.span, "shard it as that mesh is, or not at all")
        shardings = (NamedSharding(self._mesh, _spec(tensor, if_ragged=False)) for tensor in self._program.inputs)
        return [_put(array, sharding) for array, sharding in zip(arrays, shardings, strict=True)]

    def _names_in(self, mesh: Any) -> dict[str, tuple[str, ...]] | None:
        """Each side takes the next axes of the caller's mesh, if their sizes allow that."""
        if mesh is None or mesh.manual_axes or mesh.size != self._count:
            return None
        left, names = list(mesh.axis_names), dict[str, tuple[str, ...]]()
        for side in self._program.mesh:
            taken: list[str] = []
            while math.prod(mesh.shape[each] for each in taken) < side.devices:
                taken.append(left.pop(0))
            if math.prod(mesh.shape[each] for each in taken) != side.devices:
                return None
            names[side.name] = tuple(taken)
        return names

    def readable(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """Results that this process can read, though other processes hold some of their pieces."""
        everywhere = jax.jit(lambda array: array, out_shardings=NamedSharding(self._mesh, PartitionSpec()))
        return tuple(array if array.is_fully_addressable else everywhere(array) for array in arrays)


def axes_of(side: Side) -> str | tuple[str, ...]:
    """In JAX's mesh."""
    return _CALLERS_NAMES.get().get(side.name, side.name)


def exchange(collective: Collective, source: Array) -> Array:
    side, gathered, scattered = collective.side, collective.gathered, collective.scattered
    if scattered is not None:
        length = collective.tensor.shape[scattered] * side.devices
        source = _resized(source, (*source.shape[:scattered], length, *source.shape[scattered + 1 :]))
    match collective.kind:
        case Exchange.ALL_REDUCE:
            received = lax.psum(source, axes_of(side))
        case Exchange.REDUCE_SCATTER:
            received = lax.psum_scatter(source, axes_of(side), scatter_dimension=scattered, tiled=True)
        case Exchange.ALL_GATHER:
            received = lax.all_gather(source, axes_of(side), axis=gathered, tiled=True)
        case Exchange.ALL_TO_ALL:
            received = lax.all_to_all(source, axes_of(side), scattered, gathered, tiled=True)
    return _resized(received, collective.tensor.shape)


def _put(array: Array, sharding: NamedSharding) -> Array:
    if isinstance(array, jax.core.Tracer):
        return array
    if sharding.is_fully_addressable or (isinstance(array, jax.Array) and not array.is_fully_addressable):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def _spec(tensor: Tensor, if_ragged: bool = True) -> PartitionSpec:
    sides = (
        axes_of(axis.side) if isinstance(axis, Piece) and (if_ragged or not axis.is_ragged) else None
        for axis in tensor.axes
    )
    return PartitionSpec(*sides)


def _padded(tensor: Tensor) -> tuple[int, ...]:
    return tuple(axis.size * (axis.side.devices if isinstance(axis, Piece) else 1) for axis in tensor.axes)


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    """Padded with zeros, or cut short, at the end of each axis."""
    if array.shape == shape:
        return array
    changes = [(0, wanted - size, 0) for wanted, size in zip(shape, array.shape, strict=True)]
    return lax.pad(array, jnp.zeros((), array.dtype), changes)
