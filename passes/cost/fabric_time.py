"""Predicts the time of a kernel on a spatial chip, from the units that its stages would get there."""

from __future__ import annotations

from ...ir.fabric.allocate import Allocator
from ...ir.fabric.allocation import units_of
from ...ir.schedule import Kernel
from ...ir.target import Target

FABRIC_ERROR = 1.04  # as `MODEL_ERROR`, for this model against the emulator


def fabric_seconds(kernel: Kernel, target: Target) -> float:
    """With the chip to itself, and without its launch. Infinite if there are too few units."""
    assert target.chip
    cycles = Allocator(kernel, target.chip, is_frugal=False).best(units_of(target.chip)).cycles
    return cycles / (target.chip.clock_ghz * 1e9)
