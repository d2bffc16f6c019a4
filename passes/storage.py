"""Decides how long each off-chip temporary lives.

Until this pass a program is pure, and its steps are ordered only by what they read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ..ir.options import Options
from ..ir.program import Program, Release, Step, View, map_regions
from ..ir.target import Target
from ..ir.types import Tensor


def storage(program: Program, target: Target, options: Options) -> Program:
    return program.with_body(map_regions(program.body, program.outputs, _release_after_last_use))


def _release_after_last_use(steps: list[Step], results: set[Tensor]) -> Iterator[Step]:
    steps = [step for step in steps if not isinstance(step, Release)]
    owners: dict[Tensor, Tensor] = {}  # of the memory that each view looks at
    last_use: dict[Tensor, Step] = {}
    for step in steps:
        read = (owners.get(tensor, tensor) for tensor in step.reads)
        last_use.update({tensor: step for tensor in read if tensor in last_use})
        if isinstance(step, View):
            owners[step.tensor] = owners.get(step.source, step.source)
        else:
            last_use.update(dict.fromkeys(step.writes, step))
    for result in results:
        last_use.pop(owners.get(result, result), None)
    ending: defaultdict[Step, list[Tensor]] = defaultdict(list)
    for tensor, step in last_use.items():
        ending[step].append(tensor)
    for step in steps:
        yield step
        if step in ending:
            yield Release(tuple(ending[step]))
