"""All that your own pass or back end should import. `docs/extending.md` describes it, and it stays compatible."""

from __future__ import annotations

from collections.abc import Callable

from .ir import walk
from .ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, apply
from .ir.graph import Nest
from .ir.options import Options
from .ir.program import Program, Step, map_steps
from .ir.target import Target

__all__ = [
    "Apply",
    "Const",
    "Dot",
    "Expr",
    "Index",
    "Options",
    "Program",
    "Read",
    "Reduce",
    "Target",
    "apply",
    "rewrite",
]


def rewrite(program: Program, rule: Callable[[Expr], Expr | None]) -> Program:
    """Applies a rule to every expression of every nest, from the leaves up. It returns None to keep a node."""

    def rewritten(step: Step) -> Step:
        if not isinstance(step, Nest):
            return step
        return step.with_expressions(walk.rewrite(step.expressions, lambda node: rule(node) or node))

    return program.with_body(map_steps(program.body, rewritten))
