"""Keeps the identity away from a user's combiner.

before:  reduce chan(n, mean, squares over j)
after:   reduce chan(n, mean, squares, 1 over j)      where a side whose last part is 0 is passed over, and not merged

Padding, an empty part and the start of a sweep all stand for no element at all. A function need not cope with that:
the merge of two means divides by their count.
"""

from __future__ import annotations

from .expr import BUILTIN_COMBINERS, Apply, Combiner, Const, Expr, Reduce, Scan, apply, side
from .types import DType

_EMPTY, _FULL = Const(0), Const(1)


def guarded(reduction: Reduce) -> Reduce:
    """The same reduction, with one more part that tells whether a tuple holds any element."""
    wider = _with_flag(reduction.combiner)
    return Reduce(wider, reduction.over, (*reduction.args, _FULL), reduction.part) if wider else reduction


def guarded_scan(scan: Scan) -> Scan:
    """Likewise. In a graph a scan stays bare, since it has neither padding nor a start there."""
    wider = _with_flag(scan.combiner)
    return Scan(wider, (*scan.elements, _FULL, scan.along), scan.part, scan.is_backward) if wider else scan


def _with_flag(combiner: Combiner) -> Combiner | None:
    if combiner.is_predefined or _is_plain(combiner) or _is_guarded(combiner):
        return None
    count = len(combiner.identity)
    merged = (_unless_empty(combiner, part, value, flag=count) for part, value in enumerate(combiner.merged))
    holds_any = apply("or", side(0, count, DType.I32), side(1, count, DType.I32))
    return Combiner(combiner.name, (*combiner.identity, _EMPTY), (*merged, holds_any))


def _unless_empty(combiner: Combiner, part: int, merged: Expr, flag: int) -> Expr:
    left, right = (side(which, part, combiner.identity[part].dtype) for which in (0, 1))
    left_is_empty, right_is_empty = (apply("eq", side(which, flag, DType.I32), _EMPTY) for which in (0, 1))
    return apply("where", left_is_empty, right, apply("where", right_is_empty, left, merged))


def _is_plain(combiner: Combiner) -> bool:
    """Whether it merges each part by one built-in operation, which takes an identity like any other value."""
    plain = (*BUILTIN_COMBINERS, "and", "or", "xor")
    return all(combiner.operation(part) in plain for part in range(len(combiner.merged)))


def _is_guarded(combiner: Combiner) -> bool:
    match combiner.merged[0]:
        case Apply("where", (_, _, Apply("where", (_, _, inner)))) as first:
            return first is _unless_empty(combiner, 0, inner, flag=len(combiner.identity) - 1)
    return False
