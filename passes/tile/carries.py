"""A scan along an axis that is cut: each tile is scanned alone, and merged with what the loop carries.

before:  y[n] = scan add(x[n] over n)
after:   sequential n by 1024:  y_tile = so_far + scan add(x_tile over n)
                                next so_far = so_far + reduce add(x_tile over n)

So that loop must be the innermost of those that the scan varies with. Any axis that would come within it stays whole.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.expr import Const, Dot, Expr, Index, Reduce, Ref, Scan, apply, constant, reduce
from ...ir.types import Axis, DType
from ...ir.walk import postorder, replace, scans_in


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


def carried(scan: Scan, states: Sequence[Ref]) -> tuple[list[Expr], list[Expr]]:
    """The parts of its result in one tile, and what the states then become."""

    def after_states(parts: Sequence[Expr]) -> list[Expr]:
        combiner = scan.combiner
        new = replace(combiner.merged, dict(zip(combiner.parameters, (*states, *parts), strict=True)))
        return [new[each] for each in combiner.merged]

    results = after_states(scan.parts)
    if scan.combiner.is_builtin:
        return results, after_states([Reduce(scan.combiner, (scan.along,), scan.elements, 0)])
    return results, [_at_end(each, scan.along, scan.is_backward) for each in results]


def _at_end(value: Expr, along: Index, is_backward: bool) -> Expr:
    if value.dtype is DType.BOOL:
        return apply("ne", _at_end(apply("to_i32", value), along, is_backward), Const(0))
    is_end = apply("eq", along, reduce("min" if is_backward else "max", (along,), along))
    return reduce("add", (along,), apply("where", is_end, value, constant(0, value.dtype)))
