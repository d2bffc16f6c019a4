"""Chunks linear attention: matrix products within each chunk, and a state that passes from one chunk to the next.

after:   update[c] = dot(key[c, p] * to_end[c, p], value[c, p] over p)
         state[c] = across[c - 1] * state[c - 1] + update[c - 1]                            a scan, of few steps
         out[c, p] = dot(weights[c, p, p'], value[c, p'] over p') + dot(query[c, p] * into[c, p], state[c] over depth)

Each decay is a product of gates, from an earlier position to a later one. So where the gates are at most 1, none is
larger, whatever they underflow to. `recurrences.py` finds them in the two ways to write it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from ...ir.decisions import Decision, times_as_long
from ...ir.errors import Refusal
from ...ir.expr import Const, Dot, Expr, Index, Read, apply, positions_in, recurrence, reduce
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.target import Role, Target
from ...ir.types import DType
from ...ir.walk import rewrite
from ..cost import MODEL_ERROR
from ..tape import Tape, moved
from .chunks import Chunks
from .formulas import ONE, ZERO, Patterns, contracted
from .recurrences import Recurrence, Scanned, recurrence_in

_WEIGHING = 6  # operations for each pair of positions: its mask, its decay, and its rounding
_STATE_BYTES = 12  # that cross the bus for each element of a state: its update, and then itself, out and back in
_LEVEL_BYTES = 8  # likewise for one channel of a scaled query and key


def with_chunks(steps: Sequence[Step], tape: Tape, target: Target | None, tiles: Mapping[str, int]) -> list[Decision]:
    """Adds the steps to the tape. Without a target, the measure is how many values a backward pass would hold."""
    patterns, decisions, finals = Patterns(steps), list[Decision](), list[_Chunked]()

    def with_final_states(node: Expr) -> Expr:
        return next(filter(None, (each.final_state(node) for each in finals)), node)

    for step in steps:
        if is_plain_nest(step) and finals:
            step = step.with_expressions(rewrite(step.expressions, with_final_states))
        found = recurrence_in(home := step.definitions[0], patterns) if is_plain_nest(step) else None
        if isinstance(found, Recurrence) and isinstance(step, Nest) and home.tensor.size_bytes:
            length, decision = _chunk_length(home, found, target, tiles)
            decisions.append(decision)
            if length:
                finals.append(chunked := _Chunked(home, found, Chunks.of(found.time, length, tape), tape))
                step = Nest(step.name, (dataclasses.replace(home, body=chunked.result()), *step.definitions[1:]))
        elif isinstance(found, Refusal):
            decisions.append(Decision(f"'{home.tensor.name}' is not chunked", found.reason, home.span, is_remark=False))
        tape.steps.append(step)
    return decisions


def _own_to_values(found: Recurrence) -> list[Index]:
    return [each for each in found.value.free if each not in (*found.key.free, *found.query.free, found.time)]


def _chunk_length(
    home: Definition, found: Recurrence, target: Target | None, tiles: Mapping[str, int]
) -> tuple[int | None, Decision]:
    axis, depth, width = found.time.axis, positions_in(found.depth), positions_in(_own_to_values(found))
    tokens, is_by_channel = positions_in(home.indices) // width, not set(found.depth).isdisjoint(found.gate_indices)

    def pairs(count: int) -> float:
        """For a token that meets so many others."""
        levels = count.bit_length() - 1 if is_by_channel else 0  # each has a product, and two operands of its own
        if not target:
            return count * (1 + levels) + 2 * depth * levels
        count, moving = max(count, target.rule(Role.ROWS).multiple), _LEVEL_BYTES * depth * levels
        flops = 2 * (depth * (1 + levels) + width) / target.matrix_flops_per_second
        return count * (flops + _WEIGHING / target.vector_flops_per_second) + moving / target.dram_bytes_per_second

    def chunked(length: int) -> float:
        if not target:
            return pairs(length) + 2 * depth * width / length
        moved_bytes = _STATE_BYTES * depth * width / length + 2 * (depth + width)
        own = 4 * depth * width / target.matrix_flops_per_second + moved_bytes / target.dram_bytes_per_second
        return pairs(length) + own + 2 * target.launch_seconds / tokens

    whole = pairs(axis.size // 2) if target else pairs(axis.size)
    if isinstance(found, Scanned):  # it takes a trip for each position, and a unit for each sequence
        busy = min(tokens / axis.size / target.parallel_units, 1) if target else 1
        whole = depth * width * (4 / target.vector_flops_per_second / busy if target else 1)
    costs = {1 << power: chunked(1 << power) for power in range(1, (axis.size - 1).bit_length())}
    length, name = min(costs, key=costs.__getitem__, default=None), home.tensor.name
    if tiles.get(axis.name, axis.size) < axis.size:
        length, reason = tiles[axis.name], "the tile option gives that length"
    elif length and MODEL_ERROR * costs[length] < whole:
        reason = f"as it is written, it would take {times_as_long(whole, costs[length])}"
        reason = reason if target else "a backward pass then holds the fewest values"
    else:
        return None, Decision(
            f"'{name}' is not chunked", f"'{axis.name}' is too short for that to gain", home.span, is_remark=False
        )
    choice = f"'{name}' is a linear recurrence, and runs in chunks of {length} along '{axis.name}'"
    return length, Decision(choice, reason, home.span)


class _Chunked:
    def __init__(self, home: Definition, found: Recurrence, chunks: Chunks, tape: Tape) -> None:
        self._home, self._found, self._chunks, self._tape = home, found, chunks, tape
        self._source = Index(tape.axis(f"{found.time.axis.name}_source", chunks.length), 0)
        own = _own_to_values(found)
        outer = (each for each in home.indices if each not in own and each is not found.time)
        self._order = [*outer, chunks.number, chunks.within, self._source, *found.depth, *own]
        self._final: Expr = ZERO

    def result(self) -> Expr:
        """Adds the patterns to the tape."""
        found, chunks, keep, precision = self._found, self._chunks, self._keep, self._found.precision
        decays, query = found.decays(chunks, keep), chunks.of_value(found.query, found.time, ZERO)
        is_by_channel = not set(found.depth).isdisjoint(decays.into.free)
        query = keep("query", precision, apply("mul", query, decays.into) if is_by_channel else query)
        earlier = keep(
            "earlier", DType.F32, Dot(precision, found.depth, (query, self._states(decays.to_end, decays.across)))
        )
        earlier = earlier if is_by_channel or decays.into is ONE else apply("mul", earlier, decays.into)
        if isinstance(found, Scanned):
            total = self._scaled(apply("add", self._within_causally(), earlier))
        else:  # no state comes before the first chunk, and its decay need not be finite
            has_earlier, _ = chunks.neighbour(earlier, found.is_backward)
            earlier = apply("where", has_earlier, self._scaled(earlier), ZERO)
            total = apply("add", self._within(chunks.of_value(found.value, found.time, ZERO, self._source)), earlier)
        order = [
            part
            for each in self._home.indices
            for part in ((chunks.number, chunks.within) if each is found.time else [each])
        ]
        name, dtype = f"{self._home.tensor.name}_chunks", self._home.tensor.dtype
        return chunks.joined(self._tape.pattern(name, dtype, total, order, self._home.span), found.time)

    def final_state(self, node: Expr) -> Expr | None:
        """Where a program also reads the last position of its scan, as it would to go on from there."""
        found = self._found
        if not (isinstance(found, Scanned) and isinstance(node, Read) and node.tensor == found.state.tensor):
            return None
        is_final = node.args[found.state.args.index(found.time)] is Const(
            0 if found.is_backward else self._chunks.size - 1
        )
        return moved(self._final, found.state.free, node.args) if is_final else None

    def _states(self, to_end: Expr, across: Expr) -> Expr:
        """At the start of each chunk."""
        found, chunks, keep, precision = self._found, self._chunks, self._keep, self._found.precision
        key, value = (chunks.of_value(each, found.time, ZERO) for each in (found.key, found.value))
        key = keep("keys", precision, key if to_end is ONE else apply("mul", key, to_end))
        value = ONE if found.value is ONE else keep("values", precision, value)
        update = keep("update", DType.F32, contracted(precision, key, value, [chunks.within]))
        across = keep("across", DType.F32, across)
        if isinstance(found, Scanned):  # the scan's trips wait for each other, so they get no work that need not
            across = self._tape.fenced(across, self._home.span)
        has_earlier, gate = chunks.neighbour(across, found.is_backward)
        gate = gate if gate is ONE else apply("where", has_earlier, gate, ZERO)
        addend = apply("where", *chunks.neighbour(update, found.is_backward), ZERO)
        state = keep("state", precision, recurrence(gate, addend, chunks.number, found.is_backward))
        last = Const(0 if found.is_backward else chunks.number.axis.size - 1)
        self._final = moved(apply("add", apply("mul", across, state), update), [chunks.number], [last])
        return state

    def _within(self, value: Expr) -> Expr:
        found, keep = self._found, self._keep
        weights = keep("weights", found.precision, found.weights(self._chunks, self._source, keep))
        value = ONE if found.value is ONE else keep("sourced", found.precision, value)
        return keep("within", DType.F32, contracted(found.precision, weights, value, [self._source]))

    def _within_causally(self) -> Expr:
        """A weight of 0 would not keep a later value that is not finite out of a product, as the recurrence does."""
        found, chunks, source = self._found, self._chunks, self._source
        value = chunks.of_value(found.value, found.time, ZERO, source)
        is_finite = apply("lt", apply("abs", value), Const(math.inf))
        op, never, reaches = ("max", -1, "le") if found.is_backward else ("min", chunks.length, "ge")
        first = self._keep("spoilt", DType.I32, reduce(op, (source,), apply("where", is_finite, Const(never), source)))
        within = self._within(apply("where", is_finite, value, ZERO))
        return apply("where", apply(reaches, chunks.within, first), Const(math.nan), within)

    def _scaled(self, value: Expr) -> Expr:
        return moved(self._found.scale.times(value), [self._found.time], [self._chunks.position()])

    def _keep(self, name: str, dtype: DType, body: Expr) -> Expr:
        return self._tape.pattern(f"{self._home.tensor.name}_{name}", dtype, body, self._order, self._home.span)
