"""Takes a program of known sizes through the passes and a back end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..backends import get_backend
from ..backends.protocol import Differentiable, Executable
from ..ir.decisions import Decision
from ..ir.errors import TooFewUnits
from ..ir.options import Options
from ..ir.program import Loop, Program
from ..ir.target import Target
from ..passes import PASS_NAMES, run_passes
from ..passes.pipeline import unaffected

if TYPE_CHECKING:
    from .caching import Run
    from .pullbacks import Pullbacks


@dataclass
class Compilation:
    backend: str
    options: Options
    stages: Mapping[str, Program]  # the program as it was loaded, and then after each pass
    seconds: float  # so far

    @functools.cached_property
    def executable(self) -> Executable:
        start = time.perf_counter()
        executable = get_backend(self.backend).compile(self.last, self.options)
        if isinstance(executable, Differentiable):
            executable.differentiate_by(self.pullback)
        self.seconds += time.perf_counter() - start
        return executable

    @functools.cached_property
    def pullback(self) -> Pullbacks:
        return pullbacks_of(self.first, self.backend, self.options)

    @property
    def target_as_run(self) -> Target | None:
        """With the rates of the device at hand, where the back end knows them."""
        return getattr(self.executable, "target", None) or get_backend(self.backend).target(self.options)

    @property
    def first(self) -> Program:
        return next(iter(self.stages.values()))

    @property
    def last(self) -> Program:
        return list(self.stages.values())[-1]

    @property
    def untiled(self) -> Program:
        """The nests that `tile` was given. Saved IR that was past it has kernels instead."""
        return [self.first, *(each for each in self.stages.values() if each.nests)][-1]

    def reached(self, pass_name: str) -> bool:
        """Whether this compilation came to the pass, and so could switch it on or off."""
        return pass_name in self.stages and is_ahead(pass_name, self.first)


def compile_program(
    program: Program, backend_name: str, options: Options, like: Compilation | None = None
) -> Compilation:
    """A back end that loads JAX is left until it is needed. Any other says at once what it cannot take.

    The first passes are not run again if they would do what they did for a compilation of the same program `like` it.
    """
    backend = get_backend(backend_name)
    options = _with_target(options, program)
    target = backend.target(options)
    is_alike = like and like.backend == backend_name and like.first.decisions == program.decisions
    known = unaffected(like.stages, like.options, options) if like and is_alike else {}
    try:
        return _compiled(program, backend_name, target, options, known)
    except TooFewUnits as failure:
        if not (target and target.most_operations and options.fuse and is_ahead("fuse", program)):
            raise
        # `fuse` counts each operation once, but a kernel's sweeps may each need a copy of it.
        for count in (target.most_operations // share or 1 for share in (2, 4, 16)):
            remark = Decision(f"a kernel is given at most {count} operations", f"with more, {failure.message}")
            with contextlib.suppress(TooFewUnits):
                smaller = dataclasses.replace(target, most_operations=count)
                return _compiled(program.with_body(program.body, [remark]), backend_name, smaller, options, {})
        raise


def _compiled(
    program: Program, backend_name: str, target: Target | None, options: Options, known: Mapping[str, Program]
) -> Compilation:
    start = time.perf_counter()
    stages = {program.after: program} if target is None else run_passes(program, target, options, known)
    compilation = Compilation(backend_name, options, stages, time.perf_counter() - start)
    if not get_backend(backend_name).takes_jax_arrays:
        _ = compilation.executable
    return compilation


def pullbacks_of(program: Program, backend_name: str, options: Options) -> Pullbacks:
    from .caching import cached  # a command that differentiates nothing need not wait for these
    from .pullbacks import Pullbacks

    def build(one_pass: Program, options: Options) -> Run:
        return cached(
            one_pass, backend_name, options, lambda: compile_program(one_pass, backend_name, options).executable
        )

    options = _with_target(options, program)
    return Pullbacks(program, get_backend(backend_name).target(options), options, build)


def _with_target(options: Options, program: Program) -> Options:
    return options if options.target else dataclasses.replace(options, target=program.target)


def may_loop_kernels(program: Program, backend_name: str, options: Options) -> bool:
    """Whether `loop_kernels` has a say: the program has a loop, and the target and the other options allow it."""
    target = get_backend(backend_name).target(options)
    has_loop = any(isinstance(step, Loop) for step in program.body)
    return bool(target and target.chains_nests) and has_loop and options.fuse and is_ahead("join", program)


def is_ahead(pass_name: str, program: Program) -> bool:
    """Whether the pass has yet to run on the program. Saved IR may have been through it already."""
    return program.after in ("parse", *PASS_NAMES[: PASS_NAMES.index(pass_name)])
