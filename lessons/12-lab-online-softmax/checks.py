"""What the rule holds for must take one sweep. What it does not hold for may be left, but must not go wrong."""

import re
from collections.abc import Iterator
from functools import partial
from random import Random

from headrace import Error
from headrace.ir.analysis.capacity import require_fit
from headrace.lessons.bench import MACHINE, Bench, Check, prime
from headrace.passes.tile import tile
from headrace.plugin import Kernel, Options, Program, Stage

_REPAIR = "when the peak moves, each sum so far must be scaled by exp(old - new) before this tile's terms are added"
_MASKED = "while all so far is masked, the peak is -inf, and -inf - -inf is NaN"
_LEGAL = "the rule holds only for a sum of exp(x - peak) times factors that do not depend on the peak"
_START = "the peak starts at -inf, or it is not the peak of scores that are all negative"
_SCORES = "MM(q, k, over=d) / 3"
_MIXED = "MM(softmax(s, over=c), v, over=c)"
_NEAR_MISSES = (
    "sum((s - peak) * (s - peak), over=c)",
    "sum(exp(2 * (s - peak)), over=c)",
    "sum(exp(s - peak) * (s - peak), over=c)",
    "sum(exp(s - peak) + 1, over=c)",
    "sum(exp(s - peak) * exp(s - peak), over=c)",
    "sum(exp(s * peak - peak), over=c)",
    "Reduce(min, exp(s - peak), over=c)",
    "MM(exp(s - peak) / (2 + abs(x)), v, over=c)",
)


def _program(scores: str, result: str, rows: int = 19, columns: int = 75) -> str:
    axes = "r, d" if "MM" in result else "r"
    peak = "    peak = Reduce(max, s, over=c)\n" * ("peak" in result)
    return f"""axis r = {rows}, c = {columns}, d = 8
def f(x: f32[r, c], q: f32[r, d], k: f32[c, d], v: f32[c, d]) -> f32[{axes}]:
    s = {scores}
{peak}    return {result}"""


def checks(random: Random) -> Iterator[Check]:
    total, window = "sum(exp(s - peak), over=c)", "where(index(c) > index(r) + 40, {}, -inf)"
    two = f"sum(exp(s - peak) * x, over=c) / {total}"
    small = {
        "a sum of exponentials": (_program("x * 3", total), _REPAIR),
        "a result that uses the peak": (_program("x * 200", f"log({total}) + peak"), _REPAIR),
        "scores far below 0": (_program("x - 200", f"log({total}) + peak"), _START),
        "two sums share the sweep": (_program("x * 3", two), _REPAIR),
        "the first tiles are masked": (_program(window.format("x"), total), _MASKED),
        "more rows than fit": (_program("x * 3", total, rows=301), _REPAIR),
        "attention divides late": (_program(_SCORES, _MIXED), _REPAIR),
        "and so with the weights second": (_program(_SCORES, "MM(v, softmax(s, over=c), over=c)"), _REPAIR),
        "masked attention": (_program(window.format(_SCORES), _MIXED), _MASKED),
    }
    for title, (text, advice) in small.items():
        yield title, partial(_check, text, advice, "c")
    yield "sums that it does not hold for", partial(_near_misses, small["a sum of exponentials"][0])
    for number in range(1, 8):
        scores = random.choice([_SCORES, f"{_SCORES} + x", f"9 * tanh({_SCORES})", f"x * {random.randint(2, 50)}"])
        masks = "{}", "where(index(c) <= index(r), {}, -inf)", "where(index(c) >= 2 * index(r), {}, -inf)"
        result = random.choice([_MIXED, _MIXED, two, f"peak + log({total})"])
        text = _program(random.choice(masks).format(scores), result, prime(random, 10, 30), prime(random, 60, 150))
        swept = random.choice(["kv", "key", "col", "time", "j"])
        advice = f"{_REPAIR}; and {_MASKED}"
        yield f"generated program {number}", partial(_check, re.sub(r"\bc\b", swept, text), advice, swept)


def _near_misses(legal: str, bench: Bench) -> None:
    """Leaving them all earns nothing, unless a legal one is taken."""
    for result in _NEAR_MISSES:
        _tiled(_program("x", result), _LEGAL, "c", bench)
    _check(legal, _REPAIR, "c", bench)


def _check(text: str, advice: str, swept: str, bench: Bench) -> None:
    tiled = _tiled(text, advice, swept, bench)
    if tiled.nests:
        raise Error("the pass returned None for this nest, though the rule holds", repair="return a kernel for it")
    ranges = [each for kernel in tiled.kernels for loop in kernel.controllers for each in loop.ranges]
    if (tiles := [each.tile for each in ranges if each.index.axis.name == swept]) != [16]:
        message = f"there must be one loop over '{swept}', by the 16 that options.tile asks for, and there are {tiles}"
        raise Error(message, repair="the peak and all the sums that need it are states of one loop")
    for kernel in tiled.kernels:
        _require_private_states(kernel)


def _require_private_states(kernel: Kernel) -> None:
    """As the emulator does, where the stages of a loop are at different trips."""
    for stage, state in (each for loop in kernel.controllers for each in loop.foreign_reads):
        reader = f"the stage '{stage.name}'" if isinstance(stage, Stage) else "an inner loop"
        message = f"{reader} reads the state '{state.name}', which another stage updates"
        raise Error(message, repair="read the buffers that `advance` returns")


def _tiled(text: str, advice: str, swept: str, bench: Bench) -> Program:
    program = bench.nest(text)
    tiled = bench.run("tile", program, tile={swept: 16})
    for kernel in tiled.kernels:
        require_fit(kernel, MACHINE)
    if tiled.kernels:
        bench.require_meaning(tile(tiled, MACHINE, Options()), program, advice)
    return tiled
