"""Recognises the prelude's functions in their parts, so that a text says `softmax`, and compiles as its twin does."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from ...ir.types import DType
from ..arrays.scalars import rounded
from .masks import leaves_each_row_one
from .terms import Argument, Term, Terms

_Found: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class _Idiom:
    """In both, a name of one letter stands for anything. The operands of `+` and `*` match in either order."""

    parts: str
    whole: str
    holds: Callable[[_Found], bool] = lambda found: True


def _is_narrowed_back(found: _Found) -> bool:
    return bool(found["x"].dtype is found["t"])


def _is_a_count(found: _Found) -> bool:
    return bool(found["n"] == math.prod(each.size for each in found["a"].dims))


def _has_a_constant(found: _Found) -> bool:
    return isinstance(found["e"], float)


def _hides_for_good(visible: bool, found: _Found) -> bool:
    """Under a softmax, so low a score weighs exactly nothing, unless its row has no other that is far above it."""
    is_low = isinstance(found["n"], float) and -math.inf < found["n"] <= _AS_GOOD_AS_MINUS_INFINITY
    scores, over = found["x"], found["a"].dims
    while scores.op in ("mul", "div", "cast", "tanh") and len(scores.operands) == 1:
        scores = scores.operands[0]
    is_unmasked = scores.op == "MM"  # anything else may hold another mask
    return is_low and is_unmasked and len(over) == 1 and leaves_each_row_one(found["c"], over[0], visible)


_AS_GOOD_AS_MINUS_INFINITY = -1e30
_PEAK = "Reduce(max, x, a)"
_CHOICES = {True: "where(c, {0}, {1})", False: "where(c, {1}, {0})"}  # by the mask's value where a score is visible
_FINITE_PEAK = f"stop_gradient(where(abs({_PEAK}) < inf, {_PEAK}, 0.0))"
_CUBIC = "0.7978845608028654 * (x + 0.044715 * x ** 3.0)"

# Operands are recognised before their readers, so an idiom may build on another.
_IDIOMS = (
    _Idiom("sum(x, a) / n", "mean(x, a)", _is_a_count),
    _Idiom("mean((x - mean(x, a)) * (x - mean(x, a)), a)", "variance(x, a)"),
    *(_Idiom(f"cast({f}(cast(x, f32), a), t)", f"{f}(x, a)", _is_narrowed_back) for f in ("sum", "mean", "variance")),
    *(
        _Idiom(parts, whole)
        for peak in (_PEAK, f"stop_gradient({_PEAK})")
        for parts, whole in (
            (f"exp(x - {peak}) / sum(exp(x - {peak}), a)", "softmax(x, a)"),
            (f"x - {peak} - log(sum(exp(x - {peak}), a))", "log_softmax(x, a)"),
        )
    ),
    _Idiom(f"log(abs(sum(exp(x - {_FINITE_PEAK}), a))) + {_FINITE_PEAK}", "logsumexp(x, a)"),
    *(
        _Idiom(parts.format(scaled), whole, _has_a_constant)
        for scaled in ("* rsqrt", "/ sqrt")
        for parts, whole in (
            ("(x - mean(x, a)) {}(variance(x, a) + e)", "layernorm(x, a, e)"),
            ("x {}(mean(x * x, a) + e)", "rmsnorm(x, a, e)"),
        )
    ),
    *(
        _Idiom(f"where(c, {e} / sum(where(c, {e}, 0.0), a), 0.0)", "masked_softmax(x, c, a)")
        for peak in ("Reduce(max, where(c, x, -inf), a)", "stop_gradient(Reduce(max, where(c, x, -inf), a))")
        for e in [f"exp(where(c, x, -inf) - {peak})"]
    ),
    _Idiom(
        "x + cast(where(c, p, q), t)", "x + where(c, p, q)", lambda found: {found["p"], found["q"]} == {0, -math.inf}
    ),
    # Only a mask that selects -inf lets tiles be skipped.
    *(_Idiom(f"x + {choice.format('0.0', '-inf')}", choice.format("x", "-inf")) for choice in _CHOICES.values()),
    *(
        _Idiom(f"softmax({typed.format(parts)}, a)", f"softmax({typed.format(choice.format('x', '-inf'))}, a)", holds)
        for visible, choice in _CHOICES.items()
        for holds in [functools.partial(_hides_for_good, visible)]
        for parts in (choice.format("x", "n"), f"x + {choice.format('0.0', 'n')}")
        for typed in ("{}", "cast({}, t)")
    ),
    _Idiom("x * sigmoid(x)", "silu(x)"),
    _Idiom("0.5 * x * erfc(-x * 0.7071067811865476)", "gelu(x)"),
    _Idiom(f"x * (0.5 * (1.0 + tanh({_CUBIC})))", "gelu_tanh(x)"),
    _Idiom(f"0.5 * x * (1.0 + tanh({_CUBIC}))", "gelu_tanh(x)"),
    _Idiom("where(i < 0, i + n, i)", "from_end(i, n)", lambda found: type(found["n"]) is int),
    _Idiom("where(c, x, x)", "x"),
    _Idiom("stop_gradient(stop_gradient(x))", "stop_gradient(x)"),
    _Idiom("where(c, True, False)", "c"),
)
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Lt: "lt",
}
_TENSORS = ("x", "i", "c")  # these match no number
_WORDS: dict[str, Argument] = {"max": "max", "f32": DType.F32, "inf": math.inf}


def recognised(term: Term, terms: Terms) -> Term:
    for parts, whole, holds in _by_operation().get(term.op, ()):
        if found := next(filter(holds, _matches(parts, term, term.dtype, {})), None):
            return cast(Term, _built(whole, found, term, terms))
    return term


def _built(pattern: Any, found: _Found, like: Term, terms: Terms) -> Argument:
    """A choice has the type of what it chooses, and all else that of the term which is replaced."""
    if not isinstance(pattern, tuple):
        return {**_WORDS, **found}.get(pattern, pattern)  # type: ignore[no-any-return]
    op, *args = pattern
    dtype = found["x"].dtype if op == "where" else like.dtype
    return recognised(terms.make(op, [_built(each, found, like, terms) for each in args], dtype, like.span), terms)


@functools.cache
def _by_operation() -> dict[str, list[tuple[Any, Any, Callable[[_Found], bool]]]]:
    idioms: dict[str, list[tuple[Any, Any, Callable[[_Found], bool]]]] = {}
    for idiom in _IDIOMS:
        parts, whole = (_tree(ast.parse(each, mode="eval").body) for each in (idiom.parts, idiom.whole))
        idioms.setdefault(parts[0], []).append((parts, whole, idiom.holds))
    return idioms


def _tree(node: ast.expr) -> Any:
    """A tuple of an operation and its arguments; or a name, or a number. The language's syntax is Python's."""
    match node:
        case ast.Call(ast.Name(name), args):
            return name, *map(_tree, args)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)], _tree(left), _tree(right)
        case ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return -math.inf
        case ast.UnaryOp(unary, operand):
            return _OPERATORS[type(unary)], _tree(operand)
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)


def _matches(pattern: Any, given: Argument, dtype: DType, found: _Found) -> Iterator[_Found]:
    """Each way in which `given` fits. Two floats fit if they are one number in the type of their operation."""
    if isinstance(pattern, tuple):
        if isinstance(given, Term) and given.op == "stored_as":  # it only gives numbers a type
            given = given.args[0]
        if isinstance(given, Term) and given.op == pattern[0] and len(given.args) == len(pattern) - 1:
            for args in (given.args, given.args[::-1])[: 2 if given.op in ("add", "mul") else 1]:
                ways = [found]
                for part, arg in zip(pattern[1:], args, strict=True):
                    ways = [way for each in ways for way in _matches(part, arg, given.dtype, each)]
                yield from ways
    elif isinstance(pattern, str) and pattern not in _WORDS:
        if (isinstance(given, Term) or pattern not in _TENSORS) and found.get(pattern, given) == given:
            yield {**found, pattern: given}
    elif type(wanted := _WORDS.get(pattern, pattern)) is type(given):
        if isinstance(wanted, float) and isinstance(given, float):
            wanted, given = rounded(wanted, dtype), rounded(given, dtype)
        if wanted == given:
            yield found
