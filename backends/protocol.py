"""What a back end provides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target
from ..ir.types import Tensor


@dataclass(frozen=True)
class Request:
    """How to measure. Only a back end that simulates is asked for more than the default."""

    timing_only: bool = False  # inputs outside `timing_inputs` are then None, and there are no outputs
    trace: bool = False
    progress: Callable[[str, float], None] | None = None  # is told a kernel's name, and how much of it is done


@dataclass(frozen=True)
class Activity:
    """A controller or a stage, and how it spent its cycles: in all calls, and on average over the kernel's copies."""

    name: str
    kind: str  # a `Control` or an `Engine`; around several nests, "spatial", "for" or "while"
    firings: int
    busy_cycles: int
    starved_cycles: int  # waiting for a token from a producer
    blocked_cycles: int  # waiting for a credit from a consumer
    units: Mapping[str, int] = field(default_factory=dict)  # of one copy
    children: tuple[Activity, ...] = ()
    idle_cycles: int = 0  # all the rest of the kernel's: during its launch, outside this one's turn, or after its end
    copy_cycles: tuple[int, ...] = ()  # of a nest's top controller: the busy cycles of each copy


@dataclass(frozen=True)
class KernelRun:
    """All the calls of one kernel."""

    calls: int
    cycles: int  # launches included
    copies: int  # of the pipeline, side by side on the chip
    units: Mapping[str, int]  # of all copies: "pcu", "pmu" and "address_generator"
    bottleneck: str  # starts with a stage's name, or is "DRAM", "DRAM latency", "coalescing units", "links", "launch"
    dram_utilisation: float  # of the peak bandwidth
    row_hit_rate: float
    tree: Activity
    short_of: str | None = None  # what the bottleneck would need more of
    breakdown: Mapping[str, int] | None = None  # the cycles of one call, by cause
    transferred_bytes: int | None = None  # in whole bursts


@dataclass(frozen=True)
class LinkRun:
    """All the calls of one collective."""

    cycles: int  # of sending, and of waiting for the last bytes to arrive
    hidden_cycles: int  # those in which the device was also at other work


@dataclass(frozen=True)
class Bar:
    """One firing, on a timeline."""

    kernel: str
    track: str  # a stage, of one copy
    name: str
    start_cycle: int
    cycles: int


@dataclass(frozen=True)
class Measurement:
    """One profiled run. What a back end cannot measure stays None."""

    outputs: tuple[Any, ...] | None
    seconds: float | None = None
    compile_seconds: float | None = None
    device_launches: int | None = None
    cycles: int | None = None
    energy_joules: float | None = None
    dram_bytes: int | None = None  # as executed, where that was counted; otherwise the schedule's count stands
    flops: int | None = None
    while_trips: Mapping[str, int] = field(default_factory=dict)  # in all, by the name of each loop's control
    kernels: Mapping[str, KernelRun] = field(default_factory=dict)
    collectives: Mapping[str, LinkRun] = field(default_factory=dict)  # by the name of the result
    timeline: Sequence[Bar] = ()
    timeline_notes: Sequence[str] = ()  # what it leaves out
    transferred_bytes: int | None = None  # in whole bursts
    energy_breakdown: Mapping[str, float] | None = None  # joules, by cause
    area_mm2: float | None = None


class Executable(Protocol):
    """A program that is ready to run. Its arrays come in the order, shapes and types of `program.arguments`."""

    @property
    def program(self) -> Program:
        """The program as it will run, with the back end's own remarks added."""

    @property
    def device(self) -> str: ...

    @property
    def emitters(self) -> Mapping[str, str]:
        """What made the code of each kernel, by the kernel's name."""

    @property
    def timing_inputs(self) -> Collection[Tensor]:
        """The inputs whose values the time depends on."""

    def code(self) -> str: ...

    def __call__(self, arrays: Sequence[Any]) -> tuple[Any, ...]: ...

    def measure(self, arrays: Sequence[Any], request: Request) -> Measurement: ...


class Pullback(Protocol):
    """The two passes for the gradients of the inputs at the places `wrt`. Cotangents go by their results' numbers."""

    def forward(self, arrays: Sequence[Any], wrt: Sequence[int]) -> Sequence[Any]: ...

    def saved(self, outputs: Sequence[Any], wrt: Sequence[int]) -> list[Any]: ...

    def backward(
        self, arrays: Sequence[Any], saved: Sequence[Any], wrt: Sequence[int], cotangents: Mapping[int, Any]
    ) -> Mapping[int, Any]: ...


@runtime_checkable
class Differentiable(Protocol):
    """An executable that another library can differentiate, once it has been given a way."""

    def differentiate_by(self, pullback: Pullback) -> None: ...


class Store(Protocol):
    """The `store` of a back end whose executables can be kept on disk."""

    def is_for_the_device(self, options: Options) -> bool:
        """Whether it would compile for the device at hand."""

    def environment(self) -> str:
        """All but the program and its options that decides what is compiled."""

    def are_plain(self, arrays: Sequence[Any]) -> bool:
        """Whether a stored executable can take these."""

    def stored(self, executable: Any, arrays: Sequence[Any]) -> bytes | None:
        """Of an executable that has run on these arrays."""

    def restored(
        self, data: bytes, arrays: Sequence[Any]
    ) -> tuple[Callable[[Sequence[Any]], Any], tuple[Any, ...]] | None:
        """The executable and its results for these arrays, unless the device refuses it."""


class Backend(Protocol):
    @property
    def takes_jax_arrays(self) -> bool:
        """Whether JAX arrays and tracers are handed over as they are. All others arrive as NumPy arrays."""

    @property
    def simulates(self) -> bool:
        """Whether it models a chip, and so can be asked for timing alone, or for a trace."""

    def target(self, options: Options) -> Target | None:
        """The machine to schedule for, or None to be given the program as it was written."""

    def compile(self, program: Program, options: Options) -> Executable:
        """Prepares the program, and runs nothing."""
