"""Cuts the statements of each loop into stages, and gives every value that crosses between two of them a buffer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ...ir.analysis.positions import stretch_of
from ...ir.analysis.streaming import passes_over_tile
from ...ir.expr import Expr, Read, Ref
from ...ir.naming import described
from ...ir.schedule import (
    Assign,
    Buffer,
    Combine,
    Controller,
    Engine,
    Range,
    Stage,
    Statement,
    Store,
    Update,
    engine_for,
)
from ...ir.target import Target
from ...ir.types import Names
from ...ir.walk import postorder, refs_in, replace
from .loops import Block, LoopBuilder
from .ordering import with_operands_together


class StageCutter:
    """Every stage gets the same worker and every buffer one slot; `metapipeline` changes that."""

    def __init__(
        self, loops: LoopBuilder, target: Target, is_staged: Callable[[Ref, bool, bool], bool], has_matrices: bool
    ) -> None:
        self._has_matrices = has_matrices
        self._loops = loops
        self._target = target
        self._is_staged = is_staged  # of a buffer, given whether it is loaded, and whether it is stored
        self._stage_names = Names(loops.taken)

    def controller(self, block: Block) -> Controller:
        """Its ranges have tiles of 1 for now: the stages are the same at any size."""
        items = block.body if self._has_matrices else _own_loads_first(block)
        runs = _runs(with_operands_together(items) if self._has_matrices and self._target.ordering else items)
        if self._target.ordering and not (self._has_matrices or block.outer):
            runs = _with_common_work_apart(runs, block)
        if self._target.streams_tiles:
            runs = [part for run in runs for part in (self._passes(run) if isinstance(run, list) else [run])]
        labels = self._hand_over([run for run in runs if isinstance(run, list) and engine_for(run[0]) is Engine.VECTOR])
        body = tuple(self.controller(run) if isinstance(run, Block) else self._stage(run, labels) for run in runs)
        statements = [statement for run in runs if isinstance(run, list) for statement in run]
        stored = {each.value for each in statements if isinstance(each, Store)}
        loaded = {each.target for each in statements if _is_copy(each) and not isinstance(each, Store)}
        if self._has_matrices and self._target.ordering:
            reads = ((each.target, each.value) for each in statements if isinstance(each, Assign))
            loaded -= {ref for ref, read in reads if isinstance(read, Read) and stretch_of(read)}  # only threads can

        def space(ref: Ref) -> str:
            is_staged = ref in self._loops.exchanged or self._is_staged(ref, ref in loaded, ref in stored)
            return (self._target.staging if is_staged else self._target.local).name

        states = tuple(Buffer(ref, space(ref), initial=initial) for ref, initial in block.states.items())
        filled = (each.target for each in statements if isinstance(each, Assign))
        # With two slots, one worker can hand over its next operand while another still reads the last.
        buffers = tuple(Buffer(ref, space(ref), 1 + (ref in self._loops.exchanged and bool(states))) for ref in filled)
        ranges = tuple(Range(index, 1, is_backward=block.is_backward) for index in block.indices)
        return Controller(block.control, ranges, states, buffers, body)

    def _passes(self, run: list[Statement]) -> list[list[Statement]]:
        """A tile streams through a spatial stage once. So what spreads a reduction over the tile is a later stage."""
        if engine_for(run[0]) is not Engine.VECTOR:
            return [run]
        passes = passes_over_tile(run)
        runs: list[list[Statement]] = [[] for _ in range(1 + max(each.number for each in passes.values()))]
        for each in run:
            runs[passes[each.value].number].append(each)
        waited_for = (arg for node in passes for arg in node.args if passes[arg].number < passes[node].number)
        for node in dict.fromkeys(node for node in waited_for if passes[node].is_at_end):
            self._buffer_for(node, runs[passes[node].number], {node: node})
        return [each for each in runs if each]

    def _hand_over(self, runs: list[list[Statement]]) -> dict[Expr, str]:
        """A value belongs to the first stage that needs it, and later ones read its buffer. Returns the labels."""
        labels = dict(self._loops.labels)
        owners: dict[Expr, list[Statement]] = {}
        forms: dict[Expr, Expr] = {}  # how its owner computes each value
        for run in runs:
            values = [each.value for each in run]
            own = list(postorder(values, skip=lambda node: node in owners or not node.args))
            needed = dict.fromkeys([*values, *(arg for node in own for arg in node.args)])
            handed = {node: self._buffer_for(node, owners[node], forms) for node in needed if node in owners}
            new = replace(values, handed)
            run[:] = [dataclasses.replace(each, value=new[each.value]) for each in run]
            for node in own:
                owners[node] = run
                forms[node] = new[node]
                if node in labels:
                    labels.setdefault(new[node], labels[node])
            for state in (each.target for each in run if isinstance(each, Update)):
                owners[state], forms[state] = run, state
        return labels

    def _buffer_for(self, node: Expr, owner: list[Statement], forms: dict[Expr, Expr]) -> Ref:
        value = forms[node]
        for each in owner:
            if isinstance(each, Assign) and each.value is value and _holds_exactly(each.target, value):
                return each.target
        labels = self._loops.labels
        name = f"old_{node.name}" if isinstance(node, Ref) else labels.get(node) or described(node, labels)
        ref = Ref(self._loops.names.fresh(name), node.dtype, node.free)
        owner.append(Assign(ref, value))
        return ref

    def _stage(self, statements: list[Statement], labels: dict[Expr, str]) -> Stage:
        last = statements[-1]
        if isinstance(last, Store):
            name = f"{'scatter' if isinstance(last, Combine) else 'store'}_{last.tensor.name}"
        elif isinstance(last.value, Read):
            name = f"load_{last.value.tensor.name}"
        else:
            targets = [each.target for each in statements if not isinstance(each, Store)]
            name = max(targets, key=lambda ref: len(ref.indices)).name.removesuffix("_tile")
        own = {node: labels[node] for node in postorder(each.value for each in statements) if node in labels}
        worker = self._target.workers[Engine.VECTOR]
        return Stage(self._stage_names.fresh(name), engine_for(last), worker, tuple(statements), own)


def _own_loads_first(block: Block) -> list[Statement | Block]:
    """Data that no other iteration reads comes all the way from the DRAM, so all of it is asked for at once."""
    if any(isinstance(item, Block) and item.states for item in block.body):
        return block.body  # the tiles would be held all through the sweep
    made_here = {item.target for item in block.body if isinstance(item, Assign)}
    early: dict[Ref, Statement] = {}
    for each in block.body:
        if isinstance(each, Assign) and isinstance(each.value, Read):
            is_own = not each.value.free or set(block.indices) <= set(each.value.free)
            if is_own and block.indices and all(ref in early or ref not in made_here for ref in refs_in([each.value])):
                early[each.target] = each
    return [*early.values(), *(item for item in block.body if not (isinstance(item, Assign) and item.target in early))]


def _runs(body: list[Statement | Block]) -> list[list[Statement] | Block]:
    """Gathers vector statements into as few stages as their order allows. Any other statement stands alone."""
    runs: list[list[Statement] | Block] = []
    vector: list[Statement] = []  # the open vector stage
    stores: list[list[Statement]] = []  # these wait until it closes, so that one stage can fill several results
    pending: set[Ref] = set()  # the buffers that it fills

    def close() -> None:
        runs.extend([list(vector), *stores] if vector else stores)
        vector.clear()
        stores.clear()
        pending.clear()

    for item in body:
        if isinstance(item, Store):
            stores.append([item])
        elif isinstance(item, Block):
            close()
            runs.append(item)
        elif engine_for(item) is Engine.VECTOR:
            if not pending.isdisjoint(refs_in([item.value])):
                close()
            vector.append(item)
            if isinstance(item, Assign):
                pending.add(item.target)
        else:
            if not _is_copy(item) or not pending.isdisjoint(refs_in([item.value])):
                close()
            runs.append([item])
    close()
    return runs


def _with_common_work_apart(runs: list[list[Statement] | Block], grid: Block) -> list[list[Statement] | Block]:
    """A block that takes several of the grid's tiles can do a stage just once, if none of that varies with them."""
    varying, found = {index for index in grid.indices if index.axis.size > 1}, list[list[Statement] | Block]()
    for run in runs:
        if isinstance(run, Block):
            found.append(run)
            continue
        is_common = [
            isinstance(each, Assign) and bool(each.value.free) and varying.isdisjoint(each.value.free) for each in run
        ]
        found += filter(
            None, ([each for each, its in zip(run, is_common, strict=True) if its is kind] for kind in (True, False))
        )
    return found


def _is_copy(statement: Statement) -> bool:
    return engine_for(statement) is Engine.COPY


def _holds_exactly(ref: Ref, value: Expr) -> bool:
    return ref.stored is value.dtype and ref.indices == value.free
