"""Fits the cost model's `Timings` to a Hopper GPU: `python benchmarks/calibrate.py measure FILE`, and then `fit FILE`.

`measure` times small programs, each of which leans on one part of the machine, at many tile sizes. `fit` needs no GPU,
and prints the constants for `backends/xla/targets.py`. It also takes what `corpus.py --json` saves.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import headrace as hr
import numpy as np
from gpu_jobs import Job, run_jobs
from headrace.backends.xla.cards import hopper_card
from headrace.backends.xla.targets import HOPPER
from headrace.ir.schedule import Kernel
from headrace.ir.timings import Timings
from headrace.passes.cost import tiles_in
from headrace.passes.cost.block_time import BlockModel

SHORTEST = 5e-6  # seconds; a shorter kernel finds all its data in the cache
ANCHOR = 1  # the weight of a constant's change, against that of a kernel's error
CHOOSING = {True: 6, False: 3}  # likewise of a wrong order between two schedules, by whether they are of `PROGRAMS`
KNOWN = ("matrix_flops_per_second", "start_seconds")  # which would otherwise drift to make up for other constants
NOISE, CLEAR = 0.03, 0.15  # differences between the logarithms of two times


def _example(name: str) -> str:
    return resources.files("headrace.examples").joinpath(f"{name}.hr").read_text(encoding="utf-8")


def _on_rows(formula: str, dtype: str = "bf16", result: str = "r, c") -> str:
    return f"axis r = 1, c = 1\ndef f(x: {dtype}[r, c]) -> {dtype}[{result}]:\n    return {formula}\n"


_ATTENTION, _LINEAR = _example("attention"), _example("linear_gelu")
_FULL, _HEADS = _ATTENTION.partition("def causal")[0], {"batch": 2, "head": 16, "seq": 4096}
_MATRIX_VECTOR = "axis n = 1, k = 1\ndef f(w: bf16[n, k], x: bf16[k]) -> bf16[n]:\n    return MM(w, x, k)\n"

# Each with its sizes, and the tiles to try along some axes.
PROGRAMS: list[tuple[str, dict[str, int], dict[str, tuple[int, ...]]]] = [
    (_on_rows("2 * x"), {"r": 1, "c": 2**26}, {"c": (128, 256, 512, 1024, 4096, 16384)}),
    (_on_rows("2 * x", "f32"), {"r": 1, "c": 2**22}, {"c": (128, 1024, 16384)}),
    (_on_rows("erf(x) / (1 + exp(x)) + log(x * x)"), {"r": 1, "c": 2**26}, {"c": (256, 1024, 4096, 16384)}),
    (_on_rows("softmax(x, c)"), {"r": 16384, "c": 4096}, {"c": (256, 1024, 2048, 4096)}),
    (_on_rows("softmax(x, c)"), {"r": 2**17, "c": 512}, {"c": (512,)}),
    (_on_rows("softmax(x, c)"), {"r": 1024, "c": 2**16}, {"c": (2048, 8192, 16384, 2**16)}),
    (_on_rows("softmax(x, c)", "f32"), {"r": 1024, "c": 50257}, {"c": (2048, 8192, 50257)}),
    (_on_rows("softmax(x, c)"), {"r": 2**20, "c": 64}, {"r": (64, 128, 192)}),
    (_on_rows("layernorm(x, c)", "f32"), {"r": 4096, "c": 16384}, {"c": (1024, 4096, 16384)}),
    (_on_rows("sum(x, c)", "f32", "r"), {"r": 1, "c": 2**26}, {"c": (512, 2048, 8192)}),
    (_on_rows("sum(x, r)", "bf16", "c"), {"r": 2**17, "c": 512}, {"r": (64, 192), "c": (64, 128, 256)}),
    (_on_rows("sum(x, r)", "f32", "c"), {"r": 2**17, "c": 512}, {"r": (64, 128), "c": (64, 128)}),
    (_on_rows("sum(x, r)", "f32", "c"), {"r": 512, "c": 2**17}, {"c": (128, 512, 2048)}),
    (_on_rows("x", "bf16", "c, r"), {"r": 8192, "c": 8192}, {"r": (64, 256)}),
    (_on_rows("Gather(x, index(c) * 7 % size(c), c)"), {"r": 8192, "c": 4096}, {"c": (512, 4096)}),
    (_MATRIX_VECTOR, {"n": 14336, "k": 4096}, {"k": (1024, 4096)}),
    (_MATRIX_VECTOR, {"n": 4096, "k": 14336}, {"k": (2048, 7168, 14336)}),
    (_LINEAR, {"m": 8192, "k": 4096, "n": 4096}, {"m": (64, 128, 192), "n": (64, 128, 256), "k": (64, 128)}),
    (_LINEAR, {"m": 32768, "k": 256, "n": 1024}, {"m": (64, 128), "n": (128, 256), "k": (64, 256)}),
    (_LINEAR, {"m": 1793, "k": 1793, "n": 1793}, {"m": (128,), "n": (128, 256), "k": (64,)}),
    (_LINEAR, {"m": 16, "k": 4096, "n": 14336}, {"n": (64, 128, 256), "k": (64, 256)}),
    (_LINEAR, {"m": 768, "k": 32768, "n": 768}, {"m": (128,), "n": (64, 128, 256), "k": (64, 128)}),
    (_LINEAR.replace("bf16", "f32"), {"m": 4096, "k": 1024, "n": 2048}, {"m": (64, 128), "n": (64, 128), "k": (64,)}),
    (_FULL, {**_HEADS, "dim": 128}, {"seq": (64, 128, 192), "kv": (64, 128)}),
    (_FULL, {**_HEADS, "batch": 4, "seq": 4093, "dim": 128}, {"seq": (128, 192), "kv": (64, 128)}),
    (_FULL, {**_HEADS, "dim": 64}, {"seq": (64, 128, 192), "kv": (64, 128, 256)}),
    (_ATTENTION, {**_HEADS, "dim": 64}, {"seq": (64, 128, 192), "kv": (64, 128, 256)}),
    (_ATTENTION, {**_HEADS, "dim": 256}, {"seq": (64, 128), "kv": (64,), "dim": (256,)}),
    (_FULL, {"batch": 64, "head": 12, "seq": 197, "dim": 64}, {"seq": (64, 128), "kv": (64, 128, 197)}),
    (_example("decode"), {"batch": 4, "head": 8, "group": 4, "kv": 16384, "dim": 128}, {"kv": (64, 128)}),
]


def jobs() -> Iterator[Job]:
    for number, (text, sizes, choices) in enumerate(PROGRAMS):
        for tiles in itertools.product(*choices.values()):
            tile = dict(zip(choices, tiles, strict=True))
            for buffers in (None, 2) if tile.get("seq") == 64 or tile.get("m") == 64 else (None,):
                yield Job(f"{number} {tile} {buffers}", text, {"sizes": sizes, "tile": tile, "buffers": buffers})


class Fit:
    """By least squares on the logarithms of the times, so that every kernel counts alike.

    Runs whose names begin with the same word are schedules of one program, and the model must also put those in order.
    """

    def __init__(self, results: list[dict[str, Any]]) -> None:
        runs = [each for each in results if not each["failure"]]
        self.kernels = [
            (number, BlockModel(launch, hopper_card(run["device"])), tiles_in(launch), kernel["seconds"])
            for number, run in enumerate(runs)
            for launch, kernel in zip(
                hr.parse(run["schedule"]).elaborate({}, {}, {}).launches, run["kernels"], strict=True
            )
            if (kernel["seconds"] or 0) > SHORTEST and isinstance(launch, Kernel)
        ]
        self.owners, self.seconds = (np.array([each[place] for each in self.kernels]) for place in (0, -1))
        self.totals, programs = np.array([each["seconds"] for each in runs]), [each["name"].split()[0] for each in runs]
        rivals = (np.flatnonzero(np.array(programs) == each) for each in programs)
        self.fastest = np.array([each[np.argmin(self.totals[each])] for each in rivals])
        self.behind = np.log(self.totals / self.totals[self.fastest])
        self.choosing = np.array([CHOOSING[each.isdigit()] for each in programs])

    def ratios(self, logarithms: Any) -> Any:
        """Of the predicted times to the measured ones."""
        timings = Timings(*map(float, np.exp(logarithms)))
        return np.array([model.seconds_with(timings, tiles) for _, model, tiles, _ in self.kernels]) / self.seconds

    def thought_behind(self, ratios: Any) -> Any:
        totals = self.totals + np.bincount(self.owners, (ratios - 1) * self.seconds, len(self.totals))
        return np.log(totals / totals[self.fastest])

    def errors(self, logarithms: Any) -> Any:
        """Slow schedules count for less, and so do far misses. A slower one should seem half as far behind at least."""
        ratios = self.ratios(logarithms)
        misses = np.log(ratios) * np.exp(-self.behind[self.owners])
        too_close = np.maximum(np.minimum(self.behind / 2, CLEAR) - self.thought_behind(ratios), 0)
        return np.arcsinh(5 * np.concatenate([misses, self.choosing * too_close * (self.behind > NOISE)])) / 5

    def best(self, start: Any) -> Any:
        """By damped Gauss-Newton steps. The model has kinks, so slopes are taken over some distance."""
        anchors = ANCHOR * np.array([100 if each.name in KNOWN else 1 for each in dataclasses.fields(Timings)])

        def anchored(logarithms: Any) -> Any:
            return np.concatenate([self.errors(logarithms), anchors * (logarithms - start)])

        point, unit = start, np.eye(len(start))
        for distance in (0.08, -0.04, 0.02, -0.08, 0.04, -0.02):
            here = anchored(point)
            slopes = np.array([anchored(point + distance * each) - here for each in unit]) / distance
            steps = (np.linalg.solve(slopes @ slopes.T + damping * unit, slopes @ here) for damping in (1, 5, 25, 150))
            trials = (point - length * step for step in steps for length in (1, 2.5))
            point = min([point, *trials], key=lambda each: np.sum(anchored(each) ** 2))
        return point


def fit(results: list[dict[str, Any]]) -> None:
    assert HOPPER.timings
    fitting = Fit(results)
    best = fitting.best(np.log(dataclasses.astuple(HOPPER.timings)))
    for each, value in zip(dataclasses.fields(Timings), np.exp(best), strict=True):
        print(f"{each.name}={value:.3g},")
    errors = np.abs(fitting.ratios(best) - 1)
    print(f"{np.mean(errors <= 0.25):.0%} of {len(errors)} are within 25%, and half within {np.median(errors):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.action == "measure":
        arguments.files[0].write_text(json.dumps([dataclasses.asdict(each) for each in run_jobs(list(jobs()))]))
    else:
        fit([result for each in arguments.files for result in json.loads(each.read_text())])


if __name__ == "__main__":
    main()
