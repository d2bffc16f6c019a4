"""Tables, paragraphs and figures as plain text that fits 80 columns, the same in a terminal, a pipe or a notebook."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Collection, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from .terminal import printable

ABSENT = "-"
BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}
SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1}
JOULES = {"nJ": 1e-9, "uJ": 1e-6, "mJ": 1e-3, "J": 1}
THOUSANDS = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}

COLUMNS = 80
_NARROWEST_TEXT = 8
_RULED_HEAD = box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)


def table(rows: Sequence[Mapping[str, str]], text_columns: Collection[str]) -> str:
    """Text is set left and may be folded; the other columns are figures, set right and kept whole.

    Only a table that has no room for that is wider than the page.
    """
    grid = Table(box=_RULED_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        is_text = heading in text_columns
        grid.add_column(heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        grid.add_row(*map(_cell, row.values()))
    page, unfolded = io.StringIO(), sum(_least_width(rows, each, each in text_columns) + 2 for each in rows[0]) - 2
    Console(
        file=page, width=max(COLUMNS, unfolded), color_system=None, force_jupyter=False, legacy_windows=False
    ).print(grid)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _least_width(rows: Sequence[Mapping[str, str]], heading: str, is_text: bool) -> int:
    return _NARROWEST_TEXT if is_text else max(map(len, [*heading.split("\n"), *(row[heading] for row in rows)]))


def _cell(text: str) -> Padding:
    """An indented cell stays indented where it is folded. As `Text`, a name is never read as markup."""
    words = text.lstrip(" ")
    return Padding(Text(printable(words)), (0, 0, 0, len(text) - len(words)))


def paragraph(text: str) -> str:
    """Paths stay in one piece, so that a terminal can link them."""
    wrapper = textwrap.TextWrapper(COLUMNS, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(text))


def count(value: int | None) -> str:
    return ABSENT if value is None else f"{value:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def scaled(value: float | None, units: Mapping[str, float]) -> str:
    """About three digits, in the largest unit that leaves one before the point."""
    if value is None:
        return ABSENT
    unit = max((name for name in units if units[name] <= value), key=units.__getitem__, default=next(iter(units)))
    amount = value / units[unit]
    is_exact = isinstance(value, int) and units[unit] == 1
    decimals = 0 if is_exact or amount >= 100 else 1 if amount >= 10 else 2
    return f"{amount:.{decimals}f} {unit}".rstrip()
