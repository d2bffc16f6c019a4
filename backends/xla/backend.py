"""The `xla` back end. JAX takes a second to load, and neither scheduling nor planning needs it."""

from __future__ import annotations

import functools

from ...ir.errors import Error
from ...ir.options import Options
from ...ir.program import Program
from ...ir.target import Target
from ..protocol import Executable, Store
from .targets import AMPERE, CPU, GPUS, HOPPER, TARGETS, TPU


class Xla:
    takes_jax_arrays = True
    simulates = False

    def target(self, options: Options) -> Target:
        if options.target not in (None, *TARGETS):
            repair = f"use '{CPU.name}', '{AMPERE.name}' or '{HOPPER.name}' for a GPU, or '{TPU.name}'"
            raise Error(f"the back end 'xla' has no target '{options.target}'", repair=repair)
        if options.target in (CPU.name, HOPPER.name):
            return TARGETS[options.target]
        from .devices import target_at_hand, target_named

        return target_named(options.target) if options.target else target_at_hand()

    def plan(self, program: Program) -> str | None:
        from .mosaic.plan.listing import format_plans

        return format_plans(program, self.target(Options(target=program.target))) if program.target in GPUS else None

    def compile(self, program: Program, options: Options) -> Executable:
        from .emitters import emit_program

        return emit_program(program, options)

    @functools.cached_property
    def store(self) -> Store:
        from .store import ExecutableStore

        return ExecutableStore()
