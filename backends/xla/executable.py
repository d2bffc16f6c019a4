"""A program as one jitted function: calls it, and measures it."""

from __future__ import annotations

import contextlib
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...ir.analysis.counts import peak_bytes
from ...ir.errors import Error
from ...ir.program import Program
from ..evaluator import Array
from ..memory import require_memory
from ..protocol import Measurement, Pullback, Request
from .cards import hopper_card, runs
from .common.varying import varied, varying_like
from .devices import device_at_hand
from .differentiable import differentiable
from .meshes import under_callers_mesh
from .refusals import compiler_refusal, summary_of
from .spreading import Spread
from .targets import HOPPER
from .tracing import Emitted, Tracing

_MOST_RUNS = 25
_MEASURING_SECONDS = 0.5


class Compiled:
    def __init__(self, program: Program, launches: Mapping[str, Emitted]) -> None:
        self.program = program
        self.emitters = {name: launch.emitter for name, launch in launches.items()}
        self.grids = {name: launch.blocks for name, launch in launches.items()}
        self.target = hopper_card(self.device) if program.target == HOPPER.name else None
        self.timing_inputs = program.inputs
        self._spread, on_one_device = Spread(program) if program.mesh else None, Tracing(program, launches).run
        # JAX's caches hold on to `results`, and must not keep this object alive through it.
        self._trace = trace = self._spread.on_wholes(on_one_device) if self._spread else on_one_device

        def alike(*arrays: Array) -> tuple[Array, ...]:
            with varying_like(arrays):
                return varied(trace(*arrays)[0])

        results = under_callers_mesh(alike, program, not {"lax", "library"}.issuperset(self.emitters.values()))
        results.__name__ = program.name
        self._donated = tuple(_reusable_inputs(program))
        # The pullback comes later. Wrapping the function only then would compile it twice.
        self._pullback = pullback = list[Pullback]()
        function = differentiable(results, len(program.outputs), lambda: pullback[-1])
        # A stored executable takes every argument.
        self._results, self.jitted = results, jax.jit(function, donate_argnums=self._donated, keep_unused=True)
        self._in_a_trace = jax.jit(function)  # it donates nothing: a backward pass will need the inputs
        self._has_run = False

    def differentiate_by(self, pullback: Pullback) -> None:
        self._pullback.append(pullback)

    @property
    def device(self) -> str:
        return str(device_at_hand().device_kind)

    @property
    def _shapes(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(each.shape, each.dtype.numpy) for each in self.program.arguments]

    def compiles_for_cuda(self) -> bool:
        return compiler_refusal(self.jitted.trace(*self._shapes), "cuda", self.program.target) is None

    def code(self) -> str:
        """The jaxpr, with the stage that each line came from beside it."""
        text = jax.jit(self._results).trace(*self._shapes).jaxpr.pretty_print(name_stack=True, use_color=False)
        return (
            re.sub(r" +# \[(.*)\]$", lambda note: f"  # {note[1]}" if note[1] else "", text, flags=re.MULTILINE) + "\n"
        )

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        if self._donated:
            arrays = self._unshared(arrays)
        if self._spread:
            arrays = self._spread.placed(arrays)
        if (self._donated or not self._has_run) and any(isinstance(array, jax.core.Tracer) for array in arrays):
            return self._in_a_trace(*arrays)  # type: ignore[no-any-return]
        if self._has_run:
            return self.jitted(*arrays)  # type: ignore[no-any-return]
        with self._first_run():
            outputs: tuple[Array, ...] = jax.block_until_ready(self.jitted(*arrays))
        self._has_run = True
        return outputs

    def _unshared(self, arrays: Sequence[Array]) -> list[Array]:
        """One array can be given up only once, and not while another parameter reads it."""
        arrays = list(arrays)
        for place in self._donated:
            if isinstance(arrays[place], jax.Array) and sum(each is arrays[place] for each in arrays) > 1:
                arrays[place] = jnp.copy(arrays[place])
        return arrays

    def measure(self, arrays: Sequence[Array], request: Request) -> Measurement:
        """`seconds` is the median wall-clock time of warm calls, with the inputs already on the device."""

        def spendable() -> Any:
            copies = [jnp.copy(each) if place in self._donated else each for place, each in enumerate(arrays)]
            return jax.block_until_ready(copies)

        with self._first_run():
            arrays = jax.block_until_ready(
                self._spread.placed(arrays) if self._spread else jax.device_put(list(arrays))
            )
            start = time.perf_counter()
            compiled = jax.jit(self._trace, donate_argnums=self._donated)
            compiled.lower(*arrays).compile()  # which JAX keeps. Called itself, on 0.10 it refuses 4-bit shards.
            compile_seconds = time.perf_counter() - start
            outputs, trips = jax.block_until_ready(compiled(*spendable()))
            times: list[float] = []
            is_alone = not self._spread or jax.process_count() == 1  # several processes must make the same calls
            while len(times) < _MOST_RUNS and (sum(times) < _MEASURING_SECONDS or not is_alone):
                given, start = spendable(), time.perf_counter()
                jax.block_until_ready(compiled(*given))
                times.append(time.perf_counter() - start)
            launches = _count_launches(compiled, spendable) if device_at_hand().platform == "gpu" else None
        outputs = self._spread.readable(outputs) if self._spread else outputs
        while_trips = {name: int(count) for name, count in trips.items()}
        return Measurement(outputs, statistics.median(times), compile_seconds, launches, while_trips=while_trips)

    @contextlib.contextmanager
    def _first_run(self) -> Iterator[None]:
        """Checks that the device will do, and explains its failures."""
        program, device = self.program, device_at_hand()
        stats = device.memory_stats() or {}
        available = stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None
        require_memory(peak_bytes(program), f"the arrays of '{program.name}'", program.span, available)
        try:
            yield
        except Exception as failure:
            gpu = "a Hopper GPU" if program.target == HOPPER.name else "a GPU of compute capability 8.0 or later"
            needs = ("mosaic_gpu", gpu, runs(device, program.target)), ("pallas_tpu", "a TPU", device.platform == "tpu")
            for emitter, wanted, is_at_hand in needs:
                if emitter in self.emitters.values() and not is_at_hand:
                    message = f"this program was compiled for {wanted}, but the device here is '{device.device_kind}'"
                    repair = "it can be lowered and shown here, or run on 'numpy'"
                    raise Error(message, program.span, repair) from failure
            if "RESOURCE_EXHAUSTED" in str(failure):
                raise Error(f"the device ran out of memory in '{program.name}'", program.span) from failure
            if isinstance(failure, jax.errors.JaxRuntimeError):
                raise Error(
                    f"the device failed to run '{program.name}': {summary_of(failure)}", program.span
                ) from failure
            raise


def _reusable_inputs(program: Program) -> Iterator[int]:
    """The places of the donated inputs that a result can take the memory of. XLA has no use for any other."""
    wanted = Counter((tensor.dtype, tensor.size_bytes) for tensor in program.outputs)
    for place, tensor in enumerate(program.inputs):
        if tensor in program.donated and wanted[tensor.dtype, tensor.size_bytes]:
            wanted[tensor.dtype, tensor.size_bytes] -= 1
            yield place


def _count_launches(compiled: Any, arguments: Callable[[], Sequence[Array]]) -> int | None:
    """The kernels that CUDA's profiler sees in one call, or None where it cannot be attached."""
    calls = [arguments(), arguments()]  # it warms up with one more, and a call may use its arrays up

    def call() -> Any:
        with jax.disable_jit(False):
            return compiled(*calls.pop())

    try:
        from jax.experimental.mosaic.gpu.profiler import Cupti

        with jax.disable_jit():  # or it would trace `call`
            _, timings = Cupti(finalize=False).measure(call, aggregate=False)()
    except (ImportError, RuntimeError):
        return None
    return len(timings or ())
