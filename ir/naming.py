"""Names for values that the source gave none, made from what they are: `cos_angle`, `weights_v`, `scores_masked`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .expr import Apply, Dot, Expr, Index, Ranked, Read, Reduce, Ref, Scan, TileEnd, is_one_of
from .ops import OPS
from .types import DType

_LONGEST = 24  # characters; a longer name leaves out its second operand
_SUFFIXES = re.compile(r"(_(\d+|tile|raw|unscaled|scaled|shifted|masked|carried|updated|(plus|minus|times|over)_.*))+$")
_WORDS = {  # between two operands, after the first of two, and after the only one that is no constant
    "add": ("plus", "sum", "shifted"),
    "sub": ("minus", "difference", "shifted"),
    "mul": ("times", "product", "scaled"),
    "div": ("over", "ratio", "scaled"),
    "where": ("or", "chosen", "masked"),
}
_REDUCTIONS = {"add": "sum", "mul": "product", "lambda": "merged"}


def described(value: Expr, names: Mapping[Expr, str] | None = None) -> str:
    """From its operation, and what its operands are about. Some of those may have `names`."""
    operands = value.args[1:] if _is_choice(value) else value.args
    subjects = [*filter(None, (_subject(each, names or {}) for each in operands))]
    first, second = (*subjects, "", "")[:2]
    match value:
        case Dot():
            return _joined(first, "", second, f"{first}_product")
        case Reduce() | Scan():
            word = _REDUCTIONS.get(value.combiner.name, value.combiner.name)
            return _words("running" * isinstance(value, Scan), word, first)
        case Ranked():
            return _words(first, "order")
        case Apply("mul", (left, right)) if left is right:
            return _words(first, "squared")
        case Apply("and" | "or" | "not") if value.dtype is DType.BOOL:
            return _words(first, "mask")
        case Apply(op) if op in _WORDS:
            between, of_two, of_one = _WORDS[op]
            return _joined(first, between, second, _words(first, of_two if second else of_one))
        case Apply(op) if OPS[op].symbol:
            return _joined(first, op, second, _words(first, op))
        case Apply(op):
            return _words(op, first)
        case _:
            return _words(_subject(value, {}) or "constant", "picked" * isinstance(value, Read))


def _subject(value: Expr, names: Mapping[Expr, str]) -> str:
    """The first thing with a name that goes into it, or nothing if it is a constant."""
    while value not in names and not isinstance(value, Read | Ref | Index | TileEnd):
        operands = (*value.args[1:], value.args[0]) if _is_choice(value) else value.args
        if not (varying := [each for each in operands if each.args or each.free or isinstance(each, Ref | TileEnd)]):
            return ""
        value = varying[0]
    match value:
        case _ if value in names:
            name = names[value]
        case Read():
            name = value.tensor.name
        case Ref():
            name = value.name
        case TileEnd(index) | (Index() as index):
            name = index.axis.name
    name = _SUFFIXES.sub("", name) or name
    first = re.match(r"(d_)?[^_]*", name)  # a cotangent's name says of what
    return name if len(name) <= _LONGEST * 2 // 3 else (first and first[0]) or name  # or names would only grow


def _is_choice(value: Expr) -> bool:
    return is_one_of(value, "where")


def _joined(first: str, word: str, second: str, otherwise: str) -> str:
    name = _words(first, word, second)
    return name if second and second != first and len(name) <= _LONGEST else otherwise


def _words(*words: str) -> str:
    return "_".join(filter(None, words))
