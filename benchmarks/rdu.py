"""The emulator beside published figures, and its own speed: `python benchmarks/rdu.py [PART ...]`.

The parts are cycles, masks, lstm, tiles, speed, llama, refinement, sockets and sampling. A folder that holds another
version, as `git archive` gives it, is timed beside this one. Cycles are the same on every machine. Timing a command
needs a Unix.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import headrace as hr
import numpy as np
from headrace.backends.reference.meaning import sample

LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
CHIPS = ("plasticine", "sn40l")
COMPARE_LLAMA = [
    "compare",
    "llama",
    "--backend=rdu",
    "--chip=sn40l",
    "--timing-only",
    "--donate=keys",
    "--donate=values",
]
LSTMS = {  # by the size of the state: the steps, `hu`, `ru`, and the µs that Zhao, Zhang and Olukotun give
    256: (150, 6, 4, 41.9),
    512: (25, 4, 8, 13.9),
    1024: (25, 4, 8, 29.2),
    1536: (50, 4, 8, 122.4),
    2048: (25, 4, 8, 106.0),
}
PRODUCT = """axis batch = 1, m = 1, k = 1, n = 1
def product(a: bf16[batch, m, k], b: bf16[k, n]) -> bf16[batch, m, n]:
    return MM(a, b, over=k)
"""


def timed(name: str, entry: str | None = None, **options: Any) -> Any:
    return hr.jit(hr.load(name, entry=entry), backend="rdu", **options).profile(timing_only=True)


def cycles() -> None:
    one_channel = hr.load_chip("plasticine", {"dram.channels": 1})
    for name, published_ms in (("black_scholes", 2.33), ("tpch_q6", 8.60), ("matmul", 15.98)):
        print(
            f"{name}, one channel: {timed(name, chip=one_channel).seconds * 1e3:.2f} ms; published {published_ms:.2f}"
        )

    chip, matmul = hr.load_chip("plasticine"), timed("matmul")
    print(f"matmul: {matmul.flops / matmul.cycles / (2 * chip.pcu.count * chip.pcu.lanes):.0%} of the dot-product peak")

    unfused, fused = timed("softmax", fuse=False), timed("softmax")
    share = fused.dram_bytes / fused.seconds / chip.dram.peak_bytes_per_second
    print(f"softmax: {unfused.cycles / fused.cycles:.2f} times fewer cycles fused, at {share:.0%} of the DRAM's peak")
    for entry in ("full", "causal"):
        gain = timed("attention", entry, pipeline=False).cycles / timed("attention", entry).cycles
        print(f"attention {entry}: metapipelining gains {gain:.2f}")


def masks() -> None:
    for chip, length in itertools.product(CHIPS, (4096, 6000)):
        causal, full = (
            timed("attention", e, chip=chip, sizes=LARGE | {"seq": length}).cycles for e in ("causal", "full")
        )
        print(f"{chip}, {length:,} tokens: causal {causal:,} cycles, full {full:,}, {causal / full:.2f}")


def tiles() -> None:
    """The default beside the best of a sweep over powers of two, up to ten for each axis. This part takes minutes."""
    files = resources.files("headrace.examples").iterdir()
    for name, chip in itertools.product(sorted(each.name[:-3] for each in files if each.name.endswith(".hr")), CHIPS):
        if not name.startswith("llama"):
            best = min(swept_cycles(name, chip))
            print(f"{name} on {chip}: {timed(name, chip=chip).cycles / best:.2f} of the best, {best:,} cycles")


def swept_cycles(name: str, chip: str) -> Iterator[int]:
    axes = {axis.name: axis.size for axis in hr.load(name).elaborate({}).axes if axis.size > 1}
    least = {size: 1 if size <= 8 else 32 if len(axes) < 4 else 64 for size in axes.values()}
    powers = ([2**n for n in range((size - 1).bit_length() + 1) if 2**n >= least[size]][-10:] for size in axes.values())
    for sizes in itertools.product(*powers):
        with contextlib.suppress(hr.Error):  # too large for the chip
            yield timed(name, chip=chip, tile=dict(zip(axes, sizes, strict=True))).cycles


def pinned_lstm(hidden: int, steps: int, hu: int, ru: int) -> tuple[Any, Any]:
    """The example and its chip at another size. The largest weights would not fit the published PMUs."""
    folder = resources.files("headrace.examples")
    sizes = f"axis step = {steps}, hidden = {hidden}, source = {hidden}"
    text = folder.joinpath("lstm.hrir").read_text(encoding="utf-8").replace("* 4 * 1 * 8", f"* {hu} * 1 * {ru}")
    settings = {"pmu.bank_bytes": 7168} if hidden == 2048 else {}
    return hr.parse(re.sub(r"axis step.*source = \d+", sizes, text)), hr.load_chip(str(folder / "lstm.toml"), settings)


def lstm_step_cycles(hidden: int, steps: int, hu: int, ru: int) -> float:
    """What further steps add: the published times leave out the loading of the weights."""
    programs = (pinned_lstm(hidden, count, hu, ru) for count in (steps, 2 * steps))
    short, long = (hr.jit(program, "rdu", chip=chip).profile(timing_only=True).cycles for program, chip in programs)
    return (long - short) / steps


def lstm() -> None:
    print("| H | Steps | `hu`, `ru` | Ours, µs | Published, µs | Difference |\n" + "|---" * 6 + "|")
    for hidden, (steps, hu, ru, published) in LSTMS.items():
        ours = lstm_step_cycles(hidden, steps, hu, ru) * steps / 1000
        print(f"| {hidden:,} | {steps} | {hu}, {ru} | {ours:.1f} | {published} | {ours / published - 1:+.1%} |")


def measured(arguments: Sequence[str], folder: str | None = None) -> tuple[float, int]:
    """The seconds of a command and its peak bytes. A package named `headrace` in that folder takes this one's place."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "headrace", *arguments], stdout=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"headrace {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def command(*arguments: str) -> str:
    seconds, peak_bytes = measured(arguments)
    return f"{seconds:.1f} s, {peak_bytes / 1e9:.2f} GB"


def large_attention(chip: str, entry: str) -> list[str]:
    sizes = [f"--size={axis}={size}" for axis, size in LARGE.items()]
    return ["run", "attention", "--entry", entry, "--backend", "rdu", "--chip", chip, "--timing-only", *sizes]


def beside(version: Path, rounds: int = 9) -> None:
    """Medians. The two take turns, so that a busy machine slows both, and keep their bytecode as installed ones do."""
    if not (version / "__init__.py").is_file():  # or this version would be timed beside itself
        raise SystemExit(f"'{version}' is not a part, and does not hold a version of Headrace")
    commands = {f"large causal attention on {chip}": large_attention(chip, "causal") for chip in CHIPS}
    with tempfile.TemporaryDirectory() as links, mock.patch.dict(os.environ):
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(links, "bytecode"))}
        Path(links, "headrace").symlink_to(version.resolve())
        for name, arguments in (commands | {"compare llama": COMPARE_LLAMA}).items():
            runs = [[measured(arguments, folder) for folder in (links, None)] for _ in range(rounds)]
            (theirs, their_bytes), (ours, our_bytes) = np.median(runs, axis=0)
            print(
                f"{name}: {ours:.2f} s against {theirs:.2f}, {theirs / ours:.2f} times sooner; "
                f"{our_bytes / 1e6:.0f} MB against {their_bytes / 1e6:.0f}"
            )


def speed() -> None:
    print(f"headrace compare attention, on {os.cpu_count()} cores: {command('compare', 'attention')}")
    for chip in CHIPS:
        for entry in ("full", "causal"):
            print(f"large attention {entry} on {chip}, timing only: {command(*large_attention(chip, entry))}")


def sampling() -> None:
    """Timing alone against the whole simulation, with real values. This part takes minutes."""
    for chip in CHIPS:
        for entry in ("full", "causal"):
            function = hr.jit(hr.load("attention", entry=entry), backend="rdu", chip=chip, sizes=LARGE)
            quick, whole = function.profile(timing_only=True).cycles, function.profile().cycles
            print(f"large attention {entry} on {chip}: {quick:,} cycles against {whole:,}, {quick / whole - 1:+.3%}")


def llama() -> None:
    """One token at the 8B sizes, on one SN40L."""
    caches, matrices = ("keys", "values"), ("wq", "wk", "wv", "wo", "gate", "up", "down", "classifier")
    print(f"headrace compare llama: {command(*COMPARE_LLAMA)}")
    peak = hr.load_chip("sn40l").dram.peak_bytes_per_second
    rows = hr.compare(hr.load("llama"), "rdu", chip="sn40l", donate=caches, timing_only=True)
    options = {"chip": "sn40l", "donate": caches}
    narrow = {
        "8-bit": timed("llama", **options, types=dict.fromkeys(matrices, "f8e4m3")),
        "NVFP4": timed("llama_4bit", **options),
        "MXFP4": timed("llama_4bit", **options, sizes={"inner": 32}, types={f"{m}_scale": "f8e8m0" for m in matrices}),
    }
    for name, row in (*zip(("unfused", "fused", "metapipelined", "looped"), rows, strict=True), *narrow.items()):
        share = row.dram_bytes / row.seconds / peak
        print(
            f"{name}: {row.kernel_calls} calls, {row.dram_bytes / 1e9:.2f} GB, {row.cycles:,} cycles, HBM {share:.1%}"
        )
    for name, row in narrow.items():
        print(f"{name} weights take {rows[-1].cycles / row.cycles:.2f} times fewer cycles")
    print(f"on hopper: {hr.jit(hr.load('llama'), target='hopper', donate=caches).lower().kernel_calls} calls")


def refinement(size: int = 4096) -> None:
    """One system by each entry, on a chip that holds not even the 8-bit matrix. This part takes minutes."""
    a, b = map(sample, hr.load("refinement").elaborate({"row": size}).samples)
    exact = np.linalg.solve(a.astype(np.float64), b)
    print("| Entry | Error | Off chip, GB | ms | mJ |\n" + "|---" * 5 + "|")
    for entry in ("in_f32", "in_bf16", "in_fp8"):
        report = hr.jit(hr.load("refinement", entry), "rdu", chip="plasticine").profile(inputs={"a": a, "b": b})
        x, is_solved = report.outputs
        error = f"{np.linalg.norm(x - exact) / np.linalg.norm(exact):.1e}{'' if is_solved else ', not solved'}"
        costs = f"{report.dram_bytes / 1e9:.2f} | {report.seconds * 1e3:.1f} | {report.energy_joules * 1e3:.0f}"
        print(f"| `{entry}` | {error} | {costs} |", flush=True)


def sockets() -> None:
    """A product split along its summed axis, on the sockets of a lecture's table; and Llama on eight SN40Ls."""
    sizes = {"batch": 16, "m": 24_576, "k": 131_072, "n": 8_192}
    flops = 2 * math.prod(sizes.values())
    for count, gigabytes_per_second in ((8, 655), (16, 623), (32, 416)):
        # That many multiply-adds a cycle, at this clock, are the table's 1,593 TFLOP/s.
        chip = hr.load_chip("sn40l", {"clock_ghz": 3.9889, "link.gigabytes_per_second": gigabytes_per_second})
        least_seconds = flops / count / (2 * chip.pcu.count * chip.pcu.lanes * chip.pcu.stages * chip.clock_ghz * 1e9)
        for overlap in (False, True):
            start = time.perf_counter()
            function = hr.jit(hr.parse(PRODUCT), "rdu", chip=chip, sizes=sizes, shard={"k": count}, overlap=overlap)
            report = function.profile(timing_only=True)
            (collective,) = report.collectives
            parts = " + ".join(f"{kernel.cycles / chip.clock_ghz / 1e6:.1f}" for kernel in report.kernels)
            print(
                f"{count} sockets, overlap {overlap}: {parts} ms, utilisation {least_seconds / report.seconds:.1%}; "
                f"{collective.kind} {collective.cycles / chip.clock_ghz / 1e6:.1f} ms, {collective.hidden:.0%} hidden; "
                f"simulated in {time.perf_counter() - start:.1f} s"
            )
    peak = hr.load_chip("sn40l").dram.peak_bytes_per_second
    options = {"chip": "sn40l", "donate": ("keys", "values")}
    alone = timed("llama", **options)
    shard = {("head", "hidden", "vocab"): 8}
    for settings in ({}, {"link.latency_cycles": 3200}, {"link.gigabytes_per_second": 50}):
        row = timed("llama", **options | {"chip": hr.load_chip("sn40l", settings)}, shard=shard)
        print(
            f"llama on 8 sockets {settings or ''}: {row.kernel_calls} calls, {row.cycles:,} cycles, "
            f"{alone.cycles / row.cycles:.2f} times one's speed, HBM {row.dram_bytes / row.seconds / peak:.1%}"
        )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (cycles, masks, lstm, tiles, speed, llama, refinement, sockets, sampling)}
    for part in sys.argv[1:] or parts:
        parts[part]() if part in parts else beside(Path(part))
