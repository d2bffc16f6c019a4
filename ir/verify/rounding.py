"""One value, one rounding: what a graph must keep to, once its nests are settled.

On the chip a narrow float is computed as f32, and memory rounds it to its type. So where the boundaries between nests
lie decides which values are rounded, and fusing may compute one value in several kernels. These rules keep that from
showing:

1. All the readers of a value see it rounded, or none does.
2. If one side of a meeting is rounded on its own way there, so is everything that leads to the meeting.
3. Where the two sides have different twins of a value, those are made of operations that give the same bits anywhere.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from ..analysis.lineage import Lineage, Meeting, Value, Values, is_moved, union
from ..expr import Apply, Const, Dot, Expr, Read, Reduce, Scan, apply, is_one_of, positions_in
from ..mesh import Collective
from ..ops import COMPARISONS
from ..types import DType, Tensor
from ..walk import postorder, reads_in

LONGEST_REPEATED_SUM = 256  # every target can take a product of this depth in one tile, and so in one order
REPEATED_TILE = 64  # of a deeper one that is `strict`, whose tiles are then added in turn

_SELECTIONS = ("where", "max", "min", "neg", "abs", "strict")
_ALWAYS_ALIKE = (*_SELECTIONS, *COMPARISONS, "add", "sub", "floor", "round", "finite", "binade", "to_i32", "rough_tanh")
_ALIKE_IF_STRICT = ("mul", "div")  # or else they might be fused with an addition, or approximated


@dataclass(frozen=True)
class Breach:
    value: Value
    reason: str


class Roundings:
    """The first two rules."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._narrow = [value for value in lineage.values if value.tensor.dtype.is_narrow]
        self.stored = union(value.bit for value in self._narrow if value.is_stored)
        self.seen: Values = 0  # by a reader that does not round it itself
        self._seen_on_chip: Values = 0  # by such a reader in its own nest
        for reader in lineage.values if self._narrow else ():
            for operand in self._taken_as_they_are(reader):
                self.seen |= operand.bit
                self._seen_on_chip |= operand.bit if reader.nest and operand.nest is reader.nest else 0

    def breaches(self) -> Iterator[Breach]:
        """The values that are read unrounded, and must not be."""
        inexact = self.inexact(self.stored)
        reasons = dict.fromkeys(self._lineage.among(self.stored & inexact), "it is stored rounded")
        reasons = self.spreading(self.stored & inexact) | reasons
        wanted = self._lineage.with_twins(union(value.bit for value in reasons))
        by_tensor = {value.tensor: reason for value, reason in reasons.items()}
        for value in self._lineage.among(wanted & self._seen_on_chip & self.inexact(self.stored | wanted)):
            yield Breach(value, by_tensor[value.tensor])

    def spreading(self, rounded: Values) -> dict[Value, str]:
        """What has to be rounded because these values are, or because a product rounds it; and why."""
        lineage, reasons = self._lineage, dict[Value, str]()
        narrow, waiting = union(value.bit for value in self._narrow), lineage.meetings
        for meeting in waiting:
            for value in lineage.among(narrow & lineage.fed_across(meeting)):
                reasons[value] = f"'{meeting.value.tensor.name}' sets it against a product that takes it rounded"
        while reached := [each for each in waiting if each.private & rounded]:
            waiting = [each for each in waiting if not each.private & rounded]
            for meeting in reached:
                cause = next(lineage.among(meeting.private & rounded)).tensor.name
                reason = f"'{meeting.value.tensor.name}' depends on its last bits, and on those of '{cause}', which is"
                reasons = dict.fromkeys(lineage.among(meeting.members & narrow), reason) | reasons
            wanted = union(value.bit for value in reasons)
            rounded |= wanted & self.inexact(wanted)
        return reasons

    def inexact(self, rounded: Values) -> Values:
        """The values that rounding would change, given that these others are rounded."""
        inexact = 0
        for value in self._narrow:
            if not self._is_exact(value, loose=inexact & ~rounded):
                inexact |= value.bit
        return inexact

    def _is_exact(self, value: Value, loose: Values) -> bool:
        """Whether it is a cast, or only picks among values of its type that are not `loose`."""
        dtype, exprs = value.tensor.dtype, self._lineage.expressions(value)
        if value.bit & self._lineage.carried or (isinstance(value.step, Collective) and value.step.gathered is None):
            return False
        if not exprs:
            return not any(each.bit & loose for each in value.operands.values())
        if value.definition is None and value.nest and value.nest.scatter and value.nest.scatter.op in ("add", "mul"):
            return False
        pending, seen = [exprs[0], exprs[-1]], set[Expr]()
        while pending:
            match node := pending.pop():
                case _ if node in seen:
                    pass
                case Const() if _holds(dtype, node):
                    pass
                case Read(tensor) if (
                    dtype in (tensor.dtype, tensor.dtype.widened) and not value.operands[tensor].bit & loose
                ):
                    pass
                case Apply(op) if op == f"round_{dtype}":
                    pass
                case Apply(op, args) if op in _SELECTIONS:
                    pending += args[op == "where" :]
                case Reduce(combiner, args=args) if combiner.name in ("max", "min"):
                    pending += args
                case _:
                    return False
            seen.add(node)
        return True

    def _taken_as_they_are(self, reader: Value) -> Iterator[Value]:
        exprs = self._lineage.expressions(reader)
        rounders = [(each, reader.tensor.dtype if reader.is_stored else None) for each in exprs]
        rounders += [(arg, _rounds_to(node)) for node in postorder(exprs) for arg in node.args]
        for node, dtype in rounders:
            if isinstance(node, Read) and node.tensor.dtype is not dtype:
                yield reader.operands[node.tensor]


def _rounds_to(node: Expr) -> DType | None:
    if isinstance(node, Apply) and node.op.startswith("round_"):
        return DType(node.op.removeprefix("round_"))
    return node.precision if isinstance(node, Dot) else None


class Repetitions:
    """The third rule. The user has cut the axes that are called `tiled`.

    A deep product of narrow operands is repeated only if it is marked already, or if the caller `marks_deep` ones.
    """

    def __init__(self, lineage: Lineage, tiled: Collection[str] = (), marks_deep: bool = False) -> None:
        self._marks_deep = marks_deep
        self._lineage = lineage
        self._tiled = tiled
        self.to_store: dict[Value, Meeting] = {}  # these cannot be computed twice alike
        self.to_mark: dict[Value, Meeting] = {}  # these can, with `strict`
        for meeting in (each for each in lineage.meetings if not each.is_share):
            self._check(meeting)

    @property
    def decisive(self) -> set[Tensor]:
        """What a comparison or another step function sees."""
        return self._lineage.decisive

    def breaches(self) -> Iterator[Breach]:
        for value, meeting in (self.to_mark | self.to_store).items():
            how = "and not alike" if value in self.to_store else "without `strict`"
            yield Breach(value, f"it is computed twice, {how}, and '{meeting.value.tensor.name}' sees its last bits")

    def _check(self, meeting: Meeting) -> None:
        lineage = self._lineage
        is_repeated = bool(meeting.private & lineage.repeated)
        moved = list(self._moved_reads(meeting)) if is_repeated or meeting.is_decisive else []
        if meeting.is_decisive:
            # A sum that is read at other positions is computed again for those, in tiles of another shape.
            for reader, operand in moved:
                sums = lineage.among(operand.cone & lineage.shared(meeting) & self._sums)
                self.to_store |= {each: meeting for each in sums if each.nest is reader.nest}
        elif moved:
            return  # one element less a statistic of its row, as in a loss, is only as exact as that element
        fed = lineage.fed_across(meeting) & lineage.repeated if meeting.is_decisive else 0
        pending = list(lineage.among(fed | lineage.frontier(meeting) & meeting.private)) if is_repeated else []
        for value in pending:
            nodes = list(postorder(lineage.expressions(value)))
            marked = {node.args[0] for node in nodes if is_one_of(node, "strict")}
            if not all(self._is_repeatable(node, meeting.is_decisive, node in marked) for node in nodes):
                self.to_store[value] = meeting
                continue
            if any(needs_mark(node) and node not in marked for node in nodes):
                self.to_mark[value] = meeting
            pending += (each for each in value.operands.values() if each.bit & lineage.repeated and each not in pending)

    @functools.cached_property
    def _sums(self) -> Values:
        return union(
            each.bit for each in self._lineage.values if any(map(_adds_up, postorder(self._lineage.expressions(each))))
        )

    def _moved_reads(self, meeting: Meeting) -> Iterator[tuple[Value, Value]]:
        """The readers on either side that take a shared value at other positions than its own, and their operands."""
        lineage = self._lineage
        for reader in (meeting.value, *lineage.among(meeting.private & ~lineage.repeated)):
            for read in reads_in(lineage.expressions(reader)):
                if is_moved(read) and reader.operands[read.tensor].cone & lineage.shared(meeting):
                    yield reader, reader.operands[read.tensor]

    def _is_repeatable(self, node: Expr, is_decisive: bool, is_marked: bool) -> bool:
        """A product is repeated only where it is larger than its operands, and a comparison never trusts it."""
        match node:
            case Dot(over=over, args=(left, right)) if node.dtype is DType.F32:
                is_outer = all(
                    positions_in(set(one.free) - set(other.free)) > 1 for one, other in ((left, right), (right, left))
                )
                may_be_deep = node.precision.is_narrow and (is_marked or self._marks_deep)
                is_in_order = len(over) == 1 and over[0].axis.name not in self._tiled
                is_in_order &= may_be_deep or positions_in(over) <= LONGEST_REPEATED_SUM
                return is_outer and is_in_order and not is_decisive
            case Reduce() | Scan():
                return not _adds_up(node)
            case Apply("tanh"):
                return not is_decisive
            case Apply(op, (first, *_)) if first.dtype is DType.F32:
                return op in (*_ALWAYS_ALIKE, *_ALIKE_IF_STRICT) or _rounds_to(node) is not None
        return True


def needs_mark(node: Expr) -> bool:
    is_loose = isinstance(node, Dot) or (isinstance(node, Apply) and node.op in (*_ALIKE_IF_STRICT, "tanh"))
    return is_loose and node.dtype is DType.F32


def _adds_up(node: Expr) -> bool:
    """Whether it combines floats in a way that depends on their order."""
    if isinstance(node, Reduce | Scan):
        has_floats = any(arg.dtype is DType.F32 for arg in node.args)
        return has_floats and node.combiner.name not in ("max", "min", "argmax", "argmin")
    return isinstance(node, Dot) and node.dtype is DType.F32


def breaches(lineage: Lineage) -> Iterator[Breach]:
    yield from Repetitions(lineage).breaches()
    for each in Roundings(lineage).breaches():
        yield Breach(each.value, f"it is read unrounded, though {each.reason}")


def _holds(dtype: DType, constant: Const) -> bool:
    """A bf16 is the upper half of an f32, which is told without the long import of that type."""
    if dtype is DType.BF16:
        return not np.float32(constant.value).view(np.uint32) & 0xFFFF
    return apply(f"round_{dtype}", constant) is constant
