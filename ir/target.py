"""All that the passes know of a machine."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from .errors import Refusal
from .program import SpatialKernel
from .schedule import Engine, Kernel
from .types import LARGEST_SIZE


@dataclass(frozen=True)
class Space:
    """An on-chip memory. In one that is `recycled`, as registers are, a tile takes room only until its last read."""

    name: str
    capacity_bytes: int
    recycled: bool = False
    planned_share: float = 1.0  # how much `tile` fills by choice, where the back end has other uses for the rest
    largest_planned_tile: int | None = None  # likewise, the elements of any one tile
    side_multiple: int = 1  # what a matrix's sides may be padded to here
    longest_side: int = LARGEST_SIZE  # a tile with one longer side is spread over up to `most_units` of these
    most_units: int = 1

    def units_for(self, side: int) -> int:
        return min(-(-side // self.longest_side), self.most_units)

    def elements(self, sides: Iterable[int]) -> int:
        """How much of a tile one of these holds."""
        long = [side for side in sides if side != 1]
        if len(long) == 1 and (units := self.units_for(long[0])) > 1:
            return -(-long[0] // units)
        multiple = self.side_multiple if len(long) <= 2 else 1
        return math.prod(long if multiple == 1 else [-(-side // multiple) * multiple for side in long])


class Role(enum.Enum):
    """What an axis is to the engines. One axis can have several roles in a kernel."""

    ROWS = "rows"  # of a two-dimensional tile, and so of a matrix product
    COLUMNS = "columns"
    DEPTH = "depth"  # what a matrix product sums over
    LANES = "lanes"  # the one long side of a tile that only the vector engine sees
    SUBLANES = "sublanes"  # a second side of such a tile, on a machine with a rule for one
    BATCH = "batch"  # any other axis


@dataclass(frozen=True)
class TileRule:
    """The tile sizes that the machine runs well."""

    multiple: int = 1
    most: int = LARGEST_SIZE
    whole_multiple: int = 1  # takes the place of `multiple` for a tile that covers its axis
    reduced_whole: int = 0  # an axis that is reduced may be one tile up to this size, whatever the rest says


@dataclass(frozen=True)
class Target:
    name: str
    local: Space  # where computed tiles live
    staging: Space  # where the copy engine puts and fetches the tiles of a kernel that uses the matrix engine
    workers: Mapping[Engine, str]  # who drives each engine; stages of different workers can overlap
    parallel_units: int
    dram_bytes_per_second: float
    matrix_flops_per_second: float
    vector_flops_per_second: float
    launch_seconds: float
    trip_seconds: float  # the fixed cost of one iteration of a controller
    burst_bytes: int  # the least that one off-chip access moves
    widest_tile: int  # how much of one axis `fuse` may expect a tile to cover
    tile_rules: Mapping[Role, TileRule] = field(default_factory=dict)
    cache_bytes_per_second: float | None = None  # for a tile that other units load at about the same time
    link_bytes_per_second: float | None = None  # where the links are an engine, and so a collective is a stage
    run_bytes: int = 0  # what starting each contiguous run of a tile costs, as so many more bytes
    loads_ahead: bool = False  # whether a unit's copy engine can load for the grid's next iteration during this one
    spare_slots: int = 0  # that a loop's loads get beyond what overlap takes, room allowing, to hide their latency
    spatial: bool = False  # whether every stage has units, and so a worker, of its own
    most_operations: int | None = None  # that one kernel can hold, on a machine that lays them out side by side
    most_streams: int | None = None  # likewise for loads and stores
    # Where one kernel may hold several nests: says why the machine has no room for these, if it has none.
    room_for: Callable[[SpatialKernel], Refusal | None] | None = field(default=None, compare=False)
    # Where only some kernels can be generated: whether this one can. `fuse` then tiles each nest on trial.
    can_emit: Callable[[Kernel], bool] | None = field(default=None, compare=False)

    @property
    def spaces(self) -> dict[str, Space]:
        return {space.name: space for space in (self.local, self.staging)}

    def rule(self, role: Role) -> TileRule:
        return self.tile_rules.get(role, TileRule())
