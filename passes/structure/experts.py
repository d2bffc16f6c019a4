"""A product whose matrix is gathered for each token becomes one product for each block of tokens that share a matrix.

before:  y[t, h] = dot(x[t, m], w[ids[t], h, m] over m)                     every token loads a matrix of its own
after:   y_blocks[b, r, h] = dot(x[token[b, r], m], w[id[b], h, m] over m);   y[t, h] = y_blocks[place[t], h]

The gradient of such a gather is a scatter of outer products, and becomes a sum over each id's blocks:

before:  scatter add d_w[ids[t], h, m] = d_y[t, h] * x[t, m]
after:   d_w[e, h, m] = reduce add(where(id[b] == e, dot(d_y[token[b, r], h], x[token[b, r], m] over r), 0) over b)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ...ir.decisions import Decision, times_as_long
from ...ir.expr import Apply, Dot, Expr, Index, Read, Reduce, apply, free_in, is_in_range, positions_in, reduce
from ...ir.graph import Definition, Nest
from ...ir.program import Step, is_plain_nest
from ...ir.target import Role, Target
from ...ir.types import LARGEST_SIZE, DType
from ...ir.walk import postorder, reads_in, replace
from ..cost import MODEL_ERROR
from ..tape import Tape, moved
from .formulas import ZERO, Factors, Patterns, with_first_body
from .routing import Routing, most_blocks

_SORTING_LAUNCHES = 9  # the patterns that `Routing` stores, with those that sort the rows and put them back


def with_experts(steps: Sequence[Step], tape: Tape, target: Target, tiles: Mapping[str, int]) -> list[Decision]:
    """Adds the steps to the tape."""
    experts = _Experts(Patterns(steps), tape, target, tiles)
    for step in steps:
        if is_plain_nest(step) and (body := experts.product(step.definitions[0])):
            step = with_first_body(step, body)
        elif isinstance(step, Nest) and step.scatter:
            step = experts.outer_products(step) or step
        tape.steps.append(step)
    return experts.decisions


class _Experts:
    def __init__(self, patterns: Patterns, tape: Tape, target: Target, tiles: Mapping[str, int]) -> None:
        self.decisions: list[Decision] = []
        self._patterns, self._tape, self._target, self._tiles = patterns, tape, target, tiles
        self._routings: dict[tuple[Expr, int], Routing] = {}

    def product(self, home: Definition) -> Expr | None:
        if not (dot := self._as_product(home.body)):
            return None
        for rows, operand in (dot.args, dot.args[::-1]):
            matrix = self._patterns.written_out(operand, lambda read, own: read.dtype.is_float and not own.reduces)
            if not (found := _selector(matrix)):
                continue
            ids, count = found
            depth = tuple(each for each in dot.over if each not in ids.free)
            columns = [each for each in matrix.free if each not in (*ids.free, *rows.free)]
            has_own_rows = any(each not in matrix.free and each.axis.size > 1 for each in rows.free)
            if has_own_rows or not (depth and columns) or set(rows.free).isdisjoint(ids.free):
                continue
            if not (
                routing := self._routing(ids, count, positions_in(depth), positions_in(columns), dot.precision, home)
            ):
                return None
            name, order = home.tensor.name, [routing.block, routing.row, *home.indices]
            matrix = replace([matrix], {ids: routing.id_of_block})[matrix]
            matrix = self._tape.pattern(
                f"{name}_matrix", dot.precision, matrix, [routing.block, *operand.free], home.span
            )
            blocks = Dot(dot.precision, depth, (routing.sorted(rows, dot.precision, name), matrix))
            summed = tuple(each for each in dot.over if each in ids.free)
            dtype = DType.F32 if summed and home.tensor.dtype is not DType.BF16 else home.tensor.dtype
            result = routing.put_back(self._tape.pattern(f"{name}_blocks", dtype, blocks, order, home.span))
            return reduce("add", summed, result) if summed else result
        return None

    def _as_product(self, body: Expr) -> Dot | None:
        match body:
            case Reduce(combiner, over, (Read(tensor, args),)) if (
                combiner.name == "add" and tensor in self._patterns.homes
            ):
                own = self._patterns.homes[tensor]
                is_product = isinstance(own.body, Apply) and own.body.op == "mul" and tensor.dtype.is_float
                return Dot(tensor.dtype.widened, over, moved(own.body, own.indices, args).args) if is_product else None
        return body if isinstance(body, Dot) and body.precision.is_float else None

    def outer_products(self, nest: Nest) -> Nest | None:
        scatter, home = nest.scatter, nest.definitions[-1]
        assert scatter
        places = [place for place, each in enumerate(scatter.positions) if not isinstance(each, Index)]
        if scatter.op != "add" or len(places) != 1 or scatter.value.dtype is not DType.F32 or nest.definitions[1:]:
            return None
        ids, own = scatter.positions[places[0]], [each for each in scatter.positions if isinstance(each, Index)]
        sizes = [size for place, size in enumerate(home.tensor.shape) if place not in places]
        is_whole = sorted((*own, *ids.free), key=str) == sorted(scatter.indices, key=str)
        if not (is_whole and reads_in([ids]) and own[1:] and [each.axis.size for each in own] == sizes):
            return None
        factors = Factors.of(self._patterns.over_all(scatter.value, own))
        left = factors.only(lambda each: own[-1] not in each.free).times()
        whole = [each for each in factors.masks if set(own).isdisjoint(each.free)]  # or a masked NaN would meet a 0
        right = Factors(whole).times(factors.only(lambda each: own[-1] in each.free).times())
        heights, widths = (
            set(one.free).intersection(own) - set(other.free) for one, other in ((left, right), (right, left))
        )
        kinds = {each.tensor.dtype.widened for each in reads_in([left, right]) if each.dtype.is_float}
        precision, count = DType.BF16 if kinds == {DType.BF16} else DType.F32, home.tensor.shape[places[0]]
        routing = (
            heights
            and widths
            and self._routing(ids, count, positions_in(heights), positions_in(widths), precision, home)
        )
        if not routing:
            return None
        operands = tuple(routing.sorted(each, precision, home.tensor.name) for each in (left, right))
        product = moved(
            Dot(precision, (routing.row,), operands),
            own,
            (each for place, each in enumerate(home.indices) if place not in places),
        )
        total = reduce("add", (routing.block,), apply("where", routing.is_of(home.indices[places[0]]), product, ZERO))
        return Nest(
            nest.name, (dataclasses.replace(home, body=total if home.body is ZERO else apply("add", home.body, total)),)
        )

    def _routing(self, ids: Expr, count: int, depth: int, width: int, dtype: DType, home: Definition) -> Routing | None:
        """For matrices of that depth and width, if sorting gains. Products that have the same ids share one."""
        if (ids, count) in self._routings:
            return self._routings[ids, count]
        target, tokens, rule = self._target, positions_in(ids.free), self._target.rule(Role.ROWS)
        loading = depth * width * dtype.size_bytes / target.dram_bytes_per_second

        def seconds(length: int) -> float:
            blocks = (-(-tokens // length) + most_blocks(tokens, count, length)) / 2  # the last of each id is half full
            moving = 4 * blocks * length * (depth + width) * dtype.size_bytes + 8 * tokens * count
            own = blocks * (loading + 2 * length * depth * width / target.matrix_flops_per_second)
            return own + moving / target.dram_bytes_per_second + _SORTING_LAUNCHES * target.launch_seconds

        lengths = [each for power in range(tokens.bit_length()) if (each := rule.multiple << power) <= rule.most]
        given = [self._tiles[each.axis.name] for each in ids.free if each.axis.name in self._tiles]
        if not (tokens and count and depth and width) or (count + 1) * tokens > LARGEST_SIZE:
            return None
        length, name = min(given[0], tokens) if given else min(lengths, key=seconds), home.tensor.name
        if not given and MODEL_ERROR * seconds(length) > tokens * loading:
            choice = f"the tokens of '{name}' are not sorted by their matrices"
            reason = f"sorted, it would take {times_as_long(seconds(length), tokens * loading)}"
            self.decisions.append(Decision(choice, reason, home.span, is_remark=False))
            return None
        reason = f"with a matrix for each token, it would take {times_as_long(tokens * loading, seconds(length))}"
        choice = f"the tokens of '{name}' are sorted by their matrices, into blocks of {length}"
        self.decisions.append(Decision(choice, "the tile option gives that length" if given else reason, home.span))
        return self._routings.setdefault((ids, count), Routing(ids, count, length, self._tape, "route", home.span))


def _selector(matrix: Expr) -> tuple[Expr, int] | None:
    """The ids and their number of values, if they alone say which matrix a token has, and only by being positions."""
    gathers = [
        (each, size) for read in reads_in([matrix]) for each, size in zip(read.args, read.tensor.shape, strict=True)
    ]
    ids, count = next(((each, size) for each, size in reversed(gathers) if each.free and reads_in([each])), (None, 0))
    if ids is None or any(each is ids and size != count for each, size in gathers):
        return None
    guards = is_in_range(ids, count).args
    nodes = list(postorder([matrix], skip=lambda node: node is ids))
    is_plain = all(isinstance(node, Read) or node in guards for node in nodes if ids in node.args)
    others = free_in(node for node in nodes if isinstance(node, Index))
    return (ids, count) if is_plain and set(ids.free).isdisjoint(others) else None
