"""Applies scalar identities, drops what nothing uses, and takes merged axes apart. It never joins two patterns."""

from __future__ import annotations

from ...ir.graph import Nest
from ...ir.means import with_exact_means
from ...ir.options import Options
from ...ir.program import Program, Step, map_regions, map_steps
from ...ir.target import Target
from ...ir.walk import rewrite
from .dead_code import live_steps
from .identities import simplified
from .reshaping import split_merged_indices


def simplify(program: Program, target: Target, options: Options) -> Program:
    program = with_exact_means(program.with_body(map_steps(program.body, _apply_rules)))
    names, live = program.unused_names(), live_steps(program.body, set(program.outputs))
    body = map_regions(live, program.outputs, lambda steps, results: split_merged_indices(steps, results, names))
    return program.with_body(body)


def _apply_rules(step: Step) -> Step:
    return step.with_expressions(rewrite(step.expressions, simplified)) if isinstance(step, Nest) else step
