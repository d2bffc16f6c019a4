"""The scalars behind addresses and bounds. All warpgroups run the same loops, so each works these out for itself.

A bound may be a *survey* of the block's tile, such as the greatest length among its rows. Each warp then takes in the
whole vector. A bound that needs more than vectors, or the result of a sweep, is beyond the loader: that loop runs all
its tiles.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from .....ir.expr import Expr, Ref
from .....ir.schedule import Assign, Controller, Kernel
from .....ir.walk import postorder, refs_in
from .padding import PaddedShapes

Recipes = dict[Ref, tuple[Assign, ...]]  # the statements that lead to each scalar from other scalars


def recipes(values: Iterable[Expr], kernel: Kernel, shapes: PaddedShapes) -> Recipes | None:
    """For all the scalars that these need, if every warpgroup can follow them."""
    found: Recipes = {}
    pending = refs_in(values)
    while pending:
        ref = pending.pop()
        found[ref] = statements = shapes.statements_behind(ref, kernel)
        nodes = list(postorder(each.value for each in statements))
        if not statements or any(len(shapes.span(node)) > 1 for node in nodes):
            return None
        pending += [node for node in nodes if isinstance(node, Ref) and not shapes.span(node) and node not in found]
    return found


def without_unknown_bounds(kernel: Kernel, shapes: PaddedShapes) -> Kernel:
    """Skipped tiles change nothing, so running them is safe. A lone warpgroup, without rows, knows every bound."""

    def unbounded(loop: Controller) -> Controller:
        if shapes.rows is None or recipes(loop.bounds, kernel, shapes) is not None:
            return loop
        ranges = tuple(dataclasses.replace(each, visited=None, gap=None, interior=None) for each in loop.ranges)
        return dataclasses.replace(loop, ranges=ranges)

    return kernel.rebuilt(unbounded)
