"""Separates a test for zero that keeps 0 * log(0) out of a sum.

before:  where(p > 0, p * g, 0)               with p = exp(x - peak) / total
after:   where(x > -inf, p * g, 0)            and, after the sum, 0 unless total > 0
Legal when what is tested is a factor of what it guards: where that underflows, the term is as good as 0 anyway.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir.expr import Apply, Const, Expr, apply, apply_all
from .terms import ONE, ZERO, Exponential, Inseparable, Offset, Scaled, Term, late, only_if


@dataclass(frozen=True)
class Guard:
    node: Apply
    op: str  # `gt` or `ne`, against 0
    tested: Expr
    value: Expr

    @staticmethod
    def of(node: Apply) -> Guard:
        match node.args:
            case (Apply("gt" | "ne" as op, (tested, Const(0))), value, Const(0)):
                return Guard(node, op, tested, value)
            case (Apply("lt" | "ne" as op, (Const(0), tested)), value, Const(0)):
                return Guard(node, "gt" if op == "lt" else op, tested, value)
            case (Apply("eq", (tested, Const(0)) | (Const(0), tested)), Const(0), value):
                return Guard(node, "ne", tested, value)
        raise Inseparable(node)

    def applied(self, tested: list[Term], terms: list[Term]) -> list[Term]:
        """The guarded value's `terms` under the guard, given those of what it tests."""
        if len(tested) != 1 or not all(set(tested[0].leaves) <= set(term.leaves) for term in terms):
            raise Inseparable(self.node)
        (factor,) = tested
        guarded = [term.times(case) for case in self._cases(factor) for term in terms]
        if self.op == "ne":  # which a NaN passes
            guarded.append(factor.times(late(lambda total: apply("mul", total, ZERO))))
        return guarded

    def _cases(self, factor: Term) -> list[Term]:
        """The ways in which the test can hold, each as gates and late conditions."""
        lowest = Const(-math.inf)
        common, plain, functions = Term(gates=factor.gates), [], list(factor.late)
        for leaf in factor.leaves:
            if isinstance(leaf, Offset):
                raise Inseparable(self.node)
            if isinstance(leaf, Exponential):
                common = common.times(Term(gates=(apply("gt", leaf.oriented(leaf.exponent.source), lowest),)))
                common = common.times(only_if(apply("gt", leaf.exponent.at(ZERO), lowest)))
            elif isinstance(leaf, Scaled):
                plain.append(leaf.source)
                functions.append(leaf.at)
            else:
                plain.append(leaf)
        scale: Expr = ONE
        for function in functions:
            scale = function(scale)

        def case(op: str) -> Term:
            gates = (apply(op, apply_all("mul", plain), ZERO),) if plain else ()
            return common.times(Term(gates=gates)).times(only_if(apply(op, scale, ZERO)))

        return [case(self.op), case("lt")] if plain and self.op == "gt" else [case(self.op)]
