"""Decides how long each off-chip temporary lives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...ir.analysis.aliasing import Owners
from ...ir.options import Options
from ...ir.program import Program, Release, Step, map_regions
from ...ir.target import Target
from ...ir.types import Tensor


def storage(program: Program, target: Target, options: Options) -> Program:
    owners = Owners(program.body)

    def release_after_last_use(steps: list[Step], results: set[Tensor]) -> Iterator[Step]:
        steps = [step for step in steps if not isinstance(step, Release)]
        last_use: dict[Tensor, Step] = {}
        for step in steps:
            last_use.update({owners[tensor]: step for tensor in step.reads if owners[tensor] in last_use})
            last_use.update({tensor: step for tensor in step.writes if owners[tensor] == tensor})
        for result in results:
            last_use.pop(owners[result], None)
        ending: defaultdict[Step, list[Tensor]] = defaultdict(list)
        for tensor, step in last_use.items():
            ending[step].append(tensor)
        for step in steps:
            yield step
            if step in ending:
                yield Release(tuple(ending[step]))

    return program.with_body(map_regions(program.body, program.outputs, release_after_last_use))
