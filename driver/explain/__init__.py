"""`explain`: why each kernel is as it is, and what bounds it. The reasons are those that the passes recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...backends import get_backend
from ...ir.analysis.counts import tiles_of
from ...ir.analysis.limits import beyond_limits
from ...ir.decisions import Decision, Topic
from ...ir.errors import Error, Span
from ...ir.program import Launch, Loop, Program, SpatialKernel, all_steps, prepared
from ...ir.schedule import Kernel
from ...ir.target import Target
from ...passes.grad import Differentiated
from ...passes.grad.checkpoints import Checkpoints
from ..compilation import Compilation
from ..output.display import format_totals
from .advice import explain_run
from .boundaries import Boundaries
from .mesh import explain_mesh
from .outline import Point, format_point, point_for
from .recurrences import explain_folds
from .roofline import explain_roofline
from .tiles import explain_buffers, explain_tiles


def explain(compilation: Compilation) -> str:
    target = get_backend(compilation.backend).target(compilation.options)
    if target is None:
        message = f"the back end '{compilation.backend}' makes no kernels, so there is nothing to explain"
        raise Error(message, repair="use xla or rdu")
    return "\n\n".join(map(format_point, _sections(compilation, target))) + "\n"


def _sections(compilation: Compilation, target: Target) -> Iterator[Point]:
    program, executable = compilation.last, compilation.executable
    kernels, launches, boundaries = program.kernels, program.launches, Boundaries(compilation)
    recorded = _by_kernel(executable.program.decisions, kernels, boundaries)
    as_run = {kernel.name: kernel for kernel in executable.program.kernels}
    counted = {each: as_run.get(each.name, each) if _is_set_aside(each, target) else each for each in launches}
    before = dict(zip(kernels[1:], kernels, strict=False))

    def about(topic: Topic, kernel: Kernel | None) -> list[Point]:
        return [point_for(each) for each in recorded[kernel] if each.topic is topic]

    def details(kernel: Kernel) -> Iterator[Point]:
        yield boundaries.explain(kernel, before.get(kernel), recorded[kernel])
        retiled = [] if kernel.grid.is_library else _retiled(kernel, as_run.get(kernel.name, kernel))
        if remarks := [*about(Topic.OTHER, kernel), *retiled]:
            yield Point("Remarks", details=remarks)
        if kernel.grid.is_library:
            return
        yield from explain_folds(kernel)
        yield explain_tiles(kernel, recorded[kernel])
        yield from explain_buffers(kernel, target, recorded[kernel])
        if order := about(Topic.ORDER, kernel) or [Point("as the file has it")] * kernel.has_own_order:
            yield Point("Order", details=order)

    totalled = program.with_body(prepared(program.body, counted.get))
    yield Point(_summary(totalled, target), details=about(Topic.OTHER, None))
    if isinstance(first := compilation.first, Differentiated):
        chosen = Checkpoints(first.source, first.wrt, target, compilation.options.tile).decisions
        choices = [*map(point_for, chosen)] or [Point("it needs only the inputs")]
        yield Point("Under JAX or PyTorch, the backward pass runs apart from the forward pass", details=choices)
    if program.mesh:
        yield explain_mesh(program)
    for position, launch in enumerate(launches):
        if isinstance(launch, Kernel):
            points = [*details(launch)]
        else:
            nests = (Point(f"Nest '{each.name}'", details=[*details(each)]) for each in launch.nests)
            points = [*_joined(launch), *nests]
        emitter = executable.emitters.get(launch.name, compilation.backend)
        heading = f"Kernel {position + 1} of {len(launches)}: '{launch.name}', emitted by {emitter}"
        yield Point(heading, details=[*points, explain_roofline(counted[launch], target)])
    if target.chip:
        yield from explain_run(compilation, target.chip)


def _joined(kernel: SpatialKernel) -> Iterator[Point]:
    if (count := len(kernel.nests)) > 1:
        how = "each loads while the others compute" if kernel.is_overlapped else "they take turns"
        yield Point(f"It holds {count} nests, on units of their own; {how}")
    for loop in (step for step in all_steps(kernel.body) if isinstance(step, Loop)):
        yield Point(f"This `{loop.keyword}` runs inside it, with no launch for a trip", loop.span)


def _is_set_aside(launch: Launch, target: Target) -> bool:
    """Whether no device would run its tiles as they are scheduled."""
    return isinstance(launch, Kernel) and bool(launch.grid.is_library or beyond_limits(launch, target))


def _summary(program: Program, target: Target) -> str:
    origin = f" in {program.span.source.name}" if program.span else ""
    return f"'{program.name}'{origin}, for {target.name}: {format_totals(program)}"


def _by_kernel(
    decisions: Iterable[Decision], kernels: Sequence[Kernel], boundaries: Boundaries
) -> defaultdict[Kernel | None, list[Decision]]:
    """Each goes to its own kernel, or to the one that writes its subject or comes from its line, or else to None."""
    named = {kernel.name: kernel for kernel in kernels}
    writers = {name: kernel for kernel in kernels for tensor in kernel.writes for name in boundaries.names(tensor)}
    placed: dict[Span | None, Kernel] = {span: kernel for kernel in reversed(kernels) for span in kernel.spans}
    recorded: defaultdict[Kernel | None, list[Decision]] = defaultdict(list)
    for each in decisions:
        home = named.get(each.kernel) if each.kernel else writers.get(each.subject or "") or placed.get(each.span)
        recorded[home].append(each)
    return recorded


def _retiled(scheduled: Kernel, as_run: Kernel) -> list[Point]:
    """A back end that falls back may widen the tiles."""
    before = tiles_of(scheduled)
    changed = [f"{axis} = {tile}" for axis, tile in tiles_of(as_run).items() if tile != before.get(axis)]
    text = f"it runs with the tiles {', '.join(changed)}; the tiles and buffers below are those of the schedule"
    return [Point(text)] if changed else []
