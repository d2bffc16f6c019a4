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
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines: list[Sequence[object]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(page, lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return page.getvalue()


def _flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    point = {f"point.{name}" if name in record else name: value for name, value in record.get("point", {}).items()}
    nested = ("point", "kernels", "collectives", "remarks", "energy_breakdown", "pareto_fronts")
    figures = {name: value for name, value in record.items() if name not in nested}
    figures |= {f"energy_joules.{cause}": each for cause, each in (record.get("energy_breakdown") or {}).items()}
    figures |= {"pareto_fronts": " ".join(record["pareto_fronts"])} if "pareto_fronts" in record else {}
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
