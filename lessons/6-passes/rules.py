"""A pass must keep the meaning of other programs too, among them some that its rules nearly match."""

from collections.abc import Iterator
from random import Random

_NEAR_MISSES = (
    "sqrt(abs(a) * abs(b))", "sqrt(a * a)", "sqrt(a * a + b * b)", "sqrt(a * a * abs(b))",
    "sqrt(abs(a)) * sqrt(abs(b))", "sqrt(exp(a) * exp(b))", "sqrt((a * b) * (a * b))", "sqrt(a / 2 * (a / 8))",
    "exp(a) * exp(b)", "exp(a) + exp(b)", "exp(a) / exp(b)", "exp(a) * b", "exp(a) * tanh(b)", "exp(a * b) * exp(-a)",
    "a / 3", "3 / max(b, 1)", "a / max(b, 1)", "a / -4 - b", "-(-a) - (-b)", "abs(a) * abs(a) - abs(-b)", "abs(a * b)",
)  # fmt: skip


def programs(random: Random) -> Iterator[str]:
    for formula in (*_NEAR_MISSES, *(_formula(random, 3) for _ in range(20))):
        yield f"axis n = 64\ndef f(x: f32[n], y: f32[n]) -> f32[n]:\n    return Zip(lambda a, b: {formula}, x, y)\n"


def _formula(random: Random, depth: int) -> str:
    if depth == 0:
        return random.choice("ab")
    x, y = _formula(random, depth - 1), _formula(random, random.randrange(depth))
    forms = (
        f"({x} + {y})", f"({x} - {y})", f"({x} * {y})", f"({x} / {random.randint(2, 9)})", f"({x} / max({y}, 1))",
        f"(-{x})", f"abs({x})", f"sqrt(abs({x}) * abs({y}))", f"sqrt({x} * {x})", f"(exp(tanh({x})) * exp(-abs({y})))",
    )  # fmt: skip
    return random.choice(forms)
