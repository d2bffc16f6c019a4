"""An elementwise value as a product of factors, looked at through the patterns that it is made of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ...ir.expr import Apply, Const, Expr, Read, Scan, apply, apply_all
from ...ir.graph import Definition
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType, Tensor
from ..tape import moved
from .cotangents import ZERO
from .derivatives import PASSING

Homes = Mapping[Tensor, Definition]

_MOST_STEPS = 64  # a long chain is left as a factor, so that the work stays linear in the program


@dataclass
class Factors:
    """The value is 0 unless all the `masks` hold."""

    constant: float = 1.0
    above: Counter[Expr] = field(default_factory=Counter)
    below: Counter[Expr] = field(default_factory=Counter)
    masks: dict[Expr, None] = field(default_factory=dict)

    def over(self, other: Factors) -> Factors | None:
        """What is left without the other's factors, if it has them all."""
        if not (other.above <= self.above and other.below <= self.below and other.masks.keys() <= self.masks.keys()):
            return None
        masks = {each: None for each in self.masks if each not in other.masks}
        return Factors(self.constant / other.constant, self.above - other.above, self.below - other.below, masks)

    @property
    def product(self) -> Expr:
        value = apply_all("mul", [*self.above.elements(), Const(self.constant)])
        for each in self.below.elements():
            value = apply("div", value, each)
        return apply("where", apply_all("and", [Const(True), *self.masks]), value, ZERO)


def homes_in(steps: Iterable[Step]) -> dict[Tensor, Definition]:
    return {each.tensor: each for step in steps if is_plain_nest(step) for each in step.definitions}


def factors_of(value: Expr, homes: Homes, precision: DType) -> Factors:
    """For a product of that `precision`, which makes a cast to its own type needless."""
    found, pending, steps = Factors(), [(value, 1)], 0
    while pending:
        (node, power), steps = pending.pop(), steps + 1
        match written_out(node, homes) if steps < _MOST_STEPS else None:
            case Const(float(factor)) if 2.0**-30 < abs(factor) < 2.0**30:
                found.constant *= factor**power
            case Apply("mul" | "div" as op, (left, right)):
                pending += [(left, power), (right, power if op == "mul" else -power)]
            case Apply("neg", (inner,)):
                pending += [(inner, power), (Const(-1.0), 1)]
            case Apply("where", (mask, inner, Const(0.0))) if power > 0:
                found.masks |= dict.fromkeys(conjuncts(mask, homes))
                pending.append((inner, power))
            case Apply("where", (mask, Const(0.0), inner)) if power > 0:
                found.masks |= dict.fromkeys(conjuncts(apply("not", mask), homes))
                pending.append((inner, power))
            case Apply(op, (inner,)) if op in ("strict", "round_f32", f"round_{precision}"):
                pending.append((inner, power))
            case Read() as other if other is not node:
                pending.append((other, power))
            case _:
                (found.above if power > 0 else found.below)[node] += 1
    return found


def mask_under(factor: Expr, homes: Homes) -> Expr | None:
    """The `mask` in exp(where(mask, x, -inf) - peak), which is 0 wherever that fails and the row is not all NaN."""
    match written_out(factor, homes):
        case Apply("exp" | "exp2", (exponent,)):
            pass
        case _:
            return None
    for _ in range(_MOST_STEPS):
        match written_out(exponent, homes):
            case Apply("where", (mask, _, Const(value))) if value == -math.inf:
                return mask
            case Apply("where", (mask, Const(value), _)) if value == -math.inf:
                return apply("not", mask)
            case Apply("mul" | "div", (exponent, Const(value))) if value > 0:
                pass
            case Apply(op, (exponent, *_)) if op in ("add", "sub", *PASSING):
                pass
            case _:
                break
    return None


def written_out(node: Expr, homes: Homes) -> Expr:
    """The formula of an element that is read, or else the node itself."""
    if isinstance(node, Read) and (home := homes.get(node.tensor)) and not isinstance(home.body, Scan):
        return moved(home.body, home.indices, node.args)
    return node


def conjuncts(mask: Expr, homes: Homes) -> list[Expr]:
    found, pending = list[Expr](), [mask]
    for steps, node in enumerate(pending):
        match written_out(node, homes) if steps < _MOST_STEPS else None:
            case Apply("and", both):
                pending += both
            case Apply() | Read() as formula if formula is not node:
                pending.append(formula)
            case _:
                found.append(node)
    return found
