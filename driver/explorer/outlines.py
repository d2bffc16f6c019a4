"""Links the texts that are indented as the schedule is: the emulator's mapping, and a GPU's plan."""

from __future__ import annotations

import re
from collections import defaultdict

from .ir_text import IrText
from .listings import Item, Row, indent_of, rows_of

_NAME_ENDS = re.compile(r":| \* | in | is | falls | goes |$")


def outline_rows(text: str, schedule: IrText) -> list[Row]:
    """A row that names nothing goes with the row that it is indented under."""
    openings = _openings(schedule)
    rows, kernel = rows_of(text), ""
    around: list[Row] = []
    for row in (each for each in rows if each.text):
        while around and indent_of(around[-1].text) >= indent_of(row.text):
            around.pop()
        words = row.text.lstrip(" ")
        # A name may hold any of the separators, so each is tried as its end.
        heads = [words[: end.start()] for end in _NAME_ENDS.finditer(words)]
        key = next((key for head in heads for key in ((kernel, head), ("", head)) if key in openings), None)
        if key:
            row.item = Item(list(openings[key]))
            word, _, name = key[1].partition(" ")
            kernel = name if word in ("kernel", "nest") and not key[0] else kernel
        elif around and around[-1].item:
            row.item = around[-1].item
        around.append(row)
    return rows


def _openings(schedule: IrText) -> dict[tuple[str, str], list[Item]]:
    """The parts that a row is about, by its kernel and its first words."""
    openings: defaultdict[tuple[str, str], list[Item]] = defaultdict(list)
    for part in schedule.parts:
        own, anywhere = [], []
        if part.kind in ("kernel", "spatial_kernel"):
            anywhere += [f"kernel {part.name}", f"nest {part.name}"]
        if part.kind == "controller":
            own += [f"{word} {', '.join(part.tensors)}".strip() for word in ("parallel", "sequential", "metapipe")]
        if part.stage and part.is_value:
            own += [f"{engine}{part.stage}" for engine in ("", "copy ", "matrix ", "vector ", "link ")]
        if part.kind in ("buffer", "store"):
            own += [f"fills {part.name}", f"shared {part.name}"]
        if part.kind == "store":
            anywhere += [f"resident {part.name}"]
        for key in (*((part.kernel, each) for each in own), *(("", each) for each in anywhere)):
            openings[key].append(part)
    return openings
