"""What `x[...]` was meant to do. The language has no subscripts, and each use of them has a repair of its own."""

from __future__ import annotations

import re

from ..advice import NO_NEW_AXIS, RECIPES

_ASSIGNMENT = re.compile(r"\s*([-+*/]?)=(?!=)")
_SLICE = (
    "declare an axis as long as the slice, such as 'axis part = 3', and write Gather(x, start + index(part), over=axis)"
)


def repair_for_subscript(rest: str) -> str:
    """`rest` is a line from the opening bracket on."""
    inside, after = _split_at_closing_bracket(rest)
    parts = [part.strip() for part in inside.split(",")]
    picks = [part for part in parts if not re.fullmatch(r":|\.\.\.|None|(\w+\.)?newaxis", part)]
    is_mask = re.search(r"[<>~]|[=!]=|mask", inside)
    if assignment := _ASSIGNMENT.match(after):
        return "a value never changes, so " + _for_assignment(assignment[1], picks, bool(is_mask))
    if not picks:
        return NO_NEW_AXIS
    if is_mask:
        return "shapes are fixed, so keep every element, and write where(mask, x, 0)"
    if "::-1" in picks:
        return str(RECIPES["flip"])
    if any(":" in pick for pick in picks):
        return _SLICE
    if from_end := re.fullmatch(r"-\s*(\w+)", picks[0]):
        return f"write Gather(x, size(axis) - {from_end[1]}, over=axis), since a negative position reads 0"
    if len(picks) > 1:
        return "write Gather(x, (i, j), over=(rows, cols))"
    return "write Gather(x, i, over=axis), or unpack a tuple with a, b = pair"


def _for_assignment(operator: str, picks: list[str], is_mask: bool) -> str:
    if is_mask or any(":" in pick for pick in picks):
        value = f"x {operator} value" if operator else "value"
        return f"write x = where(mask, {value}, x)" + ("" if is_mask else ", with a mask such as index(axis) < 3")
    if not picks:
        return "assign to the name itself"
    op = {"": "replace", "+": "add", "-": "add", "*": "mul", "/": "mul"}[operator]
    updates = {"-": "-updates", "/": "1 / updates"}.get(operator, "updates")
    position, over = ("(i, j)", "(rows, cols)") if len(picks) > 1 else ("i", "axis")
    return f"write x = Scatter({op}, x, {position}, {updates}, over={over})"


def _split_at_closing_bracket(rest: str) -> tuple[str, str]:
    depth = 0
    for position, char in enumerate(rest):
        depth += (char == "[") - (char == "]")
        if depth == 0:
            return rest[1:position], rest[position + 1 :]
    return rest[1:], ""
