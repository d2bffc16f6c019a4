"""Which values of a graph come from which, and where two relatives meet so that their last bits show.

In `s == max(s)` and `exp(s - max(s))`, both sides come from `s`. The result is right only if the two sides saw the
very same `s`, and then took it through the same roundings. Such a place is a *meeting*; `rounding.py` has the rules.

A set of values is an integer, with one bit for each: programs have thousands, and each has a set of ancestors.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ..errors import Span
from ..expr import Apply, Dot, Expr, Index, Read, Reduce, Scan
from ..graph import Definition, Nest
from ..mesh import Collective
from ..ops import STEP_FUNCTIONS
from ..program import Loop, Program, Step, View
from ..types import DType, Tensor
from ..walk import postorder, reads_in

Values: TypeAlias = int


@dataclass(eq=False)
class Value:
    """One computation of a tensor. Where several nests each have it as a `local`, those are *twins*."""

    tensor: Tensor
    bit: Values
    step: Step | None = None
    definition: Definition | None = None  # none for an input, a view, a collective, a scatter or a carried tensor
    operands: Mapping[Tensor, Value] = field(default_factory=dict)
    cone: Values = 0  # itself and its ancestors, back to the results of matrix products
    fed: Values = 0  # the operands of those products

    @property
    def nest(self) -> Nest | None:
        return self.step if isinstance(self.step, Nest) else None

    @property
    def span(self) -> Span | None:
        return self.definition.span if self.definition else None

    @property
    def is_stored(self) -> bool:
        return self.definition is None or self.definition.stored


@dataclass(frozen=True)
class Meeting:
    """Two sides of a comparison or a cancellation in `value`, each with its cone and what that is fed."""

    value: Value
    node: Apply
    cones: tuple[Values, Values]
    feds: tuple[Values, Values]
    is_decisive: bool  # whether a comparison or another step function sees the result
    is_share: bool = False  # as in `e / sum(e)`, which stays below 1 if the total is not rounded on its own way

    @property
    def members(self) -> Values:
        return self.cones[0] | self.cones[1]

    @property
    def private(self) -> Values:
        """What only one side comes from."""
        return self.cones[0] ^ self.cones[1]


class Lineage:
    def __init__(self, program: Program) -> None:
        self.values: list[Value] = []
        self._twins: defaultdict[Tensor, Values] = defaultdict(int)
        self.carried: Values = 0  # by a loop, as its body and what follows it see them
        self._visible: dict[Tensor, Value] = {}
        self._expressions: dict[Value, list[Expr]] = {}
        for tensor in (*program.inputs, *program.ranks):
            self._add(tensor)
        self._region(program.body)
        self._sums = self._having(lambda node: isinstance(node, Reduce | Scan) and node.combiner.name == "add")
        self._picks = self._having(
            lambda node: isinstance(node, Reduce | Scan) and node.combiner.name not in ("add", "mul")
        )
        self._gathers = self._having(lambda node: isinstance(node, Read) and is_moved(node))
        self._groups = [bits for bits in self._twins.values() if bits.bit_count() > 1]
        self.repeated = union(self._groups)
        self.decisive: set[Tensor] = set()  # what a step function sees
        self.meetings = list(self._meetings())

    def among(self, bits: Values) -> Iterator[Value]:
        while bits:
            yield self.values[(lowest := bits & -bits).bit_length() - 1]
            bits ^= lowest

    def _having(self, is_wanted: Callable[[Expr], bool]) -> Values:
        return union(value.bit for value, exprs in self._expressions.items() if any(map(is_wanted, postorder(exprs))))

    def with_twins(self, bits: Values) -> Values:
        return bits | union(group for group in self._groups if group & bits) if bits & self.repeated else bits

    def shared(self, meeting: Meeting) -> Values:
        """What both sides come from, though each may have a twin of its own."""
        return self.with_twins(meeting.cones[0]) & self.with_twins(meeting.cones[1]) & meeting.members

    def fed_across(self, meeting: Meeting) -> Values:
        """What one side has only through a product, while the other has it, or its twin, as it is."""
        pairs = zip(meeting.feds, meeting.cones, meeting.cones[::-1], strict=True)
        return union(self.with_twins(fed) & other & ~self.with_twins(own) for fed, own, other in pairs)

    def frontier(self, meeting: Meeting) -> Values:
        """The latest of those. The two sides go their own ways from here."""
        shared = self.shared(meeting)
        direct = [meeting.value.operands[read.tensor] for read in reads_in([meeting.node])]
        direct += [each for value in self.among(meeting.members & ~shared) for each in value.operands.values()]
        return shared & union(each.bit for each in direct)

    def expressions(self, value: Value) -> list[Expr]:
        return self._expressions.get(value, [])

    def _region(self, body: Iterable[Step]) -> None:
        for step in body:
            if isinstance(step, Nest):
                plain = step.definitions[:-1] if step.scatter else step.definitions
                for each in plain:
                    self._add_computed(each.tensor, [each.body], step, each)
                if step.scatter:
                    self._add_computed(step.writes[0], step.expressions[len(plain) :], step, None)
            elif isinstance(step, View | Collective):
                self._add(step.tensor, step.source).step = step
            elif isinstance(step, Loop):
                self._add(step.control)
                self._carry({each.tensor: [each.initial] for each in step.carried})
                self._region(step.body)
                self._carry({each.tensor: [each.tensor, each.next] for each in step.carried})

    def _carry(self, sources: Mapping[Tensor, list[Tensor]]) -> None:
        for tensor, each in sources.items():
            self.carried |= self._add(tensor, *each).bit

    def _add(self, tensor: Tensor, *sources: Tensor) -> Value:
        value = Value(tensor, 1 << len(self.values), operands={each: self._visible[each] for each in sources})
        value.cone = value.bit | union(each.cone for each in value.operands.values())
        value.fed = union(each.fed for each in value.operands.values())
        self.values.append(value)
        self._visible[tensor] = value
        return value

    def _add_computed(self, tensor: Tensor, exprs: list[Expr], nest: Nest, definition: Definition | None) -> None:
        operands = {read.tensor: self._visible[read.tensor] for read in reads_in(exprs)}
        value = self._add(tensor)
        value.step, value.definition, value.operands = nest, definition, operands
        cone, value.fed = _sources(exprs, operands)
        value.cone |= cone
        self._expressions[value] = exprs
        self._twins[tensor] |= value.bit

    def _meetings(self) -> Iterator[Meeting]:
        """From the last value to the first, so that it is known which ones a step function sees."""
        for value, exprs in reversed(self._expressions.items()):
            nodes = [node for node in postorder(exprs) if isinstance(node, Apply)]
            steps: list[Expr] = [node for node in nodes if node.op in STEP_FUNCTIONS and _is_on_floats(node)]
            roots = [*steps, *(exprs if value.tensor in self.decisive else ())]
            seen = set(postorder(roots, skip=lambda node: isinstance(node, Reduce | Dot)))
            self.decisive.update(node.tensor for node in seen if isinstance(node, Read))
            for node in (each for each in nodes if len(each.args) == 2 and _is_on_floats(each)):
                (left, left_fed), (right, right_fed) = (_sources([arg], value.operands) for arg in node.args)
                meeting = Meeting(value, node, (left, right), (left_fed, right_fed), node in seen)
                if left and right and not _is_side_by_side(node) and self._are_related(meeting):
                    if self._may_cancel(meeting):
                        yield meeting
                    elif node.op in ("mul", "div") and meeting.private & self._sums and self._is_part(left, right):
                        yield dataclasses.replace(meeting, is_share=True)

    def _may_cancel(self, meeting: Meeting) -> bool:
        """`x + -mean(x)` is a difference too, and `x / max(x)` is exactly 1 somewhere."""
        sums, picks = meeting.private & self._sums, meeting.private & self._picks
        gathered = (
            each.bit for value in self.among(meeting.private & self._gathers) for each in value.operands.values()
        )
        picks |= union(gathered) & self.shared(meeting)
        match meeting.node.op:
            case "add":
                is_sum_of_totals = all(cone & sums for cone in meeting.cones) and not meeting.is_decisive
                return bool(sums or picks) and not is_sum_of_totals
            case "mul" | "div":
                return bool(sums or picks) if meeting.is_decisive else bool(picks and not sums)
        return meeting.node.op not in ("max", "min", "pow")

    def _is_part(self, one: Values, other: Values) -> bool:
        """Whether all of one cone lies in the other."""
        return not one & ~self.with_twins(other) or not other & ~self.with_twins(one)

    def _are_related(self, meeting: Meeting) -> bool:
        """What a loop carries may come from anything in an earlier trip."""
        left, right = map(operator.or_, meeting.cones, meeting.feds)
        return bool(self.with_twins(left) & right or meeting.private & self.carried)


def union(sets: Iterable[Values]) -> Values:
    return functools.reduce(operator.or_, sets, 0)


def is_moved(read: Read) -> bool:
    """Whether it takes a tensor at other positions than its own."""
    return not all(
        isinstance(arg, Index) and arg.axis == axis for arg, axis in zip(read.args, read.tensor.axes, strict=True)
    )


def _is_side_by_side(node: Apply) -> bool:
    """Whether one nest computes both operands, from the same tiles."""
    return node.args[0] is node.args[1] or all(isinstance(each, Reduce) for each in node.args)


def _is_on_floats(node: Apply) -> bool:
    return node.args[0].dtype is DType.F32


def _sources(exprs: Sequence[Expr], operands: Mapping[Tensor, Value]) -> tuple[Values, Values]:
    """The cone of some expressions, and what it is fed. A position says which element is read, but is not in it."""
    cone = fed = 0
    pending, seen = list(exprs), set(exprs)
    while pending:
        match node := pending.pop():
            case Read(tensor):
                cone, fed = cone | operands[tensor].cone, fed | operands[tensor].fed
            case Dot():
                fed |= union(operands[read.tensor].bit for read in reads_in(node.args))
            case _:
                pending += (unseen := set(node.args) - seen)
                seen |= unseen
    return cone, fed
