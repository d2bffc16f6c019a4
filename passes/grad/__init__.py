"""Reverse-mode differentiation: from a program to the program of its gradients.

before:  inputs x:           e = exp(x);  out0 = sum(e)
after:   inputs x, d_out0:   e = exp(x);  out0 = d_out0 * e

It runs on the graph as written, and gives a graph like any other: one nest for each pattern, of the forward pass and of
the backward pass alike. What is stored between the two and what is computed again is then for `fuse` to say.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir.errors import Error
from ...ir.program import Program
from ...ir.types import Names, Tensor
from ..simplify.dead_code import live_steps
from .cotangents import Cotangent
from .regions import pull_back
from .sweep import Sweep
from .tape import Tape, whole


def differentiate(program: Program, wrt: Sequence[Tensor], of: Collection[Tensor]) -> Program:
    """The gradients for the inputs `wrt`, given a cotangent for each of the results `of`."""
    if program.after != "parse":
        message = f"'{program.name}' has been through '{program.after}', and only a program as written has gradients"
        raise Error(message, program.span, "differentiate its source, or its IR after 'parse'")
    taken = [each.name for each in program.inputs]
    seeds = {}
    for number, result in enumerate(program.outputs):
        if result in of:
            taken.append(name := cotangent_name(number, taken))
            seeds[result] = Tensor(name, result.dtype, result.axes)
    tape = Tape(Names(tuple(taken)), list(program.axes))
    outputs = [Tensor(tape.names.fresh(f"out{number}"), each.dtype, each.axes) for number, each in enumerate(wrt)]

    copies = {each: Tensor(tape.names.fresh("result"), each.dtype, each.axes) for each in program.outputs}
    sweep = Sweep(tape, wrt)
    given = [(copies[result], Cotangent(whole(seed))) for result, seed in seeds.items()]
    pull_back(sweep, tape.copied(program.body, copies), given)
    for parameter, output in zip(wrt, outputs, strict=True):
        tape.store(output, sweep.total(parameter, program.span).zeroed, program.span)

    inputs, body = (*program.inputs, *seeds.values()), live_steps(tape.steps, set(outputs))
    name, samples = f"{program.name}_grad", program.samples
    return Program(name, tuple(tape.axes), inputs, tuple(outputs), tuple(body), samples, span=program.span)


def cotangent_name(number: int, taken: Collection[str]) -> str:
    name = f"d_out{number}"
    while name in taken:
        name = f"d_{name}"
    return name
