"""How much a program may ask of the front end. Passing a limit is a located error, not a hang."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.errors import Error, Span

MAX_SOURCE_BYTES = 2**20
MAX_FILES = 100
MAX_NESTING = 100
MAX_PATTERNS = 100_000
MAX_CALLS = 100_000
MAX_CONSTANT_BITS = 64
MAX_AXES = 32  # of one tensor: NumPy stops at 64, and tiling may double the count

# Few calls of a long function that only folds constants would pass the two counts above and still run for hours.
MAX_STEPS = 2_000_000

_USE_A_LOOP = "every call is inlined; repeat work with a 'for' loop instead"


@dataclass
class Budget:
    """What one elaboration has used so far."""

    patterns: int = 0
    calls: int = 0
    steps: int = 0

    def count_pattern(self, span: Span) -> None:
        self.patterns += 1
        if self.patterns > MAX_PATTERNS:
            raise Error(f"the program has over {MAX_PATTERNS:,} patterns after inlining", span, _USE_A_LOOP)

    def count_call(self, span: Span) -> None:
        self.calls += 1
        if self.calls > MAX_CALLS:
            raise too_many_calls(span)

    def count_steps(self, steps: int, span: Span) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise Error(f"the program is too large: inlining it takes over {MAX_STEPS:,} steps", span, _USE_A_LOOP)


def too_many_calls(span: Span) -> Error:
    return Error(f"the program has over {MAX_CALLS:,} calls after inlining", span, _USE_A_LOOP)


def too_deep(what: str, span: Span) -> Error:
    return Error(f"nesting over {MAX_NESTING} levels of {what}", span, "write it in several flatter steps")


def too_deep_in_itself(function: str, span: Span) -> Error:
    message = f"'{function}' calls itself over {MAX_NESTING} levels deep, and recursion cannot be inlined"
    return Error(message, span, "repeat work with 'for' or 'while'")


def too_many_bits(span: Span) -> Error:
    return Error(f"this integer constant needs more than {MAX_CONSTANT_BITS} bits", span, "write a float, such as 1e30")


def check_rank(count: int, span: Span) -> None:
    if count > MAX_AXES:
        raise Error(f"a tensor has at most {MAX_AXES} axes, and this one would have {count}", span)
