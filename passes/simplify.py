"""Applies scalar identities, drops what nothing uses, and takes merged axes apart. It never joins two patterns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ..ir.expr import Apply, Const, Dot, Expr, Read, Reduce, apply, combiner_of, constant
from ..ir.graph import Definition, Nest
from ..ir.options import Options
from ..ir.program import Loop, Program, Step, map_regions, map_steps
from ..ir.target import Target
from ..ir.types import Tensor
from ..ir.walk import rewrite
from .reshaping import split_merged_indices

_HIGHEST_EXPANDED_POWER = 8


def simplify(program: Program, target: Target, options: Options) -> Program:
    names = program.unused_names()
    live = _live_steps(map_steps(program.body, _apply_rules), set(program.outputs))
    body = map_regions(live, program.outputs, lambda steps, results: split_merged_indices(steps, results, names))
    return program.with_body(body)


def neutral_operand(node: Expr) -> Expr | None:
    """x * 1 = x / 1 = x - 0 = x. Adding 0.0 stays, since it turns -0.0 into 0.0."""
    match node:
        case Apply("mul" | "div", (x, Const(1))) | Apply("mul", (Const(1), x)):
            return x
        case Apply("add", (x, zero)) | Apply("add", (zero, x)) if zero is Const(0):
            return x
        case Apply("sub", (x, zero)) if zero in (Const(0), Const(0.0)):
            return x
    return None


def small_power(node: Expr) -> Expr | None:
    """x ** 3 = x * x * x: faster than `pow`, and a product is something that the algebra can take apart."""
    match node:
        case Apply("pow", (x, Const(power))) if power in range(1, _HIGHEST_EXPANDED_POWER + 1):
            product = x
            for _ in range(int(power) - 1):
                product = apply("mul", product, x)
            return product
    return None


def empty_reduction(node: Expr) -> Expr | None:
    """A reduction over no positions is its identity. With these gone, no factor can be moved out of an empty sum."""
    if isinstance(node, Reduce | Dot) and any(index.axis.size == 0 for index in node.over):
        return combiner_of(node).identity[node.part if isinstance(node, Reduce) else 0]
    return None


def empty_read(node: Expr) -> Expr | None:
    """Every position of an empty tensor is out of range, so any value will do."""
    return constant(0, node.dtype) if isinstance(node, Read) and 0 in node.tensor.shape else None


RULES = (neutral_operand, small_power, empty_reduction, empty_read)


def _apply_rules(step: Step) -> Step:
    def first_match(node: Expr) -> Expr:
        return next((simpler for rule in RULES if (simpler := rule(node)) is not None), node)

    if not isinstance(step, Nest):
        return step
    return step.with_expressions(rewrite(step.expressions, first_match))


def _live_steps(body: Iterable[Step], wanted: set[Tensor]) -> list[Step]:
    """The steps that the `wanted` tensors need. What these read is added to `wanted`."""
    live: list[Step] = []
    for step in reversed(list(body)):
        if wanted.isdisjoint(step.writes):
            continue
        if isinstance(step, Nest):
            step = _live_definitions(step, wanted)
        elif isinstance(step, Loop):
            step = _live_carries(step, wanted)
        wanted.update(step.reads)
        live.append(step)
    return live[::-1]


def _live_definitions(nest: Nest, wanted: set[Tensor]) -> Nest:
    """A value that only its own nest reads need not be stored."""
    live: list[Definition] = []
    read: set[Tensor] = set()
    for definition in reversed(nest.definitions):
        if definition.tensor in wanted or definition.tensor in read:
            live.append(dataclasses.replace(definition, stored=definition.stored and definition.tensor in wanted))
            read.update(definition.reads)
    return dataclasses.replace(nest, definitions=tuple(live[::-1]))


def _live_carries(loop: Loop, wanted: set[Tensor]) -> Loop:
    """A carried value is live if it is wanted afterwards, or if the next value of a live one needs it."""
    needed = {loop.control, *(tensor for tensor in loop.writes if tensor in wanted)}
    while True:
        carried = tuple(carry for carry in loop.carried if carry.tensor in needed)
        read = {carry.next for carry in carried}
        body = _live_steps(loop.body, read)
        if needed.issuperset(read.intersection(loop.writes)):
            return dataclasses.replace(loop, carried=carried, body=tuple(body))
        needed |= read
