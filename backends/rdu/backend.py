"""The `rdu` back end: maps each kernel onto the chip once, for any number of runs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np

from ...ir.chip import Chip
from ...ir.decisions import Decision, on_kernel
from ...ir.errors import Error, Refusal, TooFewUnits
from ...ir.mesh import devices_in
from ...ir.options import Options
from ...ir.program import Launch, Program, prepared
from ...ir.schedule import Kernel
from ...ir.target import Target
from ...ir.types import Tensor
from ..evaluator import Array
from ..protocol import Measurement, Request
from .chip import DEFAULT_PRESET, load_chip
from .listing import listing
from .mapping import Configuration, configure
from .sim import backward_slice
from .sim.addresses import lay_out
from .sim.launches import Run
from .target import target_for


class Rdu:
    takes_jax_arrays = False
    simulates = True

    def target(self, options: Options) -> Target:
        return target_for(_chip(options))

    def compile(self, program: Program, options: Options) -> Emulated:
        return Emulated(program, _chip(options))


def _chip(options: Options) -> Chip:
    return options.chip if isinstance(options.chip, Chip) else _default_chip()


_default_chip = functools.cache(lambda: load_chip(DEFAULT_PRESET))


class Emulated:
    def __init__(self, program: Program, chip: Chip) -> None:
        if (sockets := devices_in(program.mesh)) > chip.link.sockets:
            message = f"this program is sharded over {sockets} sockets, but '{chip.name}' has {chip.link.sockets}"
            raise Error(message, program.span, "shard it over fewer, or set link.sockets")
        self.chip = chip
        self.device = chip.name
        self.configurations: dict[str, Configuration] = {}
        self._remarks: list[Decision] = []
        self.program = program.with_body(prepared(program.body, self._configure), self._remarks)
        self.bases = lay_out(self.program, chip)
        self.emitters = dict.fromkeys(self.configurations, "rdu")

    def _configure(self, launch: Launch) -> Launch | None:
        found = configure(launch, self.chip)
        if isinstance(found, Refusal) and isinstance(launch, Kernel):
            message = f"kernel '{launch.name}' does not fit on '{self.chip.name}': {found.reason}"
            if pinned := max((each for each in launch.stages if each.units), key=lambda e: e.units or 0, default=None):
                repair = f"pin fewer than {pinned.units} units to '{pinned.name}', or use a larger chip"
                raise TooFewUnits(message, pinned.span or launch.span, repair)
            raise TooFewUnits(message, launch.span, "use a larger chip, smaller tiles, or no fusion")
        if isinstance(found, Refusal):
            self._remarks.append(
                on_kernel(launch.name, "falls back to a launch for each nest", found.reason, launch.span)
            )
            return None
        self.configurations[launch.name] = found
        if found.refusals:
            how = "with less" if isinstance(launch, Kernel) else "spread out"
            self._remarks.append(
                on_kernel(launch.name, f"was mapped again, {how}", found.refusals[-1].reason, launch.span)
            )
        return launch

    @property
    def timing_inputs(self) -> Collection[Tensor]:
        return backward_slice.for_timing(self.program).tensors.intersection(self.program.inputs)

    def code(self) -> str:
        return listing(self.configurations.values())

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return self.measure(arrays, Request()).outputs or ()

    def measure(self, arrays: Sequence[Array], request: Request) -> Measurement:
        with np.errstate(all="ignore"):
            return Run(self.program, self.chip, self.configurations, self.bases, arrays, request).measurement()
