"""Runs a region's steps forwards, and then sweeps them backwards. A `for` loop becomes two:

before:  for i:  h = f(h, w)
after:   for i:  saved[i] = h;  h = f(h, w)
         for j:  i = last - j;  h = saved[i];  d_h, d_w_part = the gradients of f(h, w);  d_w += d_w_part

Only what a loop carries is saved. The rest of a trip is computed again. A branch is such a loop, of one trip or none.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...ir.errors import Error
from ...ir.expr import Const, Read, apply, constant, indices_of
from ...ir.graph import Nest, Scatter
from ...ir.program import Carry, Loop, Step, View
from ...ir.types import DType, Tensor
from ..tape import Tape, whole
from .activity import activate
from .cotangents import ZERO, Cotangent, cotangent_type
from .inverses import index_arithmetic
from .pivots import Pivots
from .primitives import add_primitives
from .scatters import through_scatter
from .sweep import Sweep


def pull_back(sweep: Sweep, steps: Sequence[Step], given: Sequence[tuple[Tensor, Cotangent]]) -> list[Step]:
    """From the cotangents that are `given` for the region's results, leaves the sweep with those of what it reads.

    Returns the steps that run forwards.
    """
    tape, start = sweep.tape, len(sweep.tape.steps)
    saving: dict[Step, tuple[Loop, list[Tensor]]] = {}
    for step in steps:
        if isinstance(step, Nest):
            add_primitives(tape, step, sweep.active)
            continue
        activate([step], sweep.active)
        if isinstance(step, Loop):
            loop, stacks = _saving(tape, step)
            saving[loop], step = (step, stacks), loop
        tape.steps.append(step)

    forward = tape.steps[start:]
    pivots = Pivots(forward, [tensor for tensor, _ in given])
    sweep.in_range, sweep.arithmetic = pivots.exponentials, index_arithmetic(forward)
    for tensor, cotangent in given:
        sweep.add(tensor, cotangent)
    for step in (each for each in reversed(forward) if any(map(sweep.reaches, each.writes))):
        if isinstance(step, Loop):
            _through_loop(sweep, *saving[step])
        elif isinstance(step, View):
            total = sweep.stored_total(step.tensor, cotangent_type(step.tensor.dtype), step.span)
            tape.steps.append(View(view := tape.tensor(total.name, total.dtype, step.source.axes), total, step.span))
            sweep.add(step.source, Cotangent(whole(view)))
        elif isinstance(step, Nest) and step.scatter:
            through_scatter(sweep, step)
        elif isinstance(step, Nest) and step.writes[0] not in pivots.found:
            sweep.through_definition(step.definitions[0])
    return forward


def _saving(tape: Tape, loop: Loop) -> tuple[Loop, list[Tensor]]:
    """The loop with a stack for each carried value. Those that the backward loop does not read are dropped later."""
    if not loop.over:
        return loop, []
    trips, body, stacks = tape.axis(f"{loop.over.name}_trip", loop.over.size), tape.inner(), []
    for tensor in loop.writes:
        stack, start, following = (
            tape.tensor(f"{tensor.name}_saved", tensor.dtype, (trips, *tensor.axes)) for _ in range(3)
        )
        indices = indices_of(tensor.axes)
        tape.store(start, constant(0, tensor.dtype), loop.span)
        body.store(
            following,
            whole(stack),
            loop.span,
            Scatter("replace", indices, (whole(loop.control), *indices), whole(tensor)),
        )
        stacks.append(Carry(stack, start, following))
    saving = dataclasses.replace(loop, carried=(*loop.carried, *stacks), body=(*body.steps, *loop.body))
    return saving, [each.tensor for each in stacks]


def _through_loop(sweep: Sweep, loop: Loop, stacks: list[Tensor]) -> None:
    if not (loop.over or loop.is_branch):
        repair = "write a `for` over an axis of as many trips, or put stop_gradient around the loop's results"
        raise Error("a `while` loop has no gradient, since its number of trips is not known", loop.span, repair)
    tape, body, span = sweep.tape, sweep.tape.inner(), loop.span
    copies = {each: tape.tensor(each.name, each.dtype, each.axes) for each in (loop.control, *loop.writes)}
    control = tape.tensor(f"{loop.control.name}_back", loop.control.dtype, ())
    if loop.over:
        trip = whole(body.store(copies[loop.control], apply("sub", Const(loop.over.size - 1), whole(control)), span))
        for tensor, stack in zip(loop.writes, stacks, strict=True):
            body.store(copies[tensor], Read(stack, (trip, *indices_of(tensor.axes))), span)
    else:  # its one trip starts from values that are still at hand
        body.steps += [View(copies[each.tensor], each.initial, span) for each in loop.carried]
    steps = body.copied(loop.body, copies)

    # The backward loop carries the cotangent of each carried value, and a sum for each tensor from outside.
    carries = [each for each in loop.carried if each.tensor in sweep.active]
    read = [*(tensor for step in loop.body for tensor in step.reads), *(each.next for each in carries)]
    outside = [each for each in dict.fromkeys(read) if each in sweep.active and each not in copies]
    sources = [*(copies[each.tensor] for each in carries), *outside]
    carried = [tape.tensor(f"d_{each.name}", DType.F32, each.axes) for each in sources]
    starts = [sweep.stored_total(each.tensor, DType.F32, span) for each in carries]
    starts += [tape.store(tape.tensor(f"d_{each.name}_start", DType.F32, each.axes), ZERO, span) for each in outside]

    inner, cotangents = Sweep(body, sources), [Cotangent(whole(each)) for each in carried]
    ends = [*(copies.get(each.next, each.next) for each in carries), *outside]
    pull_back(inner, steps, list(zip(ends, cotangents, strict=True)))
    following = [inner.stored_total(each, DType.F32, span) for each in sources]
    conditions = (Carry(control, each.initial, control) for each in loop.carried if each.tensor == loop.control)
    carries_back = (*map(Carry, carried, starts, following), *conditions)
    tape.steps.append(Loop(control, loop.over, carries_back, tuple(body.steps), span, loop.is_branch))
    for tensor, cotangent in zip([*(each.initial for each in carries), *outside], cotangents, strict=True):
        sweep.add(tensor, cotangent)
