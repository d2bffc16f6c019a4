"""Strings the kernels of a program together, with its loops, views and collectives, as one JAX computation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ir.decisions import Decision
from ...ir.graph import Nest
from ...ir.mesh import Collective
from ...ir.program import Loop, Program, Release, SpatialKernel, Step, View, all_steps
from ...ir.schedule import Kernel
from ...ir.types import Tensor
from ..evaluator import Array
from .common.varying import varied
from .plain import run_nest
from .spreading import axes_of, exchange


@dataclass(frozen=True)
class Emitted:
    emitter: str
    trace: Callable[[Mapping[Tensor, Array]], Mapping[Tensor, Array]]  # from the tensors in scope to those it stores
    remarks: tuple[Decision, ...] = ()
    blocks: int | None = None  # of a generated GPU kernel


@dataclass(frozen=True)
class Tracing:
    """The program as one device runs it."""

    program: Program
    launches: Mapping[str, Emitted]

    def run(self, *arrays: Array) -> tuple[tuple[Array, ...], dict[str, Array]]:
        """The results, and how many trips each `while` made."""
        tensors = dict(zip(self.program.inputs, arrays, strict=True))
        tensors |= {side.rank: lax.axis_index(axes_of(side)) for side in self.program.mesh}
        whiles = (step for step in all_steps(self.program.body) if isinstance(step, Loop) and not step.over)
        trips = {loop.control.name: jnp.int32(0) for loop in whiles}
        self._steps(self.program.body, tensors, trips)
        return tuple(tensors[output] for output in self.program.outputs), trips

    def _steps(self, body: Iterable[Step], tensors: dict[Tensor, Array], trips: dict[str, Array]) -> None:
        for step in body:
            if isinstance(step, Kernel | SpatialKernel):
                views = [each for each in all_steps([step]) if isinstance(each, View)]
                for view in views:  # some are of its operands, and the rest of its results
                    self._steps([view] if view.source in tensors else [], tensors, trips)
                with jax.named_scope(step.name):
                    stored = self.launches[step.name].trace(tensors)
                # The barrier stops XLA from fusing across the boundaries that we chose.
                tensors.update(zip(stored, lax.optimization_barrier(list(stored.values())), strict=True))
                self._steps(views, tensors, trips)
            elif isinstance(step, Nest):
                run_nest(step, tensors)
            elif isinstance(step, Collective):
                tensors[step.tensor] = exchange(step, tensors[step.source])
            elif isinstance(step, Loop):
                self._loop(step, tensors, trips)
            elif isinstance(step, View):
                tensors[step.tensor] = tensors[step.source].reshape(step.tensor.shape)
            elif isinstance(step, Release):
                for tensor in step.tensors:
                    del tensors[tensor]

    def _loop(self, loop: Loop, tensors: dict[Tensor, Array], trips: dict[str, Array]) -> None:
        def trip(counter: Mapping[Tensor, Array], carried: Any) -> Any:
            inside, counts = {**tensors, **counter, **dict(zip(loop.writes, carried[0], strict=True))}, dict(carried[1])
            self._steps(loop.body, inside, counts)
            if not loop.over:
                counts[loop.control.name] += 1
            return varied(([inside[carry.next] for carry in loop.carried], counts))

        carried = varied(([tensors[carry.initial] for carry in loop.carried], trips))
        if loop.over:
            bounds = jnp.int32(0), jnp.int32(loop.over.size)
            carried = lax.fori_loop(*bounds, lambda position, each: trip({loop.control: position}, each), carried)
        elif loop.is_branch:
            is_taken = carried[0][loop.writes.index(loop.control)]
            carried = lax.cond(is_taken, lambda each: trip({}, each), lambda each: each, carried)
        else:
            condition = loop.writes.index(loop.control)
            carried = lax.while_loop(lambda each: each[0][condition], lambda each: trip({}, each), carried)
        tensors.update(zip(loop.writes, carried[0], strict=True))
        trips.update(carried[1])
