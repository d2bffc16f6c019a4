"""Takes the logarithm of a product apart.

before:  log(exp(x) / t)        log(w / t)
after:   x - log(t)             log|w| - log|t|, and NaN where the signs of w and t differ
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...ir.expr import Apply, Const, Expr, apply, apply_all
from .terms import ONE, ZERO, Term

_BASES = {"exp": 1.0, "log": 1.0, "exp2": math.log(2), "log2": math.log(2)}


@dataclass(frozen=True)
class Logarithm:
    op: str
    varying: Expr  # the one factor that varies
    others: tuple[tuple[str, Expr], ...]  # each with `mul` or `div`, in the order that the program applied them

    @staticmethod
    def of(node: Apply, varies: Callable[[Expr], bool]) -> Logarithm:
        (value,), others = node.args, list[tuple[str, Expr]]()
        while isinstance(value, Apply) and value.op in ("mul", "div", "round_f32"):
            varying, *rest = sorted(value.args, key=varies, reverse=True)
            if any(map(varies, rest)) or (value.op == "div" and varying is not value.args[0]):
                break
            others += [(value.op, other) for other in rest]
            value = varying
        return Logarithm(node.op, value, tuple(reversed(others)))

    @property
    def of_magnitudes(self) -> bool:
        """Unless the factor is an exponential, it and the others might all be negative."""
        return not (isinstance(self.varying, Apply) and self.varying.op in ("exp", "exp2"))

    @property
    def as_sum(self) -> Expr:
        def logarithm(x: Expr) -> Expr:
            return apply(self.op, apply("abs", x) if self.of_magnitudes else x)

        result = logarithm(self.varying)
        if isinstance(self.varying, Apply) and not self.of_magnitudes:
            ratio = _BASES[self.varying.op] / _BASES[self.op]
            result = self.varying.args[0] if ratio == 1 else apply("mul", self.varying.args[0], Const(ratio))
        for op, other in self.others:
            result = apply("add" if op == "mul" else "sub", result, logarithm(other))
        return result

    def undefined(self) -> list[Term]:
        """Terms that are NaN if the product is negative anywhere, and otherwise 0."""
        if not self.of_magnitudes:
            return []
        signs = (apply("where", apply("lt", other, ZERO), Const(-1.0), ONE) for _, other in self.others)
        sign = apply_all("mul", signs)

        def mismatch(ours: str, theirs: str) -> Term:
            outcome = apply("where", apply(theirs, sign, ZERO), Const(math.nan), ZERO)
            return Term(gates=(apply(ours, self.varying, ZERO),), late=(lambda _: outcome,))

        return [mismatch("lt", "gt"), mismatch("gt", "lt")]
