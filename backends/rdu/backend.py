"""Maps each kernel once, and runs a program as a series of simulated launches."""

from __future__ import annotations

import collections
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from ...ir.errors import Remark
from ...ir.graph import Nest
from ...ir.options import Options
from ...ir.program import Program
from ...ir.schedule import Kernel, Stage
from ...ir.target import Target
from ...ir.types import Tensor
from ..evaluator import Array
from ..memory import require_memory
from ..protocol import Bar, Measurement, Request
from ..reference.regions import run_steps
from ..reference.tiles import poisoned
from . import needs
from .addresses import lay_out
from .chip import Chip
from .chip_file import load_chip
from .listing import listing
from .mapping import Mapped, map_kernel
from .sampling import depends_on_values, extrapolate, sample_of
from .simulation import Setting, Tally, Watcher, simulate
from .summary import energy_joules, summarise
from .target import target_for

_MOST_BARS = 500_000


class Rdu:
    takes_jax_arrays = False
    simulates = True

    def target(self, options: Options) -> Target:
        return target_for(_chip(options))

    def compile(self, program: Program, options: Options) -> Emulated:
        return Emulated(program, _chip(options))


def _chip(options: Options) -> Chip:
    return options.chip if isinstance(options.chip, Chip) else load_chip("plasticine")


class Emulated:
    def __init__(self, program: Program, chip: Chip) -> None:
        self.chip = chip
        self.device = chip.name
        self.bases = lay_out(program, chip)
        self.mappings = {kernel.name: map_kernel(kernel, chip) for kernel in program.kernels}
        self.emitters = dict.fromkeys(self.mappings, "rdu")
        retried = (each for each in self.mappings.values() if each.refusals)
        remarks = (
            Remark(
                f"kernel '{each.kernel.name}' was mapped again, with less: {each.refusals[-1].reason}",
                each.kernel.span,
            )
            for each in retried
        )
        self.program = program.with_body(program.body, remarks)

    @property
    def timing_inputs(self) -> Collection[Tensor]:
        return needs.for_timing(self.program).tensors.intersection(self.program.inputs)

    def code(self) -> str:
        return listing(self.mappings.values())

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return self.measure(arrays, Request()).outputs or ()

    def measure(self, arrays: Sequence[Array], request: Request) -> Measurement:
        with np.errstate(all="ignore"):
            return _Run(self, arrays, request).measurement()


class _Run:
    def __init__(self, emulated: Emulated, arrays: Sequence[Array], request: Request) -> None:
        self._emulated = emulated
        self._request = request
        program = emulated.program
        wanted = needs.for_timing(program) if request.timing_only else needs.everything(program)
        self._setting = Setting(emulated.chip, dict(zip(program.inputs, arrays, strict=True)), emulated.bases, wanted)
        self._tallies: defaultdict[str, Tally] = defaultdict(collections.Counter)
        self._alike: dict[str, Tally] = {}  # the one call of each kernel that stands for all its calls
        self._now_cycles = 0
        self._timeline: list[Bar] = []
        self._remarks: dict[str, None] = {}

    def measurement(self) -> Measurement:
        program, chip, mappings = self._emulated.program, self._emulated.chip, self._emulated.mappings
        while_trips: collections.Counter[str] = collections.Counter()
        run_steps(program.body, self._setting.tensors, self._launch, while_trips)
        tallies = self._tallies
        return Measurement(
            outputs=None
            if self._request.timing_only
            else tuple(self._setting.tensors[each] for each in program.outputs),
            seconds=self._now_cycles / (chip.clock_ghz * 1e9),
            cycles=self._now_cycles,
            energy_joules=sum(energy_joules(mappings[name], tally, chip) for name, tally in tallies.items()),
            dram_bytes=sum(tally["dram_bytes",] for tally in tallies.values()),
            flops=sum(tally["flops",] for tally in tallies.values()),
            while_trips=while_trips,
            kernels={name: summarise(mappings[name], tally, chip) for name, tally in tallies.items()},
            timeline=self._timeline,
            remarks=list(self._remarks),
        )

    def _launch(self, kernel: Nest | Kernel) -> None:
        assert isinstance(kernel, Kernel)
        setting, chip = self._setting, self._emulated.chip
        stored = [tensor for tensor in kernel.writes if tensor in setting.needs.tensors]
        what = f"kernel '{kernel.name}'" + (", which feeds an address or a bound" if self._request.timing_only else "")
        if stored:
            require_memory(sum(tensor.size_bytes for tensor in stored), what, kernel.span)
        setting.tensors.update(dict.fromkeys(kernel.writes))
        setting.tensors.update({tensor: poisoned(tensor.shape, tensor.dtype) for tensor in stored})

        self._draw(Bar(kernel.name, "launch", "launch", self._now_cycles, chip.launch_cycles))
        self._now_cycles += chip.launch_cycles
        may_reuse = self._request.timing_only and not stored
        tally = self._alike.get(kernel.name) or self._simulate(self._emulated.mappings[kernel.name], may_reuse)
        if self._request.trace and kernel.name in self._alike:
            self._remarks[f"the trace shows the stages of only the first call of kernel '{kernel.name}'"] = None
        if may_reuse and not depends_on_values(kernel):
            self._alike[kernel.name] = tally
        self._tallies[kernel.name].update(tally)
        self._tallies[kernel.name]["calls",] += 1
        self._now_cycles += tally["cycles",]

    def _simulate(self, mapped: Mapped, may_reuse: bool) -> Tally:
        name, sample = mapped.kernel.name, sample_of(mapped, self._emulated.chip) if may_reuse else None
        share = (7 * sample.length + 3 * len(sample.tail)) / mapped.kernel.top.trips if sample else 1
        report, draw = self._watchers(mapped, round(share * sum(mapped.firings.values())))
        setting = dataclasses.replace(self._setting, on_firing=[report, draw] if self._request.trace else [report])
        if sample is None:
            return simulate(mapped, setting)
        if self._request.trace:
            self._remarks[f"the trace shows only the iterations of kernel '{name}' that were simulated"] = None
            simulate(mapped, dataclasses.replace(setting, on_firing=[draw]), sample.cells(2))
        return extrapolate(mapped, dataclasses.replace(setting, on_firing=[report]), sample)

    def _watchers(self, mapped: Mapped, firings: int) -> tuple[Watcher, Watcher]:
        """One that reports progress, and one that draws the timeline."""
        name, progress = mapped.kernel.name, self._request.progress
        fired, total = 0, max(firings, 1)

        def report(stage: Stage, copy: int, start: int, cycles: int) -> None:
            nonlocal fired
            fired += 1
            if progress and (fired % 16 == 1 or fired == total):
                progress(name, min(fired / total, 1))

        def draw(stage: Stage, copy: int, start: int, cycles: int) -> None:
            track = f"{stage.name} (copy {copy})" if mapped.copies > 1 else stage.name
            self._draw(Bar(name, track, stage.name, self._now_cycles + start, cycles))

        return report, draw

    def _draw(self, bar: Bar) -> None:
        if self._request.trace and len(self._timeline) < _MOST_BARS:
            self._timeline.append(bar)
        elif self._request.trace:
            self._remarks[f"the trace ends after its first {_MOST_BARS:,} firings"] = None
