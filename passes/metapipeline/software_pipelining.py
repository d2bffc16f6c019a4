"""Overlaps a loop's matrix stages with its vector stages, within one worker.

before:  for t:   scores(t);  wait;  softmax(t);  mix(t);  wait
after:   for t:   scores(t) early;  mix(t - 1) late;  wait for scores;  softmax(t);  wait for mix
`ir/verify/order.py` says which stages may be early or late. Each that is holds a tile for longer, so the choice is
the most of them that have room. Failing that, all are `async`: each starts in its turn, and the worker goes on.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from ...ir.analysis.tile_shapes import TileShapes, shapes_of
from ...ir.decisions import Decision, on_order
from ...ir.schedule import Assign, Controller, Engine, Kernel, Stage, Timing, Update
from ...ir.target import Target
from ...ir.verify.order import pipeline_fault


def pipelined(kernel: Kernel, target: Target) -> tuple[Kernel, list[Decision]]:
    shapes, decisions = shapes_of(kernel, target), list[Decision]()
    if shapes is None or target.ordering is None or any(each.timing is not Timing.IN_TURN for each in kernel.stages):
        return kernel, []
    room = target.ordering.pipelined_row_bytes * shapes.row_workers(shapes.values) // shapes.row_groups

    def changed(loop: Controller) -> Controller:
        rejected: dict[str, str] = {}
        for candidate in _most_first(loop, shapes):
            timed = [each for each in candidate.stages if each.timing is not Timing.IN_TURN]
            choice = ", ".join(f"'{each.name}' {each.timing.value}" for each in timed)
            if operand := shapes.unready_operand(loop):
                rejected[choice] = f"the loader cannot run ahead with '{operand.name}'"
                break
            if (needed := _row_bytes(candidate, shapes)) <= room:
                reason = "the matrix engine then works during the vector stages"
                decisions.append(on_order(kernel.name, choice, reason, *rejected.items()))
                return candidate
            rejected[choice] = (
                f"a row's tiles would take {needed:,} bytes of '{target.local.name}', and {room:,} are free"
            )
        if eager := _asynchronous(loop, shapes):
            choice = f"the products of the loop over '{loop.ranges[-1].index}' are waited for only when needed"
            decisions.append(on_order(kernel.name, choice, "that takes no more room", *rejected.items()))
            return eager
        if rejected:
            choice = f"the stages of the loop over '{loop.ranges[0].index}' run in turn"
            decisions.append(on_order(kernel.name, choice, "no other order will do", *rejected.items()))
        return loop

    return kernel.rebuilt(changed), decisions


def _asynchronous(loop: Controller, shapes: TileShapes) -> Controller | None:
    """If its products feed each other, and can all be left running."""
    products = [each for each in loop.body if isinstance(each, Stage) and shapes.product_in(each.values[0])]
    body = (
        dataclasses.replace(each, timing=Timing.ASYNC) if isinstance(each, Stage) and each in products else each
        for each in loop.body
    )
    eager = dataclasses.replace(loop, body=tuple(body))
    is_chained = {type(each.statements[0]) for each in products} == {Assign, Update}
    return eager if is_chained and not pipeline_fault(eager) and not shapes.unready_operand(loop) else None


def _most_first(loop: Controller, shapes: TileShapes) -> Iterator[Controller]:
    """The legal ways to make the loop's first products early, and its last ones late."""
    products = [each for each in loop.body if isinstance(each, Stage) and each.engine is Engine.MATRIX]
    products = [each for each in products if shapes.product_in(each.values[0])]
    heads, tails = ([each for each in products if isinstance(each.statements[0], kind)] for kind in (Assign, Update))
    if not (heads and tails):
        return

    def timed(early: list[Stage], late: list[Stage]) -> Controller:
        timings = dict.fromkeys(early, Timing.EARLY) | dict.fromkeys(late, Timing.LATE)
        body = (dataclasses.replace(each, timing=timings[each]) if each in timings else each for each in loop.stages)
        return dataclasses.replace(loop, body=tuple(body))

    if loop.stages == list(loop.body):
        tails = [each for each in tails if not pipeline_fault(timed(heads[:1], [each]))]
        heads = [each for each in heads if tails and not pipeline_fault(timed([heads[0], each], tails))]
        counts = sorted(((early, late) for early in range(len(heads)) for late in range(len(tails))), key=sum)
        yield from (timed(heads[: early + 1], tails[-late - 1 :]) for early, late in reversed(counts))


def _row_bytes(loop: Controller, shapes: TileShapes) -> int:
    """Of one row of the states, what is handed to the late stages, and the products that are needed meanwhile."""
    early = [ref for each in loop.timed(Timing.EARLY) for ref in each.produces]
    beside = {ref for each in loop.stages if not {*early}.isdisjoint(each.consumes) for ref in each.consumes}
    products = [ref for each in loop.stages if each.engine is Engine.MATRIX for ref in each.produces if ref in beside]
    held = {*early, *products, *(ref for ref in loop.handed if ref not in shapes.bulk_loads), *loop.produces}
    return sum(
        ref.stored.bytes_for(math.prod(shapes.tiles[index] for index in ref.indices if index is not shapes.rows))
        for ref in held
    )
