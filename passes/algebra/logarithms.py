"""Takes the logarithm of a product apart, where the parts cannot cancel.

before:  log(exp(x - peak) / t)                      log(w / sum(w))
after:   (x - p) + log(exp(p - peak) / t)            log(|w| / p) + log(p / |sum(w)|), and NaN where the signs differ

What is left for the end is the program's own product, at the pivot `p`. A difference of logarithms would round each.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...ir.expr import Apply, Const, Expr, Reduce, apply, is_one_of
from .terms import ONE, ZERO, Affine, Inseparable, Share, Term

_BASES = {"exp": 1.0, "log": 1.0, "exp2": math.log(2), "log2": math.log(2)}


@dataclass(frozen=True)
class Logarithm:
    node: Apply
    varying: Expr  # the one factor that varies
    others: tuple[tuple[str, Expr], ...]  # each with `mul` or `div`, in the order that the program applied them

    @staticmethod
    def of(node: Apply, varies: Callable[[Expr], bool]) -> Logarithm:
        (value,), others = node.args, list[tuple[str, Expr]]()
        while is_one_of(value, "mul", "div", "round_f32"):
            varying, *rest = sorted(value.args, key=varies, reverse=True)
            if any(map(varies, rest)) or (value.op == "div" and varying is not value.args[0]):
                break
            others += [(value.op, other) for other in rest if other is not ONE]
            value = varying
        return Logarithm(node, value, tuple(reversed(others)))

    @property
    def is_of_exponential(self) -> bool:
        return isinstance(self.varying, Apply) and self.varying.op in ("exp", "exp2")

    def as_affine(self, exponent: Affine) -> Affine:
        """Given what the varying factor is the exponential of."""
        assert isinstance(self.varying, Apply)
        op, ratio = self.varying.op, _BASES[self.varying.op] / _BASES[self.node.op]
        slope = exponent.slope if ratio == 1 else apply("mul", exponent.slope, Const(ratio))

        def at(pivot: Expr) -> Expr:
            return apply(self.node.op, self._product_with(apply(op, exponent.at(pivot))))

        return Affine(self.node, exponent.source, slope, at)

    def as_share(self) -> Share:
        """Over their mean, say, the values would have logarithms of both signs, which cancel in a sum."""
        match self.others:
            case (("div", total),) | (("mul", Apply("div", (Const(1), total))),) if _is_total(total, self.varying):
                return Share(
                    self.node, self.varying, lambda p: apply(self.node.op, apply("abs", self._product_with(p)))
                )
        raise Inseparable(self.node)

    def undefined(self) -> list[Term]:
        """Terms that are NaN if a share is negative anywhere, and otherwise 0."""

        def mismatch(ours: str, theirs: str) -> Term:
            outcome = apply("where", apply(theirs, self.others[0][1], ZERO), Const(math.nan), ZERO)
            return Term(gates=(apply(ours, self.varying, ZERO),), late=(lambda _: outcome,))

        return [mismatch("lt", "gt"), mismatch("gt", "lt")]

    def _product_with(self, factor: Expr) -> Expr:
        for op, other in self.others:
            factor = apply(op, factor, other)
        return factor


def _is_total(total: Expr, part: Expr) -> bool:
    """Whether it is at least the size of every part, if all have one sign."""
    match total:
        case Apply("add" | "max", (inner, Const(least)) | (Const(least), inner)) if least >= 0:
            return _is_total(inner, part)
        case Reduce(combiner, args=(operand,)):
            return operand is part and combiner.name == "add"
    return False
