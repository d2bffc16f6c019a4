"""Writes a sum of products as the `MM` that it is, so that every spelling is fused and packed alike.

before:  mul[m, k, n] = x[m, k] * w[n, k];  div = mul / 8;  out[m, n] = reduce add(div[m, k, n] over k)
after:   out[m, n] = dot(x[m, k], w[n, k] over k) / 8

Only a moderate constant leaves the sum. Other factors are never regrouped: `x * s` may overflow where `x * w * s`
does not.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ...ir.expr import Apply, Dot, Expr, Read, Reduce, apply, positions_in
from ...ir.graph import Definition
from ...ir.program import Step, is_plain_nest
from ...ir.target import Target
from ...ir.types import DType, Tensor
from ...ir.walk import Substitution, rewrite, with_args
from ..algebra.scales import scaled
from ..simplify.dead_code import live_steps
from ..tile.inlining import as_product

_MOST_EXACT_COUNT = 2**24  # in f32


def with_products(steps: list[Step], results: set[Tensor], target: Target) -> list[Step]:
    readers = Counter([*results, *(tensor for step in steps for tensor in step.reads)])
    alone = (step.definitions[0] for step in steps if is_plain_nest(step) and len(step.definitions) == 1)
    terms = {each.tensor: each for each in alone if readers[each.tensor] == 1}

    def rule(node: Expr) -> Expr:
        return _product(node, terms) or (target.limits and _count(node)) or node

    def rewritten(step: Step) -> Step:
        if not is_plain_nest(step):
            return step
        new = rewrite(step.expressions, rule)
        return step if all(new[each] is each for each in step.expressions) else step.with_expressions(new)

    new = list(map(rewritten, steps))
    return steps if new == steps else live_steps(new, set(results))


def _product(node: Expr, terms: Mapping[Tensor, Definition]) -> Expr | None:
    """`terms` are the values that have one reader."""
    match node:
        case Reduce(args=(Read(tensor) as read,)) if tensor in terms:
            term = Substitution({tensor: (terms[tensor].indices, terms[tensor].body)})(read, {})
            if (found := scaled(term)) and (inner := _product(with_args(node, [found[1]]), terms)):
                return apply(found[0], inner, found[2])
            dot = as_product(with_args(node, [term]), tensor.dtype)
            return dot if dot and all(isinstance(each, Read) for each in dot.args) else None
    return None


def _count(node: Expr) -> Expr | None:
    """A matrix engine takes no integers, but a product of bools is exact in floats."""
    match node:
        case Dot(DType.I32, over, (Apply("to_i32", (left,)), Apply("to_i32", (right,)))):
            if node.is_matrix and left.dtype is right.dtype is DType.BOOL and positions_in(over) <= _MOST_EXACT_COUNT:
                return apply("to_i32", Dot(DType.BF16, over, (apply("to_f32", left), apply("to_f32", right))))
    return None
