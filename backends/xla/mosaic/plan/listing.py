"""A plan as text, for `headrace show --plan`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from .....ir.errors import Refusal
from .....ir.expr import Ref
from .....ir.program import Program
from .....ir.schedule import Kernel, Stage, Timing
from .....ir.target import Target
from . import Plan, plans_for
from .grid import Way
from .shared import SharedForm


def format_plans(program: Program, target: Target) -> str:
    sections = []
    for launch in program.launches:
        if isinstance(launch, Kernel) and launch.grid.is_library:
            sections.append(f"kernel {launch.name} goes to XLA's library\n")
            continue
        if isinstance(plans := plans_for(launch, target), Refusal):
            sections.append(f"kernel {launch.name} falls back: {plans.reason}\n")
            continue
        for plan in plans:
            lines = (*_resources(plan), *_stages(plan), *(f"{choice}: {why}" for choice, why in plan.departures()))
            sections.append(f"kernel {plan.kernel.name}:\n" + textwrap.indent("\n".join(lines), "  ") + "\n")
    return "\n".join(sections)


def _resources(plan: Plan) -> Iterator[str]:
    shapes, shares = plan.shapes, plan.shares
    yield f"{shares.blocks} blocks take {shares.count} shares" + f", in clusters of {shapes.blocks}" * bool(
        shapes.spread
    )
    yield from (f"  along {each.index}, {way.value}" for each, way in shares.ways.items() if way is not Way.SINGLE)
    yield f"warpgroups: {plan.workers} to compute" + ", 1 to load" * plan.has_loader
    if plan.registers:
        yield f"registers of a thread: {plan.registers[1]} to compute, {plan.registers[0]} to load"
    yield f"layout: that of the tensor cores, with {shapes.rows} as the rows" if shapes.rows else "layout: strided"
    yield from (f"  {index} is padded to {shapes.extents[index]}" for index in shapes.tiles if shapes.is_padded(index))
    yield from (f"prefetch {each.tensor.name}" for each in plan.prefetched)
    yield from (f"shared {ref.name}: {_form(plan.forms[ref])}, slots: {plan.loads[ref].slots}" for ref in plan.inbound)
    yield from (f"shared {ref.name}: {_form(plan.forms.get(ref))}, prepared by threads" for ref in plan.prepared)
    for ref in plan.exchanged:
        slots = plan.kernel.buffers[ref].slots
        yield f"shared {ref.name}: {_form(plan.forms[ref])}, from all warpgroups, slots: {slots}"
    yield from (
        f"{ref.name} is made in {each.parts} parts along {each.divided}" for ref, each in plan.crossings.items()
    )
    for tensor, form in plan.outbound.items():
        lent = f", in the room of {plan.borrowed[tensor].name}" if tensor in plan.borrowed else ""
        yield f"shared {tensor.name}: {_form(form)}, for each warpgroup{lent}"
    for tensor, relay in plan.relays.items():
        way = "down" if relay.is_transposed else "across"
        yield f"shared {tensor.name}: {relay.width} columns at a time, stored {way} by threads"


def _form(form: SharedForm | None) -> str:
    if form is None or form.is_vector:
        return "a vector"
    return (
        f"{form.dtype}{list(form.shape)}, {form.swizzle_bytes}-byte swizzle" + f", {form.slabs} slabs" * form.has_slabs
    )


def _stages(plan: Plan) -> Iterator[str]:
    def naming(verb: str, refs: Iterable[Ref]) -> str:
        return f"{verb} {names}" if (names := " and ".join(ref.name for ref in refs)) else ""

    for node, around in plan.kernel.walk():
        notes = [naming("waits for", plan.barriers.waits[node]), naming("frees", plan.barriers.frees[node])]
        if isinstance(node, Stage):
            filler = "the copy engine" if plan.has_free_engines else "cp.async"
            notes += [naming(f"{filler} fills", (ref for ref in node.produces if ref in plan.inbound))]
            notes += [
                "once for each block" * (node in plan.hoisted),
                node.timing.value * (node.timing is not Timing.IN_TURN),
            ]
            head = node.name
        else:
            notes += [naming("starts the loads of later trips for", plan.started_ahead(node))]
            head = " ".join([node.control.value, ", ".join(str(each.index) for each in node.ranges)]).strip()
        yield "  " * len(around) + ": ".join(filter(None, [head, "; ".join(filter(None, notes))]))
