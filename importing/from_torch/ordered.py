"""Rules for the operators that scan or sort."""

from __future__ import annotations

import functools
from typing import Any

from ...ir.types import DType
from ..arrays.graph import Array, constant
from ..arrays.ordered import cumulative, picked, ranking, running_extreme
from .rules import RULES, Wanted, rule

_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "logcumsumexp": "logaddexp"}


def _cumulative(op: str, wanted: Wanted, x: Array, dim: int, *, dtype: Any = None) -> Array:
    return cumulative(op, wanted.typed(x), dim % x.rank) if x.rank else x


def _running_extreme(op: str, wanted: Wanted, x: Array, dim: int) -> list[Array]:
    return running_extreme(op, x, dim % x.rank) if x.rank else [x, constant(0, DType.I32)]


RULES |= {name: functools.partial(_cumulative, op) for name, op in _CUMULATIVE.items()}
RULES |= {f"cum{op}": functools.partial(_running_extreme, op) for op in ("max", "min")}


@rule("topk")
def _top_k(wanted: Wanted, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    if not x.rank:
        return [x, constant(0, DType.I32)]
    positions = ranking(x, dim % x.rank, k, largest)
    return [picked(x, dim % x.rank, positions), positions]


@rule("sort")
def _sort(wanted: Wanted, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None) -> list[Array]:
    return _top_k(wanted, x, x.shape[dim] if x.rank else 1, dim, descending)
