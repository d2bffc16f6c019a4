"""The records of a comparison as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from .terminal import printable

_FORMULA_SIGNS = ("=", "+", "-", "@")


def format_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """A line for each record: its point, its figures and its remarks. What does not apply is an empty cell."""
    rows = [_flattened(record) for record in records]
    page = io.StringIO()
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    csv.writer(page, lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return page.getvalue()


def _flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    point = {f"point.{name}" if name in record else name: value for name, value in record.get("point", {}).items()}
    figures = {
        name: value for name, value in record.items() if name not in ("point", "kernels", "collectives", "remarks")
    }
    if "collectives" in record:
        figures["link_bytes"] = sum(each["link_bytes"] * (each["calls"] or 0) for each in record["collectives"])
    return point | figures | {"remarks": " | ".join(record["remarks"])}


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.

    Where the custom is to split lines at semicolons, what follows one of those starts a cell too.
    """
    if not isinstance(value, str):
        return value
    parts = printable(value).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(_FORMULA_SIGNS) + part for part in parts)
