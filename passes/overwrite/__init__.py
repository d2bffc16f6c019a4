"""Lets a scatter update its base in place, where nothing reads the old value again.

before:  nest cache:   cache[t, d] = old[t, d];              scatter replace cache[at, d] = new[d]
after:   nest cache:   overwrite cache[t, d] = old[t, d];    scatter replace cache[at, d] = new[d]

The base must be a temporary or a donated input. If a loop carries it and only its first value is not ours to
destroy, that is copied once, before the loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from ...ir.analysis.aliasing import unsafe_overwrites
from ...ir.decisions import Decision
from ...ir.expr import Read, indices_of
from ...ir.graph import Definition, Nest
from ...ir.options import Options
from ...ir.program import Loop, Program, Step, View, all_steps, map_regions, map_steps
from ...ir.target import Target
from ...ir.types import Names, Tensor


def overwrite(program: Program, target: Target, options: Options) -> Program:
    # Mark every scatter. Of those that are unsafe, a copy before their loop mends some; the rest lose their marks.
    hopeful = _in_place_but_for(program, ())
    unsafe = unsafe_overwrites(hopeful)
    entries = {step: entry for step in unsafe if (entry := _entry(step.overwrites, program))}
    still_unsafe = unsafe_overwrites(_with_copies(hopeful, set(entries.values()))) if entries else unsafe
    mended = {step: entry for step, entry in entries.items() if step not in still_unsafe}
    program = _with_copies(hopeful, set(mended.values()))
    refused = unsafe_overwrites(program)
    copies = [(f"the loop starts with a copy for '{each.name}'", each, unsafe[each]) for each in mended]
    copies += [(f"'{each.name}' starts as a copy", each, why) for each, why in refused.items()]
    remarks = (Decision(choice, why.reason, nest.span, kernel=nest.name) for choice, nest, why in copies)
    return program.with_body(_in_place_but_for(program, refused).body, remarks)


def _in_place_but_for(program: Program, refused: Collection[Step]) -> Program:
    def marked(step: Step) -> Step:
        if not (isinstance(step, Nest) and step.scatter):
            return step
        scatter = dataclasses.replace(step.scatter, overwrites=None if step in refused else step.base)
        return dataclasses.replace(step, scatter=scatter)

    return program.with_body(map_steps(program.body, marked))


def _entry(tensor: Tensor | None, program: Program) -> Tensor | None:
    """The carried tensor, in the outermost loop, by which a value comes in."""
    entry = None
    for step in reversed(list(all_steps(program.body))):
        if isinstance(step, View) and step.tensor == tensor:
            tensor = step.source
        elif isinstance(step, Loop) and tensor in step.writes:
            entry = entry if step.is_branch else tensor  # a copy before a branch would be made even if it is not taken
            tensor = next(carry.initial for carry in step.carried if carry.tensor == tensor)
    return entry


def _with_copies(program: Program, carried: Collection[Tensor]) -> Program:
    names, nest_names = program.unused_names(), Names(tuple(nest.name for nest in program.nests))

    def region(steps: list[Step], _: set[Tensor]) -> Iterator[Step]:
        for step in steps:
            if not isinstance(step, Loop):
                yield step
                continue
            carries = []
            for carry in step.carried:
                if carry.tensor in carried:
                    copy = dataclasses.replace(carry.initial, name=names.fresh(f"{carry.initial.name}_copy"))
                    indices = indices_of(copy.axes)
                    definition = Definition(copy, indices, Read(carry.initial, indices), step.span)
                    yield Nest(nest_names.fresh(copy.name), (definition,))
                    carry = dataclasses.replace(carry, initial=copy)
                carries.append(carry)
            yield dataclasses.replace(step, carried=tuple(carries))

    return program.with_body(map_regions(program.body, program.outputs, region))
