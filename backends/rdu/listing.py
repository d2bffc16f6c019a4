"""The mapping as text: what `show --code` prints for this back end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...ir.fabric.netlist import Kind, Unit
from ...ir.schedule import Engine, Kernel
from .mapping import Configuration, Mapped
from .mapping.route import Layout


def listing(configurations: Iterable[Configuration]) -> str:
    return "\n".join("\n".join(_kernel(each)) + "\n" for each in configurations)


def _kernel(configuration: Configuration) -> Iterator[str]:
    launch, layout = configuration.launch, configuration.layout
    streams = f"streams on the busiest link {layout.busiest_link}"
    if isinstance(launch, Kernel):
        yield f"kernel {launch.name}: copies {configuration.nests[launch].copies}, {streams}"
        yield from _nest(configuration.nests[launch], layout)
        return
    yield f"kernel {launch.name}: nests {len(configuration.nests)}, {streams}"
    for tensor in launch.resident:
        home = configuration.homes[tensor]
        where = f"{len(home)} PMUs at {_places(home, layout)}" if home else "registers"
        yield f"  resident {tensor.name} in {where}"
    for nest, mapped in configuration.nests.items():
        yield f"  nest {nest.name}: copies {mapped.copies}"
        yield from ("  " + line for line in _nest(mapped, layout))


def _places(units: Iterable[Unit], layout: Layout) -> str:
    return " ".join("({},{})".format(*layout.places[unit]) for unit in units)


def _nest(mapped: Mapped, layout: Layout) -> Iterator[str]:
    allocation = mapped.allocation

    def places(owner: str, kind: Kind) -> str:
        wanted = mapped.prefix + owner, kind, 0
        return _places((unit for unit in layout.places if (unit.owner, unit.kind, unit.copy) == wanted), layout)

    for stage, model in allocation.models.items():
        rows, columns, depth = allocation.widths[stage]
        shape = {
            Engine.COPY: f"{rows} address generators"
            if model.units(allocation.widths[stage])
            else f"{rows} ports of PMUs",
            Engine.LINK: f"{rows} address generators",
            Engine.MATRIX: f"{rows} x {columns}{f' x {depth}' * (depth > 1)} PCUs",
            Engine.VECTOR: f"{rows} chains of {model.chain} PCUs",
        }[stage.engine]
        work, latency = allocation.work_cycles(stage), mapped.latency_cycles[stage, 0]
        yield f"  {stage.engine.value} {stage.name}: {shape}; a tile takes {work} + {latency} cycles"
        if own := places(stage.name, model.kind):
            yield f"    at {own}"
        for ref in stage.produces:
            storage = allocation.storage[ref]
            where = f"{storage.pmus} PMUs at {places(ref.name, Kind.PMU)}" if storage.pmus else "registers"
            yield f"    fills {ref.name} * {storage.buffer.slots} in {where}"
