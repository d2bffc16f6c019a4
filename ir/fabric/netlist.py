"""What a mapped program asks of the chip: units, and the streams between them. Nothing here has a place yet."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    PCU = "pcu"
    PMU = "pmu"
    ADDRESS_GENERATOR = "address_generator"

    __hash__ = object.__hash__  # units are keys everywhere, and an enum's own hash is written in Python


PLURALS = {Kind.PCU: "PCUs", Kind.PMU: "PMUs", Kind.ADDRESS_GENERATOR: "address generators"}


class Unit(NamedTuple):
    kind: Kind
    owner: str  # the stage or buffer that it serves
    number: int  # among its owner's units; in an array of PCUs, row * columns + column
    copy: int = 0  # of the pipeline


@dataclass(frozen=True)
class Net:
    """One statically routed stream: a broadcast from one source, or a gathering into one sink."""

    sources: tuple[Unit, ...]
    sinks: tuple[Unit, ...]

    def __post_init__(self) -> None:
        if min(len(self.sources), len(self.sinks)) != 1:
            raise ValueError(
                f"a net is a tree, so it cannot join {len(self.sources)} sources to {len(self.sinks)} sinks"
            )

    @property
    def gathers(self) -> bool:
        return len(self.sources) > 1

    @property
    def units(self) -> tuple[Unit, ...]:
        return self.sources + self.sinks


@dataclass(frozen=True)
class Netlist:
    units: tuple[Unit, ...]  # copy by copy, in dataflow order: placement keeps neighbours in this order close
    nets: tuple[Net, ...]  # a net that is listed twice is two streams, and takes links for both
