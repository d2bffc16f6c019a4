"""Writes a nest as patterns that each have a rule: one definition, with a reduction only at its root.

A product, or a reduction by the user's own function, becomes the tree of merges that it stands for:

before:  y = reduce f(x[c] over c)                                          c = 4
after:   y_2[c_2] = f(x[c_2], x[c_2 + 2]);  y_1[c_1] = f(y_2[c_1], y_2[c_1 + 1]);  y = y_1[0]

That takes no inverse of `f`, so it is right for a product with zeros in it, and for its higher derivatives too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ...ir.errors import Span
from ...ir.expr import Combiner, Const, Dot, Expr, Index, Reduce, Scan, apply, free_in
from ...ir.graph import Definition, Nest
from ...ir.types import Tensor
from ...ir.walk import postorder, replace, with_args
from ..tape import Tape, moved
from .activity import activate, active_nodes


def operation_of(node: Reduce) -> str | None:
    """`add`, `max` or `min`, if that is all that happens to this part of the tuple."""
    op = node.combiner.operation(node.part)
    return op if op in ("add", "max", "min") else None


def add_primitives(tape: Tape, nest: Nest, active: set[Tensor]) -> None:
    """Adds the nest's patterns to the tape, and those of them that are active to that set."""
    trees: dict[tuple[object, ...], list[Expr]] = {}

    def primitive(root: Expr, home: Definition, may_reduce: bool) -> Expr:
        new: dict[Expr, Expr] = {}
        for old in postorder([root]):
            start, node = len(tape.steps), with_args(old, [new[arg] for arg in old.args])
            if isinstance(node, Reduce) and not operation_of(node) and active_nodes([node], active):
                if (key := (node.combiner, node.over, node.args)) not in trees:
                    trees[key] = _tree(tape, node, home)
                node = trees[key][node.part]
            elif isinstance(node, Reduce | Dot | Scan) and not (may_reduce and old is root):
                node = tape.pattern(f"{home.tensor.name}_part", node.dtype, node, home.indices, home.span)
            new[old] = node
            activate(tape.steps[start:], active)
        return new[root]

    for each in nest.definitions:
        scatter = nest.scatter if each.stored else None
        definition = dataclasses.replace(each, body=primitive(each.body, each, may_reduce=not scatter), stored=True)
        if scatter:
            scatter = dataclasses.replace(scatter, value=primitive(scatter.value, each, False), overwrites=None)
        tape.steps.append(Nest(each.tensor.name, (definition,), scatter))
        activate(tape.steps[-1:], active)


def _tree(tape: Tape, node: Reduce, home: Definition) -> list[Expr]:
    parts = list(node.args)
    for index in node.over:
        if not index.axis.size:
            return list(node.combiner.identity)
        name = index.axis.name
        while index.axis.size > 1:
            half = Index(tape.axis(f"{name}_{(index.axis.size + 1) // 2}", (index.axis.size + 1) // 2), 0)
            merged = _merged(node.combiner, parts, index, half)
            parts, index = _level(tape, merged, (*home.indices, *node.over), home.tensor, home.span), half
        parts = [moved(each, [index], [Const(0)]) for each in parts]
    return parts


def _merged(combiner: Combiner, parts: list[Expr], index: Index, half: Index) -> list[Expr]:
    """Each position of the first half with its partner in the second. Of an odd number, one has none."""
    partner = apply("add", half, Const(half.axis.size))
    ours, theirs = ([moved(each, [index], [position]) for each in parts] for position in (half, partner))
    new = replace(combiner.merged, dict(zip(combiner.parameters, (*ours, *theirs), strict=True)))
    has_partner = apply("lt", partner, Const(index.axis.size)) if index.axis.size % 2 else Const(True)
    return [apply("where", has_partner, new[each], alone) for each, alone in zip(combiner.merged, ours, strict=True)]


def _level(tape: Tape, parts: list[Expr], order: Collection[Index], like: Tensor, span: Span | None) -> list[Expr]:
    """Fused, each level would hold two copies of the one below."""
    name, order = f"{like.name}_tree", [*order, *free_in(parts)]
    return [tape.fenced(tape.pattern(name, each.dtype, each, order, span), span) for each in parts]
