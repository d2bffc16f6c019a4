"""A cotangent: how much the loss changes with a value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.expr import Const, Expr, apply, apply_all
from ...ir.types import DType

ZERO, ALWAYS = Const(0.0), Const(True)


@dataclass(frozen=True)
class Cotangent:
    """It is `value` where it is `live`, and exactly 0 elsewhere.

    The two stay apart through elementwise work. Were they joined at a `where`, the 0 would go on to meet the slope of
    what was shut out, which is often NaN: that is why it was shut out.
    """

    value: Expr
    live: Expr = ALWAYS

    @property
    def zeroed(self) -> Expr:
        return apply("where", self.live, self.value, ZERO)

    def only(self, condition: Expr) -> Cotangent:
        return Cotangent(self.value, self.live if condition is self.live else apply("and", self.live, condition))


def added(parts: Sequence[Cotangent]) -> Cotangent:
    if not parts:
        return Cotangent(ZERO)
    if len(conditions := dict.fromkeys(each.live for each in parts)) == 1:
        return Cotangent(apply_all("add", (each.value for each in parts)), parts[0].live)
    return Cotangent(apply_all("add", (each.zeroed for each in parts)), apply_all("or", conditions))


def cotangent_type(dtype: DType) -> DType:
    """Gradients are often tiny, and of the narrow types only bf16 has the range for them."""
    return DType.BF16 if dtype.widened is DType.BF16 else DType.F32
