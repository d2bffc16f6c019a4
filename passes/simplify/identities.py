"""Scalar identities, each a small rule. `simplify` applies them to each pattern, and `tile` to whole formulas."""

from __future__ import annotations

import dataclasses
import math

from ...ir.analysis.positions import range_of
from ...ir.combiners import guarded
from ...ir.expr import (
    BUILTIN_COMBINERS,
    Apply,
    Const,
    Dot,
    Expr,
    Read,
    Reduce,
    Scan,
    apply,
    combiner_of,
    constant,
    is_one_of,
    reduce,
    scan,
)
from ...ir.types import DType
from ...ir.walk import rewrite

_HIGHEST_EXPANDED_POWER = 8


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


def without_stop(node: Expr) -> Expr | None:
    """stop_gradient(x) = x, now that any gradients have been derived. A user's combiner may hold one too."""
    match node:
        case Apply("stop_gradient", (x,)):
            return x
        case Reduce(combiner) | Scan(combiner) if not combiner.is_predefined:
            new = rewrite(combiner.merged, lambda each: without_stop(each) or each)
            if (merged := tuple(new[each] for each in combiner.merged)) != combiner.merged:
                bare = dataclasses.replace(combiner, merged=merged)
                if isinstance(node, Scan):
                    return simplified(Scan(bare, node.args, node.part, node.is_backward))
                return simplified(Reduce(bare, node.over, node.args, node.part))
    return None


def chosen_maximum(node: Expr) -> Expr | None:
    """where(x > y, x, max(x, y)) = max(x, y)"""
    match node:
        case Apply("where", (Apply("gt", (x, y)), chosen, Apply("max") as other)) if (chosen, other.args) == (
            x,
            (x, y),
        ):
            return other
    return None


def same_choices(node: Expr) -> Expr | None:
    """where(c, x, x) = x, which is what is left of a choice between a value and its `stop_gradient`."""
    return node.args[1] if is_one_of(node, "where") and node.args[1] is node.args[2] else None


def small_power(node: Expr) -> Expr | None:
    """x ** 3 = x * x * x: faster than `pow`, and a product is something that the algebra can take apart."""
    match node:
        case Apply("pow", (x, Const(power))) if power in range(1, _HIGHEST_EXPANDED_POWER + 1):
            product = x
            for _ in range(int(power) - 1):
                product = apply("mul", product, x)
            return product
    return None


def power_of_two(node: Expr) -> Expr | None:
    """2 ** x = exp2(x). With another base, the product in the exponent would round."""
    match node:
        case Apply("pow", (Const(2.0), x)) if x.dtype is DType.F32:
            return apply("exp2", x)
    return None


def squared_magnitude(node: Expr) -> Expr | None:
    """abs(x) * abs(x) = x * x"""
    match node:
        case Apply("mul", (Apply("abs", (x,)), other)) if other is node.args[0]:
            return apply("mul", x, x)
    return None


def whole_comparison(node: Expr) -> Expr | None:
    """i <= 127.5 is i <= 127, which interval analysis understands."""
    match node:
        case Apply("lt" | "le" | "gt" | "ge" as op, (Apply("to_f32", (whole,)), Const(limit))):
            if whole.dtype is DType.I32 and abs(limit) < 2**23:
                return apply(op, whole, Const((math.floor if op in ("le", "gt") else math.ceil)(limit)))
    return None


def empty_reduction(node: Expr) -> Expr | None:
    """A reduction over no positions is its identity. With these gone, no factor can be moved out of an empty sum."""
    if isinstance(node, Reduce | Dot) and any(index.axis.size == 0 for index in node.over):
        return combiner_of(node).identity[node.part if isinstance(node, Reduce) else 0]
    return None


def empty_read(node: Expr) -> Expr | None:
    """Every position of an empty tensor is out of range, so any value will do."""
    return constant(0, node.dtype) if isinstance(node, Read) and 0 in node.tensor.shape else None


def builtin_part(node: Expr) -> Expr | None:
    """A part of a user's reduction that only adds is a sum, which the algebra and the emitters know more about."""
    if not isinstance(node, Reduce | Scan) or node.combiner.is_predefined:
        return None
    if not (op := node.combiner.operation(node.part)) or op not in BUILTIN_COMBINERS:
        return None
    terms = node.args[node.part]
    plain = scan(op, node.along, terms, node.is_backward) if isinstance(node, Scan) else reduce(op, node.over, terms)
    return plain if plain.combiner.identity[0] is node.combiner.identity[node.part] else None


def unguarded_combiner(node: Expr) -> Expr | None:
    """The front end guards its own reductions, but those of a `.hrir` file may be bare."""
    return guarded(node) if isinstance(node, Reduce) and guarded(node) is not node else None


def settled_comparison(node: Expr) -> Expr | None:
    """head // 4 < 2 is true when there are 8 heads. This is what frees a `Gather` by plain arithmetic of its guard."""
    match node:
        case Apply("lt" | "le" | "gt" | "ge", (left, right)) if (ours := range_of(left)) and (
            theirs := range_of(right)
        ):
            outcomes = {apply(node.op, Const(one), Const(other)) for one in ours for other in theirs}
            return outcomes.pop() if len(outcomes) == 1 else None
    return None


def circular_shift(node: Expr) -> Expr | None:
    """((i - 1) % n + 3) % n = (i + 2) % n, so that a periodic stencil of a stencil reads each neighbour once.

    The shift comes out positive, which makes the remainder cheap. Legal when nothing could wrap.
    """
    match node:
        case Apply("mod", (position, Const(int(period)) as length)) if period > 0 and range_of(node):
            position, shift = _unshifted(position, period)
            shifted = apply("add", position, Const(shift % period)) if shift % period else position
            if ends := range_of(shifted):
                return shifted if 0 <= ends[0] <= ends[1] < period else apply("mod", shifted, length)
    return None


def _unshifted(position: Expr, period: int) -> tuple[Expr, int]:
    shift = 0
    while True:
        match position:
            case Apply("add", (inner, Const(int(by)))) | Apply("add", (Const(int(by)), inner)):
                position, shift = inner, shift + by
            case Apply("sub", (inner, Const(int(by)))):
                position, shift = inner, shift - by
            case Apply("mod", (inner, Const(int(divisor)))) if divisor == period:
                position = inner
            case _:
                return position, shift


RULES = (
    without_stop,
    chosen_maximum,
    same_choices,
    neutral_operand,
    small_power,
    power_of_two,
    squared_magnitude,
    whole_comparison,
    empty_reduction,
    empty_read,
    builtin_part,
    unguarded_combiner,
    settled_comparison,
    circular_shift,
)


def simplified(node: Expr) -> Expr:
    """What the first rule that applies makes of a node, whose operands are simplified already."""
    return next((simpler for rule in RULES if (simpler := rule(node)) is not None), node)
