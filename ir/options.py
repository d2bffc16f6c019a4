"""What the user asked of the passes and the back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    """What the user asks of the passes."""

    target: str | None = None  # None: the device at hand
    fuse: bool = True
    pipeline: bool = True
    tile: Mapping[str, int] = field(default_factory=dict)  # by axis name; the other axes are chosen
    loop_kernels: bool = True
    donate: tuple[str, ...] = ()  # names of inputs
    shard: Mapping[tuple[str, ...], int] = field(default_factory=dict)  # the devices that some axes share
    overlap: bool = True
    passes: tuple[str | Callable[..., object], ...] = ()  # ours by name, and the user's own; none: just ours
    chip: object = None  # for a back end that simulates one: a `Chip`, or None for the default
    buffers: int | None = None  # slots of a buffer between two workers; None: chosen
    deterministic: bool = False  # whether floats must meet in the same order at every call
