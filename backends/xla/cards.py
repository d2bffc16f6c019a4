"""The memory and rates of a GPU, from what JAX says of it. The figures are from NVIDIA's data sheets."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, NamedTuple

from ...ir.target import Peaks, Target
from .targets import AMPERE, HOPPER, OLDER_GPU


class _Family(NamedTuple):
    """The GPUs of one compute capability. Its commonest card stands in for one that is not known."""

    shared_kib: int  # that one block may have
    cache_megabytes: int
    units: int
    gigahertz: float
    matrix_flops: int  # of a unit in a cycle, from 16-bit operands by `mma`
    lanes: int  # likewise its multiply-adds of f32
    gigabytes_per_second: int


_FAMILIES = {  # each serves until the next
    (0, 0): _Family(48, 4, 56, 1.4, 128, 64, 730),
    (7, 0): _Family(96, 6, 80, 1.5, 1024, 64, 900),
    (7, 5): _Family(64, 4, 40, 1.6, 1024, 64, 320),
    (8, 0): _Family(163, 40, 108, 1.4, 2048, 64, 1555),
    (8, 6): _Family(99, 6, 82, 1.7, 1024, 128, 936),
    (8, 9): _Family(99, 48, 58, 2.0, 1024, 128, 600),
    (9, 0): _Family(227, 50, 132, 1.8, 2048, 128, 4800),
    (10, 0): _Family(227, 126, 148, 1.9, 2048, 128, 8000),
    (12, 0): _Family(99, 64, 170, 2.4, 1024, 128, 1790),
}
_WITH_LEAST_ROOM = (8, 6)  # what is scheduled for it fits any later GPU
_GIGABYTES_PER_SECOND = {  # by a pattern in the card's name
    "A100.*80GB": 2000,
    "A30": 933,
    "A10G?": 600,
    "A40": 696,
    "L4": 300,
    "L40S?": 864,
    "3060": 360,
    "4060": 272,
    "4090": 1008,
    "H100": 3350,
}
_REACHED = 0.895  # of a memory's peak, by a copy
_KEPT_KIB = 3  # for barriers and reductions
_FASTEST = Peaks(8.2e12, 2.5e15, 130e12, cache_bytes=128 * 2**20)


def capability_of(device: Any) -> tuple[int, ...]:
    """Empty, unless it is one of NVIDIA's GPUs."""
    text = str(getattr(device, "compute_capability", ""))
    return tuple(map(int, text.split("."))) if re.fullmatch(r"\d+\.\d+", text) else ()


def runs(device: Any, target: str | None) -> bool:
    """Whether it can run the kernels that are generated for a target."""
    capability = capability_of(device)
    return capability[:1] == (9,) if target == HOPPER.name else target == AMPERE.name and capability >= (8, 0)


def hopper_card(kind: str) -> Target:
    """Predictions are for the card at hand. Schedules are for an H200's memory: they keep up with a slower one too."""
    return dataclasses.replace(HOPPER, dram_bytes_per_second=3e12) if "H100" in kind else HOPPER


def ampere_card(device: Any) -> Target:
    """Only a Hopper's waits and overheads have been measured, so the others keep those."""
    card = _card(device) if runs(device, AMPERE.name) else _FAMILIES[_WITH_LEAST_ROOM]
    target = _with_rates(AMPERE, card)
    assert target.ordering and target.timings
    return dataclasses.replace(
        target,
        parallel_units=card.units,
        staging=dataclasses.replace(target.staging, capacity_bytes=(card.shared_kib - _KEPT_KIB) * 2**10),
        ordering=dataclasses.replace(target.ordering, cache_bytes=card.cache_megabytes * 10**6),
        cache_bytes_per_second=2 * target.dram_bytes_per_second,
        timings=dataclasses.replace(
            target.timings,
            matrix_flops_per_second=target.matrix_flops_per_second,
            instructions_per_second=target.vector_flops_per_second,
        ),
    )


def older_card(device: Any) -> Target:
    return _with_rates(OLDER_GPU, _card(device))


def _card(device: Any) -> _Family:
    family = _FAMILIES[max(each for each in _FAMILIES if each <= (capability_of(device) or (0, 0)))]
    known = (rate for name, rate in _GIGABYTES_PER_SECOND.items() if re.search(rf"\b{name}\b", device.device_kind))
    return family._replace(
        units=getattr(device, "core_count", family.units), gigabytes_per_second=next(known, family.gigabytes_per_second)
    )


def _with_rates(target: Target, card: _Family) -> Target:
    cycles = card.units * card.gigahertz * 1e9
    return dataclasses.replace(
        target,
        dram_bytes_per_second=_REACHED * card.gigabytes_per_second * 1e9,
        matrix_flops_per_second=card.matrix_flops * cycles,
        vector_flops_per_second=card.lanes * cycles,
        peaks=_FASTEST,
    )
