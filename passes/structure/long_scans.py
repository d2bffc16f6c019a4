"""Cuts a scan into chunks that run in parallel, where its other axes give too few units any work.

before:  y[n] = scan add(x[n] over n)
after:   totals[c] = reduce add(x[c, p] over p);  so_far[c] = scan add(totals[c] over c)
         y[c, p] = so_far[c - 1] + scan add(x[c, p] over p)
Legal since the combiner is associative. One that may not commute takes each total from the end of its chunk's scan.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...ir.combiners import guarded_scan
from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Const, Expr, Reduce, Scan, apply, positions_in
from ...ir.graph import Nest
from ...ir.program import Step, is_plain_nest
from ...ir.target import Target
from ...ir.types import Names
from ...ir.walk import replace, scans_in
from ..cost import MODEL_ERROR
from ..tape import Tape, moved
from ..tile.estimates import NOTHING, Estimate, estimate
from .chunks import Chunks

_KERNELS = 3

_LENGTHS = (32, 128, 512, 2048)  # that are tried: from a warp's width up to what a block holds in one tile


def with_parallel_scans(steps: Sequence[Step], tape: Tape, target: Target, tiles: Mapping[str, int]) -> list[Decision]:
    """Adds the steps to the tape. A scan along an axis that has a tile keeps to that."""
    decisions = []
    for step in steps:
        scans = scans_in(step.expressions) if is_plain_nest(step) and target.timings else []
        is_free = len({each.parts[0] for each in scans}) == 1 and scans[0].along.axis.name not in tiles
        if (
            is_free
            and is_plain_nest(step)
            and _is_outermost(scans[0], step)
            and (found := _best_length(step, scans[0], target))
        ):
            length, gain = found
            tape.steps.append(_in_chunks(step, scans[0], length, tape))
            choice = f"the scan along '{scans[0].along}' runs in chunks of {length}, in parallel"
            decisions.append(Decision(choice, f"in one piece it would take {gain}", step.span))
        else:
            tape.steps.append(step)
    return decisions


def _is_outermost(scan: Scan, nest: Nest) -> bool:
    return all(scan.along in each.indices for each in nest.definitions)


def _best_length(nest: Nest, scan: Scan, target: Target) -> tuple[int, str] | None:
    moved_bytes = sum(each.size_bytes for each in (*nest.reads, *nest.writes))
    least = _KERNELS * target.launch_seconds + moved_bytes / target.dram_bytes_per_second
    if not positions_in(scan.free) or not Estimate(False, least).beats(whole := estimate(nest, target), MODEL_ERROR):
        return None

    def cost(length: int) -> Estimate:
        tape = Tape(Names(tuple(each.name for each in (*nest.reads, *nest.writes))), [i.axis for i in scan.free])
        _in_chunks(nest, scan, length, tape)
        return sum((estimate(each, target) for each in tape.steps if isinstance(each, Nest)), start=NOTHING)

    lengths = (each for each in _LENGTHS if each < scan.along.axis.size)
    best, length = min(((cost(each), each) for each in lengths), default=(whole, 0))
    return (length, times_as_long(whole.seconds, best.seconds)) if best.beats(whole, MODEL_ERROR) else None


def _in_chunks(nest: Nest, scan: Scan, length: int, tape: Tape) -> Nest:
    """Adds the patterns that the nest then needs, and returns what is left of it."""
    chunks, home, guarded = Chunks.of(scan.along, length, tape), nest.definitions[0], guarded_scan(scan)
    combiner, number, within = guarded.combiner, chunks.number, chunks.within
    order = [part for index in home.indices for part in ((number, within) if index is scan.along else (index,))]

    def patterns(name: str, bodies: Sequence[Expr]) -> list[Expr]:
        return tape.patterns(f"{home.tensor.name}_{name}", bodies, order, home.span)

    pairs = zip(guarded.elements, combiner.identity, strict=True)
    elements = tuple(chunks.of_value(each, scan.along, identity) for each, identity in pairs)
    inner: Sequence[Expr] = Scan(combiner, (*elements, within), 0, scan.is_backward).parts
    if combiner.is_builtin:
        totals = patterns("totals", [Reduce(combiner, (within,), elements, 0)])
    else:
        inner = patterns("within", inner)
        totals = [moved(each, [within], [Const(0 if scan.is_backward else length - 1)]) for each in inner]
    so_far = patterns("so_far", Scan(combiner, (*totals, number), 0, scan.is_backward).parts)
    pairs = zip(so_far, combiner.identity, strict=True)
    before = [apply("where", *chunks.neighbour(each, scan.is_backward), identity) for each, identity in pairs]
    merged = replace(combiner.merged, dict(zip(combiner.parameters, (*before, *inner), strict=True)))
    results = patterns("chunks", [merged[each] for each in combiner.merged[: len(scan.elements)]])
    new: dict[Expr, Expr] = {each: chunks.joined(results[each.part], scan.along) for each in scan.parts}
    return nest.with_expressions(replace(nest.expressions, new))
