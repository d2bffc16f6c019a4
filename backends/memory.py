"""Refusing a run that the machine has no room for, before the operating system kills it."""

from __future__ import annotations

import psutil

from ..ir.errors import Error, Span
from .cgroups import memory_limit_bytes

UNCHECKED_BYTES = 1 << 24  # asking the system costs more than allocating this much


def host_memory_bytes() -> int:
    """What this process could still take. In a container or a batch job, that is less than the machine has free."""
    available: int = psutil.virtual_memory().available
    if (limit := memory_limit_bytes()) is not None:
        available = min(available, max(limit - psutil.Process().memory_info().rss, 0))
    return available


def require_memory(needed_bytes: int, what: str, span: Span | None, available_bytes: int | None = None) -> None:
    """Raises an `Error` unless there is room: in the host's memory, or in `available_bytes` of a device's."""
    if available_bytes is None:
        available_bytes = host_memory_bytes()
    if needed_bytes > available_bytes:
        raise Error(
            f"not enough memory for {what}: {needed_bytes:,} bytes are needed, and {available_bytes:,} are at hand",
            span,
            "use smaller sizes",
        )
