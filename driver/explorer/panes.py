"""Gathers what the explorer shows of a compilation, pane by pane."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...backends import get_backend
from ...ir.errors import Error
from ...ir.text.printer import format_program
from ..compilation import Compilation, is_ahead
from ..loading import Loaded
from ..lowered import Lowered
from .decisions import Card, cards
from .ir_text import IrText
from .jaxpr import jaxpr_rows
from .lineage import link
from .listings import Listing
from .outlines import outline_rows
from .sources import Sources

_PASSES = {
    "parse": "One nest for each pattern, with every function written in.",
    "simplify": "Applies identities, and drops what nothing reads.",
    "shard": "Makes the program of one device, with its collectives.",
    "fuse": "Gathers patterns into nests. A local value never goes off chip.",
    "overwrite": "Lets a scatter update its tensor in place.",
    "tile": "Turns each nest into loops over tiles, whose stages meet in buffers.",
    "metapipeline": "Gives stages workers and buffers more slots, so that they overlap.",
    "join": "Puts several nests into one launch.",
    "storage": "Releases each temporary after its last use.",
}


@dataclass(frozen=True)
class Panes:
    sources: list[Listing]
    graphs: list[Listing]  # the IR before `tile`
    schedules: list[Listing]
    decisions: list[Card]
    code: list[Listing]


def gather(loaded: Loaded, compilation: Compilation) -> Panes:
    texts = {name: IrText(format_program(each), each) for name, each in compilation.stages.items()}
    sources = Sources(loaded, compilation.first, next(iter(texts.values())))
    graphs, schedules, decisions = list[Listing](), list[Listing](), list[Card]()
    before: IrText | None = None
    for (name, program), text in zip(compilation.stages.items(), texts.values(), strict=True):
        listing = Listing(name, text.rows, _PASSES.get(name, "A plug-in's pass."), is_ir=True)
        if before:
            link(before, text, program)
            _mark_changes(before, listing)
        (graphs if is_ahead("tile", program) and not program.kernels else schedules).append(listing)
        known = {each.decision for each in decisions}
        decisions += cards(name, (each for each in program.decisions if each not in known), text, sources)
        before = text
    assert before
    code = [_code(compilation, before), *_plan(compilation, before)]
    if code[0].rows:
        known = {each.decision for each in decisions}
        own = (each for each in compilation.executable.program.decisions if each not in known)
        decisions += cards(compilation.backend, own, before, sources)
    return Panes(sources.listings, graphs, schedules, decisions, code)


def _mark_changes(before: IrText, listing: Listing) -> None:
    """The first two rows say only which pass was the last. A row that has just moved in or out is not new."""
    old, new = ([row.text for row in rows[2:]] for rows in (before.rows, listing.rows))
    known = {text.strip() for text in old}
    for row in listing.rows[2:]:
        row.is_new = row.text.strip() not in known and bool(row.text)
    listing.is_unchanged = old == new


def _code(compilation: Compilation, last: IrText) -> Listing:
    try:
        text = compilation.executable.code()
    except Error as error:
        repair = f" ({error.repair})" if error.repair else ""
        return Listing("code", [], f"No code was generated: {error.message}{repair}.")
    if text.startswith("hrir "):
        again = IrText(text)
        link(last, again, compilation.last)
        return Listing("code", again.rows, f"'{compilation.backend}' runs the IR as it is.", is_ir=True)
    if re.match(r"(let \w+ = )?\{ lambda", text):
        return Listing("code", jaxpr_rows(text, last, compilation.last), _emitters(compilation))
    note = "The units that each stage and buffer takes on the chip." if compilation.backend == "rdu" else ""
    return Listing("code", outline_rows(text, last), note)


def _emitters(compilation: Compilation) -> str:
    """With the back end's own remarks, which say why a kernel is not what its target would suggest."""
    executable = compilation.executable
    emitters = " and ".join(dict.fromkeys(executable.emitters.values()))
    remarks = [each for each in executable.program.remarks if each not in compilation.last.decisions]
    first = f" Note that {remarks[0].text}." if remarks else ""
    return f"The jaxpr{f', emitted by {emitters}' * bool(emitters)}.{first}"


def _plan(compilation: Compilation, last: IrText) -> list[Listing]:
    target = get_backend(compilation.backend).target(compilation.options)
    try:
        text = Lowered(compilation).plan() if target else ""
    except Error:  # only a GPU has one
        return []
    return [Listing("plan", outline_rows(text, last), "How each kernel is mapped onto the GPU.")] if text else []
