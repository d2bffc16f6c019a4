import dataclasses

from headrace.plugin import (
    Control,
    Controller,
    Kernel,
    Options,
    Program,
    Ref,
    Stage,
    Target,
    fits,
    map_kernels,
    replaces,
    workers,
)

Child = Stage | Controller


@replaces("metapipeline")
def pipeline(program: Program, target: Target, options: Options) -> Program:
    return map_kernels(program, lambda kernel: _deepest(kernel, target))


def _deepest(kernel: Kernel, target: Target) -> Kernel:
    """With all the slots that overlap takes, or else with the highest limit on them that fits."""
    by_name = workers(kernel, target)
    for most in range(len(kernel.stages) + 1, 0, -1):
        if fits(pipelined := dataclasses.replace(kernel, top=_overlapped(kernel.top, by_name, most)), target):
            break
    return pipelined


def _overlapped(loop: Controller, by_name: dict[str, str], most: int) -> Controller:
    body = tuple(
        dataclasses.replace(child, worker=by_name[child.name])
        if isinstance(child, Stage)
        else _overlapped(child, by_name, most)
        for child in loop.body
    )
    depths = _depths(body)
    buffers = tuple(
        dataclasses.replace(each, slots=max(min(depths.get(each.ref, 1), most, loop.trips), 1)) for each in loop.buffers
    )
    is_metapipe = loop.control is Control.SEQUENTIAL and depths and not loop.scatters
    return dataclasses.replace(
        loop, control=Control.METAPIPE if is_metapipe else loop.control, buffers=buffers, body=body
    )


def _worker(child: Child) -> str:
    """An inner loop counts as its last stage."""
    return child.worker if isinstance(child, Stage) else child.stages[-1].worker


def _depths(body: tuple[Child, ...]) -> dict[Ref, int]:
    """For each tile that passes between two workers, how many of them are under way at once."""
    makers: dict[Ref, str] = {}
    levels: dict[str, int] = {}
    handed: list[tuple[Ref, str, str]] = []  # with its maker and a reader
    for child in body:
        worker = _worker(child)
        foreign = [ref for ref in child.consumes if makers.get(ref, worker) != worker]
        levels[worker] = max([levels.get(worker, 0), *(levels[makers[ref]] + 1 for ref in foreign)])
        handed += [(ref, makers[ref], worker) for ref in foreign]
        makers |= dict.fromkeys(child.produces, worker)
    # A load waits for nobody, so it can start as late as one level before its first reader.
    for source in [worker for worker, level in levels.items() if level == 0]:
        levels[source] = min((levels[reader] for _, maker, reader in handed if maker == source), default=1) - 1
    depths: dict[Ref, int] = {}
    for ref, maker, reader in handed:
        depths[ref] = max(depths.get(ref, 2), levels[reader] - levels[maker] + 1)
    return depths
