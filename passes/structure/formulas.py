"""Looks through the elementwise patterns behind a value, so that a rewrite sees one formula however it was spelt."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ...ir.expr import Apply, Const, Dot, Expr, Index, Read, apply, apply_all, reduce
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType
from ...ir.walk import Substitution
from ..tape import moved

ZERO, ONE = Const(0.0), Const(1.0)
_MOST_INLINED = 64


class Patterns:
    def __init__(self, steps: Iterable[Step]) -> None:
        self.homes = {each.tensor: each for step in filter(is_plain_nest, steps) for each in step.definitions}

    def written_out(self, expr: Expr, is_wanted: Callable[[Read, Definition], bool]) -> Expr:
        """With the formula of each wanted value in the place of its read, up to a limit."""
        budget = iter(range(_MOST_INLINED))

        def formula(read: Read) -> Expr | None:
            home = self.homes.get(read.tensor)
            is_inlined = home and is_wanted(read, home) and next(budget, None) is not None
            return moved(home.body, home.indices, read.args) if home and is_inlined else None

        return Substitution(instead=formula)(expr, {})

    def over_all(self, expr: Expr, indices: Collection[Index]) -> Expr:
        """Those that are elementwise, and vary with all these indices."""
        return self.written_out(expr, lambda read, home: not home.reduces and set(indices) <= set(read.free))


@dataclass
class Factors:
    """A product, which is 0 wherever one of its masks is false."""

    masks: list[Expr] = field(default_factory=list)
    values: list[Expr] = field(default_factory=list)

    @staticmethod
    def of(root: Expr, undivided: Collection[Index] = ()) -> Factors:
        """A quotient stays whole if its divisor varies with one of the `undivided` indices."""
        found, pending = Factors(), [root]
        while pending and len(found.values) + len(found.masks) < _MOST_INLINED:
            match node := pending.pop():
                case Apply("mul", args) | Apply("and", args) if node.dtype is not DType.I32:
                    pending += args[::-1]
                case Apply("div", (x, divisor)) if x is not ONE and set(undivided).isdisjoint(divisor.free):
                    pending += apply("div", ONE, divisor), x
                case Apply("where", (test, x, Const(0.0))):
                    pending += x, test
                case Apply("where", (test, Const(0.0), x)):
                    pending += x, apply("not", test)
                case Apply("to_f32" | "to_i32", (x,)) if x.dtype is DType.BOOL:
                    pending.append(x)
                case Apply("exp" | "exp2" as op, (Apply("where", (test, x, Const(low))),)) if low == -float("inf"):
                    pending += apply(op, x), test
                case Apply("round_f32", (x,)):
                    pending.append(x)
                case _:
                    (found.masks if node.dtype is DType.BOOL else found.values).append(node)
        return Factors(values=[root]) if pending else found

    def only(self, is_kept: Callable[[Expr], bool]) -> Factors:
        return Factors(list(filter(is_kept, self.masks)), list(filter(is_kept, self.values)))

    def times(self, *others: Expr) -> Expr:
        factors = [each for each in (*others, *self.values) if each is not ONE]
        return apply("where", apply_all("and", [Const(True), *self.masks]), apply_all("mul", factors or [ONE]), ZERO)


def with_first_body(step: Step, body: Expr) -> Nest:
    """Before fusion, a nest has one pattern and then perhaps the result that copies it."""
    assert isinstance(step, Nest)
    return Nest(step.name, (dataclasses.replace(step.definitions[0], body=body), *step.definitions[1:]))


def contracted(precision: DType, left: Expr, right: Expr, over: Sequence[Index]) -> Expr:
    """A sum of products, or of `left` alone."""
    if not over:
        return apply("mul", left, right)
    return reduce("add", tuple(over), left) if right is ONE else Dot(precision, tuple(over), (left, right))
