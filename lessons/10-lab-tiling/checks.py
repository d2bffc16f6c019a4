"""A kernel must fit in 16 KiB, give the values, and cost not much more than that of our own `tile`."""

import math
from collections.abc import Iterator
from functools import partial
from random import Random

from headrace import Error
from headrace.ir.analysis.capacity import require_fit
from headrace.lessons.bench import MACHINE, Bench, Check, prime
from headrace.passes.tile import tile
from headrace.plugin import Kernel, Options, Program, Range, Read, Stage, Store

_START_BYTES = 256
_HOPELESS = 5  # a kernel that is so many times over its budget would take too long to run
_HEAD = "axis r = 131, c = 173, d = 97, long = 5003, few = 7\n"
_CROSSED = "def f(x: f32[r, c]) -> f32[r, c]:\n    return x - sum(x, over=r) * Reduce(min, x, over=c)"
_SMALL = {  # with the budget, as a multiple of our cost. We fold some sweeps into one, which is a later lab.
    "an elementwise formula": (1.5, "def f(x: f32[long], y: f32[long]) -> f32[long]:\n    return exp(x) * y"),
    "operands with other axes": (1.5, "def f(x: f32[c, r], b: f32[c]) -> f32[r, c]:\n    return x + b"),
    "a sum along a long axis": (1.5, "def f(x: f32[few, long]) -> f32[few]:\n    return sum(x * x, over=long)"),
    "a maximum of negative numbers": (
        1.5, "def f(x: f32[few, long]) -> f32[few]:\n    return Reduce(max, -1 - abs(x), over=long)",
    ),
    "a matrix product": (2, "def f(x: f32[r, d], y: f32[d, c]) -> f32[r, c]:\n    return MM(x, y, over=d)"),
    "a product of a computed operand": (
        2, "def f(x: bf16[r, d], y: bf16[d, c]) -> bf16[r, c]:\n    return MM(tanh(x), y, over=d)",
    ),
    "softmax, each sweep once": (3, "def f(x: f32[few, long]) -> f32[few, long]:\n    return softmax(x, over=long)"),
}  # fmt: skip


def checks(random: Random) -> Iterator[Check]:
    for title, (budget, text) in _SMALL.items():
        yield title, partial(_check, _HEAD + text, budget)
    yield (
        "the user's tiles, and a sweep in a loop over its own axis",
        partial(_given, _HEAD + _CROSSED, {"r": 30, "c": 20}),
    )
    for number in range(1, 9):
        yield f"generated program {number}", partial(_check, *_generated(random))


def _tiled(program: Program, given: dict[str, int], bench: Bench) -> Program:
    tiled = bench.run("tile", program, tile=given)
    if tiled.nests:
        raise Error("the pass returned None for this nest", repair="return a kernel for it")
    for kernel in tiled.kernels:
        require_fit(kernel, MACHINE)
    return tiled


def _ranges(tiled: Program) -> list[Range]:
    return [each for kernel in tiled.kernels for loop in kernel.controllers for each in loop.ranges]


def _given(text: str, given: dict[str, int], bench: Bench) -> None:
    program = bench.nest(text)
    tiled = _tiled(program, given, bench)
    if (chosen := {each.index.axis.name: each.tile for each in _ranges(tiled)}) != given:
        raise Error(f"options.tile asks for {given}, and the loops have {chosen}")
    bench.require_meaning(tiled, program, "a sweep with a new index must use that one in its operands too")


def _check(text: str, multiple: float, bench: Bench) -> None:
    program = bench.nest(text)
    tiled = _tiled(program, {}, bench)
    cost = sum(map(_cost, tiled.kernels))
    budget = int(multiple * sum(map(_cost, tile(program, MACHINE, Options()).kernels)))
    if cost <= _HOPELESS * budget:
        advice = (
            "a state starts as the reduction's identity, and each trip merges its tile into it by the same operation"
        )
        bench.require_meaning(tiled, program, advice)
    if cost > budget:
        loops = ", ".join(f"{each.index} by {each.tile}" for each in _ranges(tiled))
        repair = (
            "check that the tiles are as large as fit (a tile need not divide its axis), that nothing is loaded twice, "
            "and that nothing is loaded in a loop that it does not vary with"
        )
        raise Error(f"with the loops {loops}, it costs {cost:,} bytes, and the budget is {budget:,}", repair=repair)


def _cost(kernel: Kernel) -> int:
    total = 0
    for stage, loops in kernel.walk():
        tiles = {each.index: each.extent for loop in loops for each in loop.ranges}
        for each in stage.statements if isinstance(stage, Stage) else ():
            if isinstance(each, Store) or isinstance(each.value, Read):
                elements = math.prod(tiles.get(index, index.axis.size) for index in each.value.free)
                total += math.prod(loop.trips for loop in loops) * (4 * elements + _START_BYTES)
    return total


def _generated(random: Random) -> tuple[str, float]:
    term = random.choice(["tanh(x) * b", "x * x - b", "where(index(c) % 3 == 0, x, b)", "abs(x - b)"])
    op = random.choice(["add", "max", "min"])
    result, formula, multiple = random.choice(
        [
            ("f32[c, r]", term, 2),
            ("f32[r]", f"Reduce({op}, {term}, over=c)", 2),
            ("f32[c]", f"Reduce({op}, {term}, over=r)", 2),
            ("f32", f"Reduce({op}, {term}, over=(r, c))", 2),
            ("f32[r, d]", f"MM({term}, w, over=c) / 9", 3),
            ("f32[r, c]", f"x - Reduce({op}, {term}, over=r)", 3),
            ("f32[r]", f"Reduce({op}, MM(x, w, over=c), over=d)", 3),
        ]
    )
    head = f"axis r = {prime(random, 70, 200)}, c = {prime(random, 70, 200)}, d = {prime(random, 40, 100)}\n"
    return head + f"def f(x: f32[r, c], b: f32[c], w: f32[c, d]) -> {result}:\n    return {formula}", multiple
