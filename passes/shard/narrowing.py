"""Fetches only its own piece of a merge's states, for a device that wants only that piece of the result.

before:  parts = all_gather(part);   out[s] = merge(parts[device, s]);   mine[s_own] = out[start + s_own]
after:   parts = all_to_all(part);   mine[s_own] = merge(parts[device, s_own])

An all-reduce becomes a reduce-scatter likewise. What nothing reads any more is dropped afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from ...ir.expr import Expr, Index, Read
from ...ir.graph import Nest
from ...ir.mesh import Collective, Piece
from ...ir.program import Step
from ...ir.types import Names
from ...ir.walk import Substitution, reads_in, replace
from .pieces import Pieces, position_in_whole


def narrowed(steps: Sequence[Step], pieces: Pieces, names: Names) -> Iterator[Step]:
    """`steps` are the collectives of one round, and the merge that follows them. Each nest has one definition."""
    collectives = {step.tensor: step for step in steps if isinstance(step, Collective)}
    definitions = {step.writes[0]: step.definitions[0] for step in steps if isinstance(step, Nest)}
    for step in steps:
        if not isinstance(step, Nest) or (index := _sliced_by(step)) is None:
            yield step
            continue
        assert isinstance(index.axis, Piece)
        axis, side, offset = index.axis.whole, index.axis.side, position_in_whole(index)
        along = {tensor: (each.indices, each.body) for tensor, each in definitions.items() if axis in tensor.axes}
        body = Substitution(along)(step.definitions[0].body, {})
        own: dict[Expr, Expr] = {}
        for read in reads_in([body]):
            wide = collectives.get(read.tensor)
            if wide and wide.side == side and offset in read.args and read.tensor.axes[read.args.index(offset)] == axis:
                place = read.args.index(offset)
                tensor = dataclasses.replace(
                    pieces.recut(wide.tensor, side, place), name=names.fresh(f"{wide.tensor.name}_own")
                )
                reason = f"{wide.reason}, for its own piece of '{axis.name}'"
                yield dataclasses.replace(wide, tensor=tensor, reason=reason)
                own[read] = Read(tensor, (*read.args[:place], index, *read.args[place + 1 :]))
        yield step.with_expressions({step.definitions[0].body: replace([body], own)[body]}) if own else step


def _sliced_by(nest: Nest) -> Index | None:
    """The index, if the nest only takes this device's piece of a tensor along it."""
    (definition,) = nest.definitions
    if not isinstance(definition.body, Read):
        return None
    pieces = (index for index in definition.indices if isinstance(index.axis, Piece))
    return next((index for index in pieces if position_in_whole(index) in definition.body.args), None)
