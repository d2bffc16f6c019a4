"""The pipeline: a list of passes, with the program verified after each."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ..ir.analysis.capacity import require_fit
from ..ir.errors import Error, did_you_mean
from ..ir.mesh import Collective
from ..ir.options import Options
from ..ir.program import Program, SpatialKernel, all_steps
from ..ir.schedule import Kernel
from ..ir.target import Target
from ..ir.verify import Invalid, verify, verify_rounding
from .custom import Pass, listed, placed, replaced_by, run_custom
from .fuse import fuse
from .fuse.rounding import reconciled
from .grad import Differentiated
from .join import join
from .metapipeline import metapipeline, with_persistence_and_pipelining
from .overwrite import overwrite
from .shard import shard
from .simplify import simplify
from .stand_ins import run_stand_ins, stand_ins, users_gradient
from .storage import storage
from .tile import tile
from .tile.grid import with_ordered_grids

PIPELINE = (
    simplify,
    shard,  # first, so that the rest plan for one device's sizes
    fuse,  # before tiling, so that a fused nest is tiled once
    overwrite,  # once the order of the nests is settled, and before the copies that it saves are tiled
    tile,
    metapipeline,  # after tiling, which creates the loads to overlap
    join,  # when it is known how much of the chip each nest takes
    storage,  # last, when it is settled which values leave the chip
)
PASS_NAMES = tuple(each.__name__ for each in PIPELINE)
_SETTLED = ("fuse", "overwrite")  # after these, the nests are those that will be tiled


def run_passes(
    program: Program, target: Target, options: Options, known: Mapping[str, Program] | None = None
) -> dict[str, Program]:
    """The program as it is given, and after each pass that it has not been through yet. Some may be `known` already."""
    done = _passes_done(program)
    _check_options(program, target, options, done)
    if options.deterministic and target.limits:
        target = dataclasses.replace(target, limits=dataclasses.replace(target.limits, reorders_floats=False))
    switched_off = {"fuse": not options.fuse, "join": not options.fuse, "metapipeline": not options.pipeline}
    named = listed(options.passes)
    custom = _custom_passes(program, options, done)
    program = _upgraded(_with_donations(program, options), target, done)
    history = {program.after: program}
    if isinstance(program, Differentiated) and stand_ins("grad", options):
        program = history["grad"] = users_gradient(program, target, options)
    is_reconciled = False
    for each in (None, *PIPELINE[len(done) :]):
        if each and known and each.__name__ in known:
            is_reconciled = program.after in _SETTLED or (each is fuse and options.fuse)
            program = history[each.__name__] = known[each.__name__]
        elif each:
            name = each.__name__
            is_on = not switched_off.get(name) and (name in named or not named)
            if program.after in _SETTLED and not is_reconciled:  # it is unfused, or the user has had a hand in it
                program = _verified(reconciled(program, options.tile), program, "fuse")
            changed = _run(each, program, target, options) if is_on else program
            is_reconciled = program.after in _SETTLED or (name == "fuse" and is_on and not stand_ins(name, options))
            program = history[name] = dataclasses.replace(changed, after=name)
        for name, function in custom.get(program.after, {}).items():
            program = history[name] = run_custom(name, function, program, target, options)
            is_reconciled = False
    for kernel in program.kernels:
        require_fit(kernel, target)
        grid = dataclasses.replace(kernel.grid, is_persistent=False) if target.has_stage_workers else kernel.grid
        if dataclasses.replace(kernel, grid=grid).has_own_order and not target.ordering:
            message = f"'{target.name}' runs tiles and stages in the order that they are written"
            kept = ", but for `grid persistent` and `grid copies`" * target.has_stage_workers
            raise Error(message, kernel.span, f"drop `grid`, `accumulate`, `early`, `late` and `async`{kept}")
        if kernel.is_for_a_fabric and not target.has_stage_workers:
            raise Error(f"on '{target.name}', a state has one slot, and a stage no array of units", kernel.span)
    _require_links(program, target)
    for launch in program.launches:
        if isinstance(launch, SpatialKernel) and not target.joins_nests:
            raise Error(f"a kernel for '{target.name}' holds one nest, and no loop around it", launch.span)
    return history


def unaffected(history: Mapping[str, Program], theirs: Options, ours: Options) -> dict[str, Program]:
    """The part of a history that other options leave as it is, if they only switch later passes on or off."""
    for first, switch in (("join", "loop_kernels"), ("tile", "pipeline")):
        if not ours.passes and dataclasses.replace(theirs, **{switch: getattr(ours, switch)}) == ours:
            return {name: history[name] for name in PASS_NAMES[: PASS_NAMES.index(first)] if name in history}
    return {}


def _upgraded(program: Program, target: Target, done: tuple[str, ...]) -> Program:
    """A schedule of version 1 says nothing of the order of its tiles and stages, so it gets what ours would have."""
    if program.version > 1 or "tile" not in done:
        return program
    program = with_ordered_grids(program, target)
    return with_persistence_and_pipelining(program, target) if "metapipeline" in done else program


def _require_links(program: Program, target: Target) -> None:
    """Collectives are stages where the links are an engine, and steps elsewhere."""
    for step in all_steps(program.body):
        if isinstance(step, Collective) and target.link_bytes_per_second:
            raise Error(f"on '{target.name}', a collective is a `link` stage of a kernel", step.span)
        if isinstance(step, Kernel) and step.sends and not target.link_bytes_per_second:
            raise Error(f"on '{target.name}', a collective is a step between kernels", step.span)


def _run(ours: Pass, program: Program, target: Target, options: Options) -> Program:
    if stand_ins(ours.__name__, options):
        program = run_stand_ins(ours.__name__, program, target, options)
        if ours is not tile:  # which takes the nests that they leave
            return program
    return _verified(ours(program, target, options), program, ours.__name__)


def _verified(program: Program, before: Program, name: str) -> Program:
    try:
        if program is not before:
            verify(program)
        if program is not before and name in _SETTLED:
            verify_rounding(program)
    except Invalid as broken:
        raise AssertionError(f"the pass '{name}' broke the IR: {broken}") from broken
    return program


def _custom_passes(program: Program, options: Options, done: tuple[str, ...]) -> dict[str, dict[str, Pass]]:
    custom = placed(options.passes, PASS_NAMES)
    for name in filter(done.__contains__, map(replaced_by, options.passes)):
        raise Error(f"a pass in the place of '{name}' comes too late: this program has been through it", program.span)
    if not (named := listed(options.passes)):
        if first := custom.pop(PASS_NAMES[0], None):
            custom[program.after if done else PASS_NAMES[0]] = first | custom.get(program.after, {})
        return custom
    if "tile" not in (*named, *done):
        raise Error("the passes must include 'tile', since back ends run only kernels")
    if options.shard and "shard" not in options.passes:
        raise Error("the passes must include 'shard' for that option to do anything")
    for name in (name for previous in ("parse", *done)[:-1] for name in custom.get(previous, ())):
        raise Error(f"the pass '{name}' comes too late: this program has been through '{program.after}'", program.span)
    return custom


def _with_donations(program: Program, options: Options) -> Program:
    donated = (each for each in program.inputs if each in program.donated or each.name in options.donate)
    return dataclasses.replace(program, donated=tuple(donated))


def _passes_done(program: Program) -> tuple[str, ...]:
    known = ("parse", *PASS_NAMES)
    if program.after not in known:
        raise Error(f"there is no pass '{program.after}'", program.span, did_you_mean(program.after, known))
    done = PASS_NAMES[: known.index(program.after)]
    if program.nests if "tile" in done else program.kernels:
        raise Error("a program holds nests before 'tile', and kernels after it", program.span)
    return done


def _check_options(program: Program, target: Target, options: Options, done: tuple[str, ...]) -> None:
    readers = {
        "shard": ("shard", options.shard),
        "overlap": ("tile", not options.overlap),
        "fuse": ("fuse", not options.fuse),
        "deterministic": ("tile", options.deterministic),
        "donate": ("overwrite", options.donate),
        "loop_kernels": ("join", not options.loop_kernels),
        "tile": ("tile", options.tile),
        "pipeline": ("metapipeline", not options.pipeline),
        "buffers": ("metapipeline", options.buffers),
    }
    for option, (reader, is_given) in readers.items():
        if is_given and reader in done:
            message = f"the option '{option}' comes too late: this program has been through '{reader}'"
            raise Error(message, program.span, "edit the file, or start from an earlier one")
    if program.target not in (None, target.name):
        raise Error(f"this program was scheduled for '{program.target}', not '{target.name}'", program.span)
    axes = [axis.name for axis in program.axes]
    for name in options.tile:
        if name not in axes:
            is_piece = (whole := name.removesuffix("_own")) in axes
            repair = f"a tile for '{whole}' holds for its pieces" if is_piece else did_you_mean(name, axes)
            raise Error(f"there is no axis '{name}' to tile", program.span, repair)
