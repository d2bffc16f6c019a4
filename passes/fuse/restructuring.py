"""Applies the rewrites of `structure/` that turn a pattern into several, before any are gathered."""

from __future__ import annotations

import dataclasses

from ...ir.decisions import Decision
from ...ir.options import Options
from ...ir.program import Program, Step, map_regions
from ...ir.target import Target
from ...ir.types import Tensor
from ..simplify import simplify
from ..simplify.dead_code import live_steps
from ..structure.block_scales import with_scales_outside
from ..structure.experts import with_experts
from ..structure.linear_attention import with_chunks
from ..structure.long_scans import with_parallel_scans
from ..structure.small_integers import with_integers_as_floats
from ..tape import Tape


def restructured(program: Program, target: Target, options: Options) -> Program:
    outer, decisions = Tape(program.unused_names(), list(program.axes)), list[Decision]()

    def region(steps: list[Step], results: set[Tensor]) -> list[Step]:
        for rewrite in (with_chunks, with_experts, with_scales_outside, with_integers_as_floats, with_parallel_scans):
            decisions.extend(rewrite(steps, tape := outer.inner(), target, options.tile))
            steps = steps if tape.steps == steps else live_steps(tape.steps, set(results))
        return steps

    changed = program.with_body(map_regions(program.body, program.outputs, region), decisions)
    if changed.body == program.body:
        return program.with_body(program.body, () if program.is_gradient else decisions)
    return simplify(dataclasses.replace(changed, axes=tuple(outer.axes)), target, options)
