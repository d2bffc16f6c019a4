"""Walking, rewriting, printing and computing expressions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, overload

import numpy as np

from ..ir import walk
from ..ir.expr import Expr, Index
from ..ir.graph import Nest
from ..ir.ops import OPS
from ..ir.program import Program, Step, map_steps
from ..ir.text.printer import format_formula, format_program

_Rule = Callable[[Expr], Expr | None]


def nodes(*roots: Expr) -> list[Expr]:
    """Each node of these expressions once, after its operands."""
    return list(walk.postorder(roots))


@overload
def rewrite(program: Program, rule: _Rule) -> Program: ...
@overload
def rewrite(program: Expr, rule: _Rule) -> Expr: ...
def rewrite(program: Program | Expr, rule: _Rule) -> Program | Expr:
    """Applies a rule to an expression, or to all in a program's nests, from the leaves up. None keeps a node."""

    def applied(node: Expr) -> Expr:
        return rule(node) or node

    def rewritten(step: Step) -> Step:
        return step.with_expressions(walk.rewrite(step.expressions, applied)) if isinstance(step, Nest) else step

    if isinstance(program, Program):
        return program.with_body(map_steps(program.body, rewritten))
    return walk.rewrite([program], applied)[program]


def substitute(expr: Expr, positions: Mapping[Index, Expr]) -> Expr:
    """Puts expressions in the place of free indices, all at once. Reductions get indices that capture none of them."""
    return walk.Substitution()(expr, positions)


def as_text(value: Program | Expr) -> str:
    """In the notation of the IR."""
    return format_program(value) if isinstance(value, Program) else format_formula(value)


def meaning(op: str, *operands: Any) -> Any:
    """What a scalar operation gives on NumPy arrays, which broadcast. Floats come back as float32."""
    result = np.asarray(OPS[op].meaning(*map(np.asarray, operands)))
    return result.astype(np.float32, copy=False) if result.dtype.kind == "f" else result
