"""Narrows each equation of a stage's code down to the lines of the stage that it can have come from.

The code says only which stage an equation is of. But a back end makes an `exp` only for an `exp`, and data flows
between equations as it does between their lines. So the rare operations are matched, and the rest lie between them.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .ir_text import Part
from .listings import Item

# The IR's spelling of each primitive. A back end adds common ones of its own, for addresses and guards.
_RARE = {each: each for each in ("exp", "log", "log1p", "expm1", "tanh", "erf", "sqrt", "rsqrt", "sin", "cos", "pow")}
_RARE |= {"exp2": "exp", "le": "<=", "lt": "<", "ge": ">=", "gt": ">", "dot_general": "dot"}
_RARE |= {"reduce_sum": "reduce add", "reduce_max": "reduce max", "reduce_min": "reduce min", "cumsum": "scan add"}
_COMMON = {"add": ["+"], "sub": ["-"], "mul": ["*", "/"], "div": ["/"], "_where": ["where"], "select_n": ["where"]}
_COMMON |= {each: [each, "finite"] for each in ("max", "min")}


@dataclass(frozen=True)
class Equation:
    results: list[str]
    primitive: str
    operands: list[str]
    item: Item = field(default_factory=Item)

    @staticmethod
    def of(text: str) -> Equation:
        """From `c:f32[8] = max[parameters] a 0.0:f32[]`. Any other form has nothing to go by."""
        if not (found := re.match(r"([^=]*) = (?:jit\[ ?name=)?(\w+)(.*)", text)):
            return Equation([], "", [])
        operands = re.sub(r"[^\s\[\]]+:\w+\[\]", "", found[3]).rpartition("]")[2]
        return Equation(re.findall(r"(\w+):", found[1]), found[2], operands.split())


def attribute(equations: Sequence[Equation], parts: Sequence[Part]) -> None:
    """Sets of `parts` are integers here, with a bit for each."""
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for place, part in enumerate(parts):
        for operation in part.operations:
            holders[operation].append(place)
    candidates = [(1 << len(parts)) - 1] * len(equations)
    for operation in set(_RARE.values()):
        found = [place for place, each in enumerate(equations) if _RARE.get(each.primitive) == operation]
        # Each `let` is computed in the order of the text, and so is each statement, but the two kinds are interleaved.
        is_in_order = len({parts[each].kind == "let" for each in holders[operation]}) == 1
        if len(found) == len(holders[operation]):
            for place, holder in zip(found, holders[operation], strict=True):
                candidates[place] = 1 << holder if is_in_order else _set_of(holders[operation])
    follow = _follower(equations, parts, candidates)
    follow()
    for place, equation in enumerate(equations):
        alike = _set_of([each for operation in _COMMON.get(equation.primitive, ()) for each in holders[operation]])
        candidates[place] = candidates[place] & alike or candidates[place]
    follow()
    for equation, chosen in zip(equations, candidates, strict=True):
        equation.item.comes_from_one_of([parts[place] for place in _members(chosen)])


def _follower(equations: Sequence[Equation], parts: Sequence[Part], candidates: list[int]) -> Callable[[], None]:
    """What narrows the `candidates`, so that no equation's line comes before that of its operand."""
    places = {part: place for place, part in enumerate(parts)}
    upstream = [1 << place for place in places.values()]
    downstream = list(upstream)
    uses = [(places[each], place) for part, place in places.items() for each in part.operands if each.kind == "let"]
    for operand, reader in uses:
        upstream[reader] |= upstream[operand]
    for operand, reader in reversed(uses):
        downstream[operand] |= downstream[reader]
    makers = {name: place for place, each in enumerate(equations) for name in each.results}
    flows = [(makers[name], place) for place, each in enumerate(equations) for name in each.operands if name in makers]

    @functools.cache
    def reach(chosen: int, is_downstream: bool) -> int:
        closure = downstream if is_downstream else upstream
        return functools.reduce(operator.or_, (closure[place] for place in _members(chosen)))

    def follow() -> None:
        for maker, reader in flows:
            candidates[reader] = candidates[reader] & reach(candidates[maker], True) or candidates[reader]
        for maker, reader in reversed(flows):
            candidates[maker] = candidates[maker] & reach(candidates[reader], False) or candidates[maker]

    return follow


def _set_of(places: Sequence[int]) -> int:
    return sum(1 << place for place in set(places))


def _members(chosen: int) -> list[int]:
    return [place for place in range(chosen.bit_length()) if chosen >> place & 1]
