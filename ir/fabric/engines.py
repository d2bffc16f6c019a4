"""What one stage takes on the chip: its units, the ports that it needs, and its cycles for a tile.

A stage's `Width` says how many units work on it side by side. Every engine moves one vector of `lanes` elements
through each of its ports per *step*; a step is one cycle unless a buffer's banks or a link are narrower than that.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..analysis.positions import stretch_of
from ..analysis.streaming import passes_over_tile
from ..chip import WORD_BYTES, Chip
from ..expr import Apply, Dot, Expr, Index, Read, Reduce, Ref, Scan, free_in, is_one_of
from ..schedule import Engine, Stage, Store
from ..types import DType, Tensor
from ..walk import postorder
from .netlist import Kind

Count = Callable[[Index], int]  # the positions of a tile along an index

_DIVISIONS = ("div", "floordiv", "mod")
_FUNCTIONS = (
    *_DIVISIONS,
    "pow",
    "exp",
    "exp2",
    "log",
    "log2",
    "log1p",
    "sqrt",
    "rsqrt",
    "tanh",
    "rough_tanh",
    "erf",
    "sin",
    "cos",
    "mix",
)
_FREE = frozenset(["edge", "round_f32", "strict"])


class Width(NamedTuple):
    """Only a matrix stage has columns. Its `depth` is the number of PCUs that share each sum."""

    rows: int
    columns: int = 1
    depth: int = 1


@dataclass(frozen=True, eq=False)
class Port:
    """A stage's access to one buffer. Each of `groups` is one stream, and lists the units at the stage's end of it."""

    ref: Ref
    writes: bool
    along: Index | None  # the index that the lanes run along, or None if one value serves a whole vector
    groups: tuple[Sequence[int], ...]


def engine_model(stage: Stage, extents: Mapping[Index, int], chip: Chip, resident: Collection[Tensor]) -> EngineModel:
    copy = ResidentCopyModel if all(place.tensor in resident for place in places_of(stage)) else CopyModel
    models = {Engine.COPY: copy, Engine.MATRIX: MatrixModel, Engine.VECTOR: VectorModel, Engine.LINK: CopyModel}
    return models[stage.engine](stage, _Extents(extents).__getitem__, chip)  # type: ignore[abstract]


class _Extents(dict[Index, int]):
    def __missing__(self, index: Index) -> int:
        return self.setdefault(index, index.axis.size)


class EngineModel(abc.ABC):
    kind = Kind.PCU

    def __init__(self, stage: Stage, extent: Count, chip: Chip) -> None:
        self.stage = stage
        self.extent = extent
        self.chip = chip
        self.chain = 1  # units in series
        self.packing = 1  # elements that a lane takes at once

    def units(self, width: Width) -> int:
        return math.prod(width) * self.chain

    def depth_cycles(self, width: Width) -> int:
        """From a vector's way in to its result's way out, hops aside."""
        return self.chain * self.chip.pcu.stages

    def wider(self, width: Width) -> Iterator[Width]:
        """The next widths to try."""
        yield Width(_grown(width.rows))

    def of_units(self, units: int) -> Width:
        return Width(units)

    def chains(self, width: Width) -> Iterator[Sequence[int]]:
        """Its own units that streams join in series."""
        return (range(first, first + self.chain) for first in range(0, self.units(width), self.chain))

    @abc.abstractmethod
    def steps(self, width: Width, count: Count) -> int: ...

    @abc.abstractmethod
    def ports(self, width: Width) -> list[Port]: ...

    def _wide(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(index for index in dict.fromkeys(indices) if self.extent(index) > 1)


class VectorModel(EngineModel):
    """Chains of PCUs. Each operation takes a stage of a chain, and the chains share out the tile's vectors."""

    def __init__(self, stage: Stage, extent: Count, chip: Chip) -> None:
        super().__init__(stage, extent, chip)
        nodes, pcu = list(postorder(stage.values)), chip.pcu
        spans = [
            self._wide(free_in([*node.args, *node.over]) if isinstance(node, Reduce) else node.free) for node in nodes
        ]
        spans += [self._wide(ref.indices) for ref in stage.produces]
        self._domain = max(spans, key=lambda indices: _positions(indices, extent))
        self._along = self._domain[-1] if self._domain else None
        across_lanes: list[Expr] = [node for node in nodes if isinstance(node, Reduce) and self._along in node.over]
        across_lanes += [node for node in nodes if isinstance(node, Scan) and self._along is node.along]
        self._keeps_rows_apart = bool(across_lanes)
        self._passes = 1 + max(each.number for each in passes_over_tile(stage.statements).values())

        stages = _stages_for(nodes, chip) + pcu.reduction_stages * len(across_lanes)
        # A PCU in the middle of a chain spends one of its inputs and one of its outputs on the chain itself.
        ends = [
            _ceiling(sum(self._along in ref.indices for ref in refs) - 1, max(limit - 1, 1))
            for refs, limit in ((stage.consumes, pcu.vector_inputs), (stage.produces, pcu.vector_outputs))
        ]
        self.chain = max(1, _ceiling(stages, pcu.stages), *ends)

    def steps(self, width: Width, count: Count) -> int:
        lanes = self.chip.pcu.lanes
        if self._keeps_rows_apart:
            vectors = _positions(self._domain[:-1], count) * _ceiling(count(self._domain[-1]), lanes)
        else:
            vectors = _ceiling(_positions(self._domain, count), lanes)
        return self._passes * _ceiling(vectors, width.rows)

    def ports(self, width: Width) -> list[Port]:
        ports = []
        for writes, refs in ((False, self.stage.consumes), (True, self.stage.produces)):
            for number, ref in enumerate(refs):
                # Inputs enter from the head of the chain on, and results leave from its tail back.
                place = min(number // max(self.chip.pcu.vector_inputs - 1, 1), self.chain - 1)
                place = self.chain - 1 - place if writes else place
                units = [chain * self.chain + place for chain in range(width.rows)]
                is_private = set(self._domain) <= set(ref.indices)
                groups = tuple((unit,) for unit in units) if is_private else (tuple(units),)
                ports.append(Port(ref, writes, self._along if self._along in ref.indices else None, groups))
        return ports


class MatrixModel(EngineModel):
    """An array of PCUs. A row of them shares a vector of the left operand, and a column one of the right.

    A PCU multiplies across its lanes and adds up through its stages. A systolic one keeps a vector of the right operand
    in each stage instead, and so works on that many columns at once; but those vectors still come in one at a time.
    """

    def __init__(self, stage: Stage, extent: Count, chip: Chip) -> None:
        super().__init__(stage, extent, chip)
        nodes = list(postorder(stage.values))
        self._dots = [node for node in nodes if isinstance(node, Dot)]
        # Scaling an accumulator and adding to it come with the product. Any more arithmetic takes the PCUs' time.
        self._others = [node for node in nodes if not isinstance(node, Dot)]
        self._extra_stages = max(_stages_for(nodes, chip) - 2, 0)
        is_narrow = all(dot.precision.is_narrow for dot in self._dots)
        self._columns_at_once = chip.pcu.stages if chip.pcu.systolic and is_narrow else 1
        self._depth_cycles = 1 + chip.pcu.reduction_stages + _stages_for(nodes, chip)
        operands = [arg for dot in self._dots for arg in dot.args if isinstance(arg, Ref)]
        self.packing = min(each.stored.elements_in(WORD_BYTES) for each in operands) if chip.pcu.packs else 1
        self._shapes = functools.lru_cache(maxsize=1)(self._shapes_of)  # the same tile is tried at many widths

    def depth_cycles(self, width: Width) -> int:
        return self._depth_cycles + (width.depth - 1).bit_length()

    def chains(self, width: Width) -> Iterator[Sequence[int]]:
        """The PCUs that share a sum add up their parts in a binary tree, whose root is the last of them."""
        for root, distance in itertools.product(
            range(width.depth - 1, self.units(width), width.depth), range(width.depth)
        ):
            way = [root - distance]
            while distance:
                distance &= distance - 1
                way.append(root - distance)
            yield way

    def wider(self, width: Width) -> Iterator[Width]:
        # A step or two more may be needed before the tile divides any better.
        for more in range(1, 4):
            yield from (Width(width.rows + more, width.columns), Width(width.rows, width.columns + more))

    def of_units(self, units: int) -> Width:
        if self.stage.array:
            return Width(*self.stage.array)
        counts = (rows for rows in range(1, min(units, self.chip.pcu.count) + 1) if units % rows == 0)
        widths = (Width(rows, units // rows) for rows in counts)
        return min(widths, key=lambda width: (self.steps(width, self.extent), sum(width)))

    def _shapes_of(self, count: Count) -> tuple[list[list[int]], int]:
        """The batch, rows, columns and terms of each product, and the most results of any operation."""
        shapes = []
        for dot in self._dots:
            left, right = (set(arg.free) for arg in dot.args)
            sides = (group.intersection(dot.free) for group in (left & right, left - right, right - left))
            shapes.append([_positions(each, count) for each in (*sides, dot.over)])
        return shapes, max(_positions(node.free, count) for node in (*self._dots, *self._others))

    def steps(self, width: Width, count: Count) -> int:
        (shapes, results), total = self._shapes(count), 0
        for batch, rows, columns, terms in shapes:
            depth = _ceiling(terms, self.chip.pcu.lanes * self.packing * width.depth)
            own = _ceiling(columns, width.columns)
            total += batch * max(_ceiling(rows, width.rows) * _ceiling(own, self._columns_at_once), own) * depth
        pcu = self.chip.pcu
        passes = _ceiling(2, pcu.vector_inputs)  # a PCU with one input takes its two operands in turn
        return total * passes + _ceiling(results * self._extra_stages, self.units(width) * pcu.lanes * pcu.stages)

    def ports(self, width: Width) -> list[Port]:
        rows, columns, depth = width
        row = columns * depth
        by_row = tuple(range(at * row + part, (at + 1) * row, depth) for at in range(rows) for part in range(depth))
        by_column = tuple(range(first, rows * row, row) for first in range(row))
        operands = {}
        for dot in self._dots:
            along = max(reversed(dot.over), key=self.extent)
            for arg, groups in zip(dot.args, (by_row, by_column), strict=True):
                assert isinstance(arg, Ref)
                operands[arg, groups] = Port(arg, False, along if along in arg.indices else None, groups)

        # Results come far more slowly than operands go in, so whole rows of the array share a stream for them.
        ports, steps = list(operands.values()), max(self.steps(width, self.extent), 1)
        others = [ref for ref in self.stage.consumes if all(ref is not port.ref for port in ports)]
        for writes, refs in ((False, others), (True, self.stage.produces)):
            for ref in refs:
                vectors = _ceiling(_positions(ref.indices, self.extent), self.chip.pcu.lanes)
                streams = max(min(_ceiling(vectors, steps), rows * columns), 1)
                cuts = [rows * columns * stream // streams for stream in range(streams + 1)]
                groups = tuple(range((a + 1) * depth - 1, b * depth, depth) for a, b in itertools.pairwise(cuts))
                ports.append(Port(ref, writes, next(reversed(self._wide(ref.indices)), None), groups))
        return ports


class CopyModel(EngineModel):
    """Address generators, each of which moves a vector of words in a step. DRAM and links are simulated apart."""

    kind = Kind.ADDRESS_GENERATOR

    def depth_cycles(self, width: Width) -> int:
        return 1

    def steps(self, width: Width, count: Count) -> int:
        total = 0
        for place in places_of(self.stage):
            elements = _positions(place.free, count)
            stretch = stretch_of(place)
            others = (arg for arg in place.args if not (stretch and stretch[0] in arg.free))
            is_dense = all(_is_slice(arg) or not self._wide(arg.free) for arg in others)
            per_step = self.chip.pcu.lanes * (place.tensor.dtype.elements_in(WORD_BYTES) if is_dense else 1)
            per_step *= math.gcd(stretch[1], self.extent(stretch[0])) if stretch and is_dense else 1
            total += _ceiling(elements, per_step * width.rows)
        return total

    def ports(self, width: Width) -> list[Port]:
        groups = tuple((unit,) for unit in range(width.rows))
        accesses = [(ref, False) for ref in self.stage.consumes] + [(ref, True) for ref in self.stage.produces]
        return [Port(ref, writes, next(reversed(self._wide(ref.indices)), None), groups) for ref, writes in accesses]


class ResidentCopyModel(CopyModel):
    """A copy from or to a tensor in PMUs. Those work out the addresses themselves, so it takes no units of its own."""

    kind = Kind.PMU

    def units(self, width: Width) -> int:
        return 0


class HeldModel(ResidentCopyModel):
    """A load of all of a resident tensor, which its writer has put straight into the buffer. Nothing moves."""

    def steps(self, width: Width, count: Count) -> int:
        return 0

    def ports(self, width: Width) -> list[Port]:
        return [dataclasses.replace(each, groups=()) for each in super().ports(width)]


def places_of(stage: Stage) -> list[Read]:
    """Where each statement of a copy stage loads from, or stores to."""
    places = (each.place if isinstance(each, Store) else each.value for each in stage.statements)
    return [place for place in places if isinstance(place, Read)]


def vector_words(model: EngineModel, dtype: DType) -> float:
    """The words that one of a stage's ports moves in a step."""
    if isinstance(model, CopyModel):
        return model.chip.pcu.lanes
    return model.chip.pcu.lanes * min(model.packing * dtype.size_bytes / WORD_BYTES, 1)


def _stages_for(nodes: Iterable[Expr], chip: Chip) -> int:
    total = 0
    for node in nodes:
        if isinstance(node, Apply) and node.op not in _FREE:
            total += chip.pcu.function_stages if node.op in _FUNCTIONS else 1
        elif isinstance(node, Reduce | Scan):
            total += _stages_for(postorder(node.combiner.merged), chip)
    return total


def _is_slice(position: Expr) -> bool:
    """An index, or one at a fixed offset."""
    terms = position.args if is_one_of(position, "add") else (position,)
    return [isinstance(term, Index) for term in terms if term.free] == [True]


def _positions(indices: Iterable[Index], count: Count) -> int:
    return math.prod(map(count, indices))


def _ceiling(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _grown(width: int) -> int:
    return width + max(1, width // 8)
