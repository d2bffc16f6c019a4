"""A user's passes that take the place of ours."""

from __future__ import annotations

import dataclasses

from ..ir.decisions import Decision
from ..ir.errors import Error
from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target
from .custom import Pass, name_of, replaced_by, run_custom
from .grad import Differentiated
from .simplify.dead_code import live_steps


def stand_ins(ours: str, options: Options) -> list[Pass]:
    return [each for each in options.passes if callable(each) and replaced_by(each) == ours]


def run_stand_ins(ours: str, program: Program, target: Target, options: Options) -> Program:
    """In the order given. Those for `tile` may each take some nests, and leave the rest."""
    for each in stand_ins(ours, options):
        changed = run_custom(name_of(each), each, program, target, options)
        remark = Decision(f"your pass '{name_of(each)}' ran", f"it takes the place of our '{ours}'")
        program = changed.with_body(changed.body, [remark])
    left = program.nests if ours == "tile" else []
    remarks = (Decision(f"our 'tile' took the nest '{each.name}'", "no pass of yours did", each.span) for each in left)
    return program.with_body(program.body, remarks)


def users_gradient(ours: Differentiated, target: Target, options: Options) -> Program:
    """The pass gets the forward program with cotangents as its last inputs, and gives a gradient for every float."""
    forward = ours.source
    results = tuple(each for each in forward.outputs if each.dtype.is_float)
    given = dataclasses.replace(forward, name=ours.name, inputs=ours.inputs, outputs=results, is_gradient=True)
    if len(stand_ins("grad", options)) > 1:
        raise Error("only one pass can take the place of 'grad'")
    theirs = run_stand_ins("grad", given, target, options)
    floats = [each for each in forward.inputs if each.dtype.is_float]
    if [(each.dtype, each.axes) for each in theirs.outputs] != [(each.dtype, each.axes) for each in floats]:
        message = f"the results must be the gradients of {', '.join(each.name for each in floats)}"
        raise Error(message, forward.span, "give them in that order, each with its input's type and axes")
    outputs = tuple(theirs.outputs[floats.index(each)] for each in ours.wrt)
    body = tuple(live_steps(theirs.body, set(outputs)))
    return dataclasses.replace(theirs, outputs=outputs, body=body, donated=ours.donated)
