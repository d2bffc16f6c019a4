"""The emulator beside published figures, and its own speed: `python benchmarks/rdu.py [PART ...]`.

The parts are cycles, speed, llama and sampling. Cycles are the same on every machine. Timing a command needs a Unix.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from typing import Any

import headrace as hr

LARGE = {"batch": 4, "head": 16, "seq": 4096, "dim": 128}
CHIPS = ("plasticine", "sn40l")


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


def command(*arguments: str) -> str:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "headrace", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"headrace {' '.join(arguments)} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - start:.1f} s, {peak_bytes / 1e9:.2f} GB"


def speed() -> None:
    print(f"headrace compare attention, on {os.cpu_count()} cores: {command('compare', 'attention')}")
    sizes = [flag for axis, size in LARGE.items() for flag in ("--size", f"{axis}={size}")]
    for chip in CHIPS:
        for entry in ("full", "causal"):
            flags = ["--entry", entry, "--backend", "rdu", "--chip", chip, "--timing-only", *sizes]
            print(f"large attention {entry} on {chip}, timing only: {command('run', 'attention', *flags)}")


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
    flags = ["--backend", "rdu", "--chip", "sn40l", "--timing-only", *(f"--donate={name}" for name in caches)]
    print(f"headrace compare llama: {command('compare', 'llama', *flags)}")
    peak = hr.load_chip("sn40l").dram.peak_bytes_per_second
    rows = hr.compare(hr.load("llama"), "rdu", chip="sn40l", donate=caches, timing_only=True)
    narrow = timed("llama", chip="sn40l", donate=caches, types=dict.fromkeys(matrices, "f8e4m3"))
    for name, row in zip(("unfused", "fused", "metapipelined", "looped", "8-bit"), (*rows, narrow), strict=True):
        share = row.dram_bytes / row.seconds / peak
        print(
            f"{name}: {row.kernel_calls} calls, {row.dram_bytes / 1e9:.2f} GB, {row.cycles:,} cycles, HBM {share:.1%}"
        )
    print(f"8-bit weights take {rows[-1].cycles / narrow.cycles:.2f} times fewer cycles")
    print(f"on hopper: {hr.jit(hr.load('llama'), target='hopper', donate=caches).lower().kernel_calls} calls")


if __name__ == "__main__":
    parts = {"cycles": cycles, "speed": speed, "llama": llama, "sampling": sampling}
    for part in sys.argv[1:] or parts:
        parts[part]()
