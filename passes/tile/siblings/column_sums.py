"""Has a nest that works row by row take the sums down its columns too, so that their operands are read only once.

before:  nest:  d_x[t, m] = f(x[t], dy[t])
         nest:  d_gain[m] = reduce add(x[t, m] * dy[t, m] over t)
after:   nest:  d_gain_parts[c, m] = reduce add(x[c, w, m] * dy[c, w, m] over w);  d_x[c, w, m] = f(x[c, w], dy[c, w])
         nest:  d_gain[m] = reduce add(d_gain_parts[c, m] over c)

The rows are cut into chunks of equal length, one for each block. The parts are added in a fixed order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TypeGuard

from ....ir.analysis.crossing import summed_indices
from ....ir.analysis.dependences import around
from ....ir.decisions import Decision, goes_off_chip, on_order, times_as_long
from ....ir.expr import Dot, Expr, Index, Read, Reduce, Scan, positions_in, reduce
from ....ir.graph import Definition, Nest
from ....ir.program import Step, View, is_plain_nest
from ....ir.target import Target
from ....ir.types import DType, Names, Tensor
from ....ir.walk import postorder, rebuild_reduction
from ...cost import MODEL_ERROR
from ...structure.chunks import Chunks
from ...tape import Tape, moved
from ..estimates import NOTHING, Estimate, estimate
from ..packing.operands import without_dead
from .riders import Rider

_BLOCKS_ON_A_UNIT = (2, 4, 8)  # that are tried


def with_column_sums_taken(
    steps: Sequence[Step], results: Collection[Tensor], target: Target, tape: Tape
) -> tuple[list[Step], list[Decision]]:
    """New names and axes come from the `tape`."""
    cost = functools.cache(functools.partial(estimate, target=target))

    def total(group: Sequence[Step]) -> Estimate:
        return sum((cost(each) for each in group if isinstance(each, Nest)), start=NOTHING)

    steps, decisions = list(steps), list[Decision]()
    for pair in itertools.combinations(filter(_is_vector_work, steps), 2):
        sums, rows = sorted(pair, key=lambda nest: sum(each.size_bytes for each in nest.writes))
        index = _summed_rows(rows, sums, target) if rows in steps and sums in steps else None
        if not (index and (sides := around(steps, sorted(pair, key=steps.index)))):
            continue
        wanted = {*results, *(tensor for step in (*sides[0], *sides[1]) for tensor in step.reads)}
        merged = functools.partial(_merged, rows, sums, index, wanted)
        taken = (each.name for nest in (rows, sums) for each in (*nest.reads, *(e.tensor for e in nest.definitions)))
        trial = Tape(Names(tuple(taken)), list(tape.axes))
        costs = {length: total(merged(length, trial)) for length in _lengths(sums, index, target)}
        if not costs:
            continue
        length, apart = max(costs), total(pair)
        for each in costs:  # fewer parts, unless more are clearly faster
            length = each if costs[each].beats(costs[length], MODEL_ERROR) else length
        if costs[length].beats(apart, MODEL_ERROR):
            steps = [*sides[0], *(together := merged(length, tape)), *sides[1]]
            decisions += _taken(together, rows, index, length, times_as_long(apart.seconds, costs[length].seconds))
        else:
            decisions.append(_kept_apart(rows, sums, index, costs[length], apart))
    return steps, decisions


def _taken(together: Sequence[Step], rows: Nest, index: Index, length: int, otherwise: str) -> Iterator[Decision]:
    reason = f"a kernel of their own would make the work take {otherwise}"
    yield on_order(rows.name, f"it takes the sums over '{index}' too, {length} rows at a time", reason)
    for each in (each for each in together[0].writes if each in together[-1].reads):
        yield goes_off_chip(each.name, f"it holds each block's sums, since {reason}", rows.span)


def _kept_apart(rows: Nest, sums: Nest, index: Index, together: Estimate, apart: Estimate) -> Decision:
    outcome = "fall back" if together.falls_back else f"take {times_as_long(together.seconds, apart.seconds)}"
    rejected = f"in the kernel '{rows.name}'", f"it would {outcome}"
    return on_order(sums.name, f"it sums over '{index}' alone", "sharing is not clearly faster", rejected)


def _is_vector_work(step: Step) -> TypeGuard[Nest]:
    return is_plain_nest(step) and not any(
        isinstance(node, Scan) or (isinstance(node, Dot) and node.is_matrix) for node in postorder(step.expressions)
    )


def _sums_over(nest: Nest, index: Index) -> list[Definition]:
    return [each for each in nest.definitions if index in summed_indices(each.body) and each.body.dtype is DType.F32]


def _summed_rows(rows: Nest, sums: Nest, target: Target) -> Index | None:
    """The longest index that all results of the one have, and the other sums over.

    None unless what they share takes longer to read than a kernel to launch, and is the same unrounded.
    """
    shared = set(sums.reads).intersection((*rows.reads, *rows.writes))
    if sum(each.size_bytes for each in shared) <= target.launch_seconds * target.dram_bytes_per_second:
        return None
    is_awaited = any(each.tensor in rows.reads for each in sums.definitions)
    if is_awaited or any(each.dtype.is_narrow for each in shared.intersection(rows.writes)):
        return None
    first, *others = (each.indices for each in rows.definitions if each.stored)
    common = [index for index in first if all(index in each for each in others) and _sums_over(sums, index)]
    return max(common, key=lambda index: index.axis.size, default=None)


def _lengths(sums: Nest, index: Index, target: Target) -> Iterator[int]:
    """Of the shortest chunks that all units can run at once."""
    size, rows = index.axis.size, positions_in(summed_indices(_sums_over(sums, index)[0].body))
    least = (max(-(-rows // (blocks * target.parallel_units)), 2) for blocks in _BLOCKS_ON_A_UNIT)
    found = (next((each for each in range(start, 2 * start) if size % each == 0), None) for start in least)
    yield from dict.fromkeys(filter(None, found))


def _merged(rows: Nest, sums: Nest, index: Index, wanted: Collection[Tensor], length: int, tape: Tape) -> list[Step]:
    """The nest for both, views of the results that are still `wanted`, and the nest that adds up the parts."""
    chunks = Chunks.of(index, length, tape)

    def in_chunks(value: Expr) -> Expr:
        return moved(value, [index], [chunks.position()])

    def defined(name: str, dtype: DType, indices: Sequence[Index]) -> tuple[Tensor, tuple[Index, ...]]:
        return tape.tensor(name, dtype, (each.axis for each in indices)), tuple(indices)

    new, views, totals = list[Definition](), list[Step](), dict[Definition, Expr]()
    for each in _sums_over(sums, index):
        total = each.body
        assert isinstance(total, Reduce | Dot)
        over = [chunks.number if one is index else one for one in total.over]
        tensor, indices = defined(f"{each.tensor.name}_parts", DType.F32, [*over, *each.indices])
        part = rebuild_reduction(total, (chunks.within,), map(in_chunks, total.args))
        new.append(Definition(tensor, indices, part, each.span))
        totals[each] = reduce("add", tuple(over), Read(tensor, indices))
    finishing = (dataclasses.replace(each, body=totals.get(each, each.body)) for each in sums.definitions)
    last = without_dead(Nest(sums.name, tuple(finishing)))
    for each in (each for each in rows.definitions if each.stored and each.tensor in (*wanted, *last.reads)):
        place = each.indices.index(index)
        cut = (*each.indices[:place], chunks.number, chunks.within, *each.indices[place + 1 :])
        tensor, indices = defined(f"{each.tensor.name}_chunks", each.tensor.dtype, cut)
        new.append(Rider(tensor, indices, in_chunks(Read(each.tensor, each.indices)), each.span, along=chunks.within))
        views.append(View(each.tensor, tensor, each.span))
    own = {each.tensor for each in rows.definitions}
    both = (*rows.definitions, *(each for each in sums.definitions if each.tensor not in own))
    local = (dataclasses.replace(each, stored=False) for each in both)
    return [without_dead(Nest(rows.name, (*local, *new))), *views, last]
