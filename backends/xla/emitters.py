"""Chooses an emitter for each kernel, and remarks on every fall-back."""

from __future__ import annotations

import dataclasses
import functools

import jax

from ...ir.analysis.products import lone_product
from ...ir.decisions import Decision, on_kernel
from ...ir.errors import Refusal
from ...ir.options import Options
from ...ir.program import Launch, Program, SpatialKernel, prepared
from ...ir.schedule import Kernel
from . import library, portable
from .cards import runs
from .devices import device_at_hand, target_named
from .executable import Compiled
from .mosaic.plan import plans_for
from .portable.widen import widened
from .targets import GPUS, OLDER_GPU, TPU
from .tracing import Emitted

_FIRST_JAX_WITH_MOSAIC = (0, 11, 2)


def emit_program(program: Program, options: Options) -> Compiled:
    # Compiling is slow, and the first call can reuse that of the whole program. So on the device itself, kernels are
    # tried one by one only to find which of them must fall back.
    if runs(device_at_hand(), program.target) and not program.mesh:
        hopeful = _emitted(program, options, try_each=False)
        if hopeful.compiles_for_cuda():
            return hopeful
    return _emitted(program, options, try_each=True)


def _emitted(program: Program, options: Options, try_each: bool) -> Compiled:
    on_cpu = device_at_hand().platform == "cpu"
    in_order = options.deterministic and not on_cpu  # a CPU keeps to it anyway
    launches: dict[str, Emitted] = {}
    remarks: list[Decision] = []

    def prepare(step: Launch) -> Launch | None:
        if isinstance(step, Kernel) and step.grid.is_library and (product := lone_product(step)):
            launches[step.name] = Emitted("library", functools.partial(library.emit, product))
            remark = on_kernel(step.name, "goes to XLA's library", "its schedule says so", step.span)
            remarks.extend([remark] * all(each.choice != remark.choice for each in program.decisions))
            return step.with_tiles({axis: axis.size for axis in program.axes})
        generated: Emitted | Refusal = Refusal(f"it was scheduled for '{program.target}'")
        if program.target in GPUS:
            generated = _generate_for_gpu(step, program.target, try_each)
        elif program.target == OLDER_GPU.name:
            generated = Refusal("kernels are generated only for NVIDIA's GPUs of compute capability 8.0 and later")
        elif program.target == TPU.name and isinstance(step, Kernel):
            generated = _generate_for_tpu(step)
        if isinstance(generated, Emitted):
            launches[step.name] = generated
            remarks.extend(generated.remarks)
            return step
        if isinstance(step, SpatialKernel):
            remarks.append(on_kernel(step.name, "falls back to a launch for each nest", generated.reason, step.span))
            return None
        if program.target in (*GPUS, OLDER_GPU.name, TPU.name) or not on_cpu:
            remarks.append(on_kernel(step.name, "falls back to lax loops", generated.reason, step.span))
            step = widened(step, fixed=options.tile)
        launches[step.name] = Emitted("lax", functools.partial(portable.emit, step, on_cpu=on_cpu, in_order=in_order))
        return step

    body = prepared(program.body, prepare)
    return Compiled(program.with_body(body, remarks), launches)


def _generate_for_gpu(launch: Launch, name: str, try_out: bool) -> Emitted | Refusal:
    target = target_named(name)
    target = dataclasses.replace(target, parallel_units=getattr(device_at_hand(), "core_count", target.parallel_units))
    if jax.__version_info__ < _FIRST_JAX_WITH_MOSAIC:
        return Refusal(f"generating GPU kernels takes JAX 0.11.2 and Python 3.12, and this is JAX {jax.__version__}")
    if isinstance(plans := plans_for(launch, target), Refusal):
        return plans
    from .mosaic.emit import generate  # older versions of JAX lack what it imports

    return generate(launch, plans, try_out)


def _generate_for_tpu(kernel: Kernel) -> Emitted | Refusal:
    from .tpu import generate  # Pallas is slow to import

    return generate(kernel)
