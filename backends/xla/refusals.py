"""Tells a refusal by the device's compiler, which ends in a fall-back, from a bug of ours, which is raised."""

from __future__ import annotations

import textwrap
import traceback
from typing import Any

from ...ir.errors import Refusal
from .cards import runs
from .devices import device_at_hand


def compiler_refusal(traced: Any, platform: str, target: str | None = None) -> Refusal | None:
    """Lowers what has been traced, which takes no device, and compiles it if the device is at hand."""
    device = device_at_hand()
    try:
        if device.platform == platform or runs(device, target):
            traced.lower().compile()
        else:
            traced.lower(lowering_platforms=(platform,))
    except Exception as failure:  # Pallas reports its limits with every kind
        _, *frames = (frame for frame, _ in traceback.walk_tb(failure.__traceback__))
        modules = (each.f_globals.get("__name__", "") for each in frames)  # JAX makes up frames that have none
        if isinstance(failure, Warning) or any(each.startswith(__package__) for each in modules):
            raise
        return Refusal(f"the device's compiler refuses it ({summary_of(failure)})")
    return None


def summary_of(failure: Exception) -> str:
    """Short enough for a remark."""
    return textwrap.shorten(str(failure).strip().partition("\n")[0], 140) or type(failure).__name__
