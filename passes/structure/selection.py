"""What the ways to select and to sort have in common: their entries, the order of those, and counting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.analysis.positions import range_of
from ...ir.expr import Const, Expr, Index, Read, apply, reduce
from ...ir.graph import Definition, Nest
from ...ir.types import DType
from ..tape import Tape, moved

LOWEST_KEY = Const(-(2**31))


@dataclass(frozen=True)
class Entries:
    """One for each position `along` an index. The greater key comes first, and of equal keys the lower tie."""

    along: Index
    key: Expr
    tie: Expr  # no two are equal
    payload: Expr
    limit: int  # above every tie

    def at(self, position: Expr, along: Index) -> Entries:
        """Past the end there is padding, which comes after every entry."""
        size, ends = self.along.axis.size, range_of(position)
        key, tie, payload = (moved(each, [self.along], [position]) for each in (self.key, self.tie, self.payload))
        assert ends
        if ends[1] < size:
            return Entries(along, key, tie, payload, self.limit)
        is_real = apply("lt", position, Const(size))
        if self.tie is not self.along:
            tie = apply("where", is_real, tie, apply("add", position, Const(self.limit - size)))
        payload = tie if self.payload is self.tie else payload
        return Entries(along, apply("where", is_real, key, LOWEST_KEY), tie, payload, self.limit + ends[1] + 1 - size)


@dataclass(frozen=True)
class Selection:
    """Writes the nests for one result. All that they store has its `rows` too."""

    tape: Tape
    rows: tuple[Index, ...]
    result: Definition

    def index(self, name: str, size: int) -> Index:
        return Index(self.tape.axis(name, size), 0)

    def stored(self, name: str, own: tuple[Index, ...], bodies: Sequence[Expr]) -> list[Expr]:
        """Makes one nest of them, and reads them back."""
        indices, name = (*self.rows, *own), f"{self.result.tensor.name}_{name}"
        axes = [each.axis for each in indices]
        made = {each: self.tape.tensor(name, DType.I32, axes) for each in dict.fromkeys(bodies)}
        definitions = tuple(Definition(tensor, indices, body, self.result.span) for body, tensor in made.items())
        self.tape.steps.append(Nest(definitions[0].tensor.name, definitions))
        return [Read(made[each], indices) for each in bodies]

    def counted(
        self, entries: Entries, rank: Index, wanted: Sequence[Expr], outer: tuple[Index, ...] = ()
    ) -> list[Expr]:
        """What is `wanted` of the entry that has this rank, which is how many come before it."""
        along = entries.along
        other = self.index("rival", along.axis.size)
        key, tie = (moved(each, [along], [other]) for each in (entries.key, entries.tie))
        wins_tie = apply("and", apply("eq", key, entries.key), apply("lt", tie, entries.tie))
        is_before = apply("or", apply("gt", key, entries.key), wins_tie)
        (own,) = self.stored("ranks", (*outer, along), [reduce("add", (other,), apply("to_i32", is_before))])
        return [reduce("add", (along,), apply("where", apply("eq", own, rank), each, Const(0))) for each in wanted]
