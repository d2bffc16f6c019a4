"""Finds the kernels that are one matrix product and nothing else, which a library could do."""

from __future__ import annotations

from dataclasses import dataclass

from ..expr import Apply, Const, Dot, Expr, Index, Read, is_one_of
from ..schedule import Control, Kernel, Store, Update
from ..walk import postorder, replace


@dataclass(frozen=True)
class Product:
    dot: Dot  # of two reads, each of a whole array
    result: Read


def lone_product(kernel: Kernel) -> Product | None:
    statements = [each for stage in kernel.stages for each in stage.statements]
    stores, states = kernel.top.stores, [each for loop in kernel.controllers for each in loop.states]
    if [type(each) for each in stores] != [Store] or len(states) > 1 or kernel.bounds or kernel.lists:
        return None
    known: dict[Expr, Expr] = {}
    for each in (each for each in statements if not isinstance(each, Store)):
        match value := replace([each.value], known)[each.value]:
            case Apply("add", (total, Dot() as dot)) if isinstance(each, Update) and total is each.target:
                value = dot if states[0].initial is Const(0.0) else value
            case Dot() if isinstance(each, Update):
                return None
        known[each.target] = value
    product, result = known.get(stores[0].value), stores[0].place
    if not isinstance(product, Dot) or kernel.top.control is not Control.PARALLEL:
        return None
    is_swept = {each.index for loop in kernel.controllers if loop.states for each in loop.ranges} <= set(product.over)
    is_dealt = any(each.part for loop in kernel.controllers for each in loop.ranges)
    are_whole = all(map(is_whole, (*product.args, result))) and set(result.free) == set(product.free)
    is_shared = all(index in arg.free for arg in product.args for index in product.over)
    return Product(product, result) if is_swept and are_whole and is_shared and not is_dealt else None


def is_whole(node: Expr) -> bool:
    if not isinstance(node, Read) or len(node.free) != len(node.args):
        return False
    return all(
        isinstance(arg, Index) and arg.axis.size == size for arg, size in zip(node.args, node.tensor.shape, strict=True)
    )


def is_decoded(operand: Expr) -> bool:
    """Whether it is computed from a quantised array, or from the bits of a word."""
    return any(
        each.tensor.dtype.is_quantised if isinstance(each, Read) else is_one_of(each, "shr")
        for each in postorder([operand], skip=lambda node: isinstance(node, Dot))
    )
