"""The pipeline: a list of passes, with the program verified after each."""

from __future__ import annotations

import dataclasses

from ..ir.capacity import require_fit
from ..ir.errors import Error, did_you_mean
from ..ir.options import Options
from ..ir.program import Program
from ..ir.target import Target
from ..ir.verify import Invalid, verify
from .fuse import fuse
from .metapipeline import metapipeline
from .simplify import simplify
from .storage import storage
from .tile import tile

PIPELINE = (
    simplify,
    fuse,  # before tiling, so that a fused nest is tiled once
    tile,
    metapipeline,  # after tiling, which creates the loads to overlap
    storage,  # last, when it is settled which values leave the chip
)
PASS_NAMES = tuple(each.__name__ for each in PIPELINE)


def run_passes(program: Program, target: Target, options: Options) -> dict[str, Program]:
    """The program as it is given, and after each pass that it has not been through yet."""
    done = _passes_done(program)
    _check_options(program, target, options, done)
    switched_off = {"fuse": not options.fuse, "metapipeline": not options.pipeline}
    history = {program.after: program}
    for each in PIPELINE[len(done) :]:
        name = each.__name__
        if not switched_off.get(name):
            program = each(program, target, options)
        program = history[name] = dataclasses.replace(program, after=name)
        try:
            verify(program)
        except Invalid as broken:
            raise AssertionError(f"the pass '{name}' broke the IR: {broken}") from broken
    for kernel in program.kernels:
        require_fit(kernel, target)
    return history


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
        "fuse": ("fuse", not options.fuse),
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
            raise Error(f"there is no axis '{name}' to tile", program.span, did_you_mean(name, axes))
