"""Chooses the target, and an emitter for each kernel."""

from __future__ import annotations

import functools

import jax

from ...ir.errors import Error, Refusal, Remark
from ...ir.options import Options
from ...ir.program import Launch, Program, SpatialKernel, prepared
from ...ir.schedule import Kernel
from ...ir.target import Target
from . import portable
from .executable import Compiled, is_hopper
from .targets import CPU, HOPPER, TARGETS, TPU
from .tracing import Emitted
from .widen import widened

_FIRST_JAX_WITH_MOSAIC = (0, 11, 2)


class Xla:
    takes_jax_arrays = True
    simulates = False

    def target(self, options: Options) -> Target:
        if options.target is None:
            device = jax.devices()[0]
            return TPU if device.platform == "tpu" else HOPPER if is_hopper(device) else CPU
        if options.target not in TARGETS:
            repair = f"use '{CPU.name}', '{HOPPER.name}' for a GPU, or '{TPU.name}'"
            raise Error(f"the back end 'xla' has no target '{options.target}'", repair=repair)
        return TARGETS[options.target]

    def compile(self, program: Program, options: Options) -> Compiled:
        # Lowering is slow, and the first call can reuse that of the whole program. So on the device itself, kernels
        # are lowered one by one only to find which of them must fall back.
        if program.target == HOPPER.name and is_hopper(jax.devices()[0]):
            hopeful = _compiled(program, options, lower_each=False)
            if hopeful.lowers():
                return hopeful
        return _compiled(program, options, lower_each=True)


def _compiled(program: Program, options: Options, lower_each: bool) -> Compiled:
    on_cpu = jax.default_backend() == "cpu"
    launches: dict[str, Emitted] = {}
    remarks: list[Remark] = []

    def prepare(step: Launch) -> Launch | None:
        generated = None
        if program.target == HOPPER.name:
            generated = _generate_for_gpu(step, lower_each)
        elif program.target == TPU.name and isinstance(step, Kernel):
            generated = _generate_for_tpu(step)
        if isinstance(generated, Emitted):
            launches[step.name] = generated
            remarks.extend(generated.remarks)
            return step
        if isinstance(step, SpatialKernel):
            reason = generated.reason if generated else "it has no emitter"
            remarks.append(Remark(f"kernel '{step.name}' falls back to a launch for each nest: {reason}", step.span))
            return None
        if generated is not None or not on_cpu:
            reason = generated.reason if generated else f"it was scheduled for '{program.target}'"
            remarks.append(Remark(f"kernel '{step.name}' falls back to lax loops: {reason}", step.span))
            step = widened(step, fixed=options.tile)
        launches[step.name] = Emitted("lax", functools.partial(portable.emit, step, on_cpu=on_cpu))
        return step

    body = prepared(program.body, prepare)
    return Compiled(program.with_body(body, remarks), launches)


def _generate_for_gpu(kernel: Launch, lower: bool) -> Emitted | Refusal:
    if jax.__version_info__ < _FIRST_JAX_WITH_MOSAIC:
        return Refusal(f"generating GPU kernels takes JAX 0.11.2 and Python 3.12, and this is JAX {jax.__version__}")
    from .mosaic import generate  # older versions of JAX lack what it imports

    return generate(kernel, lower)


def _generate_for_tpu(kernel: Kernel) -> Emitted | Refusal:
    from .tpu import generate  # Pallas is slow to import

    return generate(kernel)
