"""Whether an emitter has a plan for a kernel. Each is imported only when asked, since Pallas is slow to import."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.schedule import Kernel
from .refusals import Unsupported


def for_hopper(kernel: Kernel) -> bool:
    from .mosaic.plan import Plan

    return _accepts(Plan, kernel)


def for_tpu(kernel: Kernel) -> bool:
    from .tpu.plan import Plan

    return _accepts(Plan, kernel)


def _accepts(plan: Callable[[Kernel], object], kernel: Kernel) -> bool:
    try:
        plan(kernel)
    except Unsupported:
        return False
    return True
