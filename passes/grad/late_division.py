"""Divides a product's result in place of its operand, before the program is differentiated.

before:  p = e / total;  y = MM(p, v, j)                 backwards, every element of e meets total, twice
after:   y = MM(e, v, j) / total                         backwards, only d_y does

The operand must then be at most 1, and under no mask, which might be there to hide a total of 0. In f16, d_y / total
could underflow, so such products stay as they are.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from ...ir.expr import Dot, Expr, Read, apply
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType
from ..tape import Tape
from .factors import Homes, factors_of, homes_in
from .ranges import is_at_most_one


def with_late_divisions(tape: Tape, steps: Sequence[Step]) -> list[Step]:
    homes, new = homes_in(steps), tape.inner()
    for step in steps:
        if not is_plain_nest(step):
            new.steps.append(step)
            continue
        for old in step.definitions:
            definition = dataclasses.replace(old, body=_divided_late(new, old, homes), stored=True)
            new.steps.append(Nest(old.tensor.name, (definition,)))
    return new.steps


def _divided_late(tape: Tape, product: Definition, homes: Homes) -> Expr:
    if not isinstance(dot := product.body, Dot) or not dot.is_matrix or dot.precision not in (DType.BF16, DType.F32):
        return dot
    for place, operand in enumerate(dot.args):
        factors = factors_of(operand, homes, dot.precision)
        is_bounded = factors.above and all(is_at_most_one(each, homes) for each in factors.above)
        is_of_rows = factors.below and all({*dot.over}.isdisjoint(each.free) for each in factors.below)
        if isinstance(operand, Read) and is_bounded and is_of_rows and not factors.masks:
            rest, like, name = (
                dataclasses.replace(factors, below=Counter()).product,
                operand.tensor,
                product.tensor.name,
            )
            args = list(dot.args)
            args[place] = tape.pattern(f"{like.name}_undivided", like.dtype, rest, operand.free, product.span)
            undivided = Dot(dot.precision, dot.over, tuple(args))
            value = tape.pattern(f"{name}_undivided", dot.precision, undivided, product.indices, product.span)
            for each in factors.below.elements():
                value = apply("div", value, each)
            return value
    return dot
