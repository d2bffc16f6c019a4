"""The files that a program was written in, and the lines of them that its first IR came from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ...ir.errors import Source, Span
from ...ir.program import Program
from ..loading import Loaded
from .ir_text import IrText
from .listings import Item, Listing, rows_of

_DECLARES_AXES = re.compile(r"\s*axis\s")
_IS_IR = re.compile(r"(\s|#.*\n)*hrir\s+\d")


class Sources:
    """A file gets its listing when a span first points into it. A traced function may have several."""

    def __init__(self, loaded: Loaded, program: Program, first: IrText) -> None:
        self._listings: dict[Source, Listing] = {}
        main = program.span.source if program.span else None
        if main and _IS_IR.match(main.text):
            self._link_saved(main, first)
        self.at(program.span)
        declared = {each.name: each.span for each in loaded.parameters}
        for part in (each for each in first.parts if not each.origins and each.kind != "nest"):
            if part.kind == "axes":
                part.origins += self._declarations_of_axes()
            elif part.kind == "combiner":
                part.origins += dict.fromkeys(line for each in first.users_of(part) for line in self.at(each.span))
            elif part.kind == "input":
                part.origins += self.at(declared.get(part.name))
            else:
                part.origins += self.at(program.span if part.kind == "header" else part.span)

    @property
    def listings(self) -> list[Listing]:
        return list(self._listings.values())

    def at(self, span: Span | None) -> list[Item]:
        """The item of its line, if the text is at hand."""
        if span is None:
            return []
        if span.source not in self._listings:
            rows = rows_of(span.source.text)
            for row in rows:
                row.item = Item()
            note = "" if rows else "The text is not at hand."
            self._listings[span.source] = Listing(os.path.basename(span.source.name), rows, note)
        return [row.item for row in self._listings[span.source].rows[span.line - 1 : span.line] if row.item]

    def _link_saved(self, source: Source, first: IrText) -> None:
        """Saved IR is printed again without its comments, and with `let` lines of the printer's choice."""
        saved = IrText(source.text)
        self._listings[source] = Listing(os.path.basename(source.name), saved.rows, is_ir=True)
        written = {part.key: part for part in saved.parts}
        for part in first.parts:
            part.origins += [written[part.key]] if part.key in written else []
        for part in (each for each in reversed(first.parts) if each.stage):
            for operand in (each for each in part.operands if each.key not in written):
                operand.origins += (each for each in part.origins if each not in operand.origins)

    def _declarations_of_axes(self) -> Iterable[Item]:
        rows = (row for listing in self.listings for row in listing.rows)
        return [row.item for row in rows if row.item and _DECLARES_AXES.match(row.text)]
