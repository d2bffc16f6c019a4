"""What the rule holds for must take one sweep. What it does not hold for may be left, but must not go wrong."""

from collections.abc import Iterator
from functools import partial
from random import Random

from headrace import Error
from headrace.ir.analysis.capacity import require_fit
from headrace.lessons.bench import MACHINE, Bench, Check, prime
from headrace.passes.tile import tile
from headrace.plugin import Options, Program

_REPAIR = "when the peak moves, each sum so far must be scaled by exp(old - new) before this tile's terms are added"
_MASKED = "while all so far is masked, the peak is -inf, and -inf - -inf is NaN"
_LEGAL = "the rule holds only for a sum of exp(x - peak) times factors that do not depend on the peak"
_SCORES = "MM(q, k, over=d) / 3"
_MIXED = "MM(softmax(s, over=c), v, over=c)"
_NEAR_MISSES = (
    "sum((s - peak) * (s - peak), over=c)",
    "sum(exp(2 * (s - peak)), over=c)",
    "sum(exp(s - peak) * (s - peak), over=c)",
    "sum(exp(s - peak) + 1, over=c)",
    "sum(exp(s - peak) * exp(s - peak), over=c)",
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
    yield "a sum of exponentials", partial(_check, _program("x * 3", total), _REPAIR, ())
    yield "a result that uses the peak", partial(_check, _program("x * 200", f"log({total}) + peak"), _REPAIR, ())
    two = f"sum(exp(s - peak) * x, over=c) / {total}"
    yield "two sums share the sweep", partial(_check, _program("x * 3", two), _REPAIR, ())
    yield "the first tiles are masked", partial(_check, _program(window.format("x"), total), _MASKED, ())
    yield "sums that it does not hold for", partial(_check, _program("x", total), _REPAIR, _NEAR_MISSES)
    yield "attention divides late", partial(_check, _program(_SCORES, _MIXED), _REPAIR, ())
    yield "masked attention", partial(_check, _program(window.format(_SCORES), _MIXED), _MASKED, ())
    for number in range(1, 8):
        scores = random.choice([_SCORES, f"{_SCORES} + x", f"9 * tanh({_SCORES})", f"x * {random.randint(2, 50)}"])
        masks = "{}", "where(index(c) <= index(r), {}, -inf)", "where(index(c) >= 2 * index(r), {}, -inf)"
        result = random.choice([_MIXED, _MIXED, two, f"peak + log({total})"])
        text = _program(random.choice(masks).format(scores), result, prime(random, 10, 30), prime(random, 60, 150))
        yield f"generated program {number}", partial(_check, text, f"{_REPAIR}; and {_MASKED}", ())


def _check(text: str, advice: str, near_misses: tuple[str, ...], bench: Bench) -> None:
    for result in near_misses:
        _tiled(_program("x", result), _LEGAL, bench)
    tiled = _tiled(text, advice, bench)
    if tiled.nests:
        raise Error("the nest is still a nest, though the rule holds for it", repair="return a kernel for it")
    ranges = [each for kernel in tiled.kernels for loop in kernel.controllers for each in loop.ranges]
    if (tiles := [each.tile for each in ranges if each.index.axis.name == "c"]) != [16]:
        message = f"there must be one loop over 'c', by the 16 that options.tile asks for, and there are {tiles}"
        raise Error(message, repair="the peak and all the sums that need it are states of one loop")


def _tiled(text: str, advice: str, bench: Bench) -> Program:
    program = bench.nest(text)
    tiled = bench.run("tile", program, tile={"c": 16})
    for kernel in tiled.kernels:
        require_fit(kernel, MACHINE)
    if tiled.kernels:
        bench.require_meaning(tile(tiled, MACHINE, Options()), program, advice)
    return tiled
