"""The views of a compiled program, and the graph of one that is not compiled."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ...backends import get_backend
from ...backends.rdu.backend import Emulated
from ...ir.errors import Error, did_you_mean
from ...ir.graph import Nest
from ...ir.program import Loop, Program, SpatialKernel, Step, all_steps, nests_of
from ...ir.schedule import Kernel
from ..compilation import Compilation, is_ahead
from ..explain.outline import quoted
from ..output.display import format_totals
from .canvas import Canvas
from .floor_plan import floor_plan
from .picture import CHARTS, Picture
from .steps import draw_program

Found = TypeVar("Found")

VIEWS = ("graph", "schedule", "floorplan", *CHARTS)

_MOST_IN_FULL = 40  # patterns or stages. Of more, each nest is one box...
_LEAST_SAVING = 1.5  # ...unless that leaves nearly as many boxes, as it does without fusion


def draw(compilation: Compilation, view: str = "graph", kernel: str | None = None) -> Picture:
    """A view of the whole program, or of the kernel or nest with that name. Those that are charts are in `runs`."""
    if view not in VIEWS:
        raise Error(
            f"unknown view '{view}'", repair=did_you_mean(str(view), VIEWS) or f"choose from {', '.join(VIEWS)}"
        )
    if view == "floorplan":
        return _floor_plan(compilation, kernel)
    program = compilation.executable.program
    if not program.kernels and get_backend(compilation.backend).target(compilation.options) is None:
        if view == "schedule" or kernel is not None:
            raise Error(f"the back end '{compilation.backend}' makes no kernels to draw", repair="use xla or rdu")
        return draw_as_written(program)
    shown = program if view == "schedule" else _with_launches(compilation.untiled, program)
    if kernel is None:
        subtitle = f"for {program.target}: {format_totals(program)}{_added(shown, program)}"
        return _dataflow(shown, subtitle, program, is_compiled=True)
    return _dataflow(_only(kernel, shown), f"part of {program.name}, for {program.target}", program, is_compiled=True)


def draw_as_written(program: Program) -> Picture:
    subtitle = "as written" if program.after == "parse" else f"after {program.after}"
    return _dataflow(program, subtitle, program, is_compiled=not is_ahead("fuse", program))


def _dataflow(shown: Program, subtitle: str, whole: Program, is_compiled: bool) -> Picture:
    parts = [len(nest.definitions) for nest in shown.nests] + [len(kernel.stages) for kernel in shown.kernels]
    is_brief = len(parts) > 1 and sum(parts) > max(_MOST_IN_FULL, _LEAST_SAVING * len(parts))
    canvas = Canvas(shown, whole.resident, is_brief=is_brief, is_compiled=is_compiled)
    is_held = shown.name not in (whole.name, *(launch.name for launch in whole.launches))
    draw_program(canvas, shown, noun="nest" if is_held else "kernel")
    # A pattern is a wide, low box, so a chain of them is shorter downwards.
    return canvas.picture(shown.name, subtitle, is_wide=bool(shown.kernels) or is_brief)


def _added(shown: Program, scheduled: Program) -> str:
    """A sweep that `tile` splits is one nest in the graph, and two kernels."""
    known = {each.name for each in shown.nests} | {each.name for each in shown.kernels}
    added = [kernel.name for kernel in scheduled.kernels if kernel.name not in known]
    return f"; tiling adds {quoted(added)}" if added else ""


def _only(name: str, program: Program) -> Program:
    """The program cut down to one step."""
    steps = [step for step in all_steps(program.body) if isinstance(step, Nest | Kernel | SpatialKernel)]
    step = named(name, {each.name: each for each in steps}, program)
    return dataclasses.replace(program, name=name, body=(step,), inputs=step.reads, outputs=step.writes)


def named(name: object, known: Mapping[str, Found], program: Program) -> Found:
    if not isinstance(name, str) or name not in known:
        repair = did_you_mean(str(name), known) or f"choose from {', '.join(itertools.islice(known, 20))}"
        raise Error(f"'{program.name}' has no kernel or nest called '{name}'", program.span, repair)
    return known[name]


def _with_launches(untiled: Program, scheduled: Program) -> Program:
    """The graph, with its nests gathered into the spatial kernels that `join` made of them later."""
    if untiled.kernels:
        return scheduled
    holders: dict[object, SpatialKernel] = {}
    for launch in (each for each in scheduled.launches if isinstance(each, SpatialKernel)):
        holders |= {_identity(step): launch for step in all_steps(launch.body)}

    def gathered(body: Iterable[Step]) -> tuple[Step, ...]:
        steps: list[Step] = []
        for holder, run in itertools.groupby(body, lambda step: holders.get(_identity(step))):
            if holder:
                steps.append(dataclasses.replace(holder, body=tuple(run)))
            else:
                steps += (
                    dataclasses.replace(step, body=gathered(step.body)) if isinstance(step, Loop) else step
                    for step in run
                )
        return tuple(steps)

    return untiled.with_body(gathered(untiled.body))


def _identity(step: Step) -> object:
    """What a step keeps through the passes."""
    return step.name if isinstance(step, Nest | Kernel) else step.writes


def _floor_plan(compilation: Compilation, kernel: str | None) -> Picture:
    """Without a name, that of the kernel which takes the most units."""
    executable = compilation.executable
    if not isinstance(executable, Emulated):
        raise Error(f"'{compilation.backend}' has no floor plan: it places nothing", repair="use the back end 'rdu'")
    plans, program = executable.configurations, executable.program
    if not plans:
        raise Error(f"'{program.name}' has no kernels, so nothing is placed", program.span)
    if kernel is None:
        plan = max(plans.values(), key=lambda each: len(each.layout.places))
    else:
        nests = {nest.name: each for each in plans.values() for nest in nests_of(each.launch)}
        plan = named(kernel, nests | plans, program)
    among = f", one of {len(plans):,}," if len(plans) > 1 else ""
    return floor_plan(plan, executable.chip, f"kernel {plan.launch.name}{among} on {executable.chip.name}")
