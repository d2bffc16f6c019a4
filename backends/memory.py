"""Refusing a run that the machine has no room for, before the operating system kills it."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from ..ir.errors import Error, Span

UNCHECKED_BYTES = 1 << 24  # asking the system costs more than allocating this much
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory_bytes() -> int:
    """What this process could still take. In a container, that is less than the machine has free."""
    available: int = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            available = min(available, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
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
