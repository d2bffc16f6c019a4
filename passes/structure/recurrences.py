"""Recognises linear attention in its two spellings. Both mean

    out[t] = query[t] . state[t],   where   state[t] = gate[t] * state[t - 1] + key[t] * value[t]

and each says what its gates multiply up to between two positions, without dividing one such product by another.
"""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.errors import Refusal
from ...ir.expr import (
    Apply,
    Combiner,
    Const,
    Dot,
    Expr,
    Index,
    Read,
    Reduce,
    Scan,
    apply,
    apply_all,
    free_in,
    is_one_of,
    reduce,
    scan,
    side,
)
from ...ir.graph import Definition
from ...ir.text.printer import format_expr
from ...ir.types import DType
from ...ir.walk import postorder, reads_in, rewrite, unused_indices, with_args
from ..tape import moved
from .chunks import Chunks
from .formulas import ONE, ZERO, Factors, Patterns

Keep = Callable[[str, DType, Expr], Expr]  # makes a pattern of a value, and reads it back


class Decays(NamedTuple):
    """From the end of the last chunk to a position; from there to the end of its own; and over the whole chunk."""

    into: Expr
    to_end: Expr
    across: Expr


@dataclass(frozen=True)
class Recurrence(abc.ABC):
    time: Index
    is_backward: bool
    depth: tuple[Index, ...]  # what the query and the key are summed over
    precision: DType
    query: Expr
    key: Expr
    value: Expr
    scale: Factors  # of what the state gives a result

    @property
    def gate_indices(self) -> tuple[Index, ...]:
        return ()

    @abc.abstractmethod
    def decays(self, chunks: Chunks, keep: Keep) -> Decays: ...

    @abc.abstractmethod
    def weights(self, chunks: Chunks, source: Index, keep: Keep) -> Expr:
        """Of the value at `source` in each result of the same chunk."""


@dataclass(frozen=True)
class Quadratic(Recurrence):
    """where(j <= t, (q[t] . k[j]) * exp(f[t] - f[j]), 0) . v[j]"""

    source: Index  # j
    table: Expr
    powers: tuple[Apply, ...]  # each exponent is f[t] - f[j], plus a constant

    def decays(self, chunks: Chunks, keep: Keep) -> Decays:
        step, last = chunks.length, Const(chunks.size - 1)
        end = chunks.position(Const(0 if self.is_backward else step - 1))
        start = apply("add", end, Const(step if self.is_backward else -step))
        start, end, here = (
            apply("min", apply("max", each, Const(0)), last) for each in (start, end, chunks.position())
        )
        here = here if chunks.size % step else chunks.position()

        def between(later: Expr, earlier: Expr, with_constant: bool = False) -> Expr:
            """exp(e[t, j]) = exp(e[t, m]) * exp(e[m, j] - e[m, m]). A strict mask may hide an exp(e[m, m]) of inf."""

            def factor(power: Apply) -> Expr:
                ours, constant = (
                    moved(power.args[-1], [self.time, self.source], [later, each]) for each in (earlier, later)
                )
                return apply(power.op, *power.args[:-1], ours if with_constant else apply("sub", ours, constant))

            return apply_all("mul", list(map(factor, self.powers)) or [ONE])

        return Decays(between(here, start, with_constant=True), between(end, here), between(end, start))

    def weights(self, chunks: Chunks, source: Index, keep: Keep) -> Expr:
        table = moved(self.table, [self.time, self.source], [chunks.position(), chunks.position(source)])

        def apart(node: Expr) -> Expr:
            if not (isinstance(node, Dot) and {chunks.within, source} <= set(node.free)):
                return node
            insides = (chunks.is_inside(source if source in each.free else None) for each in node.args)
            padded = (apply("where", *pair, ZERO) for pair in zip(insides, node.args, strict=True))
            return keep(
                "scores", DType.F32, with_args(node, [keep("operand", node.precision, each) for each in padded])
            )

        table = chunks.shifted(rewrite([table], apart)[table])
        return apply("where", apply("and", chunks.is_inside(), chunks.is_inside(source)), table, ZERO)


@dataclass(frozen=True)
class Scanned(Recurrence):
    """sum(q * Scan(h -> gate * h + k * v))"""

    gate: Expr
    state: Read

    @property
    def gate_indices(self) -> tuple[Index, ...]:
        return self.gate.free

    def decays(self, chunks: Chunks, keep: Keep) -> Decays:
        if self.gate is ONE:
            return Decays(ONE, ONE, ONE)
        into, to_end = self._within_segments(chunks, chunks.length, keep)
        return Decays(into, to_end, reduce("mul", (chunks.within,), chunks.of_value(self.gate, self.time, ONE)))

    def weights(self, chunks: Chunks, source: Index, keep: Keep) -> Expr:
        query, key = (chunks.of_value(each, self.time, ZERO) for each in (self.query, self.key))

        def scores(query: Expr, key: Expr) -> Expr:
            operands = keep("queries", self.precision, query), keep("sources", self.precision, key)
            return keep(
                "scores",
                DType.F32,
                Dot(self.precision, self.depth, (operands[0], moved(operands[1], [chunks.within], [source]))),
            )

        later, earlier = (self._turn(chunks, each) for each in (chunks.within, source))
        weights = scores(query, key)
        if not set(self.depth).isdisjoint(self.gate.free):
            # Each channel has its own decay, so that is no factor of a score. But any two positions part at the middle
            # of some segment, and from there the decay of each is a factor of its own vector.
            for length in (1 << power for power in range((chunks.length - 1).bit_length())):
                into, to_end = self._within_segments(chunks, length, keep)
                halves = scores(apply("mul", query, into), key if to_end is ONE else apply("mul", key, to_end))
                weights = apply("where", apply("ge", apply("xor", later, earlier), Const(length)), halves, weights)
        elif self.gate is not ONE:
            gates = apply("where", apply("lt", earlier, later), self._following(chunks, source), ONE)
            weights = apply("mul", weights, keep("decay", DType.F32, scan("mul", source, gates, not self.is_backward)))
        return apply("where", apply("le", earlier, later), weights, ZERO)

    def _within_segments(self, chunks: Chunks, length: int, keep: Keep) -> tuple[Expr, Expr]:
        """The products of the gates from the start of a segment up to a position, and after it up to the end."""
        within, gate = chunks.within, chunks.of_value(self.gate, self.time, ONE)
        if length == 1:
            return gate, ONE
        turn = self._turn(chunks, within)
        place = apply("and", turn, Const(length - 1)) if length < chunks.length else turn
        is_start, is_end = apply("eq", place, Const(0)), apply("eq", place, Const(length - 1))
        if chunks.length % length:
            is_end = apply("or", is_end, apply("eq", turn, Const(chunks.length - 1)))
        into = _segmented(is_start, gate, within, self.is_backward)
        following = apply("where", is_end, ONE, self._following(chunks, within))
        to_end = _segmented(is_end, following, within, not self.is_backward)
        return keep("into", DType.F32, into), keep("to_end", DType.F32, to_end)

    def _turn(self, chunks: Chunks, within: Index) -> Expr:
        return apply("sub", Const(chunks.length - 1), within) if self.is_backward else within

    def _following(self, chunks: Chunks, within: Index) -> Expr:
        return chunks.of_value(self.gate, self.time, ONE, apply("add", within, Const(-1 if self.is_backward else 1)))


def _segmented(is_start: Expr, factors: Expr, along: Index, is_backward: bool) -> Scan:
    """A running product that starts afresh here and there."""
    started, so_far, starts, factor = (
        side(which, *each) for which in (0, 1) for each in enumerate((DType.BOOL, DType.F32))
    )
    merged = apply("or", started, starts), apply("where", starts, factor, apply("mul", so_far, factor))
    return Scan(Combiner("segmented", (Const(False), ONE), merged), (is_start, factors, along), 1, is_backward)


def recurrence_in(home: Definition, patterns: Patterns) -> Recurrence | Refusal | None:
    """A refusal is only for what looks like one."""
    body = home.body
    if body.dtype is not DType.F32 or not (
        isinstance(body, Dot) or (isinstance(body, Reduce) and body.combiner.name == "add")
    ):
        return None
    term = apply_all("mul", body.args)
    if found := _scanned(home, body.over, term, patterns):
        return found
    times = (each for each in home.indices if len(body.over) == 1 and each.axis.size == body.over[0].axis.size > 1)
    return next(filter(None, (_quadratic(home, time, body.over[0], term, patterns) for time in times)), None)


def _scanned(home: Definition, depth: tuple[Index, ...], term: Expr, patterns: Patterns) -> Scanned | Refusal | None:
    def scan_behind(node: Expr) -> Scan | None:
        own = patterns.homes.get(node.tensor) if isinstance(node, Read) and node.args == node.free else None
        found = moved(own.body, own.indices, node.args) if own and isinstance(own.body, Scan) else None
        return (
            found if isinstance(found, Scan) and found.along in home.indices and set(depth) <= set(found.free) else None
        )

    factors = Factors.of(term := patterns.over_all(term, term.free))
    state, found = next(((each, one) for each in factors.values if (one := scan_behind(each))), (None, None))
    if not (isinstance(state, Read) and found):
        return None
    if not (parts := _gate_and_addend(found)):
        return Refusal(f"'{found.combiner.name}' is not of the form h = a * h + b")
    gate, addend = parts[0], Factors.of(added := patterns.over_all(parts[1], parts[1].free))
    others = Factors(factors.masks, [each for each in factors.values if each is not state])
    query, key = (each.only(lambda one: not set(depth).isdisjoint(one.free)).times() for each in (others, addend))
    scale, value = (each.only(lambda one: set(depth).isdisjoint(one.free)) for each in (others, addend))
    if query is ONE or key is ONE or not (own := set(free_in(value.values)) - {*key.free, *query.free, found.along}):
        return Refusal(f"what it adds to '{state.tensor.name}' is no outer product of a key and a value")
    if own <= set(gate.free):
        return Refusal(f"its gate varies along '{min(own, key=str)}', which is an axis of the values, not the keys")
    # A 0 on one side of a product does not keep out a NaN on the other, as the `where` around both did.
    for test in (*_tests_around(term, depth, own, depth), *_tests_around(added, depth, own, {*depth, *own})):
        return Refusal(f"{format_expr(test, {})} shuts out a part of its state, and not whole positions")
    key = Factors([each for each in value.masks if own.isdisjoint(each.free)]).times(key)
    kinds = {each.tensor.dtype.widened for each in reads_in([query, key, *value.values]) if each.dtype.is_float}
    precision = DType.BF16 if kinds == {DType.BF16} else DType.F32
    return Scanned(found.along, found.is_backward, depth, precision, query, key, value.times(), scale, gate, state)


def _tests_around(root: Expr, depth: Iterable[Index], own: set[Index], varying: Iterable[Index]) -> list[Expr]:
    """Those that vary with one of these indices, and choose among values with both the keys' axes and the values'."""
    choices = (each.args for each in postorder([root]) if is_one_of(each, "where"))
    return [
        test
        for test, *values in choices
        if not any(set(some).isdisjoint(free_in(values)) for some in (depth, own))
        and not set(varying).isdisjoint(test.free)
    ]


def _gate_and_addend(node: Scan) -> tuple[Expr, Expr] | None:
    combiner, count = node.combiner, len(node.elements)
    if combiner.operation(node.part) == "add":
        return ONE, node.elements[node.part]
    so_far, addend = (combiner.parameters[each + node.part] for each in (0, count))
    for part in (each for each in range(count) if combiner.operation(each) == "mul"):
        gate = combiner.parameters[count + part]
        products = apply("mul", gate, so_far), apply("mul", so_far, gate)
        sums = {apply("add", *pair) for each in products for pair in ((each, addend), (addend, each))}
        if gate.dtype is DType.F32 and combiner.merged[node.part] in sums:
            return node.elements[part], node.elements[node.part]
    return None


def _quadratic(
    home: Definition, time: Index, source: Index, term: Expr, patterns: Patterns
) -> Quadratic | Refusal | None:
    def is_table(node: Expr) -> bool:
        return time in node.free and source in node.free

    def is_inlined(read: Read, own: Definition) -> bool:
        is_of_positions = own.tensor.dtype is DType.I32 and not own.reads
        return (is_table(read) or is_of_positions) and (not own.reduces or isinstance(own.body, Dot))

    term = patterns.written_out(term, is_inlined)
    table, value = _table_and_value(term, time)
    is_rounded = isinstance(home.body, Dot) and is_one_of(table, f"round_{home.body.precision}")
    factors = Factors.of(table.args[0] if is_rounded else table, undivided=[source])  # the product rounds it anyway
    tables = factors.only(is_table)
    ways = {mask: way for mask in tables.masks if (way := _direction(mask, time, source))}
    products = [each for each in tables.values if isinstance(each, Dot)]
    if products and tables.masks and not ways:
        return Refusal(f"{format_expr(tables.masks[0], {})} is no causal mask")
    if len(set(ways.values())) != 1 or not any(isinstance(each, Dot) and is_table(each) for each in postorder([table])):
        return None
    powers = [each for each in tables.values if isinstance(each, Apply) and _is_decay(each, time, source)]
    for obstacle in (each for each in (*tables.masks, *tables.values) if each not in (*ways, *powers, *products[:1])):
        return Refusal(f"{format_expr(obstacle, {})} varies with both '{time}' and '{source}', and is no decay")
    for exponent in (patterns.over_all(each.args[-1], ()) for each in powers):
        if not _is_a_difference(exponent, time, source):
            text = format_expr(exponent, {})
            return Refusal(f"the exponent {text} is not f[{time}] - f[{source}]; write its other terms as factors")
    (product,) = products
    depth = unused_indices(product.over, taken=(*home.indices, *term.free))
    query, key = sorted(
        (moved(each, product.over, depth) for each in product.args), key=lambda each: source in each.free
    )
    if source in query.free or time in key.free:
        return Refusal(f"an operand of its scores varies with both '{time}' and '{source}'")
    key = factors.only(lambda each: source in each.free and time not in each.free).times(key)
    key, value = (moved(each, [source], [time]) for each in (key, value))
    kinds = {each.precision for each in (product, home.body) if isinstance(each, Dot)}
    precision, scale = (
        DType.BF16 if kinds == {DType.BF16} else DType.F32,
        factors.only(lambda each: source not in each.free),
    )
    return Quadratic(time, -1 in ways.values(), depth, precision, query, key, value, scale, source, table, (*powers,))


def _table_and_value(term: Expr, time: Index) -> tuple[Expr, Expr]:
    match term:
        case Apply("mul", (value, table)) if time not in value.free:
            return table, value
        case Apply("mul", (table, value)) if time not in value.free:
            return table, value
    return term, ONE


def _direction(mask: Expr, time: Index, source: Index) -> int | None:
    """1 if it is true for all earlier sources and false for all later ones, and -1 for the reverse."""
    is_negated = is_one_of(mask, "not")
    mask = mask.args[0] if is_negated else mask
    if not (is_one_of(mask, "lt", "le", "gt", "ge") and mask.args[0].dtype is DType.I32):
        return None
    if not _is_a_sum(mask.args, time, source, is_plain=True):
        return None
    last = time.axis.size - 1

    def holds(at: int, of: int) -> bool:
        return (moved(mask, [time, source], [Const(at), Const(of)]) is Const(True)) != is_negated

    corners = [(1, 0), (last, 0), (last, last - 1)]  # of a triangle, over which the mask's two sides are linear
    earlier, later = {holds(*each) for each in corners}, {holds(*each[::-1]) for each in corners}
    return (1 if True in earlier else -1) if len(earlier) == len(later) == 1 and earlier != later else None


def _is_decay(power: Apply, time: Index, source: Index) -> bool:
    is_power = power.op in ("exp", "exp2") or (power.op == "pow" and {time, source}.isdisjoint(power.args[0].free))
    return is_power and _is_a_sum(power.args[-1:], time, source)


def _is_a_difference(exponent: Expr, time: Index, source: Index) -> bool:
    """Whether its terms cancel where the two positions meet. One that is left, such as a bias of -1e9 for some keys,
    would at the edge of a chunk take the digits of every weight that crosses it.
    """
    totals = collections.defaultdict[tuple[frozenset[Expr], Expr], float](float)
    pending = [(exponent, 1.0, frozenset[Expr]())]

    def is_fixed(node: Expr) -> bool:
        return {time, source}.isdisjoint(node.free)

    while pending:
        node, weight, factors = pending.pop()
        match node:
            case _ if is_fixed(node):
                pass
            case Apply("add" | "sub" as op, (left, right)):
                pending += (left, weight, factors), (right, weight if op == "add" else -weight, factors)
            case Apply("neg" | "to_f32" as op, (x,)):
                pending.append((x, -weight if op == "neg" else weight, factors))
            case Apply("mul", (Const(number), x)) | Apply("mul", (x, Const(number))):
                pending.append((x, weight * number, factors))
            case Apply("mul", (one, other)) if (is_fixed(one) or is_fixed(other)) and factors.isdisjoint(node.args):
                fixed, x = (one, other) if is_fixed(one) else (other, one)
                pending.append((x, weight, factors | {fixed}))
            case Apply("div", (x, divisor)) if is_fixed(divisor) and apply("div", ONE, divisor) not in factors:
                pending.append((x, weight, factors | {apply("div", ONE, divisor)}))
            case _:
                totals[factors, moved(node, [source], [time])] += weight
    return not any(totals.values())


def _is_a_sum(roots: Iterable[Expr], time: Index, source: Index, is_plain: bool = False) -> bool:
    """Of a term in each index. If it `is_plain`, of those two indices themselves, and constants."""

    def is_term(node: Expr) -> bool:
        return isinstance(node, Const) or node in (time, source) if is_plain else not {time, source} <= set(node.free)

    def is_linear(node: Expr) -> bool:
        match node:
            case Apply("mul", args) | Apply("div", (_, *args)) if not is_plain:
                return any({time, source}.isdisjoint(each.free) for each in args)
        return is_one_of(node, "add", "sub", "neg", "to_f32")

    return all(map(is_linear, postorder(roots, skip=is_term)))
