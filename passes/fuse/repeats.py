"""Makes one value of two that were written alike, where a meeting sets one against the other.

before:  s = dot(a, b);  s_2 = dot(a, b);  s == max(s_2)
after:   s = dot(a, b);                    s == max(s)

Unfused, the two are the same kernel twice. Fused into different nests, they might differ in their last bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...ir.analysis.lineage import Lineage, union
from ...ir.expr import Expr, Read
from ...ir.graph import Nest
from ...ir.program import Loop, Program, Step, is_plain_nest, map_steps
from ...ir.types import Tensor
from ...ir.walk import rewrite
from ..simplify.dead_code import live_steps


def without_repeats(program: Program) -> Program:
    firsts: dict[Tensor, Tensor] = {}
    _find_repeats(program.body, {}, firsts)
    if not firsts:
        return program
    lineage = Lineage(_redirected(program, firsts))
    met = {value.tensor for value in lineage.among(union(map(lineage.frontier, lineage.meetings)))}
    merged = _redirected(program, {repeat: first for repeat, first in firsts.items() if first in met})
    return merged.with_body(live_steps(merged.body, set(program.outputs)))


def _find_repeats(body: Iterable[Step], known: dict[object, Tensor], firsts: dict[Tensor, Tensor]) -> None:
    for step in body:
        if isinstance(step, Loop):
            _find_repeats(step.body, dict(known), firsts)
        for each in step.definitions if is_plain_nest(step) else ():
            formula = each.tensor.dtype, each.indices, rewrite([each.body], _reading(firsts))[each.body]
            if formula in known:
                firsts[each.tensor] = known[formula]
            elif each.stored:
                known[formula] = each.tensor


def _reading(firsts: dict[Tensor, Tensor]) -> Callable[[Expr], Expr]:
    return lambda node: Read(firsts.get(node.tensor, node.tensor), node.args) if isinstance(node, Read) else node


def _redirected(program: Program, firsts: dict[Tensor, Tensor]) -> Program:
    def changed(step: Step) -> Step:
        return step.with_expressions(rewrite(step.expressions, _reading(firsts))) if isinstance(step, Nest) else step

    return program.with_body(map_steps(program.body, changed))
