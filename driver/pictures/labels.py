"""Graphviz's HTML-like labels. `text` is the only way in for a word, so no name can become markup."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping
from typing import NewType

from ...ir.types import Tensor
from ..output.terminal import printable
from . import palette

Markup = NewType("Markup", str)

SMALL = 10  # points
_LONGEST_TEXT = 100


def text(words: str, size: int = 12, colour: str = palette.INK, bold: bool = False) -> Markup:
    shown = printable(words if len(words) <= _LONGEST_TEXT else words[: _LONGEST_TEXT - 3] + "...")
    # Graphviz reads \N and the like even here, and refuses an element that is empty.
    escaped = html.escape(shown).replace("\\", "\\\\") or " "
    return Markup(f'<font point-size="{size}" color="{colour}">{f"<b>{escaped}</b>" if bold else escaped}</font>')


def note(words: str, colour: str = palette.FAINT) -> Markup:
    return text(words, SMALL, colour)


def cell(content: Markup, **attributes: object) -> Markup:
    return Markup(f"<td{_spelt(attributes)}>{content}</td>")


def row(*cells: Markup) -> Markup:
    return Markup(f"<tr>{''.join(cells)}</tr>")


def table(*rows: Markup, **attributes: object) -> Markup:
    plain = {"border": 0, "cellborder": 0, "cellspacing": 0, "cellpadding": 1}
    return Markup(f"<table{_spelt(plain | attributes)}>{''.join(rows)}</table>")


def stack(*lines: Markup, align: str = "center") -> Markup:
    return table(*(row(cell(line, align=align)) for line in lines), cellpadding=0)


def swatch(colour: str, width: int = 12, height: int = 12) -> Markup:
    """A cell that is a patch of colour."""
    return cell(Markup(""), bgcolor=colour, width=width, height=height, fixedsize="true")


def heading(title: str, subtitle: str, key: Mapping[str, str], columns: int) -> Markup:
    """What stands above a picture. `key` has the colour of each meaning."""
    entries = [Markup(swatch(colour) + cell(note(f"{meaning}   "), align="left")) for meaning, colour in key.items()]
    length = math.ceil(len(entries) / math.ceil(len(entries) / columns)) if entries else 1  # so that rows are even
    rows = [row(*entries[start : start + length]) for start in range(0, len(entries), length)]
    legend = [table(*rows, cellspacing=3)] if rows else []
    return stack(text(title, 18, bold=True), text(subtitle, 12, palette.FAINT), *legend, note(" "))


def label(content: Markup) -> str:
    """The value of a `label` attribute."""
    return f"<{content}>"


def type_of(tensor: Tensor) -> str:
    axes = ", ".join(axis.name for axis in tensor.axes)
    return f"{tensor.dtype}[{axes}]" if axes else str(tensor.dtype)


def shape_of(tensor: Tensor) -> str:
    return f"{tensor.dtype} {'x'.join(map(str, tensor.shape))}"


def _spelt(attributes: Mapping[str, object]) -> str:
    return "".join(f' {name}="{value}"' for name, value in attributes.items())
