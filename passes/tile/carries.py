"""A scan along an axis that is cut: each tile is scanned alone, and merged with what the loop carries.

before:  y[n] = scan add(x[n] over n)
after:   sequential n by 1024:  y_tile = so_far + scan add(x_tile over n)
                                next so_far = so_far + reduce add(x_tile over n)

So that loop must be the innermost of those that the scan varies with. Any axis that would come within it stays whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...ir.combiners import guarded_scan
from ...ir.expr import Combiner, Const, Dot, Expr, Index, Reduce, Ref, Scan, apply, constant, reduce
from ...ir.types import Axis, DType
from ...ir.walk import postorder, refs_in, replace, scans_in


def uncut_axes(roots: Sequence[Expr]) -> set[Axis]:
    """Those of the reductions around a scan. Of scans along several axes or both ways, all but the longest one's."""
    scans, whole = scans_in(roots), set[Axis]()
    for node in (each for each in postorder(roots) if isinstance(each, Reduce | Dot)) if scans else ():
        for scan in scans_in(node.args):
            is_swept = scan.along in node.over
            whole.update(each.axis for each in node.over if each is not scan.along and (is_swept or each in scan.free))
    ways = dict.fromkeys((each.along.axis, each.is_backward) for each in scans)
    longest = max(ways, key=lambda way: way[0].size, default=None)
    twice = (each.along.axis for each in scans if sum(index.axis == each.along.axis for index in each.free) > 1)
    return whole.union(twice, (axis for axis, is_backward in ways if (axis, is_backward) != longest))


def carried_parts(combiner: Combiner, wanted: Iterable[int]) -> list[int]:
    """Those of the tuple so far that the `wanted` parts of the results come from."""
    lefts, needed, pending = combiner.parameters[: len(combiner.merged)], set[int](), list(wanted)
    while pending:
        used = {lefts.index(each) for each in refs_in([combiner.merged[pending.pop()]]) if each in lefts} - needed
        needed |= used
        pending += used
    return sorted(needed)


def carried(scan: Scan, states: Mapping[int, Ref]) -> tuple[list[Expr], dict[Ref, Expr]]:
    """The parts of its result in one tile, and what the states then become. The first has nothing to merge with."""
    combiner, along = scan.combiner, scan.along

    def after_states(parts: Sequence[Expr]) -> list[Expr]:
        so_far = (states.get(part, each) for part, each in enumerate(combiner.identity))
        new = replace(combiner.merged, dict(zip(combiner.parameters, (*so_far, *parts), strict=True)))
        return [new[each] for each in combiner.merged]

    if combiner.is_builtin:
        return after_states([scan]), {states[0]: after_states([Reduce(combiner, (along,), scan.elements, 0)])[0]}
    start, end = (reduce(op, (along,), along) for op in (("max", "min") if scan.is_backward else ("min", "max")))
    is_first = apply("eq", start, Const((along.axis.size - 1) * scan.is_backward))
    own = guarded_scan(scan).parts[: len(scan.elements)]
    results = [apply("where", is_first, *pair) for pair in zip(own, after_states(own), strict=True)]
    return results, {state: _at(end, results[part], along) for part, state in states.items()}


def _at(position: Expr, value: Expr, along: Index) -> Expr:
    if value.dtype is DType.BOOL:
        return apply("ne", _at(position, apply("to_i32", value), along), Const(0))
    return reduce("add", (along,), apply("where", apply("eq", along, position), value, constant(0, value.dtype)))
