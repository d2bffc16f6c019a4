"""The meaning of a program: its graph, one definition at a time, in float64."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ...ir.expr import Apply, Read, positions_in
from ...ir.graph import Definition, Nest, Scatter
from ...ir.means import with_exact_means
from ...ir.program import Launch, Program, all_steps, is_plain_nest
from ...ir.types import Tensor
from ...ir.walk import postorder
from ..evaluator import Array
from ..memory import UNCHECKED_BYTES, require_memory
from .arrays import NumpyEvaluator
from .devices import Devices
from .regions import run_steps
from .scatter import scatter_into

_FLOAT64_BYTES = 8


def evaluate(program: Program, arrays: Sequence[Array], trips: Counter[str] | None = None) -> tuple[Array, ...]:
    """The program's results, each rounded to its declared type. Nothing in between is rounded but by a `cast`."""
    program = with_exact_means(program)
    devices = Devices(dataclasses.replace(program, donated=()), arrays)
    definitions = [definition for nest in program.nests for definition in nest.definitions]
    if definitions:
        _require_room(max(definitions, key=_working_bytes))
    last_readers = _last_readers(program)

    def launch(nest: Nest | Launch) -> None:
        assert isinstance(nest, Nest)
        for tensors in devices:
            for definition in nest.definitions:
                tensors[definition.tensor] = _compute(definition, tensors)
                for tensor in definition.reads:
                    if last_readers.get(tensor) is definition:
                        del tensors[tensor]
            if nest.scatter:
                tensors[nest.writes[0]] = _scattered(tensors[nest.writes[0]], nest.scatter, tensors)

    with np.errstate(all="ignore"):
        run_steps(program.body, devices, launch, Counter() if trips is None else trips)
        pairs = zip(devices.results(), program.outputs, strict=True)
        return tuple(np.array(array, output.dtype.numpy, order="C") for array, output in pairs)


def sample(definition: Definition) -> Array:
    """The default value of an input."""
    with np.errstate(all="ignore"):
        return np.array(_compute(definition, {}), definition.tensor.dtype.numpy, order="C")


def _compute(definition: Definition, tensors: Mapping[Tensor, Array]) -> Array:
    _require_room(definition)
    evaluator = NumpyEvaluator(tensors, np.float64)
    (tile,) = evaluator.evaluate([definition.body])
    return evaluator.spread(tile, evaluator.dims(definition.indices)).reshape(definition.tensor.shape)


def _scattered(base: Array, scatter: Scatter, tensors: Mapping[Tensor, Array]) -> Array:
    evaluator, result = NumpyEvaluator(tensors, np.float64), np.array(base, order="C")
    tiles = evaluator.evaluate([*scatter.positions, scatter.value])
    *positions, values = (evaluator.spread(tile, evaluator.dims(scatter.indices)) for tile in tiles)
    scatter_into(result, scatter.op, positions, values)
    return result


def _working_bytes(definition: Definition) -> int:
    """Room for the largest array that the definition makes, and for one operand or temporary beside it."""
    made = [node.free for node in postorder([definition.body]) if isinstance(node, Apply | Read)]
    return 2 * _FLOAT64_BYTES * max(positions_in(indices) for indices in (definition.indices, *made))


def _require_room(definition: Definition) -> None:
    if (needed := _working_bytes(definition)) > UNCHECKED_BYTES:
        require_memory(needed, f"'{definition.tensor.name}' in the float64 reference", definition.span)


def _last_readers(program: Program) -> dict[Tensor, Definition]:
    """For each tensor that no loop and no result needs, the definition after which it can go."""
    others = [step for step in all_steps(program.body) if not is_plain_nest(step)]
    kept = {*program.outputs, *program.ranks, *(tensor for step in others for tensor in step.reads)}
    definitions = [definition for step in program.body if isinstance(step, Nest) for definition in step.definitions]
    return {tensor: definition for definition in definitions for tensor in definition.reads if tensor not in kept}
