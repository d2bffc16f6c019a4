"""The `xla` back end. JAX takes a second to load, and neither scheduling nor planning needs it."""

from __future__ import annotations

import functools

from ...ir.errors import Error
from ...ir.options import Options
from ...ir.program import Program
from ...ir.target import Target
from ..protocol import Executable, Store
from .targets import CPU, HOPPER, TARGETS, TPU


class Xla:
    takes_jax_arrays = True
    simulates = False

    def target(self, options: Options) -> Target:
        if options.target is None:
            from .devices import target_at_hand

            return target_at_hand()
        if options.target not in TARGETS:
            repair = f"use '{CPU.name}', '{HOPPER.name}' for a GPU, or '{TPU.name}'"
            raise Error(f"the back end 'xla' has no target '{options.target}'", repair=repair)
        return TARGETS[options.target]

    def plan(self, program: Program) -> str | None:
        from .mosaic.plan.listing import format_plans

        return format_plans(program) if program.target == HOPPER.name else None

    def compile(self, program: Program, options: Options) -> Executable:
        from .emitters import emit_program

        return emit_program(program, options)

    @functools.cached_property
    def store(self) -> Store:
        from .store import ExecutableStore

        return ExecutableStore()
