"""The gradients must be those of our own `grad`, and no tensor may be larger than the forward pass's largest."""

import math
from collections.abc import Iterator
from functools import partial
from random import Random

from headrace import Error
from headrace.lessons.bench import MACHINE, Bench, Check
from headrace.passes.grad import Differentiated, differentiate
from headrace.passes.stand_ins import users_gradient
from headrace.plugin import Options, Program

_HEAD = "axis r = 5, c = 7, d = 3, r2 = r\n"
_RULE = "the rule of each operation, and its sign"
_SHARES = "a tensor that is read twice gets the sum of both shares"
_SPREAD = "what was read at every position of an axis that it lacks gets the sum over that axis"
_WINNER = "only the elements that equal the maximum get a share, and they divide it"
_SMALL = {  # with the likeliest mistake
    "a chain of two patterns": (_RULE, "(x: f32[r]) -> f32[r]", "exp(x * 3)"),
    "several inputs": (_RULE, "(x: f32[r], y: f32[r], z: f32[r]) -> f32[r]", "x / exp(y) - z"),
    "a value with two readers": (_SHARES, "(x: f32[r]) -> f32[r]", "tanh(x) * x - x"),
    "the other operations": (_RULE, "(x: f32[r]) -> f32[r]", "where(x > 0, log(2 + x * x), -sqrt(1 + x * x))"),
    "a choice beside an infinite slope": (
        "a product with 0 is NaN beside an infinity, and a `where` is not",
        "(x: f32[r]) -> f32[r]", "sqrt(where(x > 0, x, 0))",
    ),
    "a sum": (_SPREAD, "(x: f32[r, c]) -> f32[r]", "sum(exp(x), over=c)"),
    "a broadcast": (_SPREAD, "(x: f32[r, c], b: f32[c]) -> f32[r, c]", "x * b"),
    "a read at another index": (
        "a share is wanted at the tensor's own indices, and not at those of the read",
        "(x: f32[r], y: f32[r, r2]) -> f32[r, r2]", "rename(x, r, r2) * y + x",
    ),
    "a matrix product": (_SPREAD, "(x: f32[r, d], y: f32[d, c]) -> f32[r, c]", "MM(x, y, over=d)"),
    "a maximum, with ties": (
        _WINNER, "(x: f32[r, c], b: f32[r]) -> f32[r]", "Reduce(max, where(x > 0, b + 9, x), over=c)",
    ),
    "an input that is not read": ("its gradient is 0", "(x: f32[r], y: f32[c]) -> (f32[r], f32[r])", "x * x, exp(x)"),
    "causal attention": (
        _SHARES, "(q: f32[r, d], k: f32[c, d], v: f32[c, d]) -> f32[r, d]",
        "MM(softmax(where(index(c) <= index(r), MM(q, k, over=d) / 2, -inf), over=c), v, over=c)",
    ),
}  # fmt: skip
_LAYERS = (
    "tanh({x} + b)", "{x} * {y}", "{x} - tanh({y})", "{x} / (2 + {y} * {y})", "softmax({x}, over=c) * 3",
    "{x} - sum({y}, over=r) / 4", "{x} - Reduce(max, {y}, over=c)", "MM(tanh(MM({x}, w, over=c)), w, over=d)",
    "where({y} > 0, {x}, b)", "log(1 + exp(tanh({x})))", "sqrt(1 + {x} * {x})",
)  # fmt: skip


def checks(random: Random) -> Iterator[Check]:
    for title, (advice, signature, formula) in _SMALL.items():
        yield title, partial(_check, f"{_HEAD}def f{signature}:\n    return {formula}", advice)
    for number in range(1, 10):
        lines = ["def f(x0: f32[r, c], b: f32[c], w: f32[c, d]) -> f32[r, c]:"]
        for place in range(count := random.randint(3, 6)):
            lines.append(
                f"x{place + 1} = " + random.choice(_LAYERS).format(x=f"x{place}", y=f"x{random.randint(0, place)}")
            )
        text = _HEAD + "\n    ".join([*lines, f"return x{count}"])
        yield f"generated program {number}", partial(_check, text, "each layer on its own")


def _check(text: str, advice: str, bench: Bench) -> None:
    forward = bench.graph(text)
    ours = differentiate(forward, forward.inputs)
    assert isinstance(ours, Differentiated)
    theirs = users_gradient(ours, MACHINE, Options(passes=bench.stand_ins("grad")))
    bench.require_meaning(theirs, ours, advice, [f"the gradient of '{each.name}'" for each in forward.inputs])
    if _largest(theirs) > _largest(forward):
        message = (
            f"it makes a tensor of {_largest(theirs)} elements, and the forward pass none over {_largest(forward)}"
        )
        raise Error(message, repair="sum a share in the formula that makes it")


def _largest(program: Program) -> int:
    tensors = (*program.inputs, *(each.tensor for nest in program.nests for each in nest.definitions))
    return max(math.prod(each.shape) for each in tensors)
