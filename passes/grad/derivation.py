"""The two passes of a differentiated program, as steps that still share their values."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...ir.errors import Error
from ...ir.program import Program, Step, View
from ...ir.types import Axis, Names, Tensor
from ..simplify.dead_code import live_steps
from ..structure.linear_attention import with_chunks
from ..tape import Tape, whole
from .cotangents import Cotangent
from .late_division import with_late_divisions
from .late_scaling import with_late_scaling
from .products import with_cheaper_products
from .regions import pull_back
from .sweep import Sweep


@dataclass(frozen=True)
class Derivation:
    """The `forward` steps are the same whichever results have cotangents."""

    axes: tuple[Axis, ...]
    forward: list[Step]
    results: tuple[Tensor, ...]
    seeds: tuple[Tensor, ...]  # the cotangents that are given
    backward: list[Step]
    gradients: tuple[Tensor, ...]


def derive(program: Program, wrt: Sequence[Tensor], of: Collection[Tensor]) -> Derivation:
    """The gradients for the inputs `wrt`, given a cotangent for each of the results `of`."""
    if program.after != "parse":
        message = f"'{program.name}' has been through '{program.after}', and only a program as written has gradients"
        raise Error(message, program.span, "differentiate its source, or its IR after 'parse'")
    taken, seeds = [each.name for each in program.inputs], dict[Tensor, Tensor]()
    for number, result in enumerate(program.outputs):
        if result.dtype.is_float:
            taken.append(name := cotangent_name(number, taken))
            seeds |= {result: Tensor(name, result.dtype, result.axes)} if result in of else {}
    tape = Tape(Names(tuple(taken)), list(program.axes))
    gradients = [Tensor(tape.names.fresh(f"out{number}"), each.dtype, each.axes) for number, each in enumerate(wrt)]

    copies = {each: Tensor(tape.names.fresh("result"), each.dtype, each.axes) for each in program.outputs}
    sweep = Sweep(tape, wrt)
    given = [(copies[result], Cotangent(whole(seed))) for result, seed in seeds.items()]
    steps = _chunked(tape, tape.copied(program.body, copies), {copies[each] for each in program.outputs})
    forward = pull_back(sweep, with_late_divisions(tape, steps), given)
    for parameter, gradient in zip(wrt, gradients, strict=True):
        total = sweep.total(parameter, program.span).zeroed
        own = (each for step in tape.steps[len(forward) :] for each in step.writes if whole(each) is total)
        if (source := next(own, None)) and (source.dtype, source.axes) == (gradient.dtype, gradient.axes):
            tape.steps.append(View(gradient, source, program.span))
        else:
            tape.store(gradient, total, program.span)

    with_cheaper_products(backward := tape.inner(), forward, tape.steps[len(forward) :])
    forward = with_late_scaling(tape, forward)
    results = tuple(map(copies.__getitem__, program.outputs))
    named = replace(program, inputs=(*program.inputs, *seeds.values(), *gradients), body=tuple(forward))
    steps = _renamed(backward, gradients, named.unused_names())
    return Derivation(tuple(tape.axes), forward, results, (*seeds.values(),), steps, (*gradients,))


def _renamed(backward: Tape, gradients: list[Tensor], names: Names) -> list[Step]:
    """A cotangent is built up in steps that all want its name. The last that is needed gets it, and not the first."""
    tape = Tape(names, backward.axes)
    copies = {each: each for each in gradients}
    for step in reversed(live_steps(backward.steps, set(gradients))):
        for tensor in (each for each in step.writes if each not in copies):
            name = backward.names.wanted(tensor.name)
            copies[tensor] = Tensor(tape.names.fresh(name, f"{name}_part"), tensor.dtype, tensor.axes)
    return tape.copied(backward.steps, copies)


def _chunked(tape: Tape, steps: list[Step], results: set[Tensor]) -> list[Step]:
    """The gradient of linear attention is then that of its chunks, and holds no state for each position."""
    count, chunked = len(tape.axes), tape.inner()
    with_chunks(steps, chunked, target=None, tiles={})
    return steps if len(tape.axes) == count else live_steps(chunked.steps, results)


def cotangent_name(number: int, taken: Collection[str]) -> str:
    name = f"d_out{number}"
    while name in taken:
        name = f"d_{name}"
    return name
