"""Whether some nests of a region can run back to back, and what must then come before and after them."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph import Nest
from ..program import Step, View, is_plain_nest
from ..types import Tensor


def around(steps: Sequence[Step], group: Sequence[Nest]) -> tuple[list[Step], list[Step]] | None:
    """The other steps, in two parts. None if one of the group waits for a step that waits for another of them.

    Nothing moves past a loop, a scatter or a collective.
    """
    first, last = steps.index(group[0]), steps.index(group[-1])
    before, after, made, later = list(steps[:first]), list[Step](), set[Tensor](), set[Tensor]()
    for step in steps[first : last + 1]:
        is_late = not later.isdisjoint(step.reads)
        if not (is_plain_nest(step) or isinstance(step, View)) or (step in group and is_late):
            return None
        if step in group:
            made.update(step.writes)
        elif is_late or not made.isdisjoint(step.reads):
            later.update(step.writes)
            after.append(step)
        else:
            before.append(step)
    return before, [*after, *steps[last + 1 :]]
