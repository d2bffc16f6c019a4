"""The schedule: kernels as trees of controllers, whose leaves are stages that meet in buffers.

Inside a kernel, an index that an enclosing controller binds stands for the positions of its current tile, and any
other index for its whole axis. A statement acts on all those positions at once, and a reduction or a scan covers just
those. What a ragged tile holds past the end of its axis is undefined: reductions skip it and stores drop it. So a
schedule means the same at any tile size, but for a `TileList`, and for which duplicate wins in a scatter that replaces.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from .errors import Span
from .expr import Const, Dot, Expr, Index, Read, Ref, TileEnd
from .graph import is_slice
from .mesh import Collective, Side
from .types import Axis, Tensor
from .walk import postorder, reads_in, refs_in


class Engine(enum.Enum):
    COPY = "copy"
    MATRIX = "matrix"
    VECTOR = "vector"
    LINK = "link"


class Control(enum.Enum):
    """How the iterations of a loop may overlap."""

    PARALLEL = "parallel"  # iterations are independent, and may run on different units
    SEQUENTIAL = "sequential"  # one iteration, and one stage, at a time
    METAPIPE = "metapipe"  # in order, but a stage may run ahead of its consumers as far as it has free slots


class Timing(enum.Enum):
    """Software pipelining: when a worker starts a product, to keep the matrix engine busy during vector stages."""

    IN_TURN = "in turn"
    EARLY = "early"  # with the loop's other early products, and it is waited for only in its turn
    LATE = "late"  # in the next trip, right after the early ones; and it is waited for at the end of that trip
    ASYNC = "async"  # in its turn, and it is waited for when its result is read, or else at the end of the trip


@dataclass(frozen=True)
class Assign:
    """Fills a buffer, once in each iteration. In a copy stage, `value` is a `Read`: a load."""

    target: Ref
    value: Expr


@dataclass(frozen=True)
class Update:
    """Sets what a carried state holds from the next iteration on."""

    target: Ref
    value: Expr


@dataclass(frozen=True)
class Store:
    """Copies a tile off chip."""

    tensor: Tensor
    indices: tuple[Index, ...]
    value: Expr

    @property
    def place(self) -> Read:
        """What is written, in the form of a read."""
        return Read(self.tensor, self.positions if isinstance(self, Combine) else self.indices)


@dataclass(frozen=True)
class Combine(Store):
    """A scatter: for each position of `indices` in turn, combines `value` into what the tensor holds at `positions`."""

    op: str
    positions: tuple[Expr, ...]  # indices and buffers

    @property
    def is_slice(self) -> bool:
        return is_slice(self.tensor, self.indices, self.positions)


@dataclass(frozen=True)
class Send(Store):
    """Gives a tile to a collective. `indices` are those of its source, and `tensor` is what comes back."""

    side: Side
    reason: str = ""

    @property
    def collective(self) -> Collective:
        """Its source is never in any memory, so it has a name that no tensor can have."""
        source = Tensor(f"{self.tensor.name}`", self.tensor.dtype, tuple(index.axis for index in self.indices))
        return Collective(self.tensor, source, self.side, self.reason)


Statement: TypeAlias = Assign | Update | Store


def engine_for(statement: Statement) -> Engine:
    if isinstance(statement, Send):
        return Engine.LINK
    if isinstance(statement, Store) or isinstance(statement.value, Read):
        return Engine.COPY
    return Engine.MATRIX if any(isinstance(node, Dot) for node in postorder([statement.value])) else Engine.VECTOR


@dataclass(frozen=True, eq=False)
class Stage:
    """Work for one engine, done by one worker. `labels` gives the source's names for values inside it."""

    name: str
    engine: Engine
    worker: str
    statements: tuple[Statement, ...]
    labels: Mapping[Expr, str] = field(default_factory=dict)
    span: Span | None = None
    units: int | None = None  # where stages have units, how many work side by side; None leaves that to the back end
    timing: Timing = Timing.IN_TURN
    array: tuple[int, ...] = ()  # how many of a matrix stage's `units` share its rows, its columns and its sums

    @property
    def values(self) -> list[Expr]:
        return [statement.value for statement in self.statements]

    @functools.cached_property
    def consumes(self) -> list[Ref]:
        return refs_in([*self.values, *(each.place for each in self.statements if isinstance(each, Store))])

    @property
    def produces(self) -> list[Ref]:
        return [statement.target for statement in self.statements if not isinstance(statement, Store)]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Room for `slots` tiles in one of the target's memory spaces. A state has an `initial` value as well."""

    ref: Ref
    space: str
    slots: int = 1
    initial: Const | None = None
    span: Span | None = None


@dataclass(frozen=True)
class Interval:
    """The positions from `start` up to, but not including, `stop`: scalar expressions of the enclosing tiles."""

    start: Expr
    stop: Expr

    @property
    def ends(self) -> tuple[Expr, Expr]:
        return self.start, self.stop


@dataclass(frozen=True)
class TileList:
    """The tiles of a range, in an order that an earlier kernel has worked out. It holds for one size of each tile.

    `numbers` has a row for each tile of the outer indices `per`. So has `counts`, with two numbers: how many of the
    row's tiles run, and how many of those, from the first on, are the range's interior. Without it, all run.
    """

    per: tuple[Index, ...]
    numbers: Tensor
    counts: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.numbers, self.counts) if self.counts else (self.numbers,)


@dataclass(frozen=True)
class Range:
    """An index, cut into tiles.

    Only the tiles that overlap `visited` run, less those that lie wholly within its `gap`. In those that lie wholly
    within `interior`, every `edge` condition is true and need not be computed. Without these, all tiles run and no
    condition is known.
    With a `part`, the visited tiles are dealt into equal runs, one for each position of that outer index, and only the
    current one's run. A range that is `listed`, or runs backward, has none of these.
    """

    index: Index
    tile: int
    visited: Interval | None = None
    interior: Interval | None = None
    part: Index | None = None
    gap: Interval | None = None
    listed: TileList | None = None
    is_backward: bool = False

    def __hash__(self) -> int:
        return hash((self.index, self.tile))

    @property
    def is_sparse(self) -> bool:
        """Whether a list says which tiles run."""
        return bool(self.listed and self.listed.counts)

    @property
    def skips(self) -> bool:
        return bool(self.visited) or self.is_sparse

    @property
    def skipping_bounds(self) -> list[Expr]:
        """The bounds that decide which tiles run."""
        return [end for interval in (self.visited, self.gap) if interval for end in interval.ends]

    @property
    def extent(self) -> int:
        return min(self.tile, self.index.axis.size)

    @property
    def trips(self) -> int:
        return -(-self.index.axis.size // self.tile)

    @property
    def is_ragged(self) -> bool:
        return self.trips > 1 and self.index.axis.size % self.tile != 0


@dataclass(frozen=True, eq=False)
class Controller:
    """Runs its body for each tile of its ranges, the last range fastest; with no range, once.

    Its `buffers` live for one iteration. Its `states` are carried from one iteration to the next, and whatever
    follows the controller reads their final values.
    """

    control: Control
    ranges: tuple[Range, ...]
    states: tuple[Buffer, ...]
    buffers: tuple[Buffer, ...]
    body: tuple[Stage | Controller, ...]
    span: Span | None = None

    def walk(self, outer: tuple[Controller, ...] = ()) -> Iterator[tuple[Stage | Controller, tuple[Controller, ...]]]:
        """This controller and all below it, in order, each with the controllers around it."""
        yield self, outer
        for child in self.body:
            if isinstance(child, Stage):
                yield child, (*outer, self)
            else:
                yield from child.walk((*outer, self))

    @property
    def stages(self) -> list[Stage]:
        return [node for node, _ in self.walk() if isinstance(node, Stage)]

    @property
    def consumes(self) -> list[Ref]:
        """What it reads from the controllers around it."""
        inner = [node for node, _ in self.walk() if isinstance(node, Controller)]
        own = {buffer.ref for each in inner for buffer in (*each.states, *each.buffers)}
        values = [
            *(bound for each in inner for bound in each.bounds),
            *(ref for each in self.stages for ref in each.consumes),
        ]
        return [ref for ref in refs_in(values) if ref not in own]

    @property
    def produces(self) -> list[Ref]:
        return [state.ref for state in self.states]

    def timed(self, timing: Timing) -> list[Stage]:
        """Of its own stages."""
        return [child for child in self.body if isinstance(child, Stage) and child.timing is timing]

    @property
    def handed(self) -> list[Ref]:
        """Its own buffers that a trip leaves for its `late` stages."""
        read = {ref for each in self.timed(Timing.LATE) for ref in each.consumes}
        return [each.ref for each in self.buffers if each.ref in read]

    @property
    def trips(self) -> int:
        return math.prod(each.trips for each in self.ranges)

    @property
    def stores(self) -> list[Store]:
        return [each for stage in self.stages for each in stage.statements if isinstance(each, Store)]

    @property
    def foreign_reads(self) -> list[tuple[Stage | Controller, Ref]]:
        """Each child that reads one of its states and is not the stage that updates it, with that state."""
        reads = ((child, ref) for child in self.body for ref in child.consumes if ref in self.produces)
        return [(child, ref) for child, ref in reads if isinstance(child, Controller) or ref not in child.produces]

    @property
    def scatters(self) -> bool:
        return any(isinstance(store, Combine) for store in self.stores)

    @property
    def bounds(self) -> list[Expr]:
        interiors = (end for each in self.ranges if each.interior for end in each.interior.ends)
        return [*(end for each in self.ranges for end in each.skipping_bounds), *interiors]


@dataclass(frozen=True)
class Grid:
    """How the iterations of a kernel's `parallel` controller go to the units: by default, one each, row by row."""

    is_persistent: bool = False  # each unit takes iterations in turn until none is left, and loads on into the next
    coarsening: int = 1  # how many iterations a unit takes, doing the work that they have in common once
    prefetches: bool = False  # the cache is asked for the next iteration's tiles during this one
    paired: Index | None = None  # a tile from each end of this index go together
    swizzle: int = 1  # the last two indices are walked in bands that are this many tiles high
    is_reversed: bool = False  # the last iteration starts first
    is_library: bool = False  # the kernel is a lone product, which the back end's library does in its own order
    copies: int | None = None  # of the pipeline, where stages have units; None leaves that to the back end


@dataclass(frozen=True, eq=False)
class Kernel:
    """A tiled nest, which is one launch unless a `SpatialKernel` holds it. `spans` are the patterns that went into it.

    A kernel that `overwrites` a tensor only scatters: what it writes starts as that tensor, in that tensor's memory.
    Likewise for each tensor that it `accumulates`, to which all its cells add, in any order, beside any other stores.
    """

    name: str
    top: Controller
    spans: tuple[Span, ...] = ()
    overwrites: Tensor | None = None
    grid: Grid = Grid()
    accumulates: Mapping[Tensor, Tensor] = field(default_factory=dict)  # with what each starts as

    def walk(self) -> Iterator[tuple[Stage | Controller, tuple[Controller, ...]]]:
        return self.top.walk()

    @property
    def span(self) -> Span | None:
        return self.spans[-1] if self.spans else None

    @property
    def stages(self) -> list[Stage]:
        return self.top.stages

    @property
    def controllers(self) -> list[Controller]:
        return [node for node, _ in self.walk() if isinstance(node, Controller)]

    @property
    def bounds(self) -> list[Expr]:
        return [bound for controller in self.controllers for bound in controller.bounds]

    @property
    def skipping_bounds(self) -> list[Expr]:
        return [end for loop in self.controllers for each in loop.ranges for end in each.skipping_bounds]

    @property
    def lists(self) -> list[TileList]:
        return [each.listed for loop in self.controllers for each in loop.ranges if each.listed]

    @property
    def skips_by_data(self) -> bool:
        """Whether it is known only at run time how many tiles run."""
        return bool(refs_in(self.skipping_bounds)) or any(each.counts for each in self.lists)

    @property
    def has_own_order(self) -> bool:
        """Whether any of its tiles or stages run out of the order that they are written in."""
        is_timed = any(stage.timing is not Timing.IN_TURN for stage in self.stages)
        return self.grid != Grid(copies=self.grid.copies) or is_timed or bool(self.accumulates)

    @property
    def is_for_a_fabric(self) -> bool:
        """Whether it pins the shape of an array of units, or gives a state several slots."""
        states = (state for loop in self.controllers for state in loop.states)
        return any(stage.array for stage in self.stages) or any(each.slots > 1 for each in states)

    @property
    def needs_version_2(self) -> bool:
        """Of the IR's text."""
        return self.has_own_order or self.grid != Grid() or self.is_for_a_fabric

    @property
    def buffers(self) -> dict[Ref, Buffer]:
        return {buffer.ref: buffer for each in self.controllers for buffer in (*each.states, *each.buffers)}

    @property
    def assignments(self) -> dict[Expr, Expr]:
        statements = (each for stage in self.stages for each in stage.statements)
        return {each.target: each.value for each in statements if isinstance(each, Assign)}

    @property
    def loads(self) -> tuple[Tensor, ...]:
        copied = (read.tensor for stage in self.stages for read in reads_in(stage.values))
        return tuple(dict.fromkeys([*copied, *(tensor for each in self.lists for tensor in each.tensors)]))

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (*self.loads, *self.in_place.values())

    @property
    def in_place(self) -> Mapping[Tensor, Tensor]:
        """What it writes in the memory of another tensor, with that one."""
        return {self.writes[0]: self.overwrites} if self.overwrites else self.accumulates

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.tensor for store in self.top.stores))

    @property
    def sends(self) -> list[Send]:
        return [store for store in self.top.stores if isinstance(store, Send)]

    @property
    def only_relays(self) -> bool:
        """Whether all that it does is to hand a tensor to a collective."""
        values = (value for stage in self.stages for value in stage.values)
        return self.top.stores == self.sends and all(isinstance(value, Ref | Read) for value in values)

    def with_tiles(self, tiles: Mapping[Axis, int]) -> Kernel:
        """The kernel with these tiles in every loop over their axes."""

        def resized(each: Range) -> Range:
            return dataclasses.replace(each, tile=tiles.get(each.index.axis, each.tile))

        return self.rebuilt(lambda loop: dataclasses.replace(loop, ranges=tuple(map(resized, loop.ranges))))

    def rebuilt(self, change: Callable[[Controller], Controller]) -> Kernel:
        """The kernel with `change` applied to each controller, inner ones first."""

        def rebuild(controller: Controller) -> Controller:
            body = tuple(child if isinstance(child, Stage) else rebuild(child) for child in controller.body)
            return change(dataclasses.replace(controller, body=body))

        return dataclasses.replace(self, top=rebuild(self.top))


def coupled_by(bounds: Iterable[Expr]) -> set[Index]:
    """The outer indices whose tiles these bounds depend on."""
    return {node.index for node in postorder(bounds) if isinstance(node, TileEnd)}


def extents_under(controllers: tuple[Controller, ...]) -> dict[Index, int]:
    """How many positions a tile has along each index that these controllers bind."""
    return {each.index: each.extent for controller in controllers for each in controller.ranges}
