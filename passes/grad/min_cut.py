"""Parts the values that a backward pass needs into those that are saved, and those that it computes again.

A value that is computed again needs its operands in their turn. Each choice has a time by the cost model, and the
cheapest for all values at once is a minimum cut of their graph.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import networkx as nx

from ...ir.expr import Dot, positions_in
from ...ir.graph import Definition
from ...ir.program import Step, View, is_plain_nest
from ...ir.target import Target
from ...ir.types import Tensor
from ...ir.verify.rounding import LONGEST_REPEATED_SUM
from ..cost.recomputation import added_seconds

_TICK = 1e-15  # seconds; a flow is exact only in integers


def to_save(
    forward: Sequence[Step],
    needed: Collection[Tensor],
    traffic: Mapping[Tensor, float | None],
    forced: Collection[Tensor],
    target: Target,
) -> list[Tensor]:
    """`traffic` has the bytes that saving each value counts for, or None if it is not to be saved.

    The `forced` values are not computed again, and nor is what a loop or a scatter makes.
    """
    flow, steps = nx.DiGraph(), {step.writes[0]: step for step in forward if _is_repeatable(step)}
    flow.add_nodes_from(("forward", "backward"))

    def add(start: object, end: object, seconds: float | None) -> None:
        """An edge without a time is never cut."""
        flow.add_edge(start, end, **({} if seconds is None else {"capacity": math.ceil(seconds / _TICK)}))

    for tensor, count in traffic.items():
        step = None if tensor in forced else steps.get(tensor)
        count = tensor.size_bytes if count is None and not step else count
        add((tensor, "made"), (tensor, "used"), None if count is None else count / target.dram_bytes_per_second)
        work = (added_seconds(each, target) for each in getattr(step, "definitions", ()))
        add("forward", (tensor, "made"), sum(work) if step else None)
        for operand in step.reads if step else ():
            add((operand, "used"), (tensor, "made"), None)
        if tensor in needed:
            add((tensor, "used"), "backward", None)
    _, (before, after) = nx.minimum_cut(flow, "forward", "backward")
    return [each for each in traffic if (each, "made") in before and (each, "used") in after]


def _is_repeatable(step: Step) -> bool:
    return is_plain_nest(step) or isinstance(step, View)


def tables_among(definitions: Iterable[Definition]) -> set[Tensor]:
    """Values for all pairs, as scores are: what outgrows its operands, bar a deep product, and what follows."""
    tables = set[Tensor]()
    for each in definitions:
        size, operands = positions_in(each.indices), [math.prod(read.shape) for read in each.reads]
        is_shallow = isinstance(each.body, Dot) and positions_in(each.body.over) <= LONGEST_REPEATED_SUM
        follows = any(read in tables and math.prod(read.shape) <= size for read in each.reads)
        if (is_shallow or not each.reduces) and (follows or size > sum(operands)):
            tables.add(each.tensor)
    return tables
