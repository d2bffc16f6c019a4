"""Counts what a program does, without running it: kernel calls, off-chip bytes and FLOPs.

Only positions inside an axis count, so a ragged tile costs what it holds. Tiles that a loop skips count for nothing,
unless the bound is known only at run time: then the count is an upper bound.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..expr import Apply, Const, Dot, Expr, Index, Read, Reduce, Scan, TileEnd, free_in
from ..graph import Nest
from ..mesh import Collective
from ..ops import OPS
from ..program import Launch, Loop, Program, Release, SpatialKernel, Step, all_steps
from ..schedule import Combine, Engine, Kernel, Range, Send, Stage, Store, coupled_by
from ..types import DType, Tensor
from ..walk import postorder, refs_in
from .aliasing import Owners
from .positions import stretch_of


@dataclass(frozen=True)
class Work:
    """An engine's effort for each position of `indices`, in each iteration of `ranges`: bytes or FLOPs."""

    engine: Engine
    indices: tuple[Index, ...]
    ranges: tuple[Range, ...]


@dataclass(frozen=True)
class Cost:
    dram_bytes: int
    flops: int


@dataclass(frozen=True)
class ProgramCost:
    kernel_calls: int | None
    dram_bytes: int | None
    flops: int | None
    temporary_bytes: int


Amounts: TypeAlias = defaultdict[Work, float]  # an element may be half a byte
Runs: TypeAlias = Iterator[tuple[Step, int]]


def arithmetic(values: Iterable[Expr], ranges: tuple[Range, ...] = ()) -> Counter[Work]:
    """The float operations in some expressions, each shared node once."""
    return Counter({Work(*key, ranges): flops for key, flops in _arithmetic(tuple(values)).items()})


@functools.lru_cache(maxsize=256)  # a search for tiles asks about the same stages again and again
def _arithmetic(values: tuple[Expr, ...]) -> Counter[tuple[Engine, tuple[Index, ...]]]:
    work = Counter[tuple[Engine, tuple[Index, ...]]]()
    for node in postorder(values):
        if isinstance(node, Apply) and node.dtype is DType.F32:
            work[Engine.VECTOR, node.free] += OPS[node.op].flops
        elif isinstance(node, Reduce | Dot) and node.dtype is DType.F32:
            engine, flops = (Engine.MATRIX, 2) if isinstance(node, Dot) else (Engine.VECTOR, 1)
            work[engine, free_in([*node.args, *node.over])] += flops
        elif isinstance(node, Scan) and node.dtype is DType.F32:
            work[Engine.VECTOR, node.free] += 1
    return work


def stage_work(stage: Stage, ranges: tuple[Range, ...] = (), resident: Collection[Tensor] = ()) -> Amounts:
    """Only bytes that leave or enter the chip count, so not those of `resident` tensors."""
    work: Amounts = defaultdict(int, arithmetic(stage.values, ranges))
    for statement in stage.statements:
        if isinstance(statement, Send):
            continue  # what comes back is counted for the whole kernel
        if isinstance(statement, Store) and statement.tensor not in resident:
            accesses = 2 if isinstance(statement, Combine) and statement.op != "replace" else 1  # it reads first
            work[Work(Engine.COPY, statement.indices, ranges)] += accesses * statement.tensor.dtype.size_bytes
        elif isinstance(read := statement.value, Read) and read.tensor not in resident:
            size_bytes, sharers = read.tensor.dtype.size_bytes, _sharers(read, ranges)
            work[Work(Engine.COPY, read.free, ranges)] += size_bytes / sharers if sharers > 1 else size_bytes
    return work


def _sharers(read: Read, ranges: tuple[Range, ...]) -> int:
    """The positions of a tile for which one element is fetched."""
    along, count = stretch_of(read) or (None, 1)
    return math.gcd(count, *(each.tile for each in ranges if each.index is along and each.trips > 1))


def kernel_work(kernel: Kernel, resident: Collection[Tensor] = ()) -> Amounts:
    work: Amounts = defaultdict(int)
    for node, around in kernel.walk():
        ranges = tuple(each for loop in around for each in loop.ranges)
        for each, amount in stage_work(node, ranges, resident).items() if isinstance(node, Stage) else ():
            work[each] += amount
    if received := received_bytes(kernel, resident):
        work[Work(Engine.COPY, (), ())] += received
    return work


def received_bytes(kernel: Kernel, resident: Collection[Tensor]) -> int:
    """What the kernel's collectives put into this device's off-chip memory."""
    return sum(send.tensor.size_bytes for send in kernel.sends if send.tensor not in resident)


def collectives_of(program: Program, while_trips: Mapping[str, int] | None = None) -> Iterator[tuple[Collective, int]]:
    """Those between kernels and those inside them, and how often each runs."""
    for step, times in runs_of(program.body, while_trips):
        if isinstance(step, Collective):
            yield step, times
        for stage in step.stages if isinstance(step, Kernel) else ():
            sends = (each for each in stage.statements if isinstance(each, Send))
            yield from ((dataclasses.replace(send.collective, span=stage.span), times) for send in sends)


def kernel_cost(kernel: Launch, resident: Collection[Tensor] = ()) -> Cost:
    """Of one call. A `while` inside the kernel counts for one trip."""
    totals = engine_totals(kernel, resident)
    return Cost(totals[Engine.COPY], totals[Engine.MATRIX] + totals[Engine.VECTOR])


def engine_totals(kernel: Launch, resident: Collection[Tensor] = ()) -> Counter[Engine]:
    totals: Counter[Engine] = Counter()
    resident = kernel.resident if isinstance(kernel, SpatialKernel) else resident
    for step, times in runs_of([kernel]):
        for work, amount in kernel_work(step, resident).items() if isinstance(step, Kernel) else ():
            totals[work.engine] += times * math.ceil(amount * repeats(work))
    return totals


def runs_of(body: Iterable[Step], while_trips: Mapping[str, int] | None = None, times: int = 1) -> Runs:
    """Every step, and how often it runs. `while_trips` has each `while`'s trips in all, by its condition's name."""
    for step in body:
        yield step, times
        if isinstance(step, Loop) and step.over:
            yield from runs_of(step.body, while_trips, times * step.over.size)
        elif isinstance(step, Loop) and while_trips is not None:
            yield from runs_of(step.body, while_trips, while_trips.get(step.control.name, 0))
        elif isinstance(step, Loop | SpatialKernel):
            yield from runs_of(step.body, while_trips, times)


def tiles_of(kernel: Launch) -> dict[str, int]:
    """The tile of each axis in the kernel; the whole size where no loop cuts it. Of several nests', the smallest."""
    if isinstance(kernel, SpatialKernel):
        tiles = [tiles_of(nest) for nest in kernel.nests]
        return {axis: min(each.get(axis, tile) for each in tiles) for own in tiles for axis, tile in own.items()}
    whole = {index.axis.name: index.axis.size for ref in kernel.buffers for index in ref.indices}
    cut = {each.index.axis.name: each.extent for controller in kernel.controllers for each in controller.ranges}
    return cut | {name: size for name, size in whole.items() if name not in cut}


def program_cost(program: Program, while_trips: Mapping[str, int] | None = None) -> ProgramCost:
    """Under a `while` the counts are None, unless its trips are given."""
    steps, owners, resident = list(all_steps(program.body)), Owners(program.body), program.resident
    not_temporary = {*resident, *program.inputs, *(owners[output] for output in program.outputs)}
    written = {
        owners[tensor] for step in steps if isinstance(step, Nest | Kernel | Collective) for tensor in step.writes
    }
    temporary_bytes = sum(tensor.size_bytes for tensor in written - not_temporary)
    if while_trips is None and any(isinstance(step, Loop) and not step.over for step in steps):
        return ProgramCost(None, None, None, temporary_bytes)
    runs = dict(runs_of(program.body, while_trips))
    totals = [(runs[each], kernel_cost(each, resident)) for each in program.kernels]
    totals += [(runs[each], _nest_cost(each)) for each in program.nests]
    return ProgramCost(
        sum(runs[each] for each in program.launches) + sum(runs[each] for each in program.nests),
        sum(times * cost.dram_bytes for times, cost in totals),
        sum(times * cost.flops for times, cost in totals),
        temporary_bytes,
    )


def peak_bytes(program: Program) -> int:
    """The most off-chip memory that results and temporaries take at one time."""
    held = peak = 0
    owners, resident = Owners(program.body), program.resident
    for step in all_steps(program.body):
        new = () if isinstance(step, SpatialKernel) else (each for each in step.writes if each not in resident)
        held += sum(tensor.size_bytes for tensor in new if owners[tensor] == tensor)
        peak = max(peak, held)
        held -= sum(tensor.size_bytes for tensor in step.tensors) if isinstance(step, Release) else 0
    return peak


def _nest_cost(nest: Nest) -> Cost:
    """The least that a nest can cost: every operand read once, and every value computed once."""
    flops = sum(amount * repeats(work) for each in nest.definitions for work, amount in arithmetic([each.body]).items())
    return Cost(sum(tensor.size_bytes for tensor in (*nest.reads, *nest.writes)), flops)


def repeats(work: Work) -> int:
    """How many positions the work is done for, over all iterations."""
    return int(np.sum(_repeats(work, listed=())))


def repeats_by_tile(work: Work, outer: Sequence[Range]) -> Any:
    """Likewise for each tile of its first ranges: an array of floats, which is 1 long where all are alike."""
    ragged = [each.index for each in outer if each.is_ragged]
    total = np.asarray(_repeats(work, ragged), float)
    listed = {*ragged, *_coupled(work)}
    shape = [each.trips if each.index in listed else 1 for each in outer]
    alike = math.prod(each.trips for each in outer if each.index not in listed)
    return total.T.reshape(*shape, -1).sum(axis=-1) / alike if all(shape) and alike else np.zeros(shape)


def _skipping(work: Work) -> list[Range]:
    return [each for each in work.ranges if each.visited and not refs_in(each.visited.ends)]


def _coupled(work: Work) -> set[Index]:
    return coupled_by(end for each in _skipping(work) for end in each.skipping_bounds)


def _repeats(work: Work, listed: Collection[Index]) -> Any:
    """The tiles of a range that is `listed`, or that a bound reads, get a dimension. The innermost comes first."""
    bound, skipping = {each.index for each in work.ranges}, _skipping(work)
    total: Any = np.array(math.prod(index.axis.size for index in work.indices if index not in bound), dtype=object)
    listed = {*listed, *_coupled(work)}
    firsts: dict[Index, tuple[Any, Range]] = {}
    parts = {each.part for each in work.ranges}  # between them, they run each tile once
    for each in (each for each in work.ranges if each.index not in parts or each.index in (*work.indices, *listed)):
        size = each.index.axis.size
        ends = _visited(each, firsts) if each in skipping else [0, each.trips, each.trips, each.trips]
        if each.index in listed:
            number = np.arange(each.trips).reshape(-1, *[1] * len(firsts))
            firsts[each.index] = np.minimum(number * each.tile, size - each.extent), each
            ends = [np.minimum(np.maximum(end, number), number + 1) for end in ends]
        if each.index in work.indices:
            ends = [np.minimum(end * each.tile, size) for end in ends]
        start, pause, resume, stop = ends
        count = pause - start + stop - resume
        total = total * (count if isinstance(count, int) else np.asarray(count).astype(object))  # lest it overflow
    return total


def trips_by_tile(inner: Range, outer: Range) -> Any:
    """How many tiles a loop visits, for each tile of the one range that its bounds depend on."""
    firsts = np.minimum(np.arange(outer.trips) * outer.tile, outer.index.axis.size - outer.extent)
    start, pause, resume, stop = _visited(inner, {outer.index: (firsts, outer)})
    return np.broadcast_to(pause - start + stop - resume, outer.trips)


def _visited(each: Range, firsts: Mapping[Index, tuple[Any, Range]]) -> list[Any]:
    """The numbers of the tiles at which the loop starts, pauses for its gap, resumes and stops."""
    values: dict[Expr, Any] = {}
    bounds = each.skipping_bounds[: 2 if refs_in(each.skipping_bounds) else None]
    for node in postorder(bounds):
        if isinstance(node, TileEnd):
            first, outer = firsts[node.index]
            values[node] = (first + (outer.extent - 1 if node.last else 0)).astype(np.int32)
        elif isinstance(node, Const):
            values[node] = np.asarray(node.value, node.dtype.numpy)
        elif isinstance(node, Apply):
            with np.errstate(all="ignore"):
                values[node] = OPS[node.op].meaning(*(values[arg] for arg in node.args))
    low, high, *gap = (np.clip(values[end], 0, each.index.axis.size).astype(np.int64) for end in bounds)
    start = low // each.tile
    stop = np.where(high > low, -(-high // each.tile), start)
    pause = np.clip(-(-gap[0] // each.tile), start, stop) if gap else stop
    return [start, pause, np.clip(gap[1] // each.tile, pause, stop) if gap else stop, stop]
