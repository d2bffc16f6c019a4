"""The rules for the order of a kernel's tiles and stages. No order that keeps them changes what a fold computes."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.products import lone_product
from ..expr import Apply, Const, Dot, Expr, Reduce, Ref
from ..ops import COMPARISONS
from ..schedule import Assign, Control, Controller, Grid, Kernel, Stage, Store, Timing, Update
from ..walk import postorder, scans_in


def grid_fault(kernel: Kernel) -> str | None:
    grid, top = kernel.grid, kernel.top
    if grid != Grid() and top.control is not Control.PARALLEL:
        return "only a `parallel` controller can be dealt out as a grid"
    if grid.is_library and not lone_product(kernel):
        return "only a lone product of two whole arrays can go to the `library`"
    if min(grid.coarsening, grid.swizzle) < 1:
        return "`coarsen` and `swizzle` take a number of at least 1"
    if grid.copies is not None and not 1 <= grid.copies <= max(top.trips, 1):
        return f"there must be at least one copy, and at most one for each of the {top.trips} iterations"
    if grid.paired and all(each.index is not grid.paired for each in top.ranges):
        return f"'{grid.paired}' is not an index of the grid"
    if grid.swizzle > 1 and sum(each.trips > 1 for each in top.ranges) < 2:
        return "`swizzle` takes a grid with two indices that have several tiles"
    return None


def pipeline_fault(loop: Controller) -> tuple[Stage, str] | None:
    """The first stage that cannot run out of its turn, and why."""
    stages = [child for child in loop.body if isinstance(child, Stage)]
    if loop.timed(Timing.ASYNC):
        return next(_async_faults(loop, stages), None)
    for stage in (each for each in stages if each.timing is not Timing.IN_TURN):
        if loop.control is not Control.METAPIPE or len(loop.ranges) != 1 or len(stages) < len(loop.body) or loop.stores:
            return stage, "only a `metapipe` over one index, with no inner loop and no store, can be pipelined"
        if not {Timing.EARLY, Timing.LATE} <= {each.timing for each in stages}:
            return stage, "a pipelined loop has at least one `early` stage and one `late`"
        if fault := (_early_fault if stage.timing is Timing.EARLY else _late_fault)(stage, stages, loop):
            return stage, fault
    for stage in loop.timed(Timing.LATE)[:1]:
        for state in _ordered_states(loop):
            return stage, f"a pipelined loop takes its last tile first, and '{state.name}' depends on the order"
    return None


def _async_faults(loop: Controller, stages: list[Stage]) -> Iterator[tuple[Stage, str]]:
    starts = {each.ref: each.initial for each in loop.states}
    for stage in (each for each in stages if each.timing is not Timing.IN_TURN):
        if loop.control is not Control.METAPIPE or len(stages) < len(loop.body) or stage.timing is not Timing.ASYNC:
            yield stage, "`async` stages belong in a `metapipe` with no inner loop, and with none `early` or `late`"
        match stage.statements:
            case (Assign(_, Dot() | Apply("strict", (Dot(),))),):
                pass
            case (Update(state, Apply("add", (old, Dot()))),) if old is state and starts[state] is Const(0.0):
                if any(state in other.consumes for other in stages if other is not stage):
                    yield stage, f"another stage reads '{state.name}', which would not be ready"
            case _:
                yield (
                    stage,
                    "an `async` stage fills a buffer with a plain product, or adds one to a state that starts at 0",
                )


def _ordered_states(loop: Controller) -> Iterator[Ref]:
    """Those that are no part of a fold, which combines each with a tile, and rescales it only as others move."""
    statements = [each for stage in loop.stages for each in stage.statements if not isinstance(each, Store)]
    if any(each.along is loop.ranges[0].index for each in scans_in(each.value for each in statements)):
        yield from loop.produces
    filled: dict[Expr, Expr] = {each.target: each.value for each in statements if isinstance(each, Assign)}
    used: dict[Expr, set[Expr]] = {state: {state} for state in loop.produces}  # the states behind each value
    bare = dict(used)  # those of them that it has outside any reduction of the tile
    for node in postorder((root for each in statements for root in (each.value, each.target)), skip=used.__contains__):
        args = (filled[node],) if node in filled else node.args
        used[node] = set().union(*(used[arg] for arg in args))
        bare[node] = set() if isinstance(node, Reduce | Dot) else set().union(*(bare[arg] for arg in args))
    for state, value in ((each.target, each.value) for each in statements if isinstance(each, Update)):
        steps = (node for node in postorder([value]) if isinstance(node, Apply) and state in bare[node])
        is_merged = all(_merges(node, [used[arg] - {state} for arg in node.args]) for node in steps)
        if not (is_merged and state in bare[value] and used[value] == bare[value]):
            yield state


def _merges(node: Apply, other_states: list[set[Expr]]) -> bool:
    if node.op == "mul":
        return any(other_states) or any(isinstance(arg, Reduce) and arg.combiner.name == "mul" for arg in node.args)
    return node.op in ("add", "sub", "max", "min", "where", "and", "or", "not", "abs", *COMPARISONS)


def _early_fault(stage: Stage, stages: list[Stage], loop: Controller) -> str | None:
    match stage.statements:
        case (Assign(_, Dot() | Apply("strict", (Dot(),))),):
            pass
        case _:
            return "an `early` stage fills one buffer with a plain product"
    first = next(place for place, each in enumerate(stages) if each.timing is Timing.EARLY)
    for other in (each for each in stages[first:] if each.worker == stage.worker):
        for ref in (ref for ref in other.produces if ref in stage.consumes and ref not in loop.produces):
            return f"'{ref.name}' is not ready when the `early` products start"
    return None


def _late_fault(stage: Stage, stages: list[Stage], loop: Controller) -> str | None:
    match stage.statements:
        case (Update(state, Apply("add", (addend, Dot()))),) if all(
            isinstance(node, Apply | Const | Ref) for node in postorder([addend])
        ):
            if any(state in other.consumes for other in stages if other is not stage):
                return f"another stage reads '{state.name}', which would be a trip behind"
            if any(ref in loop.produces and ref is not state for ref in stage.consumes):
                return "a `late` stage can read no state but its own"
            return None
    return "a `late` stage only adds a product to a state"
