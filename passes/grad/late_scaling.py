"""Scales the difference from a peak, in place of both of its sides.

before:  s = where(mask, x / 8, -inf);  e = exp(s - max(s))      both passes must round x / 8 alike, for each element
after:   u = where(mask, x, -inf);      e = exp((u - max(u)) / 8)        the scale joins that of the exponential

`tile` does the same within one kernel. Here the peak is saved for another, so it is the unscaled one that is saved.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.expr import Apply, Const, Expr, Read, Reduce, apply
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.types import DType, Tensor
from ...ir.walk import with_args
from ..algebra.scales import scaled
from ..tape import Tape, moved
from .primitives import operation_of

_UNMOVED = Const(0.0), Const(math.inf), Const(-math.inf)  # by a positive scale


class _Scaled(NamedTuple):
    op: str
    value: Expr
    scale: Const

    def of(self, value: Expr) -> Expr:
        return apply(self.op, value, self.scale)


def with_late_scaling(tape: Tape, steps: Sequence[Step]) -> list[Step]:
    """What is no longer needed stays, for the caller to drop."""
    new, known = tape.inner(), dict[Tensor, tuple[Definition, _Scaled]]()

    def parted(node: Expr) -> _Scaled | None:
        match node:
            case Read(tensor, positions) if tensor in known:
                home, found = known[tensor]
                return found._replace(value=moved(found.value, home.indices, positions))
            case Apply("where", (test, one, other)) if one in _UNMOVED and (inner := parted(other)):
                return inner._replace(value=apply("where", unscaled(test), one, inner.value))
            case Apply("where", (test, one, other)) if other in _UNMOVED and (inner := parted(one)):
                return inner._replace(value=apply("where", unscaled(test), inner.value, other))
            case Apply("stop_gradient", (x,)) | Reduce(args=(x,)) if inner := parted(x):
                is_kept = isinstance(node, Apply) or operation_of(node) == "max"
                return inner._replace(value=with_args(node, [inner.value])) if is_kept else None
        return _Scaled(*parts) if (parts := scaled(node)) else None

    def unscaled(test: Expr) -> Expr:
        """The fold knows a peak's guard only if that tests the very peak."""
        match test:
            case Apply("eq", (Apply("abs", (x,)), end)) if end in _UNMOVED[1:] and (inner := parted(x)):
                return apply("eq", apply("abs", inner.value), end)
            case Apply("eq", (x, end)) if end in _UNMOVED[1:] and (inner := parted(x)):
                return apply("eq", inner.value, end)
        return test

    def body_of(old: Definition) -> Expr:
        match old.body:
            case Apply("exp", (Apply("sub", (x, peak)),)) if (ours := parted(x)) and (theirs := parted(peak)):
                is_alike = (ours.op, ours.scale) == (theirs.op, theirs.scale) and len(peak.free) < len(x.free)
                slope = ours.scale if ours.op == "mul" else Const(1 / ours.scale.value)
                exponent = apply("mul", apply("sub", ours.value, theirs.value), slope)
                return apply("exp", exponent) if is_alike else old.body
        if old.tensor.dtype not in (DType.BF16, DType.F32) or not (found := parted(old.body)):
            return old.body
        value = new.pattern(f"{old.tensor.name}_raw", old.tensor.dtype, found.value, old.indices, old.span)
        known[old.tensor] = old, found._replace(value=value)
        return found.of(value) if old.reduces else old.body

    for step in steps:
        if is_plain_nest(step) and len(step.definitions) == 1:
            (old,) = step.definitions
            new.steps.append(Nest(step.name, (dataclasses.replace(old, body=body_of(old)),)))
        else:
            new.steps.append(step)
    return new.steps
