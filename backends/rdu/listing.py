"""The mapping as text: what `show --code` prints for this back end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...ir.schedule import Engine
from .mapping import Mapped
from .netlist import Kind


def listing(mappings: Iterable[Mapped]) -> str:
    return "\n".join("\n".join(_kernel(mapped)) + "\n" for mapped in mappings)


def _kernel(mapped: Mapped) -> Iterator[str]:
    allocation, layout = mapped.allocation, mapped.layout
    yield f"kernel {mapped.kernel.name}: copies {mapped.copies}, streams on the busiest link {layout.busiest_link}"

    def places(owner: str, kind: Kind) -> str:
        own = (place for unit, place in layout.places.items() if (unit.owner, unit.kind, unit.copy) == (owner, kind, 0))
        return " ".join(f"({row},{column})" for row, column in own)

    for stage, model in allocation.models.items():
        rows, columns = allocation.widths[stage]
        shape = {
            Engine.COPY: f"{rows} address generators",
            Engine.MATRIX: f"{rows} x {columns} PCUs",
            Engine.VECTOR: f"{rows} chains of {model.chain} PCUs",
        }[stage.engine]
        work, latency = allocation.work_cycles(stage, model.extent), mapped.latency_cycles[stage, 0]
        yield f"  {stage.engine.value} {stage.name}: {shape}; a tile takes {work} + {latency} cycles"
        yield f"    at {places(stage.name, model.kind)}"
        for ref in stage.produces:
            storage = allocation.storage[ref]
            where = f"{storage.pmus} PMUs at {places(ref.name, Kind.PMU)}" if storage.pmus else "registers"
            yield f"    fills {ref.name} * {storage.buffer.slots} in {where}"
