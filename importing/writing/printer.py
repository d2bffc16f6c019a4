"""Writes terms as the lines of a function. A line holds the work of one line of the user's Python, under its name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ...ir.errors import Span
from ...ir.ops import COMPARISONS, LARGEST_FLOAT, OPS
from ...ir.types import DType, Names
from ..arrays.dims import Dim
from ..arrays.graph import Constant, Over
from ..places import assigned_name
from .terms import RESHAPES, Argument, Term, Value

_LONGEST_INLINED = 72  # characters
_BINDING = {"or": 2, "xor": 3, "and": 4, "shl": 5, "shr": 5, "add": 6, "sub": 6, "mul": 7, "div": 7, "floordiv": 7}
_BINDING |= {"mod": 7, "neg": 8, "not": 8, "pow": 9, **dict.fromkeys(COMPARISONS, 1)}
_TIGHTEST = 10
_VIEWS = (*RESHAPES, "index", "full", "stored_as", "stop_gradient")
_NOUNS = {"MM": "product", "sum": "total", "Gather": "picked", "Scatter": "updated", "Reduce": "reduced"}
_NOUNS |= {"softmax": "weights", "masked_softmax": "weights", "layernorm": "normed", "rmsnorm": "normed"}
_NOUNS |= {"cumsum": "running", "Scan": "running"}


@dataclass(frozen=True)
class Line:
    text: str
    span: Span | None = None

    def indented(self) -> Line:
        return Line(f"    {self.text}", self.span)


class Printer:
    def __init__(
        self, parameters: Mapping[Value, str], axes: Mapping[Dim, str], names: Names, library: Sequence[str]
    ) -> None:
        self._axes, self._names, self._library = axes, names, library
        self._texts: dict[Argument, tuple[str, int]] = {term: (name, _TIGHTEST) for term, name in parameters.items()}
        self._stems = dict(parameters)  # the names without their numbers, which views inherit
        self._results: dict[Term, list[str]] = {}  # the names of those of a loop, a branch or a `TopK`

    def body(self, terms: Sequence[Term], results: Sequence[Value], span: Span | None) -> list[Line]:
        """`terms` has operands first."""
        homes = _homes(terms)
        readers: dict[Argument, list[tuple[Span | None, Term | None]]] = defaultdict(list)
        for term in terms:
            for operand in term.operands:
                readers[operand].append((term.span, homes[term]))
        for result in results:
            readers[result].append((span, None))
        blocks: dict[Term | None, list[Line]] = defaultdict(list)
        for term in terms:
            if term.op == "arm" or (term.op == "variable" and (home := homes[term]) and home.op == "arm"):
                continue
            if term.op == "entered":
                self._texts[term] = self._text(term.args[0], _TIGHTEST), _TIGHTEST
            elif term.op == "variable":
                is_counter = homes[term] is not None and term not in _carried(homes[term])[0]
                self._texts[term] = self._texts.get(term) or (
                    self._names.fresh("i" if is_counter else "state"),
                    _TIGHTEST,
                )
            elif term.op == "final":
                self._texts[term] = self._results[term.operands[0]][cast(int, term.args[1])], _TIGHTEST
            elif term.op == "if":
                blocks[homes[term]] += self._branch(term, blocks)
            elif term.op == "TopK" or (term.op == "Scan" and not isinstance(term.args[2], Over)):
                blocks[homes[term]].append(self._pair(term))
            elif ranked := _ranking_read_by(term):
                self._texts[term] = self._results[ranked][0], _TIGHTEST
            elif term.op in ("for", "while"):
                blocks[homes[term]] += self._loop(term, blocks[term])
            else:
                blocks[homes[term]] += self._statement(term, homes[term], readers[term])
        return [*blocks[None], Line(f"return {self._listed(results)}", span)]

    def _statement(self, term: Term, home: Term | None, readers: list[tuple[Span | None, Term | None]]) -> list[Line]:
        """None, if its one reader can hold the term."""
        text, _ = self._texts[term] = self._expression(term)
        is_a_number, is_a_slice = not term.operands, term.op == "Gather" and len(term.operands) == 1
        is_view = term.op in _VIEWS or is_a_number or is_a_slice
        is_alone = len(readers) == 1 and (is_view or readers[0] == (term.span, home))
        if is_view and term.operands and term.operands[0] in self._stems:
            self._stems[term] = self._stems[term.operands[0]]
        is_short = all(each.op == "index" for each in term.operands) and len(term.operands) == (term.op != "index")
        if is_short or (is_alone and len(text) <= _LONGEST_INLINED):
            return []
        is_last = not is_view and any(place != term.span for place, _ in readers)
        wanted = self._stems[term] = (is_last and assigned_name(term.span)) or self._stems.get(term) or _noun(term)
        self._texts[term] = self._names.fresh(wanted), _TIGHTEST
        return [Line(f"{self._texts[term][0]} = {text}", term.span)]

    def _pair(self, term: Term) -> Line:
        """The term is the second of two results."""
        wanted = ("largest", "position") if term.op == "TopK" else ("so_far", _noun(term))
        names = self._results[term] = list(map(self._names.fresh, wanted))
        self._texts[term] = names[1], _TIGHTEST
        return Line(f"{', '.join(names)} = {self._call(term)}", term.span)

    def _branch(self, branch: Term, blocks: Mapping[Term | None, list[Line]]) -> list[Line]:
        arms, lines = branch.operands[-2:], []
        names = self._results[branch] = [self._names.fresh("chosen") for _ in arms[0].args[1:]]
        for head, arm in zip((f"if {self._text(branch.args[0])}:", "else:"), arms, strict=True):
            last = Line(f"{', '.join(names)} = {self._listed(arm.args[1:])}", branch.span)
            lines += [Line(head, branch.span), *(each.indented() for each in (*blocks[arm], last))]
        return lines

    def _loop(self, loop: Term, body: list[Line]) -> list[Line]:
        variables, initial, following = _carried(loop)
        self._results[loop] = list(map(self._text, variables))
        head = f"while {self._text(variables[-1])}:"
        if loop.op == "for":
            head = f"for {self._text(loop.args[1])} in {self._text(loop.args[0])}:"
        first = [f"{self._text(name)} = {self._text(value)}" for name, value in zip(variables, initial, strict=True)]
        last = Line(f"{self._listed(variables)} = {self._listed(following)}", loop.span)
        return [*(Line(each, loop.span) for each in (*first, head)), *(each.indented() for each in (*body, last))]

    def _expression(self, term: Term) -> tuple[str, int]:
        """The text, and how tightly it binds."""
        op, args = term.op, term.args
        if op not in _BINDING:
            return self._call(term), _TIGHTEST
        binding = _BINDING[op]
        if len(args) == 1:
            return ("-" if op == "neg" else "~") + self._text(args[0], binding + 1), binding
        left, right = args
        if op == "add" and isinstance(right, int | float) and right < 0:
            op, right = "sub", -right
        is_exact = op in COMPARISONS
        sides = (
            self._text(left, binding + (is_exact or op == "pow"), is_exact),
            self._text(right, binding + 1, is_exact),
        )
        return f" {OPS[op].symbol or '**'} ".join(sides), binding

    def _call(self, term: Term) -> str:
        op, texts = term.op, [self._text(each) for each in term.args]
        if op in self._library:
            op, texts = "Map" if len(texts) == 1 else "Zip", [op, *texts]
        elif op in ("Gather", "Scatter"):
            positions = slice(first := 1 + (op == "Scatter"), first + len(term.over))
            texts[positions] = [_tuple(texts[positions])]
        if op == "Scan":
            at = next(place for place, each in enumerate(term.args) if isinstance(each, Over))
            texts[1 : at + 1] = _tuple(texts[1:at]), f"over={texts[at]}"
        elif op == "TopK":
            texts[1:] = f"over={texts[1]}", f"into={texts[2]}"
        elif op in ("layernorm", "rmsnorm"):
            texts[-2:] = f"over={texts[-2]}", f"eps={texts[-1]}"
        elif op not in (*RESHAPES, "index", "unpack") and isinstance(term.args[-1], Over):
            texts[-1] = f"over={texts[-1]}"
        return f"{op}({', '.join(texts)})"

    def _listed(self, values: Sequence[Argument]) -> str:
        return ", ".join(map(self._text, values))

    def _text(self, argument: Argument, at_least: int = 0, is_exact: bool = False) -> str:
        """In brackets, unless it binds `at_least` so tightly."""
        match argument:
            case Term():
                text, binding = self._texts[argument]
            case Over():
                text, binding = _tuple([self._axes[each] for each in argument.dims]), _TIGHTEST
            case int() | float():
                text = number(argument, is_exact)
                binding = _BINDING["neg"] if text.startswith("-") else _TIGHTEST
            case _:
                text, binding = str(argument), _TIGHTEST
        return text if binding >= at_least else f"({text})"


def number(value: Constant, is_exact: bool = False) -> str:
    """A kernel holds a float as an f32, so the digits that give that are enough for all but a comparison."""
    if not isinstance(value, float) or is_exact or not abs(value) < LARGEST_FLOAT:
        return repr(value)
    return repr(float(str(np.float32(value))))


def _tuple(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"({', '.join(items)})"


def _noun(term: Term) -> str:
    return _NOUNS.get(term.op) or {DType.BOOL: "mask", DType.I32: "position"}.get(term.dtype, "value")


def _ranking_read_by(term: Term) -> Term | None:
    """The `TopK` whose values the term is, if there is one."""
    match term.op, term.args:
        case "Gather", (x, Term(op="TopK") as ranked, over) if ranked.args[:2] == (x, over):
            return ranked
    return None


def _carried(loop: Term | None) -> list[tuple[Argument, ...]]:
    """A loop's variables, their first values, and their next ones."""
    assert loop
    args = loop.args[2 * (loop.op == "for") :]
    count = len(args) // 3
    return [args[:count], args[count : 2 * count], args[2 * count :]]


def _homes(terms: Sequence[Term]) -> dict[Term, Term | None]:
    """The innermost loop or arm that each term depends on. An inner one ends first, so it comes first among `terms`."""
    loops = [each for each in terms if each.op in ("for", "while", "arm")]
    free: dict[Argument, set[Term]] = defaultdict(set)
    for loop in loops:
        own = loop.args[:1] if loop.op == "arm" else (*loop.args[1:2] * (loop.op == "for"), *_carried(loop)[0])
        for variable in own:
            free[variable].add(loop)
    for term in terms:
        free[term] = free[term].union(*(free[each] for each in term.operands)) - {term}
    return {term: min(free[term], key=loops.index, default=None) for term in terms}
