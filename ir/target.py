"""All that the passes know of a machine."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from .schedule import Engine
from .types import LARGEST_SIZE


@dataclass(frozen=True)
class Space:
    """An on-chip memory. In one that is `recycled`, as registers are, a tile takes room only until its last read."""

    name: str
    capacity_bytes: int
    recycled: bool = False
    planned_share: float = 1.0  # how much `tile` fills by choice, where the back end has other uses for the rest
    side_multiple: int = 1  # what a tile's sides may be padded to here

    def padded(self, side: int) -> int:
        return side if side == 1 else -(-side // self.side_multiple) * self.side_multiple


class Role(enum.Enum):
    """What an axis is to the engines. One axis can have several roles in a kernel."""

    ROWS = "rows"  # of a two-dimensional tile, and so of a matrix product
    COLUMNS = "columns"
    DEPTH = "depth"  # what a matrix product sums over
    LANES = "lanes"  # the one long side of a tile that only the vector engine sees
    BATCH = "batch"  # any other axis


@dataclass(frozen=True)
class TileRule:
    """The tile sizes that the machine runs well."""

    multiple: int = 1
    most: int = LARGEST_SIZE
    whole_multiple: int = 1  # takes the place of `multiple` for a tile that covers its axis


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
    most_slots: int | None = None  # that a load is given, room allowing, where it takes longer than an iteration
    spatial: bool = False  # whether every stage has units, and so a worker, of its own
    most_operations: int | None = None  # that one kernel can hold, on a machine that lays them out side by side
    most_streams: int | None = None  # likewise for loads and stores
    several_nests: bool = False  # whether one kernel may hold more than one nest

    @property
    def spaces(self) -> dict[str, Space]:
        return {space.name: space for space in (self.local, self.staging)}

    def rule(self, role: Role) -> TileRule:
        return self.tile_rules.get(role, TileRule())
