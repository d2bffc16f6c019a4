"""All that your own pass or back end should import. `docs/extending.md` describes it, and it stays compatible."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .backends.hosted import HostedBackend as Backend
from .ir import walk
from .ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, Ref, TileEnd, apply
from .ir.graph import Nest
from .ir.ops import OPS
from .ir.options import Options
from .ir.program import Program, Step, map_steps
from .ir.schedule import Assign, Combine, Controller, Kernel, Range, Stage, Store, Update
from .ir.target import Target
from .ir.types import Tensor

__all__ = [
    "Apply",
    "Assign",
    "Backend",
    "Combine",
    "Const",
    "Controller",
    "Dot",
    "Expr",
    "Index",
    "Kernel",
    "Options",
    "Program",
    "Range",
    "Read",
    "Reduce",
    "Ref",
    "Stage",
    "Store",
    "Target",
    "Tensor",
    "TileEnd",
    "Update",
    "apply",
    "meaning",
    "rewrite",
]


def rewrite(program: Program, rule: Callable[[Expr], Expr | None]) -> Program:
    """Applies a rule to every expression of every nest, from the leaves up. It returns None to keep a node."""

    def rewritten(step: Step) -> Step:
        if not isinstance(step, Nest):
            return step
        return step.with_expressions(walk.rewrite(step.expressions, lambda node: rule(node) or node))

    return program.with_body(map_steps(program.body, rewritten))


def meaning(op: str, *operands: Any) -> Any:
    """What a scalar operation gives on NumPy arrays, which broadcast. Floats come back as float32."""
    result = np.asarray(OPS[op].meaning(*map(np.asarray, operands)))
    return result.astype(np.float32, copy=False) if result.dtype.kind == "f" else result
