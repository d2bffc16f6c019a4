"""Rewrites the products of a backward pass, by what the forward pass has already computed or ruled out.

*Reassociation.* A sum over a product's result is taken before the product, where the forward pass has that sum:

before:  y = MM(p, v, j);  d_p = MM(d_y, v, d);  t = sum(p * d_p, j)            a sweep, with a product in it
after:   y = MM(p, v, j);                        t = sum(d_y * y, d)            one short row

*Masks.* A factor or a term that a mask of -inf has made 0 gets that mask, so that `tile` can skip what it shuts out.

*Scales.* A constant factor of an operand that is larger than the product is applied to the product instead.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator

from ...ir.analysis.crossing import summed_indices
from ...ir.errors import Span
from ...ir.expr import Apply, Const, Dot, Expr, Read, Reduce, apply, apply_all, positions_in
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType, Tensor
from ...ir.walk import with_args
from ..algebra.scales import scaled
from ..tape import Tape
from .cotangents import ZERO
from .factors import Homes, conjuncts, factors_of, homes_in, mask_under, written_out
from .primitives import operation_of

_WIDE_RANGE = DType.BF16, DType.F32
_MOST_DEPTH, _MOST_SCALE = 8, 2.0**16  # limits on the work, and on what an operand loses of its range


def with_cheaper_products(tape: Tape, forward: list[Step], backward: list[Step]) -> None:
    """Adds the `backward` steps to the tape."""
    homes = homes_in([*forward, *backward])
    products = defaultdict[Expr, list[Definition]](list)  # of the forward pass, by each operand
    for each in homes_in(forward).values():
        for operand in each.body.args if isinstance(each.body, Dot) else ():
            products[operand].append(each)
    scales = _Scales(tape, homes)
    for step in backward:
        if is_plain_nest(step):
            (old,) = step.definitions
            if isinstance(old.body, Dot):
                operands = tuple(_masked(tape, each, old.body.precision, old.span, homes) for each in old.body.args)
                body = scales.applied_late(Dot(old.body.precision, old.body.over, operands), old)
            else:
                body = next(_reassociated(tape, old, homes, products), old.body)
            if body is old.body and isinstance(body, Reduce) and summed_indices(body):
                body = with_args(body, [_masked(tape, body.args[0], DType.F32, old.span, homes)])
            step = Nest(step.name, (dataclasses.replace(old, body=body),))
        tape.steps.append(step)


class _Scales:
    """Takes constant factors out of the operands of products. In f16, one may be what keeps an operand in range."""

    def __init__(self, tape: Tape, homes: Homes) -> None:
        self._tape, self._homes = tape, homes
        self._known: dict[Expr, tuple[Expr, float]] = {}

    def applied_late(self, dot: Dot, product: Definition) -> Expr:
        place = max(range(2), key=lambda each: positions_in(dot.args[each].free))
        if dot.precision not in _WIDE_RANGE or positions_in(dot.args[place].free) <= positions_in(dot.free):
            return dot
        args = list(dot.args)
        args[place], scale = self._parted(args[place], _MOST_DEPTH)
        if scale == 1:
            return with_args(dot, args)
        name = self._unscaled_name(product.tensor)
        unscaled = self._tape.pattern(name, DType.F32, with_args(dot, args), product.indices, product.span)
        return apply("mul", unscaled, Const(scale))

    def _unscaled_name(self, tensor: Tensor) -> str:
        return f"{self._tape.names.wanted(tensor.name).removesuffix('_unscaled')}_unscaled"

    def _parted(self, node: Expr, depth: int) -> tuple[Expr, float]:
        """The value without a scale, and that scale. It looks through so many patterns."""
        if found := scaled(node):
            value, scale = self._parted(found[1], depth)
            scale *= found[2].value ** (1 if found[0] == "mul" else -1)
            return (value, scale) if 1 / _MOST_SCALE < scale < _MOST_SCALE else (node, 1)
        match node:
            case Apply("where", (mask, inner, Const(0.0))):
                value, scale = self._parted(inner, depth)
                return apply("where", mask, value, ZERO), scale
            case Apply("mul", (cotangent, slope)):
                value, scale = self._parted(cotangent, depth)
                return apply("mul", value, slope), scale
            case Read(tensor) if depth and tensor.dtype in _WIDE_RANGE and tensor in self._homes:
                if node not in self._known:
                    value, scale = self._parted(old := written_out(node, self._homes), depth - 1)
                    name, span = self._unscaled_name(tensor), self._homes[tensor].span
                    value = node if value is old else self._tape.pattern(name, tensor.dtype, value, node.free, span)
                    self._known[node] = value, scale
                return self._known[node]
        return node, 1


def _masked(tape: Tape, operand: Expr, precision: DType, span: Span | None, homes: Homes) -> Expr:
    factors = factors_of(operand, homes, precision)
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
