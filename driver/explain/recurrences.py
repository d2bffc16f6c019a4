"""A kernel's folds as recurrences, and the tiles that its loops skip.

The schedule spreads one step of a fold over several stages and buffers. Here it is put back together, so that it reads
the same on every target.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ...ir.analysis.counts import Work, repeats
from ...ir.errors import Span
from ...ir.expr import Apply, Const, Expr, Read, is_one_of
from ...ir.naming import described
from ...ir.ops import OPS
from ...ir.schedule import Assign, Controller, Engine, Interval, Kernel, Range, Stage, Update
from ...ir.text.printer import format_expr
from ...ir.types import Names
from ...ir.walk import postorder, refs_in, with_args
from .outline import Point, quoted

_LONGEST_OPERAND = 44  # characters; a longer one gets a line of its own
_UNCUT = 10_000
_CLAMP = 2**29


def explain_folds(kernel: Kernel) -> Iterator[Point]:
    loads = _loaded_names(kernel)
    for loop, around in kernel.walk():
        if not isinstance(loop, Controller):
            continue
        skipping = list(_skipping(loop, around, loads))
        axes = quoted([str(each.index) for each in loop.ranges])
        if loop.states:
            recurrence = _recurrence(loop, around, loads)
            heading = f"Fold over {axes}" if axes else "Fold of one step"
            yield Point(heading, _place(loop), [*recurrence, *(skipping or [Point("no tile is skipped")])])
        elif skipping:
            yield Point(f"Loop over {axes}", loop.span, skipping)


def _place(loop: Controller) -> Span | None:
    updaters = (stage for stage in loop.stages if not set(stage.produces).isdisjoint(loop.produces))
    return next((stage.span for stage in updaters if stage.span), loop.span)


def _recurrence(loop: Controller, around: tuple[Controller, ...], loads: Mapping[Expr, str]) -> Iterator[Point]:
    starts = (f"{state.ref.name} = {format_expr(state.initial, {})}" for state in loop.states if state.initial)
    yield Point("start with", details=[*map(Point, starts)])

    stages = [child for child in loop.body if isinstance(child, Stage)]
    updates = [each for stage in stages for each in stage.statements if isinstance(each, Update)]
    step = _equations([(f"next {each.target.name}", each.value) for each in updates], stages, loads)
    yield Point("for each tile, reducing over that tile alone", details=step)

    siblings = around[-1].body if around else ()
    readers = [each for each in siblings if isinstance(each, Stage) and set(each.consumes) & set(loop.produces)]
    uses = [each for stage in readers for each in stage.statements if isinstance(each, Assign)]
    if finish := [(loads.get(each.target, each.target.name), each.value) for each in uses if each.value.args]:
        yield Point("finish with", details=_equations(finish, readers, loads))


def _equations(results: Sequence[tuple[str, Expr]], stages: Sequence[Stage], loads: Mapping[Expr, str]) -> list[Point]:
    """A line for each result, after one for each value that the source named, that is shared, or that is long."""
    whole, labels = _without_buffers(stages)
    roots = [whole[value] for _, value in results]
    order = list(postorder(roots))
    uses = Counter([*roots, *(arg for node in order for arg in node.args)])
    names = dict(loads)
    spoken = (str(index) for node in order for index in node.free)
    unused = Names((*loads.values(), *(ref.name for ref in refs_in(roots)), *spoken, *OPS))
    lines = []
    for node in order:
        if not node.args or (uses[node] == 1 and node in roots):
            continue
        text, label = format_expr(node, names, _UNCUT), labels.get(node)
        if label or uses[node] > 1 or len(text) > _LONGEST_OPERAND:
            names[node] = unused.fresh(label or described(node, names), described(node, names))
            lines.append(f"{names[node]} = {text}")
    for (target, _), root in zip(results, roots, strict=True):
        lines.append(f"{target} = {names.get(root) or format_expr(root, names, _UNCUT)}")
    return [*map(Point, lines)]


def _without_buffers(stages: Sequence[Stage]) -> tuple[dict[Expr, Expr], dict[Expr, str]]:
    """Each value with the buffers between these stages replaced by what fills them; and the names of such values."""
    whole: dict[Expr, Expr] = {}
    labels: dict[Expr, str] = {}
    for stage in stages:
        for node in postorder(stage.values, skip=whole.__contains__):
            args = [whole[arg] for arg in node.args]
            is_edge = is_one_of(node, "edge")  # a hint to the back end, and no part of the value
            whole[node] = args[0] if is_edge else with_args(node, args) if args else node
        computed = [each for each in stage.statements if isinstance(each, Assign) and not isinstance(each.value, Read)]
        whole |= {each.target: whole[each.value] for each in computed}
        for node, name in [*stage.labels.items(), *((each.value, each.target.name) for each in computed)]:
            if node in whole:
                labels.setdefault(whole[node], name)
    return whole, labels


def _loaded_names(kernel: Kernel) -> dict[Expr, str]:
    """A buffer goes by the tensor that it is loaded from or stored to, unless that tensor is read in several ways."""
    statements = [each for stage in kernel.stages for each in stage.statements if isinstance(each, Assign)]
    reads = {each.target: each.value for each in statements if isinstance(each.value, Read)}
    ways = Counter(read.tensor for read in set(reads.values()))
    filled = {each.target for each in statements}
    stored = {each.value: each.tensor.name for each in kernel.top.stores if each.value in filled}
    loaded: dict[Expr, str] = {ref: read.tensor.name for ref, read in reads.items() if ways[read.tensor] == 1}
    taken = {ref.name for ref in kernel.buffers}
    return {ref: name for ref, name in (stored | loaded).items() if name not in taken}


def _skipping(loop: Controller, around: tuple[Controller, ...], loads: Mapping[Expr, str]) -> Iterator[Point]:
    outer = tuple(each for controller in around for each in controller.ranges)
    filled, _ = _without_buffers([child for each in around for child in each.body if isinstance(child, Stage)])

    def between(each: Range, interval: Interval) -> str:
        start, stop = (_bound(end, filled, loads) for end in interval.ends)
        return f"{start} <= {each.index} < {stop}"

    for position, each in enumerate(loop.ranges):
        if each.listed and each.is_sparse:
            yield Point(
                f"takes only the tiles that '{each.listed.numbers.name}' lists, so the counts here are upper bounds"
            )
        if each.visited:
            share = _share_run((*outer, *loop.ranges[:position]), each)
            gap = f", and those within {between(each, each.gap)}" if each.gap else ""
            yield Point(f"skips the tiles outside {between(each, each.visited)}{gap}: {share}")
        if each.interior:
            yield Point(f"needs no mask in the tiles within {between(each, each.interior)}")


def _bound(end: Expr, filled: Mapping[Expr, Expr], loads: Mapping[Expr, str]) -> str:
    """In the source's terms, and without the clamps that only keep the arithmetic on it from overflowing."""
    plain: dict[Expr, Expr] = {}
    for node in postorder([end]):
        match node:
            case Apply(op="min" | "max", args=(value, Const(value=limit))) if abs(limit) > _CLAMP:
                plain[node] = plain[value]
            case _:
                plain[node] = (
                    with_args(node, [plain[arg] for arg in node.args]) if node.args else filled.get(node, node)
                )
    return loads.get(plain[end]) or format_expr(plain[end], loads, _UNCUT)


def _share_run(outer: tuple[Range, ...], each: Range) -> str:
    if refs_in(each.skipping_bounds):
        return "how many run is known only at run time, so the counts here are upper bounds"
    run = repeats(Work(Engine.COPY, (), (*outer, each)))
    return f"{run:,} of {repeats(Work(Engine.COPY, (), outer)) * each.trips:,} run"
