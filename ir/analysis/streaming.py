"""How often a tile must stream through a stage: once, and again after each reduction that it has to wait for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..expr import Expr, Reduce
from ..schedule import Statement, Update
from ..walk import postorder


class Pass(NamedTuple):
    number: int
    is_at_end: bool  # whether the value is known only when the whole tile has gone by


def passes_over_tile(statements: Sequence[Statement]) -> dict[Expr, Pass]:
    """The earliest pass for each value, except that a state is read in the pass that updates it."""
    earliest = _passes(statements, {})
    return _passes(
        statements, {each.target: earliest[each.value].number for each in statements if isinstance(each, Update)}
    )


def _passes(statements: Sequence[Statement], states: Mapping[Expr, int]) -> dict[Expr, Pass]:
    passes: dict[Expr, Pass] = {}
    for node in postorder(each.value for each in statements):
        ready = (passes[arg].number + (passes[arg].is_at_end and len(arg.free) < len(node.free)) for arg in node.args)
        number = max(ready, default=states.get(node, 0))
        passes[node] = Pass(number, isinstance(node, Reduce) or Pass(number, True) in map(passes.get, node.args))
    return passes
