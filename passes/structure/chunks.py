"""An axis, cut into chunks of one length."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.expr import Apply, Const, Expr, Index, apply
from ...ir.ops import COMPARISONS
from ...ir.walk import rewrite
from ..tape import Tape, moved


@dataclass(frozen=True)
class Chunks:
    size: int  # of the axis
    number: Index
    within: Index

    @staticmethod
    def of(index: Index, length: int, tape: Tape) -> Chunks:
        name, size = index.axis.name, index.axis.size
        axes = tape.axis(f"{name}_chunk", -(-size // length)), tape.axis(f"{name}_within", length)
        return Chunks(size, *(Index(axis, 0) for axis in axes))

    @property
    def length(self) -> int:
        return self.within.axis.size

    def position(self, within: Expr | None = None) -> Expr:
        """In the axis. In a ragged last chunk it may be past the end."""
        return apply("add", apply("mul", self.number, Const(self.length)), within or self.within)

    def is_inside(self, within: Expr | None = None) -> Expr:
        return apply("lt", self.position(within), Const(self.size)) if self.size % self.length else Const(True)

    def of_value(self, value: Expr, index: Index, padding: Const, within: Expr | None = None) -> Expr:
        return apply("where", self.is_inside(within), moved(value, [index], [self.position(within)]), padding)

    def shifted(self, value: Expr) -> Expr:
        """Where it compares two positions of one chunk, or subtracts them, the chunk's start cancels."""
        start = apply("mul", self.number, Const(self.length))

        def rule(node: Expr) -> Expr:
            match node:
                case Apply(op, (Apply("add", (one, left)), Apply("add", (other, right)))) if one is other is start:
                    return apply(op, left, right) if op in (*COMPARISONS, "sub") else node
            return node

        return rewrite([value], rule)[value]

    def joined(self, value: Expr, index: Index) -> Expr:
        """A value of the chunks, at a position of the whole axis."""
        digits = [apply(op, index, Const(self.length)) for op in ("floordiv", "mod")]
        return moved(value, [self.number, self.within], digits)

    def neighbour(self, value: Expr, is_backward: bool) -> tuple[Expr, Expr]:
        """Whether a scan has passed a chunk before this one, and the value of that chunk."""
        first, step = (self.number.axis.size - 1, 1) if is_backward else (0, -1)
        previous = apply("add", self.number, Const(step))
        return apply("ne", self.number, Const(first)), moved(value, [self.number], [previous])
