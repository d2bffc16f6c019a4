"""Rewrites the products of a backward pass, by what the forward pass has already computed or ruled out.

*Reassociation.* A sum over a product's result is taken before the product, where the forward pass has that sum:

before:  y = MM(p, v, j);  d_p = MM(d_y, v, d);  t = sum(p * d_p, j)            a sweep, with a product in it
after:   y = MM(p, v, j);                        t = sum(d_y * y, d)            one short row

*Masks.* An operand that a mask of -inf has made 0 gets that mask, so that `tile` can skip the tiles which it shuts out.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator

from ...ir.errors import Span
from ...ir.expr import Dot, Expr, Read, Reduce, apply, apply_all, positions_in
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType
from .cotangents import ZERO
from .factors import Homes, conjuncts, factors_of, homes_in, mask_under, written_out
from .primitives import operation_of
from .tape import Tape


def with_cheaper_products(tape: Tape, forward: list[Step], backward: list[Step]) -> None:
    """Adds the `backward` steps to the tape."""
    homes = homes_in([*forward, *backward])
    products = defaultdict[Expr, list[Definition]](list)  # of the forward pass, by each operand
    for each in homes_in(forward).values():
        for operand in each.body.args if isinstance(each.body, Dot) else ():
            products[operand].append(each)
    for step in backward:
        if is_plain_nest(step):
            (old,) = step.definitions
            if isinstance(old.body, Dot):
                operands = tuple(_masked(tape, each, old.body, old.span, homes) for each in old.body.args)
                body: Expr = Dot(old.body.precision, old.body.over, operands)
            else:
                body = next(_reassociated(tape, old, homes, products), old.body)
            step = Nest(step.name, (dataclasses.replace(old, body=body),))
        tape.steps.append(step)


def _masked(tape: Tape, operand: Expr, product: Dot, span: Span | None, homes: Homes) -> Expr:
    factors = factors_of(operand, homes, product.precision)
    found = filter(None, (mask_under(each, homes) for each in factors.above))
    masks = [mask for mask in found if not factors.masks.keys() >= {*conjuncts(mask, homes)}]
    if not (masks and isinstance(operand, Read)):
        return operand
    value, like = apply("where", apply_all("and", masks), operand, ZERO), operand.tensor
    return tape.pattern(f"{like.name}_masked", like.dtype, value, operand.free, span)


def _reassociated(
    tape: Tape, total: Definition, homes: Homes, products: dict[Expr, list[Definition]]
) -> Iterator[Expr]:
    if not (isinstance(total.body, Reduce) and len(total.body.args) == 1 and operation_of(total.body) == "add"):
        return
    over, terms = set(total.body.over), factors_of(total.body.args[0], homes, DType.F32)
    for factor in terms.above:
        if not isinstance(inner := written_out(factor, homes), Dot) or positions_in(inner.over) > positions_in(over):
            continue
        rest = dataclasses.replace(terms, above=terms.above - Counter([factor]))
        for cotangent, shared in (inner.args, inner.args[::-1]):
            for known in products.get(shared, ()) if over.isdisjoint(cotangent.free) else ():
                assert isinstance(known.body, Dot)
                weights = known.body.args[known.body.args[0] is shared]
                left = rest.over(factors_of(weights, homes, known.body.precision))
                is_alike = set(known.body.over) == over and set(inner.over).isdisjoint(total.body.args[0].free)
                if is_alike and left and over.isdisjoint(left.product.free):
                    row, name = apply("mul", cotangent, Read(known.tensor, known.indices)), f"{total.tensor.name}_row"
                    summed = tape.summed(name, DType.F32, row, inner.over, known.indices, total.span)
                    left.above[summed] += 1
                    yield left.product
