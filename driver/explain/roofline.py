"""A kernel against its target's roofline. Each engine's rate meets the off-chip bandwidth at a ridge point."""

from __future__ import annotations

from ...ir.program import Launch
from ...ir.schedule import Engine
from ...ir.target import Target
from ...passes.cost import predicted_seconds
from ...passes.cost.roofline import floor_of
from ..output.layout import BYTES, SECONDS, scaled
from .outline import Point

_FLOPS = {"FLOP": 1, "kFLOP": 1e3, "MFLOP": 1e6, "GFLOP": 1e9, "TFLOP": 1e12, "PFLOP": 1e15}


def explain_roofline(kernel: Launch, target: Target) -> Point:
    floor = floor_of(kernel, target)
    totals = floor.amounts
    dram_bytes, flops = totals[Engine.COPY], totals[Engine.MATRIX] + totals[Engine.VECTOR]
    if not dram_bytes:
        return Point("Roofline: it moves no bytes for certain, so only its launch counts")

    rates = {
        Engine.COPY: target.dram_bytes_per_second,
        Engine.MATRIX: target.matrix_flops_per_second,
        Engine.VECTOR: target.vector_flops_per_second,
    }
    seconds = {engine: totals[engine] / rate for engine, rate in rates.items()}
    slowest = max(seconds, key=seconds.__getitem__)
    lines = [f"off chip: {scaled(dram_bytes, BYTES)} at {scaled(rates[Engine.COPY], BYTES)}/s"]
    for engine in [each for each in (Engine.MATRIX, Engine.VECTOR) if totals[each]] or [Engine.VECTOR]:
        lines.append(
            f"{engine.value}: {scaled(totals[engine], _FLOPS)} at {scaled(rates[engine], _FLOPS)}/s; "
            f"{_ratio(totals[engine] / dram_bytes)} per byte, ridge point {_ratio(rates[engine] / rates[Engine.COPY])}"
        )
    least, predicted = floor.seconds, predicted_seconds(kernel, target)
    rate = f", or at most {scaled(flops / least, _FLOPS)}/s" if flops else ""
    best = ", for the fastest model of this machine and a warm cache" if target.peaks else ""
    lines.append(f"bound{best}: at least {scaled(least, SECONDS)} a call{rate}")
    lines.append(f"predicted: {scaled(predicted, SECONDS)}")
    if target.launch_seconds > predicted:
        lines.append(f"the launch takes longer than that: {scaled(target.launch_seconds, SECONDS)}")
    verdict = "memory-bound" if slowest is Engine.COPY else f"compute-bound, by the {slowest.value} engine"
    return Point(f"Roofline: {_ratio(flops / dram_bytes)} FLOPs per byte, {verdict}", details=[*map(Point, lines)])


def _ratio(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
