"""A call on arrays that the caller has sharded, or under the caller's mesh."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec

from ...ir.mesh import whole_of
from ...ir.program import Program
from ..evaluator import Array

Results = Callable[..., tuple[Array, ...]]


def callers_mesh(arrays: Sequence[Array]) -> Any:
    """None on one device, and within a `shard_map` over the whole mesh."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(each).sharding.mesh for each in arrays))
    mesh = next((each for each in meshes if not each.empty), None)
    return mesh if mesh and _open_axes(mesh) else None


def under_callers_mesh(function: Results, program: Program, has_opaque_kernels: bool) -> Results:
    """XLA partitions what it can. A generated kernel is opaque to it, so each device then runs the whole program."""

    def call(*arrays: Array) -> tuple[Array, ...]:
        if not (mesh := callers_mesh(arrays)):
            return function(*arrays)
        specs = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}

        def whole(*arrays: Array) -> tuple[Array, ...]:
            if not has_opaque_kernels or program.mesh:
                return function(*arrays)
            return jax.shard_map(function, axis_names=_open_axes(mesh), **specs)(*arrays)  # type: ignore[call-overload, no-any-return]

        with jax.sharding.use_abstract_mesh(mesh):
            run: Results = whole
            if mesh.explicit_axes:
                run = jax.sharding.auto_axes(whole, axes=mesh.explicit_axes, out_sharding=_followed(program, arrays))
            return run(*arrays)

    return call


def _open_axes(mesh: Any) -> set[str]:
    return {name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind is not AxisType.Manual}


def _followed(program: Program, arrays: Sequence[Array]) -> tuple[PartitionSpec, ...]:
    """A result is sharded along an axis as the first argument is that has it sharded."""
    cuts = [
        (axis, (cut,) if isinstance(cut, str) else cut)
        for tensor, array in zip(program.arguments, arrays, strict=True)
        for axis, cut in zip(tensor.axes, jax.typeof(array).sharding.spec, strict=False)
        if cut
    ]
    specs = []
    for result in map(whole_of, program.outputs):
        chosen: dict[Any, tuple[str, ...]] = {}
        for axis, cut in cuts:
            if axis in result.axes and all({*cut}.isdisjoint(each) for each in chosen.values()):
                chosen.setdefault(axis, cut)
        specs.append(PartitionSpec(*map(chosen.get, result.axes)))
    return tuple(specs)
