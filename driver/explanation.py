"""`explain`: why each kernel is as it is, and what bounds it. Everything is read off the compiled program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..backends import get_backend
from ..ir.cost import tiles_of
from ..ir.errors import Error, Remark, Span
from ..ir.program import Loop, SpatialKernel, all_steps
from ..ir.schedule import Kernel
from ..ir.target import Target
from .boundaries import Boundaries
from .compilation import Compilation
from .display import format_totals
from .mesh import explain_mesh
from .outline import Point, format_point
from .recurrences import explain_folds
from .roofline import explain_roofline
from .tile_limits import explain_buffers, explain_tiles


def explain(compilation: Compilation) -> str:
    target = get_backend(compilation.backend).target(compilation.options)
    if target is None:
        message = f"the back end '{compilation.backend}' makes no kernels, so there is nothing to explain"
        raise Error(message, repair="use xla or rdu")
    return "\n\n".join(map(format_point, _sections(compilation, target))) + "\n"


def _sections(compilation: Compilation, target: Target) -> Iterator[Point]:
    program, executable = compilation.last, compilation.executable
    kernels, launches, boundaries = program.kernels, program.launches, Boundaries(compilation, target)
    told = {boundaries.remark_on(tensor) for kernel in kernels for tensor in kernel.writes}
    remarks = _by_kernel([each for each in executable.program.remarks if each not in told], kernels)
    nests = {nest.name: nest for nest in compilation.untiled.nests}
    as_run = {kernel.name: kernel for kernel in executable.program.kernels}
    before = dict(zip(kernels[1:], kernels, strict=False))

    def details(kernel: Kernel) -> list[Point]:
        decisions = [*remarks[kernel], *_retiled(kernel, as_run.get(kernel.name, kernel))]
        return [
            boundaries.explain(kernel, before.get(kernel)),
            *([Point("Remarks", details=decisions)] if decisions else []),
            *explain_folds(kernel),
            explain_tiles(kernel, nests.get(kernel.name), target, compilation),
            *explain_buffers(kernel, target, compilation),
        ]

    yield Point(_summary(compilation, target), details=remarks[None])
    if program.mesh:
        yield explain_mesh(program)
    for position, launch in enumerate(launches):
        if isinstance(launch, Kernel):
            points = details(launch)
        else:
            points = [*_joined(launch), *(Point(f"Nest '{each.name}'", details=details(each)) for each in launch.nests)]
        emitter = executable.emitters.get(launch.name, compilation.backend)
        heading = f"Kernel {position + 1} of {len(launches)}: '{launch.name}', emitted by {emitter}"
        yield Point(heading, details=[*points, explain_roofline(launch, target)])


def _joined(kernel: SpatialKernel) -> Iterator[Point]:
    if (count := len(kernel.nests)) > 1:
        how = "each loads while the others compute" if kernel.is_overlapped else "they take turns"
        yield Point(f"It holds {count} nests, on units of their own; {how}")
    for loop in (step for step in all_steps(kernel.body) if isinstance(step, Loop)):
        yield Point("This loop runs inside it, with no launch between trips", loop.span)


def _summary(compilation: Compilation, target: Target) -> str:
    program = compilation.last
    origin = f" in {program.span.source.name}" if program.span else ""
    return f"'{program.name}'{origin}, for {target.name}: {format_totals(program)}"


def _by_kernel(remarks: Iterable[Remark], kernels: Sequence[Kernel]) -> defaultdict[Kernel | None, list[Point]]:
    """A remark goes to the kernel that it names, or else to one from its place in the source, or else to None."""
    named = {kernel.name: kernel for kernel in kernels}
    placed: defaultdict[Span | None, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        for span in dict.fromkeys(kernel.spans):
            placed[span].append(kernel)
    points: defaultdict[Kernel | None, list[Point]] = defaultdict(list)
    for remark in remarks:
        subject = remark.text.partition("'")[2].partition("'")[0]
        # All the patterns of a prelude function have the place of its call, so a place may belong to several kernels.
        near = placed[remark.span]
        holders = [each for each in near if any(ref.name == subject for ref in each.buffers)] or near
        home = named.get(subject) if remark.text.startswith("kernel '") else next(iter(holders), None)
        points[home].append(Point(remark.text, remark.span))
    return points


def _retiled(scheduled: Kernel, as_run: Kernel) -> list[Point]:
    """A back end that falls back may widen the tiles."""
    before = tiles_of(scheduled)
    changed = [f"{axis} = {tile}" for axis, tile in tiles_of(as_run).items() if tile != before.get(axis)]
    text = f"it runs with the tiles {', '.join(changed)}; the figures below are those of the schedule"
    return [Point(text)] if changed else []
