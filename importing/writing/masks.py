"""What can be told of a mask that is made of positions, by working some of it out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...ir.ops import OPS
from ..arrays.dims import Dim
from .terms import Term, operands_first

_MOST_ROWS = 2**22


def leaves_each_row_one(mask: Term, along: Dim, visible: bool) -> bool:
    """It tries the first position of each row, the last, and the diagonal. If those fail, the answer is no."""
    rows, terms = list(mask.axes - {along}), operands_first([mask])
    if math.prod(each.size for each in rows) > _MOST_ROWS or not all(
        each.op in (*OPS, "index", "cast") for each in terms
    ):
        return False
    if any(each.op == "cast" and each.dtype.is_narrow for each in terms):
        return False
    positions = dict(zip(rows, np.indices([each.size for each in rows], np.int32, sparse=True), strict=True))
    diagonals: Any = (positions[each] + shift for each in rows for shift in (0, along.size - each.size))
    is_seen: Any = False
    for tried in (0, along.size - 1, *diagonals):
        at = positions | {along: np.clip(tried, 0, along.size - 1).astype(np.int32)}
        values: dict[object, Any] = {}
        for term in terms:
            args = [values[each] if isinstance(each, Term) else each for each in term.args]
            with np.errstate(all="ignore"):
                value = (
                    at[term.over[0]]
                    if term.op == "index"
                    else args[0]
                    if term.op == "cast"
                    else OPS[term.op].meaning(*map(np.asarray, args))
                )
                values[term] = np.asarray(value).astype(term.dtype.computed.numpy)
        is_seen = is_seen | (values[mask] == visible)
    return bool(np.all(is_seen))
