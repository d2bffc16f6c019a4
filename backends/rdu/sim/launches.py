"""Runs a program as a series of simulated launches."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from ....ir.analysis.counts import collectives_of, runs_of
from ....ir.chip import Chip
from ....ir.fabric.links import Child
from ....ir.graph import Nest
from ....ir.program import Launch, Loop, Program, SpatialKernel, all_steps, nests_of
from ....ir.schedule import Kernel, Stage
from ....ir.types import Tensor
from ...evaluator import Array
from ...protocol import Bar, LinkRun, Measurement, Request
from ...reference.devices import Devices
from ...reference.regions import deliver, run_steps
from ...reference.tiles import fresh_arrays
from ..mapping import Configuration
from . import backward_slice
from .machine import Setting, Tally, Watcher
from .sampling import extrapolate, sample_of
from .sequencer import simulate_together
from .simulation import simulate
from .summary import energy_breakdown, summarise

_WAITING = "waits for the other copies"  # the track of a copy that is done

_MOST_BARS = 500_000
_LARGEST_KEY_BYTES = 2**12  # of the values by which two calls are found to be alike


class Run:
    def __init__(
        self,
        program: Program,
        chip: Chip,
        configurations: Mapping[str, Configuration],
        bases: Mapping[Tensor, int],
        arrays: Sequence[Array],
        request: Request,
    ) -> None:
        self._program = program
        self._chip = chip
        self._configurations = configurations
        self._request = request
        wanted = backward_slice.for_timing(program) if request.timing_only else backward_slice.everything(program)
        self._needed, self._devices = wanted, Devices(program, arrays)
        self._sockets = [
            Setting(chip, tensors, bases, wanted, program.resident, bool(program.mesh)) for tensors in self._devices
        ]
        self._tallies: collections.defaultdict[str, Tally] = collections.defaultdict(collections.Counter)
        self._deciding: dict[Launch, list[Tensor]] = {}
        self._alike: dict[tuple[object, ...], Tally] = {}  # the one call that stands for all with the same key
        self._now_cycles = 0
        self._timeline: list[Bar] = []
        self._timeline_notes: dict[str, None] = {}

    def measurement(self) -> Measurement:
        program, chip, configurations, tallies = self._program, self._chip, self._configurations, self._tallies
        while_trips: collections.Counter[str] = collections.Counter()
        run_steps(program.body, self._devices, self._launch, while_trips)
        total = sum(tallies.values(), collections.Counter[tuple[object, ...]]())
        whiles = (step for step in all_steps(program.body) if isinstance(step, Loop) and not step.over)
        while_trips.update({loop.control.name: total[loop, "trips"] for loop in whiles})
        energy = energy_breakdown(configurations.values(), total, chip)
        return Measurement(
            outputs=None if self._request.timing_only else self._devices.results(),
            seconds=self._now_cycles / (chip.clock_ghz * 1e9),
            cycles=self._now_cycles,
            energy_joules=sum(energy.values()),
            energy_breakdown=energy,
            area_mm2=chip.area_mm2,
            transferred_bytes=total["bursts",] * chip.dram.burst_bytes,
            dram_bytes=-(-total["dram_bits",] // 8),
            flops=total["flops",],
            while_trips=while_trips,
            kernels={name: summarise(configurations[name], tally, chip) for name, tally in tallies.items()},
            collectives={
                each.tensor.name: LinkRun(total[each.tensor, "link"], total[each.tensor, "hidden"])
                for each, _ in collectives_of(program)
            },
            timeline=self._timeline,
            timeline_notes=list(self._timeline_notes),
        )

    def _launch(self, kernel: Nest | Launch) -> None:
        assert not isinstance(kernel, Nest)
        self._draw(Bar(kernel.name, "launch", "launch", self._now_cycles, self._chip.launch_cycles))
        self._now_cycles += self._chip.launch_cycles
        may_reuse = self._request.timing_only and self._needed.tensors.isdisjoint(kernel.writes)
        keys = [self._key(kernel, socket) if may_reuse else None for socket in self._sockets]
        call = None if None in keys else (kernel, *keys)
        # Sockets that would take the same time are simulated once, unless they have values to give each other.
        sends_values = any(send.tensor in self._needed.tensors for nest in nests_of(kernel) for send in nest.sends)
        sockets = (
            self._sockets if sends_values or not call else list(dict(zip(keys, self._sockets, strict=True)).values())
        )
        if call in self._alike:
            tally = self._alike[call]
            self._note_for_trace(f"the stages of only the first call of kernel '{kernel.name}'")
        elif isinstance(kernel, Kernel):
            tallies = [self._simulate_alone(kernel, socket, may_reuse) for socket in sockets]
            deliver(self._devices, kernel, [socket.tensors for socket in sockets])
            tally = max(tallies, key=lambda each: each["cycles",])
        else:
            tally = self._simulate_together(kernel, sockets)
        for tensors in self._devices if call else ():
            tensors.update(dict.fromkeys(kernel.writes))
        if call:
            self._alike[call] = tally
        self._tallies[kernel.name].update(tally)
        self._tallies[kernel.name]["calls",] += 1
        self._now_cycles += tally["cycles",]

    def _key(self, kernel: Launch, socket: Setting) -> tuple[bytes, ...] | None:
        """All that the time of a call depends on, unless that is too much to compare."""
        if kernel not in self._deciding:
            deciding = backward_slice.deciding([kernel], self._chip.dram.burst_bytes)
            self._deciding[kernel] = [tensor for tensor in kernel.reads if tensor in deciding]
        if sum(tensor.size_bytes for tensor in self._deciding[kernel]) > _LARGEST_KEY_BYTES:
            return None
        return tuple(socket.tensors[tensor].tobytes() for tensor in self._deciding[kernel])

    def _simulate_alone(self, kernel: Kernel, socket: Setting, may_sample: bool) -> Tally:
        tensors, mapped = socket.tensors, self._configurations[kernel.name].nests[kernel]
        wanted = self._needed.tensors.intersection(kernel.writes)
        tensors.update(dict.fromkeys(kernel.writes) | fresh_arrays(kernel, tensors, wanted))
        sample = sample_of(mapped, self._chip) if may_sample else None
        share = (7 * sample.length + 3 * len(sample.tail)) / kernel.top.trips if sample else 1
        report, draw = self._watchers(kernel, round(share * mapped.firings))
        if sample is None:
            return simulate(mapped, self._watched(socket, report, draw))
        if self._request.trace:
            self._note_for_trace(f"only the iterations of kernel '{kernel.name}' that were simulated")
            simulate(mapped, self._watched(socket, draw), sample.cells(2))
        return extrapolate(mapped, self._watched(socket, report), sample)

    def _simulate_together(self, kernel: SpatialKernel, sockets: Sequence[Setting]) -> Tally:
        configuration, runs = self._configurations[kernel.name], dict(runs_of([kernel]))
        firings = sum(runs[nest] * mapped.firings for nest, mapped in configuration.nests.items())
        watchers = self._watchers(kernel, firings)
        settings = [self._watched(socket, *watchers) for socket in sockets]
        tally = simulate_together(configuration, self._devices, settings, may_skip=self._request.timing_only)
        if tally["skipped_cycles",]:
            self._note_for_trace(f"only the trips of kernel '{kernel.name}' that were simulated")
        return tally

    def _watched(self, socket: Setting, *watchers: Watcher) -> Setting:
        if len(self._sockets) > 1:
            self._note_for_trace("only the last socket")
        return dataclasses.replace(socket, on_firing=list(watchers) if socket is self._sockets[-1] else [])

    def _watchers(self, kernel: Launch, firings: int) -> tuple[Watcher, Watcher]:
        """One that reports progress, and one that draws the timeline."""
        name, progress = kernel.name, self._request.progress
        nests = {node: each for each in self._configurations[name].nests.values() for node, _ in each.kernel.walk()}
        fired, total = 0, max(firings, 1)

        def report(node: Child, copy: int, start: int, cycles: int) -> None:
            nonlocal fired
            fired += isinstance(node, Stage)
            if progress and (fired % 16 == 1 or fired == total):
                progress(name, min(fired / total, 1))

        def draw(node: Child, copy: int, start: int, cycles: int) -> None:
            if self._request.trace:
                label = node.name if isinstance(node, Stage) else _WAITING
                track = nests[node].prefix + label + (f" (copy {copy})" if nests[node].copies > 1 else "")
                self._draw(Bar(name, track, label, self._now_cycles + start, cycles))

        return report, draw

    def _note_for_trace(self, shown: str) -> None:
        if self._request.trace:
            self._timeline_notes[f"the trace shows {shown}"] = None

    def _draw(self, bar: Bar) -> None:
        if self._request.trace and len(self._timeline) < _MOST_BARS:
            self._timeline.append(bar)
        elif self._request.trace:
            self._timeline_notes[f"the trace ends after its first {_MOST_BARS:,} firings"] = None
