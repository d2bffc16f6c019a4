"""How long our own passes take, verification included: `python benchmarks/passes.py`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import headrace as hr
from headrace.backends.rdu.target import target_for
from headrace.backends.xla.targets import CPU, HOPPER
from headrace.ir.options import Options
from headrace.ir.program import Program
from headrace.ir.target import Target
from headrace.passes import run_passes

LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
HEAD = "axis row = 512, col = 512\ndef f(x: f32[row, col]) -> f32[row, col]:\n"
WIDTH = 10


def chain(patterns: int) -> str:
    return HEAD + "    x = sin(x)\n" * patterns + "    return x\n"


def lattice(patterns: int) -> str:
    """Rows of values, each read by two in the next row."""
    names = [f"v{number}" for number in range(WIDTH)]
    first = [f"    {name} = x * {number + 2}\n" for number, name in enumerate(names)]
    row = (
        f"    {', '.join(names)} = {', '.join(f'{names[number - 1]} + {name}' for number, name in enumerate(names))}\n"
    )
    return HEAD + "".join(first) + row * (patterns // WIDTH - 2) + f"    return {' + '.join(names)}\n"


def softmaxes(patterns: int) -> str:
    return HEAD + "    x = softmax(x, over=col) * 2\n" * (patterns // 5) + "    return x\n"


def mean_seconds(small: Program, large: Program) -> tuple[float, float]:
    """Ten small runs take turns with each large one, so that a machine whose speed drifts treats both alike."""
    rounds = [([seconds(small, CPU, runs=1) for _ in range(10)], seconds(large, CPU, runs=1)) for _ in range(2)]
    return statistics.mean(each for times, _ in rounds for each in times), statistics.mean(each for _, each in rounds)


def seconds(program: Program, target: Target, runs: int) -> float:
    """The best of some runs."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        run_passes(program, target, Options())
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    for target in (CPU, HOPPER, target_for(hr.load_chip("plasticine"))):
        attention = hr.load("attention").elaborate(LARGE)
        print(f"attention for {target.name}: {seconds(attention, target, runs=5):.3f} s")
    shapes: list[Callable[[int], str]] = [chain, lattice, softmaxes]
    for shape in shapes:
        small, large = mean_seconds(*(hr.parse(shape(count)).elaborate() for count in (500, 5000)))
        print(f"{shape.__name__}: 500 patterns {small:.2f} s, 5,000 patterns {large:.2f} s, {large / small:.1f} times")
