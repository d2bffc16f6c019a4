"""Sorts tokens by an id that has few values, into blocks that each hold one id. No token is dropped.

It is a counting sort. Each id gets as many whole blocks as its tokens need, so there is always room for them all.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.errors import Span
from ...ir.expr import Const, Expr, Index, Read, apply, is_in_range, positions_in, reduce, scan
from ...ir.graph import Scatter
from ...ir.packing import pack
from ...ir.types import DType
from ..simplify.reshaping import digits_of
from ..tape import Tape, moved
from .formulas import ZERO


def most_blocks(tokens: int, values: int, length: int) -> int:
    """Each value that occurs may leave all but one place of a block empty."""
    return (tokens + min(values, tokens) * (length - 1)) // length


class Routing:
    """An id that is out of range counts as one more value, `count`."""

    def __init__(self, ids: Expr, count: int, length: int, tape: Tape, name: str, span: Span | None) -> None:
        self._tape, self._name, self._span, self._tokens = tape, name, span, ids.free
        self._sorted: dict[tuple[Expr, DType], Expr] = {}
        size, step = positions_in(ids.free), Const(length)
        axes = {"pair": size, "id": count + 1, "block": most_blocks(size, count + 1, length), "row": length}
        token, value, self.block, self.row = (Index(tape.axis(f"{name}_{word}", n), 0) for word, n in axes.items())

        own = self._at(ids, token)
        own = self._stored("ids", apply("where", is_in_range(own, count), own, Const(count)))
        hits = apply("to_i32", apply("eq", own, value))
        seen = self._stored("seen", scan("add", token, hits), [value, token])
        blocks = apply("floordiv", apply("add", moved(seen, [token], [Const(size - 1)]), Const(length - 1)), step)
        ends = self._stored("ends", scan("add", value, blocks))
        self._value, self._ends, self._starts = value, ends, apply("sub", ends, blocks)
        place = moved(apply("add", apply("mul", self._starts, step), apply("sub", seen, Const(1))), [value], [own])
        place = self._stored("places", place)
        self._place = moved(place, [token], [pack(ids.free)])

        slots = tape.tensor(f"{name}_tokens", DType.I32, [tape.axis(f"{name}_slot", self.block.axis.size * length)])
        tape.store(slots, Const(-1), span, Scatter("max", (token,), (place,), token))
        self._source = Read(slots, (pack([self.block, self.row]),))
        self.id_of_block = self._stored(
            "block_ids", reduce("add", (value,), apply("to_i32", apply("le", ends, self.block)))
        )

    def sorted(self, value: Expr, dtype: DType, name: str) -> Expr:
        """By block and row, with zeros where there is no token."""
        if (value, dtype) not in self._sorted:
            body = apply("where", apply("ge", self._source, Const(0)), self._at(value, self._source), ZERO)
            order = [self.block, self.row, *value.free]
            self._sorted[value, dtype] = self._tape.pattern(f"{name}_sorted", dtype, body, order, self._span)
        return self._sorted[value, dtype]

    def put_back(self, value: Expr) -> Expr:
        """It is read from memory: computed for each token, it would again need a matrix for each."""
        digits = (apply(op, self._place, Const(self.row.axis.size)) for op in ("floordiv", "mod"))
        return moved(self._tape.fenced(value, self._span), [self.block, self.row], digits)

    def is_of(self, value: Index) -> Expr:
        """Whether a block holds that value's tokens, as the bounds that a loop over the blocks can skip by."""
        start, end = (moved(each, [self._value], [value]) for each in (self._starts, self._ends))
        return apply("and", apply("ge", self.block, start), apply("lt", self.block, end))

    def _at(self, value: Expr, token: Expr) -> Expr:
        return moved(value, self._tokens, digits_of(token, tuple(each.axis for each in self._tokens)))

    def _stored(self, name: str, body: Expr, order: Sequence[Index] = ()) -> Expr:
        return self._tape.fenced(
            self._tape.pattern(f"{self._name}_{name}", DType.I32, body, order, self._span), self._span
        )
