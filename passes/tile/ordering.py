"""Orders a loop's statements so that operands which share their work are made in one vector stage.

before:  s = dot;  p = exp(s);  v += dot(p);  g = dot;  d = exp(s) * g;  k += dot(d)     exp(s) outlives two products
after:   s = dot;  g = dot;  p = exp(s);  d = exp(s) * g;  v += dot(p);  k += dot(d)
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.expr import Dot, Expr, Read, Reduce
from ...ir.schedule import Assign, Engine, Statement, engine_for
from ...ir.walk import postorder, refs_in
from .loops import Block

_Item = Statement | Block


def with_operands_together(body: Sequence[_Item]) -> list[_Item]:
    items = list(body)
    operands = [each for each in items if isinstance(each, Assign) and _work_in(each)]
    for number, later in enumerate(operands):
        if earlier := next((each for each in operands[:number] if _work_in(each) & _work_in(later)), None):
            start, stop = items.index(earlier), items.index(later)
            if (needed := _needed(later, items[start:stop])) is not None:
                others = (each for each in items[start + 1 : stop] if each not in needed)
                items[start : stop + 1] = [*needed, earlier, later, *others]
                items = _with_vectors_last(items, [earlier, later])
    return items


def _with_vectors_last(items: list[_Item], readers: list[Assign]) -> list[_Item]:
    """What only the readers need is loaded just before them, and takes no registers during the products."""
    place, wanted = items.index(readers[0]), set(refs_in(each.value for each in readers))
    if any(isinstance(each, Block) for each in items[:place]):
        return items
    wanted -= {*refs_in(each.value for each in items[:place] if not isinstance(each, Block))}
    loads = [each for each in items[:place] if isinstance(each, Assign) and isinstance(each.value, Read)]
    late = [each for each in loads if each.target in wanted]
    return [*(each for each in items[:place] if each not in late), *late, *items[place:]]


def _work_in(statement: Assign) -> set[Expr]:
    """The operations on tiles as large as its own, if it is elementwise."""
    nodes = [each for each in postorder([statement.value]) if each.args]
    if engine_for(statement) is not Engine.VECTOR or any(isinstance(each, Reduce | Dot) for each in nodes):
        return set()
    return {each for each in nodes if len(each.free) > 1 and {*each.free} == {*statement.target.indices}}


def _needed(statement: Assign, before: Sequence[_Item]) -> list[_Item] | None:
    """The loads and products among these that it reads, if a product lies between and they can all go first."""
    wanted, needed = set(refs_in([statement.value])), list[_Item]()
    for each in reversed(before):
        if isinstance(each, Block):
            return None
        if isinstance(each, Assign) and each.target in wanted:
            if engine_for(each) is Engine.VECTOR:
                return None
            wanted.update(refs_in([each.value]))
            needed.insert(0, each)
    is_parted = any(not isinstance(each, Block) and engine_for(each) is Engine.MATRIX for each in before)
    return needed if is_parted else None
